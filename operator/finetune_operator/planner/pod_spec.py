"""Chooses a job's runtime, merges the two, and checks that pods can be made from the result."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from typing import Any

from finetune_api import FineTuneRuntime
from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.job import JobSpec
from finetune_api.kubectl_yaml import MAX_DEPTH
from finetune_api.names import GROUP, TRAINER_CONTAINER
from finetune_api.pod_template import PodTemplate, Quantity, parse_quantity
from finetune_api.runtime import Launcher, RuntimeSpec
from finetune_api.status import JobStatus, RecordedRuntime
from finetune_operator.planner.reasons import INVALID_SPEC, NOT_ALLOWED, RUNTIME_UNUSABLE, Blocked
from finetune_operator.pods.scheduling import KUEUE_QUEUE_LABEL
from finetune_operator.pods.template import (
    ResolvedPodSpec,
    has_key,
    job_template,
    key_of,
    mount_of,
    outlives_pod,
    runtime_template,
    trainer_of,
)
from finetune_operator.policy.allow import HOW_TO_KEEP_A_GRANT, Policy, refused_demands

# Every pod carries most of the spec, and the operator reads each of them whenever it changes.
MAX_MEBIBYTES_ON_ALL_NODES = 32
_LISTED_DEMANDS = 6
_NEEDS_NO_NEW_PODS = {
    "backoff_limit",
    "run_id",
    "suspend",
    "active_deadline_seconds",
    "startup_deadline_seconds",
    "pod_retention_seconds",
    "ttl_seconds_after_finished",
    "discard_output",
    "if_output_exists",
    "network_policy",
}
# Known by name too, so that a GPU with no runtime is an error and not a job on the CPU.
_ACCELERATOR = re.compile(r"^gpu\b|[/.-](v?gpu|tpu|mig-|neuron|gaudi)|^nvidia\.com/(?!.*(nic|rdma|hostdev))")
# Beside one of these, a name such as nvidia.com/gpumem only says more about it.
_WHOLE_DEVICE = re.compile(r"(^|/)(v?gpu|tpu|neuron|gaudi)$|/mig-")
_BUNDLED_IMAGE = re.compile(r"(.*/)?finetune-trainer-(cpu|cuda\d*|deepspeed|mpi|mlx)([:@].*)?")


def spec_digest(spec: JobSpec) -> str:
    """Covers what the user wrote and not the pods made of it, so that an upgrade restarts nothing."""
    written = spec.model_dump(mode="json", exclude_defaults=True, exclude=_NEEDS_NO_NEW_PODS)
    return hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()[:12]


def resolve_pod_spec(
    spec: JobSpec,
    runtimes: Sequence[FineTuneRuntime],
    recorded: RecordedRuntime | None,
    policy: Policy | None,
) -> ResolvedPodSpec:
    """Raises Blocked if there can be no pods. There is no policy where nodes are the user's processes."""
    _check_size(spec)
    runtime = choose_runtime(spec, runtimes, recorded)
    runtime_spec = RuntimeSpec.model_validate(runtime.spec)
    _check_list_keys(runtime_spec.pod_template, RUNTIME_UNUSABLE, f"In the runtime {runtime.name}, podTemplate")
    _check_list_keys(spec.pod_template, INVALID_SPEC, "podTemplate")
    template = job_template(spec, runtime_spec)
    _check_operator_fields(template)
    if not runtime.pinned:  # a run that has started is left alone
        _check_containers(template, spec, runtime_spec)
    _check_launcher(spec, runtime.name, runtime_spec.launcher)
    _check_min_nodes(spec, runtime.name, runtime_spec, template)
    if policy:
        _check_nodes(spec.nodes, policy)
        _check_policy(template, runtime_template(runtime_spec), policy)
        _check_is_kept("spec.output", spec.output, "the model", template)
        if spec.recipe:
            _check_is_kept("spec.recipe.data.cacheDir", spec.recipe.data.cache_dir, "the cache", template)

    limits = trainer_of(template).get("resources", {}).get("limits", {})
    accelerator = runtime_spec.accelerator
    devices = math.ceil(parse_quantity(limits.get(accelerator or "cpu", 0)))
    automatic = devices if accelerator else 1
    processes = automatic if spec.processes_per_node == "auto" else spec.processes_per_node
    if accelerator and not devices:
        raise Blocked(INVALID_SPEC, f"spec.resources.limits needs {accelerator} for the runtime {runtime.name}.")
    if accelerator and processes > devices:
        raise Blocked(INVALID_SPEC, f"spec.processesPerNode is {processes}, but a node has {devices} of {accelerator}.")
    return ResolvedPodSpec(runtime, template, accelerator, devices or processes, processes, runtime_spec.launcher)


