"""The FineTuneJob resource. Its `recipe` and its `status` have modules of their own."""

import itertools
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from finetune_api import runs
from finetune_api.base import (
    BUCKET_SCHEMES,
    DnsLabel,
    DnsName,
    Location,
    Metadata,
    Model,
    Rule,
    ShortText,
    matching,
    no_url,
)
from finetune_api.messages import IfOutputExists
from finetune_api.pod_template import KEYED_BY_NAME, NAMES_DIFFER, Env, Image, PodTemplate, Quantity, Resources
from finetune_api.recipe import Recipe
from finetune_api.status import EarlierRun, JobStatus

MAIN_FILE = "main.py"
# Every pod carries a copy, and kubectl keeps one more in an annotation of at most 256 KiB.
MAX_CODE_CHARACTERS = 100_000
MAX_NODES = 4096
MAX_COMMAND_WORDS = 32
_MAX_FILES = 64
_FILE_NAME = "^[A-Za-z0-9_][-A-Za-z0-9_.]{0,99}(/[A-Za-z0-9_][-A-Za-z0-9_.]{0,99}){0,7}$"

Code = Annotated[str, Field(max_length=MAX_CODE_CHARACTERS)]
Word = Annotated[str, matching(r"^[^\x00]*$", "text with no NUL character", 4096)]
# One that begins with a dash would be an option of pip's.
Requirement = Annotated[
    str,
    matching(
        r"^[^-\x00-\x20][^\x00-\x1f]*$",
        "one requirement such as peft==0.22, and no option of pip. For a requirements file, list its lines",
        512,
    ),
]
_MOST_SECONDS = 2**31 - 1
Seconds = Annotated[int, Field(ge=1, le=_MOST_SECONDS)]


class Project(Model):
    digest: Annotated[str, matching("^[0-9a-f]{64}$", "a SHA-256 in hex", 64)]
    """The SHA-256 of the snapshot, which is a ZIP archive."""
    parts: Annotated[int, Field(ge=1, le=32)]
    """The number of ConfigMaps that the archive is cut into."""

    @property
    def part_names(self) -> list[str]:
        """Each is the name of a ConfigMap, and its one key."""
        return [f"finetune-project-{self.digest[:20]}-{number}" for number in range(self.parts)]


class Script(Model):
    source: Annotated[Code, Field(min_length=1)] | None = None
    """Python text, which every process runs as `main.py`."""
    command: Annotated[list[Word], Field(min_length=1, max_length=MAX_COMMAND_WORDS)] | None = None
    """A program in the image and its arguments, in place of `source`. No shell reads it."""
    args: Annotated[list[Word], Field(max_length=64)] | None = None
    """Arguments for `source` or `command`. They are plain text: `$(NAME)` is not expanded."""
    packages: Annotated[list[Requirement], Field(max_length=64)] | None = None
    """pip requirements that each node installs at its start."""
    files: Annotated[dict[str, Code], Field(max_length=_MAX_FILES)] | None = None
    """Text files by relative name, written beside the source and importable from it."""
    project: Project | None = None
    """A snapshot of a project folder, which each node unpacks and runs in. `finetune submit --code` sets it."""
    working_dir: Location | None = None
    """The folder to run in. Unset, it is that of the source, the files and the project, or without any the image's."""
    independent_ranks: bool | None = None
    """Lets ranks take optimizer steps without having joined each other, as when each trains a model of its own."""

    rules = (
        Rule(
            "set source or command, not both",
            "!(has(self.source) && has(self.command))",
            lambda script: script.source is None or script.command is None,
        ),
        Rule(
            "source or command is needed",
            "has(self.source) || has(self.command)",
            lambda script: script.source is not None or script.command is not None,
        ),
        Rule(
            "project needs a command, and cannot have a source",
            "!has(self.project) || !has(self.source)",
            lambda script: script.project is None or script.source is None,
        ),
        Rule(
            f"files cannot hold {MAIN_FILE} beside source, which is written under that name",
            f"!has(self.source) || !has(self.files) || !('{MAIN_FILE}' in self.files)",
            lambda script: script.source is None or MAIN_FILE not in (script.files or {}),
        ),
        Rule(
            f"source and files together must have at most {MAX_CODE_CHARACTERS} characters: "
            "put more in an image, in a package or on a volume",
            "(has(self.source) ? self.source.size() : 0)"
            " + (has(self.files) ? self.files.map(name, self.files[name].size()).sum() : 0)"
            f" <= {MAX_CODE_CHARACTERS}",
            lambda script: (
                len(script.source or "") + sum(map(len, (script.files or {}).values())) <= MAX_CODE_CHARACTERS
            ),
        ),
        Rule(
            "files needs relative names such as lib/model.py, of letters, digits, _, - and dots",
            f"!has(self.files) || self.files.all(name, name.matches('{_FILE_NAME}'))",
            lambda script: all(re.fullmatch(_FILE_NAME, name) for name in script.files or {}),
        ),
    )


