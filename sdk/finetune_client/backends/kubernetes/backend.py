"""The client's jobs on a cluster."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from finetune_api import FineTuneJob, names
from finetune_api.base import JsonObject
from finetune_client.backends.base import LogFeed
from finetune_client.backends.kubernetes import logs, pvc_copy
from finetune_client.backends.kubernetes.api import Api, find_access, no_job
from finetune_client.errors import ClusterError, Unusable
from finetune_client.types import Job, LogLine, Runtime

_GROUP = f"/apis/{names.API_VERSION}"
_NAME = re.compile("[a-z0-9][-.a-z0-9]*")
# The rest of a job's metadata is the server's to write.
_OWN_METADATA = {"name", "labels", "annotations", "owner_references", "finalizers"}


class ClusterBackend:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        configuration, default_namespace = find_access(kubeconfig, context)
        self.namespace = namespace or default_namespace
        if not _NAME.fullmatch(self.namespace):
            raise Unusable(f"{self.namespace!r} cannot be the name of a namespace.")
        self._api = Api(configuration)
        self._jobs = f"{_GROUP}/namespaces/{self.namespace}/{names.JOB_PLURAL}"
        self._pods = f"/api/v1/namespaces/{self.namespace}/pods"

    def runtimes(self) -> list[Runtime]:
        return list(map(Runtime.of, self._api.call("GET", f"{_GROUP}/{names.RUNTIME_PLURAL}")["items"]))

    def node_path(self, job: FineTuneJob, text: str) -> str:
        return text

    def create(self, job: FineTuneJob) -> None:
        if "namespace" in job.metadata.model_fields_set and job.metadata.namespace != self.namespace:
            raise Unusable(f"The job names the namespace {job.metadata.namespace}, but {self.namespace} is chosen.")
        metadata = job.metadata.model_dump(include=_OWN_METADATA, exclude_unset=True, exclude_none=True)
        body = {"apiVersion": job.api_version, "kind": job.kind, "metadata": metadata, "spec": job.spec.as_written()}
        # Otherwise the CRD of an earlier release would drop in silence the fields that it does not know.
        self._api.call("POST", self._jobs, body, fieldValidation="Strict")

    def jobs(self, *, all_namespaces: bool = False) -> list[Job]:
        path = f"{_GROUP}/{names.JOB_PLURAL}" if all_namespaces else self._jobs
        return list(map(Job.of, self._api.call("GET", path)["items"]))

    def job(self, name: str) -> Job:
        return Job.of(self._api.call("GET", self._path(name)))

    def set_suspended(self, name: str, suspended: bool) -> None:
        self._api.call("PATCH", self._path(name), {"spec": {"suspend": suspended or None}})

    def set_run_id(self, name: str, run_id: str) -> None:
        self._api.call("PATCH", self._path(name), {"spec": {"runId": run_id}})

    def delete(self, name: str) -> None:
        self._api.call("DELETE", self._path(name))

    def read_log(self, job: Job, node: int | None) -> Iterator[LogLine]:
        return logs.read(self._api, self._pods, job, node)

    def follow_log(self, job: Job, node: int | None) -> LogFeed:
        return logs.Follower(self._api, self._pods, job, node)

    def copy_folder(self, job: Job, folder: str, destination: Path) -> None:
        manifest = pvc_copy.reader_pod(job, folder, self._cpu_runtime())
        pvc_copy.copy_folder(self._api, self._pods, job, manifest, folder, destination)

    def _cpu_runtime(self) -> JsonObject | None:
        """Not every user may list the runtimes."""
        with contextlib.suppress(ClusterError):
            specs = (item["spec"] for item in self._api.call("GET", f"{_GROUP}/{names.RUNTIME_PLURAL}")["items"])
            return next((spec for spec in specs if spec.get("default") and not spec.get("accelerator")), None)
        return None

    def _path(self, name: str) -> str:
        """An empty name would stand for all jobs."""
        if not _NAME.fullmatch(name):
            raise no_job(repr(name), self.namespace)
        return f"{self._jobs}/{name}"