def check_new_run(spec: JobSpec, status: JobStatus, pod_spec: ResolvedPodSpec) -> None:
    """A run that has already started with this spec is left alone, since these checks would cost it its work."""
    if status.start_time is not None and status.attempts[-1].spec_digest == spec_digest(spec):
        return
    if spec.lacks_output:
        raise Blocked(
            INVALID_SPEC,
            "spec.output is not set, so the trained model would be lost with its pod. Set it to a folder on a volume "
            "or to a bucket URL, and change runId with it. To train only for the scores, set spec.discardOutput: true.",
        )
    trainer = trainer_of(pod_spec.template)
    if spec.recipe and _BUNDLED_IMAGE.fullmatch(trainer["image"]):  # any other image may hold the files
        data, model = spec.recipe.data, spec.recipe.model
        fields = {
            "train": "trainFiles" if data.train_files else "train",
            "eval": "evalFiles" if data.eval_files else "eval",
        }
        paths = [(f"data.{fields.get(use, use)}", path) for use, own in data.locations.items() for path in own]
        for field, path in [*paths, ("model", model if model.startswith("/") else "")]:
            if path and "://" not in path and not _touches_a_mount(path, trainer):
                raise Blocked(
                    INVALID_SPEC,
                    f"spec.recipe.{field} {path} is not under the mountPath of a volume, and the image does not hold "
                    "it. Change the path or spec.volumes, and runId with them.",
                )


def _touches_a_mount(path: str, trainer: JsonObject) -> bool:
    """A folder or a glob can also lie above the mounts, and span several."""
    start = re.split(r"[*?\[]", path)[0]
    above = start if start != path else path.rstrip("/") + "/"
    return bool(mount_of(path, trainer)) or any(
        str(one.get("mountPath")).startswith(above) for one in trainer["volumeMounts"]
    )


def _check_size(spec: JobSpec) -> None:
    written = spec.as_written()
    if _depth(written) > MAX_DEPTH:
        raise Blocked(INVALID_SPEC, f"The spec is nested more than {MAX_DEPTH} levels deep, which no pod is.")
    size = len(json.dumps(written, ensure_ascii=False).encode(errors="replace"))
    if size * spec.nodes > MAX_MEBIBYTES_ON_ALL_NODES * 2**20:
        raise Blocked(
            INVALID_SPEC,
            f"The spec has {size:,} bytes, and its copies on {spec.nodes} nodes may have {MAX_MEBIBYTES_ON_ALL_NODES} "
            "MiB together. Put code and long values in an image or on a volume.",
        )


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _check_list_keys(template: PodTemplate | None, reason: str, place: str) -> None:
    """One item without its key would make merging drop the whole list, and all that lies below it."""
    pod = template.as_written().get("spec", {}) if template else {}
    lists = [("", "volumes", pod)] + [
        (f"{kind}[{index}].", field, container)
        for kind in ("containers", "initContainers")
        for index, container in enumerate(pod.get(kind, []))
        for field in ("volumeMounts", "ports")
    ]
    for path, field, parent in lists:
        for index, item in enumerate(parent.get(field, [])):
            if not has_key(item, key_of(field)):
                raise Blocked(reason, f"{place}.spec.{path}{field}[{index}] needs a {key_of(field)}.")


def _check_operator_fields(template: JsonObject) -> None:
    for field in ("command", "args"):
        if field in trainer_of(template):
            raise Blocked(INVALID_SPEC, f"podTemplate cannot set the trainer's {field}: use spec.script.")
    for label in template["metadata"].get("labels", {}):
        if label.startswith(f"{GROUP}/"):
            raise Blocked(INVALID_SPEC, f"podTemplate cannot set the label {label}: the operator does.")


def _check_containers(template: JsonObject, spec: JobSpec, runtime: RuntimeSpec) -> None:
    """Kubeflow calls the main container `pytorch` or `node`. Under such a name it would run beside the trainer."""
    runtimes_own = {container["name"] for container in runtime_template(runtime)["spec"]["containers"]}
    for container in template["spec"]["containers"][1:]:
        amounts = [item for kind in container.get("resources", {}).values() for item in kind.items()]
        devices = [name for name, amount in amounts if _WHOLE_DEVICE.search(name) and parse_quantity(amount)]
        problem = "has no image" if "image" not in container else None
        if (
            devices
            and container["name"] not in runtimes_own
            and not _requested_accelerator(spec, {runtime.accelerator})
        ):
            problem = f"has the job's only {devices[0]}"
        if problem:
            raise Blocked(
                INVALID_SPEC,
                f"In podTemplate, the container {container['name']} {problem}. It would run beside the training, "
                f"whose container is called {TRAINER_CONTAINER}. If you mean that one, give it this name.",
            )


def _check_launcher(spec: JobSpec, runtime: str, launcher: Launcher) -> None:
    if spec.script is None:
        unmet = [] if launcher == "torchrun" else ["recipe"]
    else:
        needs_launcher = {
            **{f"script.{field}": getattr(spec.script, field) for field in ("source", "files", "project", "packages")},
            "tracking": spec.tracking,
            "minNodes": spec.min_nodes,
            "restartStrategy: InPlace": spec.restarts_in_place,
        }
        unmet = [field for field, is_set in needs_launcher.items() if is_set] if launcher == "none" else []
    if unmet:
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"The runtime {runtime} has the launcher {launcher}, which does not support spec.{unmet[0]}. "
            "Name another in spec.runtime.",
        )


