"""Decides which of a pod's demands the chart's values allow, or its runtime grants.

The operator creates pods with its own rights, so without these limits a job could take over a node.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import filterfalse
from typing import Annotated, Any

from pydantic import Field

from finetune_api.base import JsonObject, Model
from finetune_api.job import MAX_NODES
from finetune_api.names import TRAINER_CONTAINER
from finetune_operator.pods.template import trainer_of
from finetune_operator.policy.demands import (
    APPARMOR_ANNOTATION,
    Demand,
    capabilities,
    containers_of,
    demands_of,
    security_demands,
    value_at,
)

# These let one container enter another, or choose whom it talks to.
_STEERS_SIDECARS = ("shareProcessNamespace", "hostAliases", "dnsConfig")
HOW_TO_KEEP_A_GRANT = (
    "A runtime's sidecar keeps its grant only if the job leaves it and its volumes alone, and sets none of "
    f"{', '.join(_STEERS_SIDECARS)}."
)
# Through these, containers can hand each other files and sockets.
_SCRATCH_SOURCES = frozenset({"emptyDir", "ephemeral", "csi"})


class Policy(Model):
    """The chart's `allow` values. In a list, `*` stands for any name."""

    host_paths: bool = False
    """Lets jobs have `hostPath` volumes, and others that the node mounts directly, such as `nfs`."""
    host_namespaces: bool = False
    """Lets jobs have `hostNetwork`, `hostPID`, `hostIPC`, host ports, and probes or hooks with a `host`."""
    privileges: bool = False
    """Lets jobs have privileged containers, sysctls, other security profiles and `system-` priority classes."""
    root: bool = False
    """Lets jobs run as user 0."""
    capabilities: list[str] = Field(default_factory=list)
    """The capabilities that jobs may add, or `*` for any."""
    service_accounts: list[str] = Field(default_factory=list)
    """The service accounts that jobs may name besides `default`, or `*` for any."""
    max_nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] = MAX_NODES
    """The most nodes that one job may ask for."""


def refused_demands(template: JsonObject, granted: JsonObject, policy: Policy) -> list[Demand]:
    """Returns what the template asks for beyond the runtime's own template and the policy."""
    allowed = policy.model_dump()

    def is_allowed(demand: Demand) -> bool:
        value = allowed[demand.permission]
        return ("*" in value or demand.name in value) if isinstance(value, list) else bool(value)

    refused = beyond_runtime(template, granted, is_allowed)
    # The operator itself turns runAsNonRoot off for user 0, and a message should name what the user wrote.
    as_user_0 = {demand.container for demand in refused if demand.detail == "runAsUser"}
    return [demand for demand in refused if not (demand.detail == "runAsNonRoot" and demand.container in as_user_0)]


def beyond_runtime(template: JsonObject, granted: JsonObject, is_allowed: Callable[[Demand], bool]) -> list[Demand]:
    """A runtime's grant is for the pod, for the trainer whatever it runs, and for a sidecar only as it is."""
    untouched = {
        container["name"]
        for container in containers_of(granted)
        if container["name"] != TRAINER_CONTAINER
        and _all_that_steers(container["name"], template, granted)
        == _all_that_steers(container["name"], granted, granted)
    }
    jobs_own = [container for container in containers_of(template) if container["name"] not in untouched]
    offered = set(demands_of(granted))
    given = {demand for demand in offered if demand.container in {None, TRAINER_CONTAINER, *untouched}}
    needed = [demand for demand in demands_of(template) if not is_allowed(demand)]

    widened = list(_drops_undone(trainer_of(template), trainer_of(granted)))
    widened += [demand for container in jobs_own for demand in _inherited(container, template, granted)]
    # What a runtime grants may be safe only within its sandbox. Without a grant, the pod is like any other outside.
    if any(demand in given and not demand.confines and demand.permission != "serviceAccounts" for demand in needed):
        widened += _sandbox_left(template["spec"], granted["spec"])
        widened += [demand for container in jobs_own for demand in _profiles_left(container, template, granted)]
    lacking = [replace(demand, is_forfeited=demand in offered) for demand in needed if demand not in given]
    return lacking + list(filterfalse(is_allowed, widened))


