"""`--set` and `--grid`."""

import json
import signal
import subprocess

import pytest
import yaml
from click.testing import CliRunner

from finetune_api.kubectl_yaml import parse_documents
from finetune_client import Client, Runtime, Unusable
from finetune_client.cli import main
from finetune_client.overrides import Override, overridden
from jobs import DATA_VOLUME, distinct_reviews, document, runtime, script
from local_runs import job_file
from training import FINETUNE, finetune, recipe_for

RATE, EPOCHS = "recipe.training.learningRate", "recipe.training.epochs"
SPEC = {"volumes": [DATA_VOLUME], "script": {"args": ["--lr", "1"]}, "nodes": 2}
SCORING = """\
import os, sys
from finetune_trainer import report_result
open(sys.argv[1] + "/started", "a").write(os.environ["F1"] + " ")
report_result({"f1": float(os.environ["F1"])})
"""


@pytest.mark.parametrize(
    ("argument", "changes"),
    [
        (f"{RATE}=1e-05", {"recipe": {"training": {"learningRate": 1e-5}}}),
        ("spec.nodes=4", {"nodes": 4}),
        ("nodes=null", {"nodes": None}),
        ("recipe.lora.rank=null", {}),
        ("recipe.lora={}", {"recipe": {"lora": {}}}),
        ("recipe.data.header=no", {"recipe": {"data": {"header": False}}}),
        ("recipe.data.labelNames=[a, b c]", {"recipe": {"data": {"labelNames": ["a", "b c"]}}}),
        ("output=s3://b/a=1/$(FINETUNE_RUN)", {"output": "s3://b/a=1/$(FINETUNE_RUN)"}),
        ("runId=010", {"runId": "010"}),
        ("runId=it's a #b", {"runId": "it's a #b"}),
        ("script.args[0]=---", {"script": {"args": ["---", "1"]}}),
        ('env.A={"a": 1}', {"env": [{"name": "A", "value": '{"a": 1}'}]}),
        ("runId='a # b'", {"runId": "a # b"}),
        ("script.args[1]=1e-4", {"script": {"args": ["--lr", "1e-4"]}}),
        ("script.args.2=no", {"script": {"args": ["--lr", "1", "no"]}}),
        ("env.LR=3e-4", {"env": [{"name": "LR", "value": "3e-4"}]}),
        ("volumes.data.claimName=own", {"volumes": [DATA_VOLUME | {"claimName": "own"}]}),
        ("volumes[0]=null", {"volumes": None}),
        ("resources.limits.nvidia.com/gpu=1", {"resources": {"limits": {"nvidia.com/gpu": 1}}}),
        (r"podTemplate.spec.nodeSelector.a\.io/b=c", {"podTemplate": {"spec": {"nodeSelector": {"a.io/b": "c"}}}}),
    ],
)
def test_a_value_is_read_as_in_a_job_file(argument, changes):
    expected = {field: value for field, value in (SPEC | changes).items() if value is not None}
    assert overridden(SPEC, [Override.parse(argument)]) == expected


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))

    def run(command, *options, **spec):
        written = document(**{"volumes": [DATA_VOLUME], "output": "/data/runs/$(FINETUNE_RUN)"} | spec)
        (tmp_path / "job.yaml").write_text(json.dumps(written))
        return CliRunner().invoke(main, [command, "job.yaml", *options], catch_exceptions=False)

    return run


@pytest.mark.parametrize("command", ["run", "submit", "render"])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "recipe.training.learningRat=1"], "has no field learningRat. Did you mean learningRate?"),
        (["--grid", "learning_rate=1,2"], f"Did you mean {RATE}?"),
        (["--set", "nodes.count=1"], "It is one value"),
        (["--set", "volumes[3].name=a"], "has no item 3. It has 1"),
        (["--set", "recipe..model=a"], "is not a path"),
        (["--set", "nodes"], "is not of the form PATH=VALUE"),
        (["--set", "output="], "The value null removes a field"),
        (["--set", "recipe.data.columns.text=it's #2"], "put a text with #"),
        (["--set", "recipe.lora={"], "Put a text in quotes"),
        (["--set", "nodes=many"], "spec.nodes: should be a valid integer"),
        (["--grid", f"{RATE}=1e-5,-1"], f"The job with {RATE}=-1 is not a valid"),
        (["--grid", f"{RATE}=1e-5,0.00001"], "are the same job"),
        (["--grid", "nodes=1", "--grid", "nodes=2"], "has nodes twice"),
        (
            ["--grid", "nodes=1,2,3,4,5", "--grid", f"{EPOCHS}={','.join('123456789' * 2)}"],
            "90 jobs, and may have 64",
        ),
    ],
)
def test_a_wrong_path_or_value_is_one_line_and_nothing_is_done(invoke, tmp_path, command, options, words):
    result = invoke(command, *options)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout, words in line) == (2, "", True), line
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]


