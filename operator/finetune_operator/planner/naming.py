"""The names of a job's Service and pods."""

import functools
import hashlib
from collections.abc import Iterable

from finetune_api import FineTuneJob
from finetune_operator.planner.observation import Pod

# Leaves room, in a host name's 63 characters, for the digest, the attempt and the node.
_STEM_LENGTH = 40


def service_name(job: FineTuneJob) -> str:
    return _service_name(job.metadata.name, job.metadata.uid)


@functools.lru_cache(maxsize=64)  # a pass asks for it once for each pod
def _service_name(name: str, uid: str) -> str:
    """The digest keeps apart long names that begin alike, and a job from its deleted namesake."""
    stem = name.replace(".", "-")
    if not stem[0].isalpha():
        stem = f"j{stem}"
    digest = hashlib.sha256(f"{name}/{uid}".encode()).hexdigest()[:6]
    return f"{stem[:_STEM_LENGTH].rstrip('-')}-{digest}"


def group_name(job: FineTuneJob, attempt: int) -> str:
    """Of an attempt's pods as a whole: its Workload in Kueue, and its PodGroup."""
    return f"{service_name(job)}-a{attempt}"


def pod_name(job: FineTuneJob, attempt: int, node: int) -> str:
    return f"{group_name(job, attempt)}-n{node}"


def with_their_own_names(job: FineTuneJob, pods: Iterable[Pod]) -> list[Pod]:
    """A copy of a pod has its labels and its owner, but cannot have its name."""
    return [pod for pod in pods if pod.attempt > 0 and pod.name == pod_name(job, pod.attempt, pod.node)]


def node_name(node: int) -> str:
    return f"node-{node}"
