"""Settles, from a job and its runtime, what the pods of an attempt are."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from finetune_api import FineTuneRuntime
from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.job import JobSpec
from finetune_api.kubectl_yaml import MAX_DEPTH
from finetune_api.names import GROUP
from finetune_api.pod_template import PodTemplate
from finetune_api.quantity import parse_quantity
from finetune_api.runtime import Launcher, RuntimeSpec
from finetune_api.status import RecordedRuntime
from finetune_operator.planner.grants import HOW_TO_KEEP_A_GRANT
from finetune_operator.planner.merge import has_key, key_of
from finetune_operator.planner.policy import Policy, refused_demands
from finetune_operator.planner.reasons import INVALID_SPEC, NOT_ALLOWED, RUNTIME_UNUSABLE, Blocked
from finetune_operator.planner.runtimes import choose_runtime
from finetune_operator.planner.template import job_template, runtime_template, trainer_of
from finetune_operator.planner.volumes import outlives_pod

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
}


@dataclass(frozen=True)
class ResolvedPodSpec:
    runtime: RecordedRuntime
    template: JsonObject
    accelerator: str | None
    device_count: int
    processes: int
    launcher: Launcher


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
    _check_launcher(spec, runtime.name, runtime_spec.launcher)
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


def _check_launcher(spec: JobSpec, runtime: str, launcher: Launcher) -> None:
    if spec.script is None:
        unmet = [] if launcher == "torchrun" else ["recipe"]
    else:
        asked = [f"script.{field}" for field in ("source", "files", "packages") if getattr(spec.script, field)]
        unmet = [*asked, *(["tracking"] if spec.tracking else [])] if launcher == "none" else []
    if unmet:
        raise Blocked(
            RUNTIME_UNUSABLE,
            f"The runtime {runtime} has the launcher {launcher}, which does not support spec.{unmet[0]}. "
            "Name another in spec.runtime.",
        )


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