class Mlflow(Model):
    uri: Annotated[
        str, matching(r"^https?://[!-~]+$", "a URL that begins with http:// or https://, with no spaces", 1024)
    ]
    """The tracking server, such as `http://mlflow.mlflow:5000`."""
    experiment: ShortText | None = None
    """The experiment's name. It is made if it is missing. Unset, it is the job's name."""

    rules = (
        Rule(
            "uri cannot hold a password: put MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD in a Secret",
            "!self.uri.contains('@')",
            lambda mlflow: "@" not in mlflow.uri,
        ),
    )


class Tracking(Model):
    tensorboard: bool | None = None
    """Writes TensorBoard's event files to `tensorboard/` in the output."""
    mlflow: Mlflow | None = None
    """Logs the parameters, the metrics and the model to MLflow, as one run across restarts."""


class Parallelstore(Model):
    cpu_limit: Quantity | None = None
    """The CPU limit of the driver's sidecar. 0 lifts the limit."""
    memory_limit: Quantity | None = None
    """The memory limit of the driver's sidecar. 0 lifts the limit."""


class Volume(Model):
    name: DnsLabel
    """The volume's name in the pod, and for `finetune run --volume`."""
    claim_name: DnsName
    """A PersistentVolumeClaim in the job's namespace."""
    mount_path: Annotated[str, matching(r"^/.+", "an absolute path other than /", 1024)]
    """The absolute path at which every node sees the volume."""
    sub_path: Location | None = None
    """Mounts this folder of the volume in place of its root."""
    read_only: bool | None = None
    """Mounts the volume read-only."""
    parallelstore: Parallelstore | None = None
    """Marks the PVC as a Parallelstore instance, whose driver adds a sidecar. `{}` is enough."""


def _unchanged(field: str, parent: str = "") -> str:
    """Spelt out, because the API server rates `self.?field == oldSelf.?field` as too costly."""
    new, old = f"self.{parent}{field}", f"oldSelf.{parent}{field}"
    return f"(has({new}) ? has({old}) && {new} == {old} : !has({old}))"


_SAME_WORK = f"({_unchanged('recipe')} && {_unchanged('script')})"
_ADD_RUN = f"end output with /{runs.RUN_VARIABLE}, so that each run has a folder of its own"
# A value that an earlier release stored must still pass, or the job's status could no longer be written.
_KNOWN_VARIABLES_RULE: dict[str, Any] = {
    "rule": f"(oldSelf.hasValue() && oldSelf.value() == self) || {runs.KNOWN_VARIABLES_CEL}",
    "optionalOldSelf": True,
    "message": runs.UNKNOWN_VARIABLE,
}
_KNOWN_VARIABLES = Field(json_schema_extra={"x-kubernetes-validations": [_KNOWN_VARIABLES_RULE]})


