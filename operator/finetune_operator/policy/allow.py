"""Limits on what a job may ask for.

The operator creates pods with its own rights, so without these a job could take over a node.
"""

from typing import Annotated

from pydantic import Field

from finetune_api.base import JsonObject, Model
from finetune_operator.policy.demands import Demand
from finetune_operator.policy.grants import beyond_runtime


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
    max_nodes: Annotated[int, Field(ge=1, le=4096)] = 4096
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
