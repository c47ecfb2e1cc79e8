"""Creates jobs with all that they need: claims, files on those, and a project's ConfigMaps.

All that can be refused is tried first, and what a refusal leaves behind is removed. An interruption or an outage leaves
what is done, so that the same command resumes.
"""

import base64
import contextlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.job import JobSpec
from finetune_client.backends.base import Inputs
from finetune_client.backends.kubernetes import claims
from finetune_client.backends.kubernetes.api import Absent, AlreadyExists, Api
from finetune_client.backends.kubernetes.runtimes import runtimes_for
from finetune_client.backends.kubernetes.transfer_pod import owner_reference, writer_pod
from finetune_client.backends.kubernetes.upload import Upload, upload
from finetune_client.backends.kubernetes.volume_access import VolumeAccess
from finetune_client.display import Display
from finetune_client.errors import ClientError, ClusterError, Unreachable, Unusable
from finetune_client.transfer.selection import select
from finetune_client.types import Job

# The rest of a job's metadata is the server's to write.
_OWN_METADATA = {"name", "labels", "annotations", "owner_references", "finalizers"}
_FOR_AN_UPLOAD = {
    "pods": ("create", "get", "delete"),
    "pods/exec": ("create", "get"),
    "persistentvolumeclaims": ("get",),
}


