"""From a folder on a laptop to a model, as a user who may edit a namespace that has a quota. They have no kubectl."""

import csv
import json
import lzma
import os
import shlex
import shutil
import subprocess
import uuid
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from client_functions import files_in
from finetune_client import Client
from hack.cluster.network import CONTROL_PLANE
from jobs import DATA_VOLUME, distinct_reviews, document, script
from kube import restricted_namespace
from package_index import private_index
from tcp_relay import cutting_relay
from training import FINETUNE
from waiting import eventually
from workbench import JOB_SECONDS

pytestmark = pytest.mark.throwaway

TRAIN = """\
import os, time, in_house, torch.distributed as dist
from finetune_trainer import output_folder, report_checkpoint, report_metrics, report_progress, report_result
from finetune_trainer import should_stop
from lib.version import VERSION

dist.init_process_group("gloo")
saved = output_folder() / "checkpoint"
start, seen = saved.read_text().split() if saved.exists() else (0, "")
seen += f"{VERSION}@{start},"
for step in range(int(start) + 1, int(start) + 3 if saved.exists() else 10**6):
    time.sleep(0.1)
    report_progress(step)
    report_metrics({"loss": 1 / step})
    if should_stop():
        if dist.get_rank() == 0:
            saved.write_text(f"{step} {seen}")
        raise SystemExit(report_checkpoint(step))
report_result(value=[seen, in_house.ANSWER, dist.get_world_size(), sorted(set(os.listdir()) - {"__pycache__"})])
"""


class User:
    def __init__(self, space, folder):
        space.kubectl("create", "serviceaccount", "ada")
        space.kubectl("create", "rolebinding", "ada", "--clusterrole=edit", f"--serviceaccount={space.name}:ada")
        self.settings = json.loads(space.kubectl("config", "view", "--minify", "--flatten", "-o", "json").stdout)
        self.settings["users"][0]["user"] = {"token": space.kubectl("create", "token", "ada").stdout}
        self.settings["contexts"][0]["context"]["namespace"] = space.name
        self.space, self.kubeconfig, self.home = space, folder / "kubeconfig", folder / "banking"
        self.programs = folder / "bin"
        for own in (self.home, self.programs):
            own.mkdir()
        (self.programs / "git").symlink_to(shutil.which("git"))

    def invoke(self, line):
        self.kubeconfig.write_text(json.dumps(self.settings))
        environment = os.environ | {"KUBECONFIG": str(self.kubeconfig), "PATH": str(self.programs)}
        command = [*FINETUNE, *shlex.split(line)[1:]]
        return subprocess.run(command, cwd=self.home, env=environment, capture_output=True, text=True, check=False)

    def __call__(self, line):
        done = self.invoke(line)
        assert done.returncode == 0, done.stderr
        return done

    def complaint(self, line):
        done = self.invoke(line)
        assert (done.returncode in (2, 3), done.stdout) == (True, ""), done.stderr
        return done.stderr.splitlines()[-1]

    def write(self, files):
        for name, content in files.items():
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            (self.home / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def names(self, kinds):
        return sorted(item["metadata"]["name"] for item in self.space.get(kinds)["items"])


@pytest.fixture
def ada(_chart, tmp_path):
    space = restricted_namespace(f"finetune-test-{uuid.uuid4().hex[:8]}")
    space.kubectl("create", "quota", "all", "--hard=pods=2,limits.memory=8Gi,limits.cpu=4")
    defaults = {"type": "Container", "default": {"cpu": 1, "memory": "2Gi"}, "defaultRequest": {"cpu": "100m"}}
    space.apply({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "all"}, "spec": {"limits": [defaults]}})
    yield User(space, tmp_path)
    print(space.kubectl("describe", "ftj,pods,pvc").stdout)  # shown if the test failed
    space.kubectl("delete", "namespace", space.name, "--wait=false")