class JobSpec(Model):
    recipe: Recipe | None = None
    """The task, the model, the data and the training settings."""
    script: Script | None = None
    """Your own code, in place of a recipe."""
    runtime: DnsName | None = None
    """A FineTuneRuntime. Unset, it is the default one for the accelerator in `resources`."""
    image: Image | None = None
    """Replaces the runtime's image."""
    nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] = 1
    """The number of pods."""
    min_nodes: Annotated[int, Field(ge=1, le=MAX_NODES)] | None = None
    """The job trains while it has this many nodes, and grows back to `nodes` when it can. Unset, it needs all."""
    restart_strategy: Literal["InPlace", "Recreate"] | None = None
    """Whether a restart keeps the healthy pods. Unset, it does for a recipe, and for a script only with `minNodes`."""
    processes_per_node: Annotated[int, Field(ge=1, le=256)] | Literal["auto"] = "auto"
    """Training processes in each pod. `auto` is one for each GPU, or one on a CPU."""
    resources: Resources | None = None
    """The resources of each node, as in a pod, merged over the runtime's."""
    env: Env | None = None
    """The trainer's environment variables. Values are plain text: `$(NAME)` is not expanded."""
    secrets: Annotated[list[DnsName], Field(max_length=16)] | None = None
    """Secrets whose keys become the trainer's variables: the credentials of buckets, package indexes and trackers."""
    service_account_name: DnsName | None = None
    """The pods' service account. Unless it is `default`, the runtime or the chart must allow it."""
    volumes: Annotated[list[Volume], Field(max_length=32), KEYED_BY_NAME, NAMES_DIFFER] | None = None
    """PVCs to mount on every node."""
    output: Annotated[Location | None, _KNOWN_VARIABLES] = None
    """A folder on a volume, or a bucket URL, for the model and checkpoints. A recipe that trains needs one.

    It may hold `$(FINETUNE_JOB)` and `$(FINETUNE_RUN)`. With the latter, editing the recipe or script starts a new run.
    """
    if_output_exists: IfOutputExists | None = None
    """When `output` holds a run with other settings: `Fail` (if unset), `Overwrite` it, or for a script `Reuse` it."""
    discard_output: bool | None = None
    """Lets a recipe train with no `output`. The model is then thrown away, and a restart begins at step 0."""
    tracking: Tracking | None = None
    """Sends the metrics to TensorBoard or MLflow."""
    queue: Annotated[DnsName, Field(max_length=63)] | None = None
    """A Kueue LocalQueue in the job's namespace. The job waits there until there is quota for all its nodes."""
    suspend: bool | None = None
    """True saves a checkpoint and frees the pods, and false or unset resumes from there."""
    run_id: Annotated[str, Field(max_length=253)] | None = None
    """Any text. Changing it starts a new run, also of a finished job."""
    backoff_limit: Annotated[int, Field(ge=0, le=1000)] = 3
    """Retries for the job's own faults. Evicted and deleted pods cost none."""
    active_deadline_seconds: Seconds | None = None
    """Fails the job once its attempts have held nodes for this long. Time queued or suspended does not count."""
    startup_deadline_seconds: Seconds = 1800
    """Ends an attempt whose ranks have not all joined this long after its first pod found a node."""
    stall_timeout_seconds: Seconds = 1800
    """Ends an attempt that makes no progress for this long, with every rank's stack in the log."""
    termination_grace_period_seconds: Annotated[int, Field(ge=0, le=_MOST_SECONDS)] = 120
    """The time that a pod has to save a checkpoint when it is told to stop."""
    pod_retention_seconds: Annotated[int, Field(ge=0, le=_MOST_SECONDS)] | None = None
    """Removes the pods and the Service this long after the job has finished. Unset, they stay for their logs."""
    ttl_seconds_after_finished: Annotated[int, Field(ge=0, le=_MOST_SECONDS)] | None = None
    """Deletes the job this long after it has finished, and leaves its output. GitOps would create it again."""
    network_policy: bool | None = None
    """From the next attempt on, whether a NetworkPolicy keeps other pods out. Unset, the chart decides."""
    pod_template: PodTemplate | None = None
    """Merged over the runtime's template, lists by `name`."""

    rules = (
        Rule(
            "set recipe or script, not both",
            "!(has(self.recipe) && has(self.script))",
            lambda spec: not (spec.recipe and spec.script),
        ),
        Rule(
            "spec.recipe or spec.script is needed",
            "has(self.recipe) || has(self.script)",
            lambda spec: bool(spec.recipe or spec.script),
        ),
        Rule(
            "ifOutputExists: Reuse is for a script. For a recipe, use Overwrite or another output",
            "!has(self.recipe) || !has(self.ifOutputExists) || self.ifOutputExists != 'Reuse'",
            lambda spec: not spec.recipe or spec.if_output_exists != "Reuse",
        ),
        Rule(
            "minNodes cannot be more than nodes",
            "self.minNodes <= (has(self.nodes) ? self.nodes : 1)",
            lambda spec: (spec.min_nodes or 1) <= spec.nodes,
            guard="has(self.minNodes)",
        ),
        Rule(
            "minNodes needs output, since the job changes its size through a checkpoint",
            "has(self.output)",
            lambda spec: not spec.min_nodes or bool(spec.output),
            guard="has(self.minNodes)",
        ),
        Rule(
            "minNodes cannot be set with queue, which admits all nodes or none",
            "!has(self.queue)",
            lambda spec: not (spec.min_nodes and spec.queue),
            guard="has(self.minNodes)",
        ),
        Rule(
            "minNodes needs restartStrategy: InPlace, or none",
            "!has(self.restartStrategy) || self.restartStrategy == 'InPlace'",
            lambda spec: not (spec.min_nodes and spec.restart_strategy == "Recreate"),
            guard="has(self.minNodes)",
        ),
        no_url("output", but=BUCKET_SCHEMES),
        Rule(
            "tracking.tensorboard needs output, which is where it writes",
            "has(self.output) || !has(self.tracking) || !has(self.tracking.tensorboard) || !self.tracking.tensorboard",
            lambda spec: bool(spec.output) or not (spec.tracking and spec.tracking.tensorboard),
        ),
        Rule(
            "volumes has one mountPath twice",
            "!has(self.volumes) || self.volumes.all(a, self.volumes.exists_one(b, a.mountPath == b.mountPath))",
            lambda spec: len({volume.mount_path for volume in spec.volumes or []}) == len(spec.volumes or []),
        ),
        Rule(
            f"a changed recipe or script would write to the same output: {_ADD_RUN}, or also change runId",
            f"!{_unchanged('runId')} || !{_unchanged('output')} || {_SAME_WORK}"
            f" || (has(self.output) && self.output.contains('{runs.RUN_VARIABLE}'))",
            holds=None,
        ),
        Rule(
            "output and volumes can change only together with runId, the recipe or the script, which starts a new run",
            f"!{_unchanged('runId')} || ({_unchanged('output')} && {_unchanged('volumes')}) || !{_SAME_WORK}",
            holds=None,
        ),
    )

    def run_name(self, run_id: str | None) -> str:
        work = self.recipe or self.script
        assert work
        return runs.run_name(run_id, work)

    @property
    def restarts_in_place(self) -> bool:
        return self.restart_strategy == "InPlace" if self.restart_strategy else bool(self.recipe or self.min_nodes)

    @property
    def is_elastic(self) -> bool:
        return (self.min_nodes or self.nodes) < self.nodes

    @property
    def named_paths(self) -> list[str]:
        """What a recipe reads, or the words of a script's command and variables, any of which may be a path."""
        if self.recipe:
            return [self.recipe.model, *itertools.chain(*self.recipe.data.locations.values())]
        words = [*(self.script.command or []), *(self.script.args or [])] if self.script else []
        return [word.rpartition("=")[2] for word in words] + [one.value for one in self.env or [] if one.value]

    @property
    def lacks_output(self) -> bool:
        """Whether the job would train a model and then throw it away, without having asked for that."""
        trains = self.recipe is not None and not self.recipe.training.only_evaluates
        return trains and not (self.output or self.discard_output)


