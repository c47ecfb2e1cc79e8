"""Builds the Service, the NetworkPolicy, the PodGroups and the pods of a job, with each node's environment."""

import hashlib
import json

from pydantic import Field

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject, Model
from finetune_api.job import Script
from finetune_api.messages import Assignment
from finetune_api.names import ASSIGNMENT_VARIABLE, MASTER_PORT, SCRIPT_VARIABLE_PREFIX
from finetune_api.runtime import Launcher
from finetune_operator.pods import scheduling
from finetune_operator.pods.naming import group_name, pod_name, service_name
from finetune_operator.pods.template import ResolvedPodSpec, as_literal, merge, trainer_of

_LAUNCHER = ["python", "-m", "finetune_trainer.launcher"]
_DEAD_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_DEAD_NODE_SECONDS = 10
# Linux ends a variable at 128 KiB, and a character takes up to four bytes.
_PART_CHARACTERS = 30_000


class JobNetworkPolicy(Model):
    enabled: bool = True
    """For jobs that do not say."""
    progress_from: list[JsonObject] = Field(default_factory=list)
    """The operator and the scrapers, as the peers of a NetworkPolicy."""


def build_network_policy(job: FineTuneJob, settings: JobNetworkPolicy) -> JsonObject:
    """Ranks connect on ports that the system chooses, so all are open between them."""
    own = {"matchLabels": {names.JOB_UID_LABEL: job.metadata.uid}}
    progress = {"from": settings.progress_from, "ports": [{"port": names.PROGRESS_PORT, "protocol": "TCP"}]}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": _metadata(job, service_name(job)),
        "spec": {
            "podSelector": own,
            "policyTypes": ["Ingress"],
            # A rule with no peers would admit everyone.
            "ingress": [{"from": [{"podSelector": own}]}, *([progress] if settings.progress_from else [])],
        },
    }


def build_service(job: FineTuneJob) -> JsonObject:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(job, service_name(job)),
        "spec": {
            "clusterIP": "None",
            # Nodes must find each other before any of them is ready.
            "publishNotReadyAddresses": True,
            "selector": {names.JOB_UID_LABEL: job.metadata.uid},
            "ports": [{"name": "rendezvous", "port": names.MASTER_PORT}],
        },
    }


def build_pod_group(job: FineTuneJob, pod_spec: ResolvedPodSpec, attempt: int) -> JsonObject | None:
    kind = scheduling.gang_scheduler_of(pod_spec)
    if kind is None:
        return None
    return {
        "apiVersion": scheduling.DIALECTS[kind].api_version,
        "kind": "PodGroup",
        "metadata": merge(_metadata(job, group_name(job, attempt)), {"labels": {names.ATTEMPT_LABEL: str(attempt)}}),
        "spec": scheduling.group_spec(job, pod_spec),
    }


def build_pod(job: FineTuneJob, pod_spec: ResolvedPodSpec, attempt: int, node: int) -> JsonObject:
    name = pod_name(job, attempt, node)
    trainer = {
        "name": names.TRAINER_CONTAINER,
        **_start(job.spec.script, pod_spec),
        "env": node_environment(
            job,
            attempt=attempt,
            node=node,
            processes=pod_spec.processes,
            accelerator=pod_spec.accelerator,
            launcher=pod_spec.launcher,
        ),
        "ports": [
            {"name": "rendezvous", "containerPort": names.MASTER_PORT},
            # A PodMonitor scrapes the port of this name, and without our launcher nothing listens there.
            *([{"name": "progress", "containerPort": names.PROGRESS_PORT}] if pod_spec.launcher != "none" else []),
        ],
        # If the launcher cannot even start, the end of the log is the only explanation.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return merge(
        # A layer is copied, while a base is shared by all the pods.
        {"apiVersion": "v1", "kind": "Pod", "metadata": _metadata(job, name), "spec": pod_spec.template["spec"]},
        {"metadata": pod_spec.template["metadata"]},
        _secret_copies(pod_spec) if pod_spec.launcher != "none" else {},
        scheduling.kueue_layer(job, pod_spec.template, attempt),
        scheduling.gang_layer(job, pod_spec, attempt),
        {
            "metadata": {
                "labels": {names.ATTEMPT_LABEL: str(attempt), names.NODE_LABEL: str(node)},
                "annotations": {"kubectl.kubernetes.io/default-container": names.TRAINER_CONTAINER},
            },
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": job.spec.termination_grace_period_seconds,
                "tolerations": _tolerations(pod_spec.template["spec"].get("tolerations", [])),
                "hostname": name,
                "subdomain": service_name(job),
                "containers": [trainer],
            },
        },
    )


