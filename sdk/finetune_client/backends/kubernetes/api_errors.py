"""Turns an API server's refusal into one line that says what to do."""

import contextlib
import json

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_client.errors import ClientError, ClusterError, JobNotFound, Unreachable, Unusable


class Absent(ClusterError):
    """A pod or its log is not there."""


def explain(server: str, path: str, code: int, body: bytes) -> ClientError:
    status = _status(body)
    said = " ".join(str(status.get("message", f"HTTP {code}")).split()).rstrip(".")
    details = status.get("details") or {}
    is_ours = f"/{names.GROUP}/" in path
    namespace = path.partition("/namespaces/")[2].partition("/")[0]
    match code:
        case 401:
            return ClusterError(f"{server} does not accept your credentials, which may have expired. Log in again.")
        case 403 if is_ours and not namespace:
            return ClusterError(
                f"{said}. Runtimes are in no namespace, so ask an administrator to add your group to the chart's "
                "runtimeReaders. Jobs run without this right."
            )
        case 403 if "cannot " in said:
            role = f"the role edit in the namespace {namespace}"
            return ClusterError(f"{said}. Ask an administrator for {role}, or choose another with -n.")
        case 404 if details.get("kind") == "namespaces":
            return ClusterError(f"There is no namespace {namespace}. Create it, or choose another with -n.")
        case 404 if is_ours and details.get("name"):
            return no_job(details["name"], namespace)
        case 404 if is_ours:
            return ClusterError(
                f"{server} has no FineTuneJob CRD. Install the Helm chart, or choose another --context."
            )
        case 400 | 404 if not is_ours and "/pods/" in path:
            return Absent(f"{said}.")
        case 409 if status.get("reason") == "AlreadyExists":
            return Unusable(f"The job {details.get('name')} exists already. Delete it, or choose another name.")
        case 400 | 413 | 422 if is_ours:
            return Unusable(f"The cluster rejects the job: {said}.")
    if code in (410, 429) or code >= 500:
        return Unreachable(f"{server} cannot answer now: {said}.")
    return ClusterError(f"The cluster refuses: {said}.")


def no_job(name: str, namespace: str) -> JobNotFound:
    return JobNotFound(f"There is no job {name} in the namespace {namespace}. `finetune list` shows those that are.")


def _status(body: bytes) -> JsonObject:
    """A proxy in between can answer with anything."""
    with contextlib.suppress(ValueError):
        if isinstance(status := json.loads(body), dict):
            return status
    return {}
