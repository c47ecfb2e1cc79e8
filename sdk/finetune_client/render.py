"""The objects that the operator would create for a job."""

from collections.abc import Callable

from finetune_api.base import JsonObject
from finetune_client.errors import Unusable
from finetune_client.job_file import JobFile
from finetune_operator.planning import Blocked, Policy, build_pod, build_pod_group, build_service, resolve_pod_spec


def render(file: JobFile, warn: Callable[[str], None]) -> list[JsonObject]:
    job = file.job
    try:
        blueprint = resolve_pod_spec(job.spec, file.runtimes, None, None)
    except Blocked as blocked:
        raise Unusable(f"{file.name}: {blocked.message}") from None
    try:
        resolve_pod_spec(job.spec, file.runtimes, None, Policy())
    except Blocked as blocked:
        warn(f"An operator with the chart's default values would refuse this. {blocked.message}")
    group = build_pod_group(job, blueprint, 1)
    pods = [build_pod(job, blueprint, 1, node) for node in range(job.spec.nodes)]
    return [build_service(job), *([group] if group else []), *pods]