def _start(script: Script | None, pod_spec: ResolvedPodSpec) -> JsonObject:
    if script is None or pod_spec.launcher != "none":
        return {"command": _LAUNCHER}
    argv = [*(script.command or []), *(script.args or [])]
    return {"command": list(map(as_literal, argv)), "workingDir": script.working_dir}


def _secret_copies(pod_spec: ResolvedPodSpec) -> JsonObject:
    """Tells the launcher which values to hide. The operator may not read Secrets, and so does not know their keys."""
    trainer, prefix = trainer_of(pod_spec.template), names.SECRET_VARIABLE_PREFIX
    sources = trainer.get("envFrom", [])
    copies = [{**source, "prefix": f"{prefix}{n}_"} for n, source in enumerate(sources) if "secretRef" in source]
    variables = [
        {**variable, "name": prefix + variable["name"]}
        for variable in trainer.get("env", [])
        if "secretKeyRef" in variable.get("valueFrom", {})
    ]
    volumes = {volume["name"] for volume in pod_spec.template["spec"]["volumes"] if _holds_a_secret(volume)}
    if mounts := [mount["mountPath"] for mount in trainer["volumeMounts"] if mount.get("name") in volumes]:
        variables.append({"name": names.MOUNTED_SECRETS_VARIABLE, "value": as_literal(json.dumps(mounts))})
    changes = {"name": names.TRAINER_CONTAINER, "env": variables, "envFrom": [*sources, *copies] or None}
    return {"spec": {"containers": [changes]}}


def _holds_a_secret(volume: JsonObject) -> bool:
    match volume:
        case {"projected": {"sources": list(sources)}}:
            return any(isinstance(source, dict) and "secret" in source for source in sources)
    return "secret" in volume


def _tolerations(given: list[JsonObject]) -> list[JsonObject]:
    """Kubernetes would leave a pod on a dead node for five minutes, or with a toleration of everything for ever.

    These come first, because the first toleration that matches a taint counts.
    """
    named = [toleration.get("key") for toleration in given if toleration.get("effect") != "NoSchedule"]
    ours: list[JsonObject] = [
        {"key": taint, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _DEAD_NODE_SECONDS}
        for taint in _DEAD_NODE_TAINTS
        if taint not in named
    ]
    return ours + given


def _metadata(job: FineTuneJob, name: str) -> JsonObject:
    owner = {
        "apiVersion": job.api_version,
        "kind": job.kind,
        "name": job.metadata.name,
        "uid": job.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {
        "name": name,
        **job.metadata.model_dump(include={"namespace"}, exclude_unset=True),
        "labels": {names.JOB_LABEL: job.metadata.name, names.JOB_UID_LABEL: job.metadata.uid},
        "ownerReferences": [owner],
    }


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
        env_digest=_env_digest(job) if job.spec.script and job.spec.env else None,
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


def _env_digest(job: FineTuneJob) -> str:
    variables = {variable.name: variable.as_written() for variable in job.spec.env or []}
    return hashlib.sha256(json.dumps(variables, sort_keys=True).encode()).hexdigest()[:16]


def _in_parts(script: Script) -> list[str]:
    text = json.dumps(script.as_written(), ensure_ascii=False)
    return [text[start : start + _PART_CHARACTERS] for start in range(0, len(text), _PART_CHARACTERS)]
