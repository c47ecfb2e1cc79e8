"""Builds the Service, the NetworkPolicy, the PodGroups and the pods of a job."""

import json

from pydantic import Field

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject, Model
from finetune_api.job import Project, Script
from finetune_operator.pods import scheduling
from finetune_operator.pods.environment import node_environment, written_by_people
from finetune_operator.pods.naming import group_name, pod_name, service_name
from finetune_operator.pods.template import ResolvedPodSpec, as_literal, merge, trainer_of

_LAUNCHER = ["python", "-m", "finetune_trainer.launcher"]
_DEAD_NODE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_DEAD_NODE_SECONDS = 10
# With none, a pod is the first to be evicted, and Autopilot gives it 1 GiB of disk.
_DEFAULT_REQUESTS = {"memory": "256Mi", "ephemeral-storage": "4Gi"}
DEFAULT_REQUESTS_ANNOTATION = f"{names.GROUP}/default-requests"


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


def build_pod(
    job: FineTuneJob, pod_spec: ResolvedPodSpec, attempt: int, node: int, group: int | None = None
) -> JsonObject:
    """`group` is the earlier attempt whose pods this one joins."""
    name, group = pod_name(job, attempt, node), group or attempt
    trainer = {
        "name": names.TRAINER_CONTAINER,
        **_start(job.spec.script, pod_spec),
        "ports": [
            {"name": "rendezvous", "containerPort": names.MASTER_PORT},
            # A PodMonitor scrapes the port of this name, and without our launcher nothing listens there.
            *([{"name": "progress", "containerPort": names.PROGRESS_PORT}] if pod_spec.launcher != "none" else []),
        ],
        # If the launcher cannot even start, the end of the log is the only explanation.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    variables = node_environment(job, pod_spec, attempt, node, is_standby=job.spec.is_elastic or group < attempt)
    pod = merge(
        # A layer is copied, while a base is shared by all the pods.
        {"apiVersion": "v1", "kind": "Pod", "metadata": _default_metadata(job), "spec": pod_spec.template["spec"]},
        {"metadata": pod_spec.template["metadata"]},
        {"metadata": _metadata(job, name)},
        _default_requests(job, pod_spec),
        _project_layer(job.spec.script.project) if job.spec.script and job.spec.script.project else {},
        _secret_copies(pod_spec) if pod_spec.launcher != "none" else {},
        scheduling.kueue_layer(job, pod_spec.template, group),
        scheduling.gang_layer(job, pod_spec, group),
        {
            "metadata": {
                "labels": {
                    names.ATTEMPT_LABEL: str(attempt),
                    names.NODE_LABEL: str(node),
                    names.ELASTIC_LABEL: "true" if job.spec.is_elastic else None,
                },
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
    # Ours come first, since the kubelet expands `$(NAME)` only from earlier variables.
    ours = {variable["name"] for variable in variables}
    trainer_of(pod)["env"] = variables + [one for one in trainer_of(pod).get("env", []) if one["name"] not in ours]
    return pod


def _default_metadata(job: FineTuneJob) -> JsonObject:
    """A pod template can override each of these."""
    # Istio passes the ports on which the ranks connect without mTLS, so under STRICT they could not.
    labels = {"sidecar.istio.io/inject": "false"} if job.spec.nodes > 1 else {}
    return {
        "labels": labels | written_by_people(job.metadata.labels),
        "annotations": {"karpenter.sh/do-not-disrupt": "true"},
    }


def _default_requests(job: FineTuneJob, pod_spec: ResolvedPodSpec) -> JsonObject:
    """A queued job gets none, since Kueue admits no resource that its queue does not cover."""
    given = {name for amounts in trainer_of(pod_spec.template).get("resources", {}).values() for name in amounts}
    requests = {name: amount for name, amount in _DEFAULT_REQUESTS.items() if name not in given}
    if not requests or scheduling.queue_of(job, pod_spec.template) or (job.status and job.status.is_queued_by_default):
        return {}
    return {
        "metadata": {"annotations": {DEFAULT_REQUESTS_ANNOTATION: ",".join(requests)}},
        "spec": {"containers": [{"name": names.TRAINER_CONTAINER, "resources": {"requests": requests}}]},
    }


def _project_layer(project: Project) -> JsonObject:
    """The kubelet reads the ConfigMaps, so the operator needs no right to."""
    sources = [{"configMap": {"name": name}} for name in project.part_names]
    mount = {"name": "finetune-project", "mountPath": names.PROJECT_MOUNT, "readOnly": True}
    return {
        "spec": {
            "volumes": [{"name": mount["name"], "projected": {"sources": sources}}],
            "containers": [{"name": names.TRAINER_CONTAINER, "volumeMounts": [mount]}],
        }
    }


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
