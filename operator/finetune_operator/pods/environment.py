"""A node's environment variables: the rendezvous, and the assignment from which its launcher knows what to do."""

import hashlib
import itertools
import json
import re

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.job import Script
from finetune_api.messages import NEEDS_NEW_LAUNCHER, Assignment, Rendezvous
from finetune_api.names import ASSIGNMENT_VARIABLE, MASTER_PORT, SCRIPT_VARIABLE_PREFIX, TOKEN_VARIABLE
from finetune_operator.pods.naming import pod_name, service_name
from finetune_operator.pods.template import ResolvedPodSpec, as_literal, trainer_of

# Linux ends a variable at 128 KiB, and a character takes up to four bytes.
_PART_CHARACTERS = 30_000
_PROVENANCE_CHARACTERS = 8_000
# Labels and annotations by which a tool claims an object, or in which it keeps its own state.
_OF_A_TOOL = re.compile(
    r"app\.kubernetes\.io/(instance|managed-by)$|kubernetes\.io/change-cause$"
    r"|([^/]*\.)?(argoproj\.io|fluxcd\.io|helm\.sh|x-k8s\.io|volcano\.sh"
    r"|finetune\.dev|k14s\.io|cattle\.io|kopf\.zalando\.org|(kubectl|applyset|config)\.(kubernetes|k8s)\.io)/"
)


def node_environment(
    job: FineTuneJob, pod_spec: ResolvedPodSpec, attempt: int, node: int, *, is_standby: bool
) -> list[JsonObject]:
    launcher = pod_spec.launcher
    master = f"{pod_name(job, attempt, 0)}.{service_name(job)}"
    rendezvous = Rendezvous(node=node, nodes=job.spec.nodes, master=master, port=MASTER_PORT)
    script_parts = _in_parts(job.spec.script) if job.spec.script and launcher != "none" else []
    assignment = Assignment(
        version=NEEDS_NEW_LAUNCHER if is_standby or launcher in ("mpi", "mlx") else None,
        is_standby=is_standby or None,
        recipe=job.spec.recipe.as_written() if job.spec.recipe else None,
        script_parts=len(script_parts) or None,
        launcher=None if launcher == "torchrun" else launcher,
        tracking=job.spec.tracking.as_written() if job.spec.tracking else None,
        accelerator=pod_spec.accelerator,
        job_uid=job.metadata.uid,
        run_id=job.spec.run_id,
        if_output_exists=job.spec.if_output_exists,
        startup_deadline_seconds=job.spec.startup_deadline_seconds,
        stall_timeout_seconds=job.spec.stall_timeout_seconds,
        env_digest=_env_digest(job) if job.spec.script and job.spec.env else None,
        env_names=[one.name for one in job.spec.env or [] if job.spec.script and one.value is not None] or None,
        run=job.run,
        micro_batch_limit=job.status.micro_batch_limit if job.status else None,
        pod=pod_name(job, attempt, node),
        unfinished_outputs=job.unfinished_outputs or None,
        completed_before=(job.status and job.status.completed_before) or None,
        provenance=_provenance(job, pod_spec) if node == 0 or job.spec.is_elastic else None,
    )
    variables = {
        **rendezvous.variables(attempt, pod_spec.processes),
        "FINETUNE_JOB": job.metadata.name,
        "FINETUNE_RUN": job.run,
        "FINETUNE_OUTPUT": job.output or "",
        ASSIGNMENT_VARIABLE: assignment.model_dump_json(exclude_none=True),
        **({TOKEN_VARIABLE: ""} if job.spec.restarts_in_place else {}),
        **{f"{SCRIPT_VARIABLE_PREFIX}{index}": part for index, part in enumerate(script_parts)},
    }
    return [{"name": name, "value": as_literal(value)} for name, value in variables.items()]


def set_token(pod: JsonObject, token: str) -> None:
    """The planner leaves the token empty, since it has no randomness."""
    for variable in trainer_of(pod)["env"]:
        if variable["name"] == TOKEN_VARIABLE:
            variable["value"] = token


def token_of(container: JsonObject) -> str | None:
    return next((one.get("value") for one in container.get("env", []) if one["name"] == TOKEN_VARIABLE), None) or None


def _provenance(job: FineTuneJob, pod_spec: ResolvedPodSpec) -> JsonObject:
    """Annotations can be longer than a variable may be, so the longest are left out."""

    def fitted(metadata: dict[str, str]) -> dict[str, str]:
        items = sorted(written_by_people(metadata).items(), key=lambda item: len(item[1]))
        sizes = itertools.accumulate(len(key) + len(value) + 6 for key, value in items)
        return dict(sorted(item for item, size in zip(items, sizes, strict=True) if size <= _PROVENANCE_CHARACTERS))

    image = trainer_of(pod_spec.template)["image"]
    return {"image": image, "labels": fitted(job.metadata.labels), "annotations": fitted(job.metadata.annotations)}


def _env_digest(job: FineTuneJob) -> str:
    variables = {variable.name: variable.as_written() for variable in job.spec.env or []}
    return hashlib.sha256(json.dumps(variables, sort_keys=True).encode()).hexdigest()[:16]


def _in_parts(script: Script) -> list[str]:
    text = json.dumps(script.as_written(), ensure_ascii=False)
    return [text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS)]


def written_by_people(metadata: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in metadata.items() if not _OF_A_TOOL.match(key)}