def rendered(invoke, *options, **spec):
    return parse_documents(invoke("render", *options, **spec).stdout.encode())


def test_set_reaches_the_pods(invoke):
    assert [one["kind"] for one in rendered(invoke, "--set", "nodes=3")] == ["Service", "Pod", "Pod", "Pod"]


def test_a_grid_is_ordinary_jobs_with_a_shared_label_and_cache(invoke, tmp_path):
    options = "--grid", f"{RATE}=1e-5,3e-5", "--grid", "recipe.lora=null,{rank: 4, alpha: 8}"
    jobs = rendered(invoke, *options)
    recipes = [job["spec"]["recipe"] for job in jobs]
    lora = {"rank": 4, "alpha": 8}
    assert [(one["training"]["learningRate"], one.get("lora")) for one in recipes] == [
        *[(1e-5, None), (1e-5, lora), (3e-5, None), (3e-5, lora)]
    ]
    assert {one["data"]["cacheDir"] for one in recipes} == {"/data/runs/.cache"}
    assert {job["spec"]["output"] for job in jobs} == {"/data/runs/$(FINETUNE_JOB)/$(FINETUNE_RUN)"}
    assert all(job["metadata"].keys() == {"name", "labels"} for job in jobs)
    assert all(job["metadata"]["labels"] == {"finetune.dev/grid": "job"} for job in jobs)

    files = invoke("render", *options, "-o", "git/grid").stdout.split()
    assert len(set(files)) == 4
    assert [parse_documents((tmp_path / file).read_bytes())[0] for file in files] == jobs
    assert CliRunner().invoke(main, ["render", files[0]]).exit_code == 0


def test_a_value_that_removes_something_is_applied_once(invoke):
    jobs = rendered(invoke, "--grid", "script.args[0]=null,x", changes=script(source="pass", args=["a", "b", "c"]))
    assert [job["spec"]["script"]["args"] for job in jobs] == [["b", "c"], ["x", "b", "c"]]
    ranks = rendered(invoke, "--grid", "recipe.lora.rank=8,null")
    assert [job["spec"]["recipe"].get("lora") for job in ranks] == [{"rank": 8}, None]


def test_a_name_stays_when_the_grid_grows_and_changes_with_what_is_trained(invoke):
    def names(*options):
        return {job["metadata"]["name"] for job in rendered(invoke, "--name", "n" * 63, *options)}

    first = names("--grid", f"{RATE}=1e-5,3e-5", "--grid", "nodes=1,2")
    assert (len(first), max(map(len, first)) <= 63) == (4, True)
    assert first < names("--grid", "nodes=2,1,4", "--grid", f"{RATE}=0.00003,1e-5", "--set", "backoffLimit=9")
    assert not first & names("--grid", f"{RATE}=1e-5,3e-5", "--grid", "nodes=1,2", "--set", f"{EPOCHS}=1")
    assert not first & names("--grid", f"{RATE}=1e-5,3e-5", "--grid", "nodes=1,2", "--set", "image=other:1")
    assert "hunter" not in str(names("--grid", "env.DB_PASSWORD=hunter22,hunter33"))


@pytest.mark.parametrize(
    ("output", "own", "cache"),
    [
        ("/data/out/", "/data/out/$(FINETUNE_JOB)", "/data/out/.cache"),
        ("/data/a-$(FINETUNE_JOB)", "/data/a-$(FINETUNE_JOB)", "/data/.cache"),
        ("s3://bucket/runs", "s3://bucket/runs/$(FINETUNE_JOB)", "/data/.cache"),
    ],
)
def test_each_job_gets_an_output_of_its_own(invoke, output, own, cache):
    spec = rendered(invoke, "--grid", "nodes=1,2", output=output)[0]["spec"]
    assert (spec["output"], spec["recipe"]["data"]["cacheDir"]) == (own, cache)


