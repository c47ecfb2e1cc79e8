"""What chaos does to a job and its cluster. Each function returns once its fault has happened."""

import contextlib
import signal
import time

import psutil

from hack.cluster.programs import killed
from kube import RELEASE, SYSTEM, Namespace, cluster_folder
from waiting import eventually


def _processes(*words):
    """The cluster's process namespace shows its pods, and nothing from outside."""
    return [process for process in psutil.process_iter(["cmdline"]) if set(words) <= set(process.info["cmdline"] or [])]


def _signal_rank(pod, number):
    for process in _processes("-u", "finetune_trainer.worker"):
        with contextlib.suppress(psutil.NoSuchProcess):
            is_rank = "finetune_trainer.worker" in process.parent().cmdline()  # it was forked
            if is_rank and process.environ().get("HOSTNAME") == pod["metadata"]["name"]:
                process.send_signal(number)


def delete_pod(bench, pod):
    bench.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false", "--ignore-not-found")


def delete_pod_without_grace(bench, pod):
    bench.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--grace-period=0", "--ignore-not-found")


def evict_pod(bench, pod):
    bench.evict(pod)


def kill_rank(_, pod):
    _signal_rank(pod, signal.SIGKILL)


def freeze_rank(_, pod):
    _signal_rank(pod, signal.SIGSTOP)


def kill_launcher(_, pod):
    for process in _processes("finetune_trainer.launcher"):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.environ().get("HOSTNAME") == pod["metadata"]["name"]:
                process.kill()


def suspend(bench, _):
    bench.patch("ftj", "job", {"spec": {"suspend": True}})
    bench.await_reason("Suspended")
    bench.patch("ftj", "job", {"spec": {"suspend": False}})


def reboot_node(_, pod):
    with killed(cluster_folder(), pod["spec"]["nodeName"]):
        time.sleep(1)


def stop_node(bench, pod):
    """It stays away until the job has left it."""
    with killed(cluster_folder(), pod["spec"]["nodeName"]):
        eventually(lambda: pod["metadata"]["name"] not in bench.kubectl("get", "pods").stdout, 240)


def kill_operator_and_pod(bench, pod):
    delete_pod(bench, pod)
    leader = Namespace(SYSTEM).get("lease", RELEASE)["spec"]["holderIdentity"].partition("_")[0]
    for process in _processes("finetune_operator"):
        if process.environ().get("HOSTNAME") == leader:
            process.kill()


def kill_api_server_and_pod(bench, pod):
    """The controller manager restarts too. With its watches in backoff, it would mark every node NotReady."""
    delete_pod(bench, pod)
    with killed(cluster_folder(), "kube-controller-manager"):
        with killed(cluster_folder(), "kube-apiserver"):
            time.sleep(3)
        eventually(lambda: bench.kubectl("get", "ftj", check=False).returncode == 0, 120)


# Each ends the attempt: with this reason, and these words in its message.
FAULTS = {
    delete_pod: ("Disrupted", "was deleted"),
    delete_pod_without_grace: ("Disrupted", "was deleted"),
    evict_pod: ("Disrupted", "Eviction API"),
    kill_rank: ("TrainerError", "was killed by SIGKILL"),
    freeze_rank: ("Stalled", "was stopped by a signal"),
    kill_launcher: ("TrainerError", "exited with code 137"),
    suspend: ("Suspended", "was suspended"),
    reboot_node: ("Disrupted", "machine"),
    stop_node: ("Disrupted", "stopped answering"),
    kill_operator_and_pod: ("Disrupted", "was deleted"),
    kill_api_server_and_pod: ("Disrupted", "was deleted"),
}
CHARGED = (kill_rank, freeze_rank, kill_launcher)
# These can strike a pod at any point of a restart.
DURING_A_RESTART = (delete_pod, delete_pod_without_grace, kill_rank, kill_launcher)
