"""The names of a job's Service and pods."""

import functools
import hashlib

from finetune_api import FineTuneJob

# Leaves room, in a host name's 63 characters, for the digest, the attempt and the node.
_STEM_LENGTH = 40


def service_name(job: FineTuneJob) -> str:
    return name_prefix(job.metadata.name, job.metadata.uid)


@functools.lru_cache(maxsize=64)  # a reconcile asks for it once for each pod
def name_prefix(name: str, uid: str) -> str:
    """The digest keeps apart long names that begin alike, and a job from its deleted namesake."""
    stem = name.replace(".", "-")
    if not stem[0].isalpha():
        stem = f"j{stem}"
    digest = hashlib.sha256(f"{name}/{uid}".encode()).hexdigest()[:6]
    return f"{stem[:_STEM_LENGTH].rstrip('-')}-{digest}"


def group_name(job: FineTuneJob, attempt: int) -> str:
    """The name of the Workload in Kueue, and of the PodGroup, that begin with this attempt."""
    return f"{service_name(job)}-a{attempt}"


def pod_name(job: FineTuneJob, attempt: int, node: int) -> str:
    return f"{service_name(job)}-{pod_suffix(attempt, node)}"


def pod_suffix(attempt: int, node: int) -> str:
    return f"a{attempt}-n{node}"


def node_name(node: int) -> str:
    return f"node-{node}"