@dataclass
class Submission:
    api: Api
    namespace: str
    jobs_path: str
    list_jobs: Callable[[], list[Job]]
    _created: list[str] = field(default_factory=list)
    """The paths of the objects that a refusal removes."""

    def create(self, jobs: Sequence[FineTuneJob], inputs: Inputs) -> None:
        """The jobs are one, or those of a grid."""
        if jobs[1:] or inputs != Inputs():
            for job in jobs:
                self._post_job(job, dryRun="All")
        try:
            self._create_all(jobs, inputs)
        except Unreachable:
            raise
        except ClientError:
            for path in reversed(self._created):
                with contextlib.suppress(ClientError):
                    self.api.call("DELETE", path)
            raise

    def _create_all(self, jobs: Sequence[FineTuneJob], inputs: Inputs) -> None:
        parts = inputs.project.parts if inputs.project else {}
        if parts:
            self._dry_run_config_map(*next(iter(parts.items())))
        if inputs.folders or inputs.tables or inputs.new_claims:
            self._fill_volumes(jobs, inputs)
        for name, content in parts.items():
            with contextlib.suppress(AlreadyExists):
                self._create("configmaps", _config_map(name, content, []))
        for job in jobs:
            owner = owner_reference(self._post_job(job))
            self._created.append(f"{self.jobs_path}/{job.metadata.name}")
            for name, content in parts.items():
                self._add_owner(name, content, owner)

    def _dry_run_config_map(self, name: str, content: bytes) -> None:
        self._require({"configmaps": ("create", "patch", "delete")}, "a project folder")
        with contextlib.suppress(AlreadyExists):
            self.api.call("POST", self._path("configmaps"), _config_map(name, content, []), dryRun="All")

    def _path(self, plural: str) -> str:
        return f"/api/v1/namespaces/{self.namespace}/{plural}"

    def _post_job(self, job: FineTuneJob, **query: str) -> JsonObject:
        if "namespace" in job.metadata.model_fields_set and job.metadata.namespace != self.namespace:
            raise Unusable(f"The job names the namespace {job.metadata.namespace}, but {self.namespace} is chosen.")
        metadata = job.metadata.model_dump(include=_OWN_METADATA, exclude_unset=True, exclude_none=True)
        body = {"apiVersion": job.api_version, "kind": job.kind, "metadata": metadata, "spec": job.spec.as_written()}
        # Otherwise the CRD of an earlier release would drop in silence the fields that it does not know.
        return self.api.call("POST", self.jobs_path, body, fieldValidation="Strict", **query)

    def _create(self, plural: str, manifest: JsonObject) -> None:
        self.api.call("POST", path := self._path(plural), manifest)
        self._created.append(f"{path}/{manifest['metadata']['name']}")

    def _add_owner(self, name: str, content: bytes, owner: JsonObject) -> None:
        """Jobs with the same code share a ConfigMap, which goes with the last of them, perhaps at this very moment."""
        path = self._path("configmaps")
        try:
            self.api.call("PATCH", f"{path}/{name}", {"metadata": {"ownerReferences": [owner]}})
        except Absent:
            self.api.call("POST", path, _config_map(name, content, [owner]))

    def _require(self, rights: dict[str, tuple[str, ...]], purpose: str) -> None:
        for resource, verbs in rights.items():
            plural, _, subresource = resource.partition("/")
            for verb in verbs:
                wanted = {"namespace": self.namespace, "verb": verb, "resource": plural, "subresource": subresource}
                review = {"spec": {"resourceAttributes": wanted}}
                answer = self.api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
                if not answer["status"]["allowed"]:
                    raise ClusterError(
                        f"You may not {verb} {resource}, which {purpose} needs. Ask an administrator for the role "
                        f"edit in the namespace {self.namespace}."
                    )

    def _fill_volumes(self, jobs: Sequence[FineTuneJob], inputs: Inputs) -> None:
        spec = jobs[0].spec
        if any(job.spec.volumes != spec.volumes for job in jobs):
            raise Unusable("The grid's jobs have different volumes. Fill each with a submit of its own.")
        inputs.check_volumes(spec)
        self._require(_FOR_AN_UPLOAD, "an upload")
        missing = self._missing_claims(spec, inputs, pods=sum(job.spec.nodes for job in jobs))
        if missing:
            self._require({"persistentvolumeclaims": ("create", "delete")}, "a new claim")
        uploads = list(_uploads(jobs, inputs))
        runtimes = runtimes_for(self.api, self.jobs_path, spec) if uploads else None
        for claim in missing.values():
            self._create("persistentvolumeclaims", claim)
        if runtimes:  # a claim that gets no files is left for the job's own pods to bind
            volumes = list({one.volume.name: one.volume for one in uploads}.values())
            access = VolumeAccess(self.api, self.namespace, writer_pod(jobs[0], volumes, runtimes))
            try:
                upload(access, uploads, self.list_jobs, force=inputs.force)
            except BaseException:
                access.close()
                self._remove_unbound(missing)
                raise
            access.close(waits=True)
        for name, claim in missing.items():
            Display().line(f"Created the claim {name}, of {claim['spec']['resources']['requests']['storage']}.")

    def _remove_unbound(self, names: Iterable[str]) -> None:
        """Also after an interruption, since they hold nothing and the next try may name another storage class."""
        for name in names:
            with contextlib.suppress(ClientError):
                if (claim := claims.find(self.api, self.namespace, name)) and claim["status"]["phase"] == "Pending":
                    self.api.call("DELETE", claims.path_of(self.namespace, name))

    def _missing_claims(self, spec: JobSpec, inputs: Inputs, pods: int) -> dict[str, JsonObject]:
        missing = {}
        for name in dict.fromkeys(volume.claim_name for volume in spec.volumes or []):
            if not (claim := claims.find(self.api, self.namespace, name)):
                if not inputs.new_claims:
                    advice = "Add --create-claims SIZE, such as 10Gi, or name another in spec.volumes."
                    raise Unusable(f"There is no claim {name} in the namespace {self.namespace}. {advice}")
                claim = missing[name] = claims.manifest(name, inputs.new_claims)
            claims.check_usable(claim, pods)
        return missing


def _uploads(jobs: Sequence[FineTuneJob], inputs: Inputs) -> Iterator[Upload]:
    volumes = jobs[0].spec.volumes or []
    for volume in (volume for volume in volumes if volume.name in inputs.folders):
        selection = select(inputs.folders[volume.name], [job.spec for job in jobs], inputs.folders, is_project=False)
        selection.say_what_is_left_out()
        yield Upload.of(volume, "", selection.files)
    for location, file in inputs.tables.items():
        path = PurePosixPath(posixpath.normpath(location))
        if not (above := [volume for volume in volumes if path.is_relative_to(volume.mount_path)]):
            raise Unusable(
                "A DataFrame or Dataset is stored beside the output, so put that on a volume or in a bucket."
            )
        volume = max(above, key=lambda volume: len(volume.mount_path))
        yield Upload.of(volume, str(path.parent.relative_to(volume.mount_path)), {path.name: file})


def _config_map(name: str, content: bytes, owners: list[JsonObject]) -> JsonObject:
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "ownerReferences": owners},
        "immutable": True,
        "binaryData": {name: base64.b64encode(content).decode()},
    }