def write_banking77(folder):
    """Without FINETUNE_DATA, files of its shape stand in. Returns the test rows."""
    for split, (start, count) in {"train": (0, 400), "test": (400, 80)}.items():
        if "FINETUNE_DATA" in os.environ:
            content = Path(os.environ["FINETUNE_DATA"], f"banking77/{split}.csv.xz").read_bytes()
            (folder / f"{split}.csv").write_bytes(lzma.decompress(content))
            continue
        with (folder / f"{split}.csv").open("w", newline="") as file:
            rows = [
                (row["text"], ["card_arrival", "age_limit"][row["label"]]) for row in distinct_reviews(count, start)
            ]
            csv.writer(file).writerows([("text", "category"), *rows])
    with (folder / "test.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_from_csv_files_and_a_model_to_a_prediction(ada, tiny):
    rows = write_banking77(ada.home)
    shutil.copytree(tiny, ada.home / "bert")
    advice = ada("finetune init train.csv --model bert -o job.yaml").stderr.splitlines()
    check, submit = (next(line for line in advice if f"finetune {verb}" in line) for verb in ("check", "submit"))
    assert ada(check).stdout.startswith("banking passes the check.")
    assert ada(submit).stdout == "banking\n"
    result = json.loads(ada("finetune wait banking --json").stdout)["status"]["result"]
    ada("finetune download banking")
    answers = ada("finetune predict banking-model --file test.csv").stdout.splitlines()
    right = sum(answer == row["category"] for answer, row in zip(answers, rows, strict=True))
    assert right / len(rows) == pytest.approx(result["metrics"]["accuracy"], abs=1e-3)
    assert right / len(rows) > 1 / len({row["category"] for row in rows})

    ada("finetune download banking --all")
    output = files_in(ada.home / "banking-output")
    assert {name.partition("/")[0] for name in output if name[0] != "."} == {
        *("model", "logs", "predictions.jsonl", "history.jsonl", "history.png", "report.json", "report.html")
    }
    assert "Best: banking, with the highest accuracy" in ada("finetune compare banking --plot curves.png").stdout
    assert ada.names("ftj") == ["banking"]


def test_a_project_loses_a_pod_and_resumes_with_the_same_code(ada, tmp_path):
    files = {"train.py": TRAIN, "lib/version.py": "VERSION = 'first'", "requirements.txt": "in-house==1.0\r\n"}
    ada.write(
        files | {"table.bin": os.urandom(1_500_000), ".env": "A=b", ".gitignore": "*.log", "a.log": "", "data/a": ""}
    )
    with private_index(tmp_path, "me:right-word", CONTROL_PLANE) as address:
        variables = f"PIP_INDEX_URL=http://me:right-word@{address}", f"PIP_TRUSTED_HOST={CONTROL_PLANE}"
        ada.space.kubectl("create", "secret", "generic", "index", *(f"--from-literal={pair}" for pair in variables))
        options = "--volume data=data --create-claims 1Gi --set nodes=2 --set secrets=[index]"
        assert "as keys or .env files: .env" in ada(f"finetune submit --code . {options} -- python train.py").stderr
        client = Client(kubeconfig=ada.kubeconfig)
        eventually(lambda: (progress := client.get_job("banking").progress) and progress.step > 3, JOB_SECONDS)
        ada.write({"lib/version.py": "VERSION = 'second'", "requirements.txt": "absent", "data/a": "changed"})
        again = ada.complaint(f"finetune submit --code . {options} --name other -- python train.py")
        assert "exceeded quota" in again
        ada.space.kubectl("delete", "pod", ada.space.pods(1)[1]["metadata"]["name"], "--wait=false")
        job = client.wait_for_job_status("banking", timeout=JOB_SECONDS)
    seen, *others = json.loads(job.result.value)
    assert (seen, job.restarts) == (f"first@0,first@{job.progress.step - 2},", 1)
    assert others == [42, 2, [".gitignore", "lib", "requirements.txt", "table.bin", "train.py"]]
    assert [row["step"] for row in client.get_history("banking")] == list(range(1, job.progress.step + 1))

    assert len([name for name in ada.names("configmaps") if "project" in name]) == 2
    ada("finetune delete banking")
    eventually(lambda: not [name for name in ada.names("configmaps") if "project" in name], 60)


def test_transfers_survive_a_connection_that_keeps_breaking(ada):
    ada.write({"files/model/weights": (weights := os.urandom(20 * 2**20))})
    copy = "import shutil, finetune_trainer as f; shutil.copytree('/data/model', f.output_folder() / 'model')"
    ada.write(
        {"job.yaml": json.dumps(document(changes=script(source=copy), volumes=[DATA_VOLUME], output="/data/out"))}
    )
    cluster = ada.settings["clusters"][0]["cluster"]
    server = urlsplit(cluster["server"])
    with cutting_relay((server.hostname, server.port), 6 * 2**20) as relay:
        cluster |= {"server": f"https://127.0.0.1:{relay.server_address[1]}", "tls-server-name": server.hostname}
        ada("finetune submit job.yaml --volume data=files --create-claims 1Gi --wait")
        while_uploading = relay.cuts
        ada("finetune download job")
    assert files_in(ada.home / "job-model") == {"weights": weights}
    assert (3 <= while_uploading <= 8, 3 <= relay.cuts - while_uploading <= 8) == (True, True)


def one_mebibyte_at(folder):
    """Each node has a mount namespace of its own. Returns the folder as each one sees it."""
    nodes = [one.parent().pid for one in psutil.process_iter() if one.name() == "kubelet"]
    for pid in nodes:
        subprocess.run(["nsenter", f"-t{pid}", "-m", "mount", "-ttmpfs", "-osize=1m", "tmpfs", folder], check=True)
    return [Path(f"/proc/{pid}/root{folder}") for pid in nodes]


def test_a_refusal_is_one_line_and_leaves_nothing(ada, tmp_path):
    job = document(changes=script(source="pass"), volumes=[DATA_VOLUME], suspend=True)
    ada.write({"job.yaml": json.dumps(job), "files/a": "1"})
    submit = "finetune submit job.yaml --volume data=files"
    assert "There is no claim data in the namespace" in ada.complaint(submit)
    once = "--create-claims 1Gi --access-mode ReadWriteOnce"
    assert "is ReadWriteOnce, but 2 pods would mount it" in ada.complaint(f"{submit} {once} --set nodes=2")
    assert "Recreate it with another --storage-class" in ada.complaint(
        f"{submit} --create-claims 1Gi --storage-class absent"
    )
    eventually(lambda: ada.names("ftj,pvc,pods") == [], 60)

    ada(f"{submit} {once}")
    ada.write({"files/a": "2"})
    assert "has another a, which the job job may read" in ada.complaint(f"{submit} --name second")
    volume = ada.space.get("pv", ada.space.get("pvc", "data")["spec"]["volumeName"])["spec"]["hostPath"]["path"]
    ada.write({"files/large": bytes(2**21), "files/a": "1"})
    views = one_mebibyte_at(volume)
    assert "has 1.0 MiB free, and the upload needs 2.0 MiB" in ada.complaint(f"{submit} --name second")
    assert [path for view in views for path in view.iterdir()] == []

    ada.space.kubectl("delete", "rolebinding", "ada")
    ada.space.kubectl("create", "role", "jobs", "--verb=*", "--resource=finetunejobs,pods,persistentvolumeclaims")
    ada.space.kubectl("create", "rolebinding", "ada", "--role=jobs", f"--serviceaccount={ada.space.name}:ada")
    assert "You may not create pods/exec, which an upload needs" in ada.complaint(f"{submit} --name second")
    eventually(lambda: ada.names("ftj,pods") == ["job"], 60)


def test_a_grid_on_a_dataframe_shares_its_tokenised_data(ada, tiny):
    import pandas

    ada("finetune list")
    shutil.copytree(tiny, ada.home / "bert")
    data = {"train": pandas.DataFrame(distinct_reviews(160)), "evalFraction": 0.25}
    recipe = {"task": "text-classification", "model": "/data/bert", "data": data, "training": {"globalBatchSize": 8}}
    job = document(recipe={}, volumes=[DATA_VOLUME], output="/data/runs")
    job["spec"]["recipe"] = recipe
    client, grid = Client(kubeconfig=ada.kubeconfig), {"recipe.training.learningRate": [1e-8, 1e-3]}
    names = client.submit_grid(job, grid, upload={"data": ada.home}, create_claims="1Gi")
    assert client.submit_grid(job, grid, upload={"data": ada.home}) == names
    for name in names:
        client.wait_for_job_status(name, timeout=JOB_SECONDS)
    assert sorted("tokenised already" in "".join(client.get_job_logs(name)) for name in names) == [False, True]
    table = ada("finetune compare -l finetune.dev/grid=job --plot curves.png").stdout
    assert f"Best: {names[1]}, with the highest accuracy" in table