class FineTuneJob(Model):
    """Fine-tunes a transformer on one or more nodes."""

    api_version: Literal["finetune.dev/v1"]
    kind: Literal["FineTuneJob"]
    metadata: Metadata
    spec: JobSpec
    """What to train, and on which machines."""
    status: JobStatus | None = None
    """What has happened so far. The operator writes it."""

    rules = (
        Rule(
            "metadata.name must have at most 63 characters",
            "self.metadata.name.size() <= 63",
            lambda job: len(job.metadata.name) <= 63,
        ),
        Rule(
            f"spec.output holds this job's finished work, and the edit would write over it: {_ADD_RUN}, "
            "or set ifOutputExists: Overwrite",
            "!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase != 'Complete'"
            f" || !has(self.spec.output) || self.spec.output.contains('{runs.RUN_VARIABLE}')"
            f" || !{_unchanged('output', 'spec.')}"
            " || (has(self.spec.ifOutputExists) && self.spec.ifOutputExists != 'Fail')"
            f" || !{_unchanged('volumes', 'spec.')} || {_unchanged('runId', 'spec.')}"
            f" || ({_unchanged('recipe', 'spec.')} && {_unchanged('script', 'spec.')})",
            holds=None,
        ),
    )

    @property
    def run(self) -> str:
        return (self.status and self.status.run) or self.spec.run_name(self.spec.run_id)

    @property
    def output(self) -> str | None:
        """The run's own. One that has started keeps its path."""
        if self.status and self.status.run:
            return self.status.output
        return runs.expand_output(self.spec.output, self.metadata.name, self.run)

    @property
    def unfinished_outputs(self) -> list[str]:
        """Of the latest runs, for as long as they are unfinished and differ from this one only in their `runId`."""

        def is_retried(earlier: EarlierRun) -> bool:
            is_beside = earlier.output == runs.expand_output(self.spec.output, self.metadata.name, earlier.run)
            return earlier.phase != "Complete" and is_beside and earlier.run == self.spec.run_name(earlier.run_id)

        retried = itertools.takewhile(is_retried, (self.status and self.status.other_runs) or [])
        return [earlier.output for earlier in retried if earlier.output and earlier.output != self.output]
