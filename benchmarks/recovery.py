"""Times the way from a fault to the next training step, beside the previous release. Run `make bench-recovery`.

Both releases run the demo's job on one cluster, each with its own operator and trainer. The clock starts just before
the fault, and stops at the kubelet's timestamp of the first step that node 0 logs after it has resumed.
"""

import contextlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import psutil
import yaml

from finetune_api.base import JsonObject
from hack.cluster.programs import run

ROUNDS = 5
ROOT = Path(__file__).parents[1]
DEMO = ROOT / "examples/demo"
PREVIOUS = ROOT / ".work/images/previous"  # hack/build-images.sh unpacks it, and builds its operator's image
_OF_JOB = "--selector=finetune.dev/job=demo"
# Asking takes CPU time from the recovery.
_PAUSE_SECONDS = 2


def get(*what: str) -> JsonObject:
    found: JsonObject = json.loads(run("kubectl", "get", *what, "--output=json"))
    return found


def await_training(after: int) -> JsonObject:
    """Returns the status once an attempt later than `after` has taken steps on both nodes."""
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        status: JsonObject = get("ftj", "demo").get("status", {})
        progress, latest = status.get("progress", {}), status.get("attempts", [{}])[-1]
        is_new = latest.get("number", 0) > after and "endTime" not in latest and latest["nodes"] == 2
        if is_new and progress.get("step", 0) > progress.get("resumedFromStep", 0) and "setbacks" not in status:
            return status
    sys.exit(f"The job does not train:\n{run('kubectl', 'describe', 'ftj')}")


def kill_rank(pod: str) -> None:
    """In both releases a rank leads a session of its own."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_rank = "finetune_trainer.worker" in process.cmdline() and "-u" in process.cmdline()
            if is_rank and os.getsid(process.pid) == process.pid and process.environ().get("HOSTNAME") == pod:
                process.kill()


def delete_pod(pod: str) -> None:
    run("kubectl", "delete", "pod", pod, "--wait=false")


def first_step_after(began: float) -> float:
    times = []
    for line in run("kubectl", "logs", _OF_JOB, "--timestamps", "--tail=-1").splitlines():
        if found := re.search(r"rank 0: (Resuming from|step \d+/)", line):
            times.append((datetime.fromisoformat(line.split()[0]).timestamp(), found[1]))
    resumed = min(at for at, what in times if at > began and what == "Resuming from")
    return min(at for at, what in times if at > resumed and what != "Resuming from")


def measure(fault: Callable[[str], None], spec: JsonObject) -> list[float]:
    """Each fault strikes node 1."""
    job = yaml.safe_load((DEMO / "job.yaml").read_text())
    job["spec"] |= spec | {"backoffLimit": ROUNDS}
    job["spec"]["recipe"] |= {"model": "/data/model", "training": {"epochs": 1000}}
    run("kubectl", "apply", "-f", "-", send=json.dumps(job))
    status, seconds = await_training(0), []
    for _ in range(ROUNDS):
        (pod,) = (pod["metadata"]["name"] for pod in get("pods", f"{_OF_JOB},finetune.dev/node=1")["items"])
        began = time.time()
        fault(pod)
        status = await_training(status["attempts"][-1]["number"])
        seconds.append(first_step_after(began) - began)
    run("kubectl", "delete", "ftj", "demo", "--cascade=foreground")
    run("kubectl", "exec", "files", "--", "rm", "-rf", job["spec"]["output"])
    return seconds


def install(chart: Path, *values: str) -> None:
    settings = (f"--set={value}" for value in ("progressIntervalSeconds=1", *values))
    options = "--install", "--namespace=finetune-system", "--create-namespace", "--wait"
    run("helm", "upgrade", "finetune-operator", chart, *options, *settings)


def fill_volume(model: str) -> None:
    run("kubectl", "apply", "-f", DEMO / "volume.yaml")
    run("kubectl", "wait", "--for=condition=Ready", "pod/files", "--timeout=2m")
    tickets = run(sys.executable, DEMO / "make_data.py")
    run("kubectl", "exec", "-i", "files", "--", "tee", "/data/tickets.jsonl", send=tickets)
    run("kubectl", "cp", model, "files:/data/model")
    for folder in ("crds", "trainer-image"):
        run("kubectl", "cp", PREVIOUS / folder, f"files:/data/{folder}")
        run("kubectl", "exec", "files", "--", "python", "-m", "compileall", "-q", f"/data/{folder}")


def main() -> None:
    fill_volume(sys.argv[1])
    image = get("pod", "files")["spec"]["containers"][0]["image"]
    install(PREVIOUS / "helm/finetune-operator", f"runtimes.torch-cpu.image={image}")
    old_trainer = {"env": [{"name": "PYTHONPATH", "value": "/data/crds:/data/trainer-image"}]}
    killed, deleted = measure(kill_rank, old_trainer), measure(delete_pod, old_trainer)
    install(ROOT / "helm/finetune-operator")
    for fault, now, before in (
        ("a rank is killed", measure(kill_rank, {}), killed),
        ("a pod is deleted, with minNodes", measure(delete_pod, {"minNodes": 1}), deleted),
        ("a pod is deleted, and replaced", measure(delete_pod, {}), deleted),
    ):
        ours, theirs = (f"{statistics.median(s):5.2f} s ({min(s):.2f} to {max(s):.2f})" for s in (now, before))
        print(f"{fault:34}{ours}   0.3.0: {theirs}   share {statistics.median(now) / statistics.median(before):.2f}")


if __name__ == "__main__":
    main()
