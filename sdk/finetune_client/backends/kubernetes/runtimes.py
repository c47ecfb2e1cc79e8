"""Finds the runtime that a job would get, for the image and the user of a transfer's pod."""

import contextlib
import time

from finetune_api import FineTuneRuntime, names
from finetune_api.base import JsonObject
from finetune_api.job import JobSpec
from finetune_api.runtime import RuntimeSpec
from finetune_api.validation import InvalidResource, M, parse
from finetune_client.backends.kubernetes.api import Api, Forbidden
from finetune_client.backends.kubernetes.transfer_pod import Runtimes, needs_cpu_runtime
from finetune_client.errors import ClientError, ClusterError, Unusable
from finetune_operator.planning import Blocked, choose_runtime

_ANSWER_SECONDS = 60
_ANY_WORK = {"script": {"command": ["true"]}}


def parse_from_cluster(model: type[M], document: JsonObject) -> M:
    try:
        return parse(model, document)
    except InvalidResource as error:
        raise Unusable(f"The cluster has a later release, so upgrade this package: {error}") from None


def runtimes_for(api: Api, jobs: str, spec: JobSpec, recorded: JsonObject | None = None) -> Runtimes:
    """`jobs` is the path of the namespace's jobs, and `recorded` the runtime in the status of one that exists."""
    own = parse_from_cluster(RuntimeSpec, recorded or _chosen(api, jobs, spec))
    if needs_cpu_runtime(own):
        with contextlib.suppress(ClientError):  # the job's own image may do
            return Runtimes(own, parse_from_cluster(RuntimeSpec, _chosen(api, jobs, parse(JobSpec, _ANY_WORK))))
    return Runtimes(own)


def _chosen(api: Api, jobs: str, spec: JobSpec) -> JsonObject:
    try:
        listed = api.call("GET", f"/apis/{names.API_VERSION}/{names.RUNTIME_PLURAL}")["items"]
        return choose_runtime(spec, [parse_from_cluster(FineTuneRuntime, item) for item in listed], None).spec
    except Blocked as blocked:
        raise Unusable(blocked.message) from None
    except Forbidden:
        return _chosen_by_operator(api, jobs, spec)


def _chosen_by_operator(api: Api, jobs: str, spec: JobSpec) -> JsonObject:
    """A namespace's editor may not list the runtimes, but reads one in the status of a suspended job."""
    deciding = spec.model_dump(include={"runtime", "resources", "pod_template"}, exclude_unset=True, exclude_none=True)
    probe = {"metadata": {"generateName": "runtime-lookup-"}, "spec": deciding | _ANY_WORK | {"suspend": True}}
    created = api.call("POST", jobs, {"apiVersion": names.API_VERSION, "kind": "FineTuneJob", **probe})
    path, deadline = f"{jobs}/{created['metadata']['name']}", time.monotonic() + _ANSWER_SECONDS
    try:
        while (status := api.call("GET", path).get("status", {})).get("phase") != "Suspended":
            if time.monotonic() > deadline:
                raise ClusterError("The operator does not answer. Ask the platform team whether it is running.")
            time.sleep(0.2)
    finally:
        api.call("DELETE", path)
    if "runtime" not in status:
        raise Unusable("The cluster has no runtime for this job. Check spec.runtime, and the GPU in spec.resources.")
    runtime: JsonObject = status["runtime"]["spec"]
    return runtime
