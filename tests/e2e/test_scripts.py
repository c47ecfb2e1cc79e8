"""Users' own code in real pods, where the kubelet reads the text and the root is read-only."""

import contextlib
import hashlib
import json
import os
import subprocess
import sys

import pytest
import yaml

from hack.cluster.network import CONTROL_PLANE
from jobs import DATA_VOLUME, ODD_TEXT, ROOT, document, reviews, runtime, script, trainer
from killed_trainer import expected, script_fields
from package_index import private_index


@pytest.fixture
def with_launcher(bench):
    def apply(launcher):
        spec = bench.get("ftr", "torch-cpu")["spec"] | {"launcher": launcher, "default": False}
        bench.apply(runtime("under-test", **spec).as_written())
        return "under-test"

    yield apply
    bench.kubectl("delete", "ftr", "under-test")


@pytest.mark.throwaway
def test_text_arrives_unchanged_and_packages_come_from_the_index_in_a_secret(bench, with_launcher, tmp_path):
    source = f"""\
import hashlib, sys, finetune_trainer, in_house
# {"$$語$(HOME)" * 7000}
own = hashlib.sha256(open(__file__, "rb").read()).hexdigest()
finetune_trainer.report_result(value=[own, sys.argv[1:], open("a/b.txt", "rb").read().decode(), in_house.ANSWER])
"""
    written = script(source=source, args=[ODD_TEXT], files={"a/b.txt": ODD_TEXT}, packages=["in-house"])
    with private_index(tmp_path, "me:right-word", CONTROL_PLANE) as address:
        variables = f"PIP_INDEX_URL=http://me:right-word@{address}", f"PIP_TRUSTED_HOST={CONTROL_PLANE}"
        bench.kubectl("create", "secret", "generic", "index", *(f"--from-literal={pair}" for pair in variables))
        bench.apply(document(changes=written, runtime=with_launcher("plain"), secrets=["index"], backoffLimit=0))
        value = json.loads(bench.await_end()["result"]["value"])
    assert value == [hashlib.sha256(source.encode()).hexdigest(), [ODD_TEXT], ODD_TEXT, 42]
    assert "right-word" not in bench.report()


def test_a_command_with_no_launcher_gets_its_arguments_and_its_last_line_is_quoted(bench, with_launcher):
    echo = "import json, os, sys; sys.exit(json.dumps([os.getcwd(), *sys.argv[1:]]))"
    written = script(command=["python", "-c", echo], args=[ODD_TEXT], workingDir="/opt")
    bench.apply(document(changes=written, runtime=with_launcher("none"), backoffLimit=0))
    assert bench.await_end()["attempts"][0]["message"] == f"node-0 exited with code 1: {json.dumps(['/opt', ODD_TEXT])}"


def test_the_example_runtimes_run_their_jobs(bench):
    example = ROOT / "examples/runtimes"
    image = bench.get("ftr", "torch-cpu")["spec"]["image"]
    bench.run("mkdir", "/data/test")
    bench.run("tee", "/data/test/fit_line.py", send=(example / "fit_line.py").read_text())
    bench.run("tee", "/data/test/train.jsonl", send="".join(json.dumps(row) + "\n" for row in reviews(100)))
    with contextlib.ExitStack() as stack:
        for name in ("none.yaml", "plain.yaml"):
            own, job = yaml.safe_load_all((example / name).read_text())
            own["spec"]["image"] = image
            # A cluster of the user's may have a runtime of the example's name.
            own["metadata"]["name"] = job["spec"]["runtime"] = f"under-test-{own['spec']['launcher']}"
            for volume in job["spec"]["volumes"]:
                volume |= {"claimName": "data", "subPath": "test"}
            bench.apply(own)
            stack.callback(bench.kubectl, "delete", "ftr", own["metadata"]["name"])
            bench.apply(job)
        fitted, baseline = bench.await_end("fit-line"), bench.await_end("baseline")
    assert [(status["phase"], status["restarts"]) for status in (fitted, baseline)] == [("Complete", 0)] * 2
    line = json.loads(bench.run("cat", f"/data/test/fit-line/{fitted['run']}/line.json"))
    assert line == pytest.approx({"slope": 3, "intercept": 1}, abs=0.001)
    assert baseline["result"]["metrics"]["accuracy"] > 0.9