def test_a_failed_job_stops_no_other_and_only_it_runs_again(tmp_path):
    written = document(changes=script(source=SCORING, args=[str(tmp_path)]), runtime="plain", backoffLimit=0)
    del written["spec"]["discardOutput"]
    plain = runtime("plain", launcher="plain", default=False).as_written()
    (tmp_path / "job.yaml").write_text(yaml.safe_dump_all([written, plain]))
    first = finetune("run", "job.yaml", "--grid", "env.F1=0.5,bad,0.7", cwd=tmp_path)
    rows = [line.split()[1:] for line in first.stdout.splitlines()[:4]]
    assert rows == [
        ["STATUS", "F1", "f1"],
        ["Complete", "0.7", "0.7000"],
        ["Complete", "0.5", "0.5000"],
        ["Failed", "bad", "-"],
    ]
    assert (first.returncode, "Best: job-0-7-" in first.stdout) == (1, True)

    again = finetune("run", "job.yaml", "--grid", "env.F1=0.5,bad,0.7", cwd=tmp_path)
    assert (again.stdout, (tmp_path / "started").read_text()) == (first.stdout, "0.5 bad 0.7 bad ")


def test_a_local_clients_grid_takes_turns_and_is_compared_by_its_label(tmp_path):
    client = Client("local", namespace="grid", runtimes=[Runtime("plain", launcher="plain")])
    job = document(changes=script(source=SCORING, args=[str(tmp_path)]), runtime="plain", output=str(tmp_path / "out"))
    names = client.submit_grid(job, {"env.F1": [0.25, 0.75]})
    assert client.get_job(names[1]).reason == "Queued"
    assert client.submit_grid(job, {"env.F1": [0.25, 0.75]}) == names
    client.wait_for_job_status(names[1], polling_interval=0.1)
    best = client.compare(selector="finetune.dev/grid=job").best
    assert (best.name, best.settings, (tmp_path / "started").read_text()) == (
        names[1],
        {"env.F1": "0.75"},
        "0.25 0.75 ",
    )
    client.delete_job(names[0])
    client.submit_grid(job, {"env.F1": [0.25]})
    assert client.wait_for_job_status(names[0], polling_interval=0.1).result.metrics == {"f1": 0.25}
    assert (tmp_path / "started").read_text() == "0.25 0.75 "
    assert client.compare(tmp_path / "out", f"{tmp_path}/./out/{names[1]}").runs[1].settings == {"env.F1": "0.25"}
    with pytest.raises(Unusable, match="exists already"):
        client.submit(client.get_job(names[1]).resource, overrides={"nodes": 2})
    with pytest.raises(Unusable, match="grid gives a list for each path"):
        client.submit_grid(job, {"env.F1": "0.5"})


@pytest.mark.integration
def test_an_interrupted_grid_of_six_trains_no_finished_job_twice(tmp_path, small):
    recipe = recipe_for(tmp_path, small, distinct_reviews(160), data={"evalFraction": 0.25}, globalBatchSize=8)
    job = job_file(tmp_path, recipe, output=str(tmp_path / "runs"))
    command = [*FINETUNE, "run", job, "--grid", f"{RATE}=1e-7,3e-3,1e-8", "--grid", f"{EPOCHS}=0.1,8", "--json"]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        assert any("Job 4 of 6" in line for line in first.stderr)
        assert any("step 1/" in line for line in first.stderr)
        first.send_signal(signal.SIGINT)
        first.communicate()
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/model/model.safetensors")}
    assert (first.returncode, len(finished)) == (130, 3)

    again = subprocess.run(command, capture_output=True, text=True, check=True)
    logs = again.stderr.split("Job ")[1:]
    assert ["Nothing is trained" in log for log in logs] == [True] * 3 + [False] * 3
    assert ("Resuming from step" in logs[3], all("tokenised already" in log for log in logs[4:])) == (True, True)
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    compared = json.loads(finetune("compare", tmp_path / "runs", "--json", "--plot", tmp_path / "curves.png").stdout)
    best = compared["runs"][0]
    assert (compared["best"], best["settings"]) == (json.loads(again.stdout)["best"], {RATE: 3e-3, EPOCHS: 8})
    assert best["metrics"]["accuracy"] > max(0.9, *(run["metrics"]["accuracy"] for run in compared["runs"][1:]))
    assert (len(compared["runs"]), (tmp_path / "curves.png").read_bytes()[1:4]) == (6, b"PNG")
