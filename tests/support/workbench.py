"""A namespace on a cluster with nodes, whose claim `data` holds the tiny model."""

import json
from pathlib import Path

import yaml

from jobs import DATA_VOLUME, ROOT, document
from kube import Namespace
from waiting import eventually

MODEL = "/data/model"
JOB_SECONDS = 300
_OF_JOBS = "--selector=finetune.dev/job"


class Workbench(Namespace):
    def __init__(self, name, model):
        super().__init__(name)
        claim, pod = yaml.safe_load_all((ROOT / "examples/demo/volume.yaml").read_text())
        pod["spec"]["containers"][0]["image"] = self.get("ftr", "torch-cpu")["spec"]["image"]
        self.apply(claim)
        self.apply(pod)
        self.kubectl("wait", "--for=condition=Ready", "pod/files", f"--timeout={JOB_SECONDS}s")
        self.run("mkdir", MODEL)
        for file in Path(model).iterdir():
            self.kubectl("cp", file.resolve(), f"files:{MODEL}/{file.name}")

    def run(self, *command, **options):
        """Runs a command in the trainer image, with the claim at /data."""
        return self.kubectl("exec", "-i", "files", "--", *command, **options).stdout

    def job(self, rows, task="text-classification", data=None, training=None, name="job", **spec):
        """Puts the rows on the claim, and returns a job that trains on them."""
        self.run("mkdir", "-p", "/data/test")
        self.run("tee", "/data/test/train.jsonl", send="".join(json.dumps(row) + "\n" for row in rows))
        data = {"train": "/data/test/train.jsonl"} | (data or {})
        recipe = {"task": task, "model": MODEL, "data": data, "training": training or {}}
        usual = {"volumes": [DATA_VOLUME], "output": "/data/test/out", "resources": {"limits": {"cpu": 1}}}
        return document(name, recipe=recipe, **usual | spec)

    def status(self, job="job"):
        return self.get("ftj", job).get("status", {})

    def await_end(self, job="job", seconds=JOB_SECONDS):
        return eventually(lambda: "completionTime" in (status := self.status(job)) and status, seconds)

    def await_training(self, attempt):
        """Returns the status once the attempt has taken a step of its own."""

        def training():
            status = self.status()
            progress, latest = status.get("progress", {}), status.get("attempts", [{}])[-1].get("number", 0)
            assert latest <= attempt, status
            assert "completionTime" not in status, status
            return latest == attempt and progress.get("step", 0) > progress.get("resumedFromStep", 0) and status

        return eventually(training, JOB_SECONDS)

    def nodes(self):
        """The pods of the latest attempt, by node. The list of nodes in the status is debounced."""
        attempt = self.status()["attempts"][-1]
        suffixes = attempt.get("pods") or [f"a{attempt['number']}-n{node}" for node in range(attempt["nodes"])]
        pods = self.get("pods", f"{_OF_JOBS}=job")["items"]
        return [pod for suffix in suffixes for pod in pods if pod["metadata"]["name"].endswith(f"-{suffix}")]

    def await_attempt_end(self, number):
        def ended():
            return next((a for a in self.status()["attempts"] if a["number"] == number and "endTime" in a), None)

        return eventually(ended, JOB_SECONDS)

    def await_described(self, *phrases):
        def described():
            text = " ".join(self.kubectl("describe", "ftj", "job").stdout.partition("Status:")[2].split())
            return all(phrase in text for phrase in phrases)

        eventually(described, JOB_SECONDS)

    def log(self, pod):
        return self.kubectl("logs", pod["metadata"]["name"], "--container=trainer").stdout

    def report(self):
        logs = self.kubectl("logs", _OF_JOBS, "--prefix", "--tail=40", check=False)
        return self.kubectl("describe", "ftj").stdout + logs.stdout

    def clear(self):
        self.kubectl("delete", "ftj", "--all")
        eventually(lambda: not self.get("pods,services", _OF_JOBS)["items"], JOB_SECONDS)
        self.run("rm", "-rf", "/data/test")