def _check_min_nodes(spec: JobSpec, name: str, runtime: RuntimeSpec, template: JsonObject) -> None:
    """`spec.queue` is refused by the API server."""
    if spec.min_nodes and runtime.gang_scheduling:
        why = f"the runtime {name} has the gang scheduler {runtime.gang_scheduling}, which places all nodes or none"
        raise Blocked(INVALID_SPEC, f"spec.minNodes cannot be set, since {why}. Remove it, or name another runtime.")
    if spec.min_nodes and KUEUE_QUEUE_LABEL in template["metadata"].get("labels", {}):
        why = f"the pods have the label {KUEUE_QUEUE_LABEL}, and a queue admits all nodes or none"
        raise Blocked(INVALID_SPEC, f"spec.minNodes cannot be set, since {why}. Remove one of the two.")


def _check_nodes(nodes: int, policy: Policy) -> None:
    if nodes > policy.max_nodes:
        raise Blocked(
            NOT_ALLOWED,
            f"The job asks for {nodes} nodes, and may have {policy.max_nodes} (allow.maxNodes). "
            "Lower spec.nodes, or ask the platform team to raise the limit.",
        )


def _check_policy(template: JsonObject, granted: JsonObject, policy: Policy) -> None:
    if refused := refused_demands(template, granted, policy):
        listed = "; ".join(map(str, refused[:_LISTED_DEMANDS]))
        others = f"; and {len(refused) - _LISTED_DEMANDS} more" if refused[_LISTED_DEMANDS:] else ""
        why = f" {HOW_TO_KEEP_A_GRANT}" if any(demand.is_forfeited for demand in refused) else ""
        raise Blocked(
            NOT_ALLOWED,
            f"The job may not ask for {listed}{others}.{why} Remove that, or ask the platform "
            "team to set it in a runtime or to allow it in the chart's values.",
        )


def _check_is_kept(field: str, path: str | None, content: str, template: JsonObject) -> None:
    if path and not is_bucket_url(path) and not outlives_pod(path, template["spec"], trainer_of(template)):
        raise Blocked(
            INVALID_SPEC,
            f"{field} {path} is not under the mountPath of a volume, so {content} would be lost with "
            "its pod. Change the path or the volumes, and runId with them.",
        )


def choose_runtime(
    spec: JobSpec, runtimes: Sequence[FineTuneRuntime], recorded: RecordedRuntime | None
) -> RecordedRuntime:
    offered = {runtime.spec.accelerator for runtime in runtimes}
    if recorded:
        offered.add(recorded.spec.get("accelerator"))
    accelerator = _requested_accelerator(spec, offered)
    request = f"{spec.runtime or 'the default runtime'} for {accelerator or 'cpu'}"
    if recorded and recorded.pinned and recorded.request == request:
        return recorded
    runtime = _named(spec.runtime, runtimes) if spec.runtime else _default(accelerator, runtimes)
    if accelerator and runtime.spec.accelerator != accelerator:
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"The job asks for {accelerator}, but the runtime {runtime.metadata.name} trains on "
            f"{runtime.spec.accelerator or 'the CPU'}. Name another in spec.runtime, or leave it out.",
        )
    return RecordedRuntime(name=runtime.metadata.name, request=request, spec=runtime.spec.as_written())


def _requested_accelerator(spec: JobSpec, offered: set[str | None]) -> str | None:
    pod = spec.pod_template and spec.pod_template.spec
    containers = (pod and pod.containers) or []
    amounts: dict[str, Quantity] = {}
    for resources in [*(c.resources for c in containers if c.name == TRAINER_CONTAINER), spec.resources]:
        if resources:
            amounts |= (resources.requests or {}) | (resources.limits or {})
    wanted = sorted(
        name
        for name, amount in amounts.items()
        if (name in offered or _ACCELERATOR.search(name)) and parse_quantity(amount) > 0
    )
    wanted = [name for name in wanted if name in offered or _WHOLE_DEVICE.search(name)] or wanted
    if len(wanted) > 1:
        raise Blocked(RUNTIME_UNUSABLE, f"The job asks for {' and '.join(wanted)}, but it can use one kind.")
    return wanted[0] if wanted else None


def _named(name: str, runtimes: Sequence[FineTuneRuntime]) -> FineTuneRuntime:
    by_name = {runtime.metadata.name: runtime for runtime in runtimes}
    if name not in by_name:
        known = ", ".join(sorted(by_name)) or "none"
        raise Blocked(RUNTIME_UNUSABLE, f"spec.runtime: there is no FineTuneRuntime {name} (known: {known}).")
    return by_name[name]


def _default(accelerator: str | None, runtimes: Sequence[FineTuneRuntime]) -> FineTuneRuntime:
    defaults = [r for r in runtimes if r.spec.default and r.spec.accelerator == accelerator]
    device = accelerator or "the CPU"
    if not defaults:
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"No FineTuneRuntime is the default for {device}. Add one, or name one in spec.runtime.",
        )
    if len(defaults) > 1:
        listed = " and ".join(sorted(runtime.metadata.name for runtime in defaults))
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"The runtimes {listed} are each the default for {device}. Name one in spec.runtime.",
        )
    return defaults[0]
