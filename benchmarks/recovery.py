"""Deletes a pod of a training job, and times each part of the way to the next step.

The peer is Kubernetes' Job controller, which replaces the pod of an Indexed Job on the same cluster. It cannot
resume a training run, so only the controllers' shares are compared. Run this with `make bench-recovery`.
"""

import json
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import yaml

from finetune_api.base import JsonObject
from hack.cluster.programs import run

ROUNDS = 5
DEMO = Path(__file__).parents[1] / "examples/demo"


class Pods:
    """Notes when this process first saw each thing happen to a pod."""

    def __init__(self) -> None:
        self._times: dict[tuple[str, str], float] = {}
        self._watch = subprocess.Popen(
            ["kubectl", "get", "--raw=/api/v1/namespaces/default/pods?watch=1"], stdout=subprocess.PIPE
        )
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        for line in self._watch.stdout or ():
            pod = json.loads(line)["object"]
            states = [state for entry in pod["status"].get("containerStatuses", []) for state in entry["state"]]
            for what in ("created", *states, *["deleted"] * ("deletionTimestamp" in pod["metadata"])):
                self._times.setdefault((pod["metadata"]["name"], what), time.time())

    def await_all(self, what: str, count: int, is_wanted: Callable[[str], object]) -> dict[str, float]:
        deadline = time.monotonic() + 300
        while len(found := {n: t for (n, w), t in list(self._times.items()) if w == what and is_wanted(n)}) < count:
            if time.monotonic() > deadline:
                sys.exit(f"Pods were not {what} in time:\n{run('kubectl', 'get', 'pods,ftj', '-o', 'wide')}")
            time.sleep(0.05)
        return found


def logged_at(pod: str, *patterns: str) -> list[float]:
    with subprocess.Popen(
        ["kubectl", "logs", "--follow", "--timestamps", pod], stdout=subprocess.PIPE, text=True
    ) as log:
        lines = (next(line for line in log.stdout or () if re.search(pattern, line)) for pattern in patterns)
        times = [datetime.fromisoformat(line.split()[0]).timestamp() for line in lines]
        log.terminate()
    return times


def recover(pods: Pods, attempt: int) -> dict[str, float]:
    old, new = (re.compile(f"-a{number}-n").search for number in (attempt, attempt + 1))
    first, second = sorted(pods.await_all("running", 2, old))
    logged_at(first, r"step \d+/")
    run("kubectl", "delete", "pod", second, "--wait=false")
    deleted, peer_deleted = sorted(pods.await_all("deleted", 2, old).values())
    ended = max(pods.await_all("terminated", 2, old).values())
    created = max(pods.await_all("created", 2, new).values())
    running = pods.await_all("running", 2, new)
    joined, stepped = logged_at(min(running), "tokenised already", r"step \d+/")
    return {
        "operator: tell the other pod to stop": peer_deleted - deleted,
        "save a checkpoint and stop": ended - peer_deleted,
        "operator: create the new pods": created - ended,
        "schedule and start them": max(running.values()) - created,
        "import torch and join": joined - max(running.values()),
        "load, resume and take a step": stepped - joined,
        "the operator's share": peer_deleted - deleted + created - ended,
        "in all": stepped - deleted,
    }


def replace_by_job_controller(pods: Pods, name: str) -> float:
    """A new Job each time, since the controller's back-off doubles with every lost pod."""
    # It has to be killed: a pod that ends with 0 has done its index, and is not replaced.
    image = run("kubectl", "get", "pod/files", "-o", "jsonpath={.spec.containers[0].image}")
    container = {"name": "main", "image": image, "command": ["sleep", "infinity"]}
    template = {"spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}}
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "podReplacementPolicy": "Failed"}
    apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec | {"template": template}})
    old = pods.await_all("running", 2, lambda pod: pod.startswith(name))
    run("kubectl", "delete", "pod", max(old), "--wait=false")
    (ended,) = pods.await_all("terminated", 1, old.__contains__).values()
    (created,) = pods.await_all("created", 1, lambda pod: pod.startswith(name) and pod not in old).values()
    run("kubectl", "delete", "job", name)
    return created - ended


def apply(document: JsonObject) -> None:
    run("kubectl", "apply", "-f", "-", send=json.dumps(document))


def start_training(model: str) -> None:
    run(
        "helm",
        "install",
        "finetune-operator",
        "helm/finetune-operator",
        "--namespace=finetune-system",
        "--create-namespace",
        "--wait",
    )
    run("kubectl", "apply", "-f", DEMO / "volume.yaml")
    run("kubectl", "wait", "--for=condition=Ready", "pod/files", "--timeout=2m")
    tickets = run(sys.executable, DEMO / "make_data.py")
    run("kubectl", "exec", "-i", "files", "--", "tee", "/data/tickets.jsonl", send=tickets)
    run("kubectl", "cp", model, "files:/data/model")
    job = yaml.safe_load((DEMO / "job.yaml").read_text())
    job["spec"]["recipe"] |= {"model": "/data/model", "training": {"epochs": 1000}}
    apply(job)


def main() -> None:
    pods = Pods()
    start_training(sys.argv[1])
    rounds = [recover(pods, attempt) for attempt in range(1, ROUNDS + 1)]
    run("kubectl", "delete", "ftj", "demo", "--cascade=foreground")
    parts = {part: [seconds[part] for seconds in rounds] for part in rounds[0]}
    parts["the Job controller's share"] = peer = [replace_by_job_controller(pods, f"peer{n}") for n in range(ROUNDS)]
    for part, seconds in parts.items():
        print(f"{part:38}{statistics.median(seconds):6.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")
    ratio = statistics.median(parts["the operator's share"]) / statistics.median(peer)
    print(f"The operator takes {ratio:.2f} times as long as the Job controller.")


if __name__ == "__main__":
    main()