def _all_that_steers(sidecar: str, template: JsonObject, granted: JsonObject) -> list[Any]:
    """The sidecar, its volumes, and in turn the containers that share those."""
    mounts = [(c["name"], mount) for c in containers_of(template) for mount in c.get("volumeMounts", [])]
    found: list[Any] = [template["spec"].get(field) or None for field in _STEERS_SIDECARS]
    names = [sidecar]
    for name in names:
        mounted = [mount["name"] for user, mount in mounts if user == name and "name" in mount]
        volumes = [volume for volume in template["spec"]["volumes"] if volume["name"] in mounted]
        scratch = [volume["name"] for volume in volumes if _SCRATCH_SOURCES & volume.keys()]
        shared = [(user, m) for user, m in mounts if m.get("name") in scratch and not _is_the_jobs_anyway(m, granted)]
        found += [[c for c in containers_of(template) if c["name"] == name], volumes, shared]
        names += sorted({user for user, _ in shared} - {TRAINER_CONTAINER, *names})
    return found


def _is_the_jobs_anyway(mount: JsonObject, granted: JsonObject) -> bool:
    """The runtime gives the trainer all of the volume, and lets it write if this mount does."""
    return any(
        given.get("name") == mount["name"]
        and not (given.get("subPath") or given.get("subPathExpr"))
        and (not given.get("readOnly") or mount.get("readOnly"))
        for given in trainer_of(granted)["volumeMounts"]
    )


def _sandbox_left(pod: JsonObject, granted: JsonObject) -> Iterator[Demand]:
    if (sandbox := granted.get("runtimeClassName")) and pod["runtimeClassName"] != sandbox:
        yield Demand("privileges", f"another runtimeClassName than the runtime's {sandbox}")
    if granted.get("hostUsers") is False and pod["hostUsers"]:
        yield Demand("privileges", "hostUsers: true in place of the runtime's false")


def _drops_undone(trainer: JsonObject, granted: JsonObject) -> Iterator[Demand]:
    dropped, required = capabilities(trainer, "drop"), capabilities(granted, "drop")
    if "ALL" not in [*dropped, *required]:
        for name in (name for name in required if name not in dropped):
            yield Demand("capabilities", f"the capability {name}, which the runtime drops,", TRAINER_CONTAINER, name)


def _inherited(container: JsonObject, template: JsonObject, granted: JsonObject) -> Iterator[Demand]:
    """A runtime may loosen the pod's security context for its sidecars, and take that back on the trainer."""
    pod, own = template["spec"]["securityContext"], container["securityContext"]
    given, trainer = granted["spec"]["securityContext"], trainer_of(granted)["securityContext"]
    if _may_be_root(given) and not _may_be_root(given | trainer) and _may_be_root(pod | own) and not _may_be_root(own):
        yield Demand("root", "the pod's permission to run as root", container["name"])
    taken_back = {
        field: given[field]
        for field in ("seccompProfile", "appArmorProfile", "seLinuxOptions", "windowsOptions")
        if field in given and trainer.get(field, given[field]) != given[field] == pod[field] and not own.get(field)
    }
    yield from security_demands(taken_back, container["name"])


def _may_be_root(context: JsonObject) -> bool:
    return bool(context["runAsUser"] == 0 if "runAsUser" in context else context.get("runAsNonRoot") is False)


def _profiles_left(container: JsonObject, template: JsonObject, granted: JsonObject) -> Iterator[Demand]:
    """A profile of the platform team's may be stricter than the default one."""
    model = next((c for c in containers_of(granted) if c["name"] == container["name"]), {})
    for field in ("seccompProfile", "appArmorProfile"):
        required = _profile(field, model, granted)
        if value_at(required, "type") == "Localhost" and _profile(field, container, template) != required:
            what = f"another {field} than the runtime's {required.get('localhostProfile')}"
            yield Demand("privileges", what, container["name"])


def _profile(field: str, container: JsonObject, template: JsonObject) -> Any:
    """The container's field comes before AppArmor's annotation, and that before the pod's field."""
    annotation = (value_at(template, "metadata.annotations") or {}).get(f"{APPARMOR_ANNOTATION}{container.get('name')}")
    annotated = None
    if annotation and field == "appArmorProfile":
        kind, _, name = annotation.partition("/")
        annotated = {"type": "Localhost", "localhostProfile": name} if kind == "localhost" else {"type": annotation}
    own = value_at(container, f"securityContext.{field}")
    return own or annotated or template["spec"]["securityContext"].get(field)