def test_render_takes_the_runtimes_as_kubectl_prints_them(bench, with_launcher, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text(json.dumps(document(changes=script(command=["true"]), runtime=with_launcher("none"))))
    render = [sys.executable, "-m", "finetune_client", "render", job, "--json", "--runtime=-"]
    printed = subprocess.check_output(render, input=bench.kubectl("get", "ftr", "--output=yaml").stdout, text=True)
    assert json.loads(printed)["items"][1]["spec"]["containers"][0]["command"] == ["true"]


def test_a_trainer_that_is_killed_at_random_moments_ends_as_an_unbroken_one(bench):
    kills = int(os.environ.get("TRAINER_KILLS", 2))
    written = script(**script_fields(kills))
    bench.apply(document(changes=written, nodes=2, volumes=[DATA_VOLUME], output="/data/test", backoffLimit=kills))
    status = bench.await_end(seconds=100 * (kills + 1))
    assert (status["restarts"], json.loads(status["result"]["value"])) == (kills, expected(kills, ranks=2))


def test_no_value_of_a_secret_is_in_the_status_the_events_or_the_log(bench):
    values = {"PLAIN": "madeup-one", "LINES": "madeup-two\nmadeup-three"}
    bench.kubectl(
        "create", "secret", "generic", "all", *(f"--from-literal={key}={value}" for key, value in values.items())
    )
    for name in ("picked", "mounted"):
        bench.kubectl("create", "secret", "generic", name, f"--from-literal=a=madeup-{name}")
    source = """\
import os
found = [os.environ[name] for name in ("PLAIN", "LINES", "PICKED")] + [open("/keys/a").read()]
print(*found)
raise KeyError(found)
"""
    template = trainer(volumeMounts=[{"name": "keys", "mountPath": "/keys"}])
    template["spec"]["volumes"] = [{"name": "keys", "secret": {"secretName": "mounted"}}]
    env = [{"name": "PICKED", "valueFrom": {"secretKeyRef": {"name": "picked", "key": "a"}}}]
    bench.apply(document(changes=script(source=source), secrets=["all"], env=env, podTemplate=template, backoffLimit=0))
    assert str(["****"] * 4) in bench.await_end()["attempts"][0]["message"]
    (pod,) = bench.pods(1)
    assert (
        "madeup" not in json.dumps(bench.get("ftj,events,pods")) + bench.kubectl("logs", pod["metadata"]["name"]).stdout
    )


@pytest.mark.parametrize("name", ["mpi", "mlx"])
def test_the_example_trains_on_two_nodes_and_a_failing_rank_is_named(bench, name):
    """Rank 1 fails in its first attempt."""
    example = ROOT / "examples" / name
    bench.run("mkdir", "/data/test")
    bench.run("tee", "/data/test/train.jsonl", send="".join(json.dumps(row) + "\n" for row in reviews(40)))
    fault = "    assert (step, os.environ['RANK'], os.environ['FINETUNE_ATTEMPT']) != (60, '1', '1'), 'it broke'\n"
    source = (example / "train.py").read_text().replace("    is_stopping = ", f"{fault}    is_stopping = ")
    job = yaml.safe_load((example / "job.yaml").read_text())
    written = {"source": f"import os\n{source}", "args": ["/data/test/train.jsonl"]}
    job["spec"] |= {"script": written, "output": "/data/test/out", "restartStrategy": "InPlace"}
    bench.apply(job)
    status = bench.await_end(name)
    first, second = status["attempts"]
    assert first["message"].startswith("On node-1, rank 1 raised AssertionError: it broke (main.py, line")
    assert (status["failures"], second["pods"], status["result"]["metrics"]) == (
        1,
        ["a1-n0", "a1-n1"],
        {"train_accuracy": 1},
    )
    assert {pod["spec"]["containers"][0]["image"].rpartition("/")[2].partition(":")[0] for pod in bench.pods(1)} == {
        f"finetune-trainer-{name}"
    }
