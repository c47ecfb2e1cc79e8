"""Builds the variables that the operator gives a node."""

import json

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.messages import Assignment
from finetune_api.names import ASSIGNMENT_VARIABLE, MASTER_PORT, SCRIPT_VARIABLE_PREFIX
from finetune_api.runtime import Launcher
from finetune_api.script import Script
from finetune_operator.pods.naming import pod_name, service_name

# Linux ends a variable at 128 KiB, and a character takes up to four bytes.
_PART_CHARACTERS = 30_000


def as_literal(text: str) -> str:
    """Keeps the kubelet from expanding `$(NAME)` and `$$` in a user's text."""
    return text.replace("$", "$$")


def node_environment(
    job: FineTuneJob, *, attempt: int, node: int, processes: int, accelerator: str | None, launcher: Launcher
) -> list[JsonObject]:
    master = f"{pod_name(job, attempt, 0)}.{service_name(job)}"
    script_parts = _in_parts(job.spec.script) if job.spec.script and launcher != "none" else []
    assignment = Assignment(
        recipe=job.spec.recipe.as_written() if job.spec.recipe else None,
        script_parts=len(script_parts) or None,
        launcher=None if launcher == "torchrun" else launcher,
        tracking=job.spec.tracking.as_written() if job.spec.tracking else None,
        accelerator=accelerator,
        job_uid=job.metadata.uid,
        run_id=job.spec.run_id,
        if_output_exists=job.spec.if_output_exists,
        startup_deadline_seconds=job.spec.startup_deadline_seconds,
        stall_timeout_seconds=job.spec.stall_timeout_seconds,
    )
    variables = {
        "WORLD_SIZE": job.spec.nodes * processes,
        "RANK": node * processes,
        "LOCAL_RANK": 0,
        "MASTER_ADDR": master,
        "MASTER_PORT": MASTER_PORT,
        "PET_NNODES": job.spec.nodes,
        "PET_NPROC_PER_NODE": processes,
        "PET_NODE_RANK": node,
        "PET_MASTER_ADDR": master,
        "PET_MASTER_PORT": MASTER_PORT,
        "FINETUNE_JOB": job.metadata.name,
        "FINETUNE_ATTEMPT": attempt,
        "FINETUNE_OUTPUT": job.spec.output or "",
        ASSIGNMENT_VARIABLE: assignment.model_dump_json(exclude_none=True),
        **{f"{SCRIPT_VARIABLE_PREFIX}{index}": part for index, part in enumerate(script_parts)},
    }
    return [{"name": name, "value": as_literal(str(value))} for name, value in variables.items()]


def _in_parts(script: Script) -> list[str]:
    text = json.dumps(script.as_written(), ensure_ascii=False)
    return [text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS)]
