"""Plays the kubelet's part, on a control plane that has none."""

from finetune_api.messages import Fault, Outcome
from jobs import DATA_VOLUME, document
from waiting import eventually

RUNNING = {"running": {}}


def ended(code, outcome):
    return {"terminated": {"exitCode": code, "message": outcome.encode()}}


def failed(reason):
    return ended(1, Outcome(fault=Fault(reason=reason, message="it broke.", time=0)))


def start(space, name="job", **spec):
    """These pods have no launcher that could restart in place."""
    spec = {"restartStrategy": "Recreate"} | spec
    space.apply(document(name, nodes=2, volumes=[DATA_VOLUME], output="/data/out", **spec))
    pods = space.await_pods(2)
    for pod in pods:
        space.bind(pod)
        space.set_trainer(pod, RUNNING)
    space.await_reason("Training", name)
    return pods


def release(space, attempt):
    """Does for deleted pods what their kubelet would."""
    eventually(lambda: all("deletionTimestamp" in pod["metadata"] for pod in space.pods(attempt)))
    space.kubectl("delete", "pods", "-l", f"finetune.dev/attempt={attempt}", "--force", "--grace-period=0")
