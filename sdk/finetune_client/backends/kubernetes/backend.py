"""The client's jobs on a cluster."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from finetune_api import FineTuneJob, names
from finetune_api.job import JobSpec
from finetune_client.backends.base import Inputs, LogFeed
from finetune_client.backends.kubernetes import logs
from finetune_client.backends.kubernetes.api import Api, find_access, no_job
from finetune_client.backends.kubernetes.runtimes import parse_from_cluster, runtimes_for
from finetune_client.backends.kubernetes.submission import Submission
from finetune_client.backends.kubernetes.transfer_pod import Runtimes, reader_pod
from finetune_client.backends.kubernetes.volume_access import VolumeAccess, VolumeFolder
from finetune_client.errors import Unusable
from finetune_client.transfer.folders import Folder
from finetune_client.types import Job, LogLine, Runtime

_GROUP = f"/apis/{names.API_VERSION}"
_NAME = re.compile("[a-z0-9][-.a-z0-9]*")


class ClusterBackend:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        configuration, default_namespace = find_access(kubeconfig, context)
        self.namespace = namespace or default_namespace
        if not _NAME.fullmatch(self.namespace):
            raise Unusable(f"{self.namespace!r} cannot be the name of a namespace.")
        self.folders: dict[str, Path] = {}
        self._api = Api(configuration)
        self._jobs = f"{_GROUP}/namespaces/{self.namespace}/{names.JOB_PLURAL}"
        self._pods = f"/api/v1/namespaces/{self.namespace}/pods"

    def runtimes(self) -> list[Runtime]:
        return list(map(Runtime.of, self._api.call("GET", f"{_GROUP}/{names.RUNTIME_PLURAL}")["items"]))

    def node_path(self, job: FineTuneJob, text: str, folders: Mapping[str, Path]) -> str:
        return text

    def create(self, jobs: Sequence[FineTuneJob], inputs: Inputs) -> None:
        Submission(self._api, self.namespace, self._jobs, self.jobs).create(jobs, inputs)

    def jobs(self, *, all_namespaces: bool = False, selector: str = "") -> list[Job]:
        path = f"{_GROUP}/{names.JOB_PLURAL}" if all_namespaces else self._jobs
        return list(map(Job.of, self._api.call("GET", path, labelSelector=selector)["items"]))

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

    def reader(self) -> "_VolumeReader":
        return _VolumeReader(self._api, self.namespace, self._jobs)

    def _path(self, name: str) -> str:
        """An empty name would stand for all jobs."""
        if not _NAME.fullmatch(name):
            raise no_job(repr(name), self.namespace)
        return f"{self._jobs}/{name}"


class _VolumeReader:
    """Jobs that have the same volume, as those of a grid do, are read through one pod."""

    def __init__(self, api: Api, namespace: str, jobs_path: str) -> None:
        self._api, self._namespace, self._jobs_path = api, namespace, jobs_path
        self._access: VolumeAccess | None = None
        self._runtimes: dict[str, Runtimes] = {}

    def folder(self, job: Job, path: str) -> Folder:
        spec, recorded = parse_from_cluster(JobSpec, job.resource["spec"]), job.stored_status.runtime
        if (key := str(recorded)) not in self._runtimes or not recorded:
            self._runtimes[key] = runtimes_for(self._api, self._jobs_path, spec, recorded.spec if recorded else None)
        pod = reader_pod(job, spec, path, self._runtimes[key])
        if not (self._access and self._access.manifest["spec"] == pod.manifest["spec"]):
            self.close()
            self._access = VolumeAccess(self._api, self._namespace, pod)
        return VolumeFolder(self._access, path.rstrip("/"))

    def close(self) -> None:
        if self._access:
            self._access.close()
