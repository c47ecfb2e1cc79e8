"""The Python client. Its names are those of the Kubeflow Trainer client, where that has one."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Unpack, get_args

from finetune_api import FineTuneJob, FineTuneRuntime
from finetune_api.base import is_bucket_url
from finetune_api.check import CheckReport
from finetune_api.job import MAX_NODES, Tracking, Volume
from finetune_api.messages import VALUE_LINE_PREFIX, IfOutputExists
from finetune_api.names import GRID_LABEL
from finetune_api.recipe import Recipe
from finetune_api.status import EarlierRun, Phase
from finetune_client import history, job_input, models, stored_logs
from finetune_client.backends.base import Backend, Inputs, follow_job, has_reached, poll_job, reading
from finetune_client.comparison import sources
from finetune_client.comparison.ranking import Comparison
from finetune_client.display import Display
from finetune_client.errors import ClientError, Unusable, WaitTimedOut
from finetune_client.models import Texts
from finetune_client.preparation import SubmitOptions, prepared, uploaded_folders
from finetune_client.transfer import download, tables
from finetune_client.transfer.folders import BucketFolder
from finetune_client.types import Job, LogLine, Runtime

Fields = Mapping[str, Any]
AnyPath = str | os.PathLike[str]
# Each takes a connection and a thread.
MAX_FOLLOWED_NODES = 64
# By the labels, annotations and field managers that each leaves on what it applies.
_GITOPS_TOOLS = {
    "Argo CD": ("argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance", "argocd-controller"),
    "Flux": ("kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"),
}


class _TrainOptions(SubmitOptions, total=False):
    func_args: Fields | None
    packages_to_install: Sequence[str] | None
    num_nodes: int | None
    resources_per_node: Fields | None
    processes_per_node: int | Literal["auto"] | None
    name: str | None
    output: AnyPath | None
    if_output_exists: IfOutputExists | None
    discard_output: bool | None
    volumes: Sequence[Fields | Volume] | None
    env: Mapping[str, AnyPath] | Sequence[Fields] | None
    secrets: Sequence[str] | None
    runtime: str | Runtime | None
    image: str | None
    tracking: Fields | Tracking | None
    queue: str | None
    spec: Fields | None


class Client:
    """Starts, follows and manages fine-tuning jobs, on a Kubernetes cluster or on this machine."""

    def __init__(
        self,
        backend: Literal["kubernetes", "local"] = "kubernetes",
        *,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: AnyPath | None = None,
        volumes: Mapping[str, AnyPath] | None = None,
        runtimes: Sequence[Runtime | FineTuneRuntime] = (),
    ) -> None:
        """Runs jobs on a cluster, or with `backend="local"` as processes that end with this one.

        `namespace`, `context` and `kubeconfig` are kubectl's. `volumes` gives a folder for each volume's name, and
        `runtimes` adds to the bundled ones. Each backend ignores the arguments that are for the other.
        """
        self._backend: Backend
        self._volumes, self._runtimes = volumes, runtimes
        if backend == "kubernetes":
            from finetune_client.backends.kubernetes.backend import ClusterBackend

            self._backend = ClusterBackend(os.fspath(kubeconfig) if kubeconfig else None, context, namespace)
        elif backend == "local":
            from finetune_client.backends.local.backend import LocalBackend

            self._backend = LocalBackend(namespace or "default", volumes or {}, runtimes)
        else:
            raise Unusable(f"backend is 'kubernetes' or 'local', not {backend!r}.")

    @property
    def namespace(self) -> str:
        return self._backend.namespace

    def list_runtimes(self) -> list[Runtime]:
        return self._backend.runtimes()

    def train(
        self,
        func: Callable[..., object] | None = None,
        *,
        recipe: Fields | Recipe | None = None,
        func_args: Fields | None = None,
        packages_to_install: Sequence[str] | None = None,
        num_nodes: int | None = None,
        resources_per_node: Fields | None = None,
        processes_per_node: int | Literal["auto"] | None = None,
        name: str | None = None,
        output: AnyPath | None = None,
        if_output_exists: IfOutputExists | None = None,
        discard_output: bool | None = None,
        volumes: Sequence[Fields | Volume] | None = None,
        env: Mapping[str, AnyPath] | Sequence[Fields] | None = None,
        secrets: Sequence[str] | None = None,
        runtime: str | Runtime | None = None,
        image: str | None = None,
        tracking: Fields | Tracking | None = None,
        queue: str | None = None,
        spec: Fields | None = None,
        **options: Unpack[SubmitOptions],
    ) -> str:
        """Starts a job of a function, a recipe or a project folder, and returns its name at once.

        Every process calls `func(**func_args)`. `resources_per_node` is such as `{"cpu": 4, "memory": "8Gi",
        "gpu": 1}`. `recipe`, `volumes` and `tracking` are written as in a job file, and so is `spec`, which takes
        any other field: `{"backoffLimit": 1}`. A recipe's data can be a DataFrame or a Dataset. The `options`
        are those of `submit`.
        """
        if func is not None and not callable(func):
            raise Unusable(f"func is a {type(func).__name__}, not a function. Give a recipe as recipe=.")
        if func is None and (func_args or packages_to_install):
            raise Unusable("func_args and packages_to_install need a function.")
        fields = {
            "recipe": recipe,
            "script": func and {"source": "pass"},  # until the volumes are known to be valid
            "nodes": num_nodes,
            "resources": job_input.as_resources(resources_per_node),
            "processesPerNode": processes_per_node,
            "output": output,
            "ifOutputExists": if_output_exists,
            "discardOutput": discard_output,
            "volumes": volumes,
            "env": job_input.as_env(env),
            "secrets": secrets,
            "runtime": runtime.name if isinstance(runtime, Runtime) else runtime,
            "image": image,
            "tracking": tracking,
            "queue": queue,
        }
        code = options.get("code")
        if name is None:
            name = job_input.generated_name(Path(code).resolve().name if code else getattr(func, "__name__", "job"))
        if func:
            job = job_input.checked(job_input.build_document(name, fields, spec or {}))
            node_path = functools.partial(self._backend.node_path, job, folders=uploaded_folders(options))
            fields["script"] = _packed(
                func, job_input.with_paths(func_args or {}, node_path), packages_to_install or ()
            )
        document = job_input.build_document(name, fields, spec or {})
        return self.submit(document, **options)

    def submit(self, job: Fields | FineTuneJob, **options: Unpack[SubmitOptions]) -> str:
        """Starts a FineTuneJob, as a job file has it, and returns its name.

        `overrides` changes fields by their paths, as `--set` does. `code` is a project folder, in which `command`
        runs. `upload` gives a folder for a volume's name, and `create_claims` the size of any claim that is missing.
        """
        with prepared(job, {}, options, self._backend.folders) as (jobs, inputs):
            return self.start(jobs, inputs)[0]

    def submit_grid(
        self, job: Fields | FineTuneJob, grid: Mapping[str, Iterable[object]], **options: Unpack[SubmitOptions]
    ) -> list[str]:
        """Starts a job for each combination of the values in `grid`, unless it exists, and returns all their names."""
        if not grid or any(isinstance(values, str) or not isinstance(values, Iterable) for values in grid.values()):
            raise Unusable("grid gives a list for each path, such as {'recipe.training.learningRate': [1e-5, 3e-5]}.")
        with prepared(job, grid, options, self._backend.folders) as (jobs, inputs):
            return self.start(jobs, inputs, is_grid=True)

    def start(self, jobs: Sequence[FineTuneJob], inputs: Inputs, *, is_grid: bool = False) -> list[str]:
        """For the command. Of a grid, the jobs that exist are left alone, since a name says what its job trains."""
        selector = f"{GRID_LABEL}={jobs[0].metadata.labels[GRID_LABEL]}" if is_grid else None
        existing = {job.name: job for job in self._backend.jobs(selector=selector)} if selector else {}
        for job in (existing[one.metadata.name] for one in jobs if one.metadata.name in existing):
            advice = " To try it again, delete it or use `finetune rerun`." if job.status == "Failed" else ""
            Display().line(f"{job.name} exists already, and is {job.status}.{advice}")
        if new := [job for job in jobs if job.metadata.name not in existing]:
            on_volumes = {}
            for location, file in inputs.tables.items():
                if is_bucket_url(location):
                    tables.put_in_bucket(file, location)
                else:
                    on_volumes[location] = file
            self._backend.create(new, dataclasses.replace(inputs, tables=on_volumes))
        return [job.metadata.name for job in jobs]

    def check(
        self, job: Fields | FineTuneJob, *, overrides: Fields | None = None, device: Literal["auto"] | None = None
    ) -> CheckReport:
        """Tries a recipe out on this machine, as `finetune check` does, with the folders of this Client's `volumes`."""
        from finetune_client.check import check

        began, known = time.time(), job_input.checked_folders(self._volumes or {}, "A Client's volumes")
        with prepared(job, {}, {"overrides": overrides}, known) as ((valid,), inputs):
            folders = job_input.folders_used_by(valid.spec, known)
            file = job_input.JobFile(valid.metadata.name, valid, job_input.with_bundled(self._runtimes))
            return check(file, dataclasses.replace(inputs, folders=folders), began, uses_gpus=device == "auto")

    def run(
        self, func: Callable[..., object], *, timeout: float | None = None, **options: Unpack[_TrainOptions]
    ) -> Any:
        """Trains, shows the log, and returns what `func` returned on rank 0, or raises JobFailed with its traceback.

        Takes the arguments of `train`. An exception is not retried unless `spec` has a `backoffLimit`. At Ctrl-C or
        the timeout the job is suspended.
        """
        options["spec"] = {"backoffLimit": 0, **(options.get("spec") or {})}
        job = self.get_job(self.train(func, **options))
        logged_value = None
        node = None if job.num_nodes <= MAX_FOLLOWED_NODES else 0
        with Display() as display, contextlib.closing(follow_job(self._backend, job, node, timeout)) as updates:
            try:
                for update in updates:
                    if isinstance(update, LogLine) and update.is_value:
                        logged_value = update.text.removeprefix(VALUE_LINE_PREFIX)
                        continue
                    display.show(update)
                    if isinstance(update, Job):
                        job = update
            except (KeyboardInterrupt, WaitTimedOut):
                self._suspend_after_interrupt(job.name, display)
                raise
        has_reached(job, {"Complete"})
        return _value_of(job, logged_value)

    def _suspend_after_interrupt(self, name: str, display: Display) -> None:
        try:
            self._backend.set_suspended(name, True)
        except ClientError as error:
            display.line(f"{name} could not be suspended. {error}")
        else:
            display.line(f"{name} is being suspended. Call resume or delete_job.")

    def list_jobs(
        self, runtime: str | Runtime | None = None, *, all_namespaces: bool = False, selector: str | None = None
    ) -> list[Job]:
        """The namespace's jobs, oldest first. `selector` is a label selector, as in kubectl."""
        wanted = runtime.name if isinstance(runtime, Runtime) else runtime
        found = self._backend.jobs(all_namespaces=all_namespaces, selector=selector or "")
        jobs = [job for job in found if wanted in (None, job.runtime)]
        return sorted(jobs, key=lambda job: (job.creation_timestamp, job.name))

    def get_job(self, name: str) -> Job:
        return self._backend.job(name)

    def wait_for_job_status(
        self,
        name: str,
        status: Phase | Collection[Phase] = "Complete",
        timeout: float | None = None,
        polling_interval: float = 1,
    ) -> Job:
        """Shows the job's progress until it has one of the statuses. Raises JobFailed if it ends with another."""
        wanted = {status} if isinstance(status, str) else set(status)
        if not wanted or wanted.difference(get_args(Phase)):
            raise Unusable(f"status is one or more of {', '.join(get_args(Phase))}, not {status!r}.")
        states = poll_job(self._backend, self.get_job(name), polling_interval, timeout)
        with Display() as display:
            while True:
                update = next(states)
                if isinstance(update, Job) and has_reached(update, wanted):
                    return update
                if update:
                    display.show(update)

    def get_job_logs(
        self, name: str, step: str | int | None = None, follow: bool = False, *, run: str | None = None
    ) -> Iterator[str]:
        """The lines of one node, such as `"node-0"` or 0, or of all. Each begins with its node: `[node-0] `.

        With `follow` they continue, through restarts and suspensions, until the job has finished. With `run`, or once
        the pods are gone, they come from the output, which has those of all attempts.
        """
        job = self.get_job(name)
        if run is not None:
            if follow:
                raise Unusable("A run's stored log cannot be followed. Leave out one of the two.")
            if not (found := job.find_run(run)).output:
                raise Unusable(f"The run {found.run} of {name} has no output, and so no stored log.")
            return map(str, stored_logs.read(self._backend, job, found, _node_number(step, name, MAX_NODES)))
        node = _node_number(step, name, job.num_nodes)
        if follow and node is None and job.num_nodes > MAX_FOLLOWED_NODES:
            raise Unusable(f"{name} has {job.num_nodes} nodes, and {MAX_FOLLOWED_NODES} can be followed. Name one.")
        lines = self._followed(job, node) if follow else self._backend.read_log(job, node)
        return map(str, self._or_stored(lines, job, node))

    def _or_stored(self, lines: Iterator[LogLine], job: Job, node: int | None) -> Iterator[LogLine]:
        first, status = next(lines, None), job.stored_status
        if first:
            yield first
            yield from lines
        elif status.output and status.runtime and status.runtime.pinned and (status.restarts or status.finished):
            try:
                yield from stored_logs.read(self._backend, job, status.as_earlier_run(), node)
            except ClientError as error:  # reading it takes more rights than reading a pod's
                yield LogLine(node or 0, f"(The pods are gone, and the log in the output cannot be read. {error})")

    def _followed(self, job: Job, node: int | None) -> Iterator[LogLine]:
        display = Display()
        with contextlib.closing(follow_job(self._backend, job, node)) as updates:
            for update in updates:
                if isinstance(update, LogLine):
                    yield update
                elif not (isinstance(update, Job) and update.reason in (None, "Starting", "Training", "Succeeded")):
                    display.show(update)  # why the log has gone quiet

    def suspend(self, name: str) -> None:
        """Has the job save its work and free its nodes. Wait for the status `Suspended` to know that it has."""
        self._set_suspended(name, True)

    def resume(self, name: str) -> None:
        self._set_suspended(name, False)

    def _set_suspended(self, name: str, suspended: bool) -> None:
        if (job := self.get_job(name)).finished:
            raise Unusable(f"{name} has finished ({job.status}). Only a new spec.runId starts it again.")
        self._backend.set_suspended(name, suspended)

    def rerun(self, name: str) -> str:
        """Starts a new run, on the data as it is now, by setting `runId` to the time. Returns that `runId`."""
        job, run_id = self.get_job(name), f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
        metadata = job.resource["metadata"]
        managers = [entry.get("manager") for entry in metadata.get("managedFields", [])]
        marks = {*metadata.get("labels", {}), *metadata.get("annotations", {}), *managers}
        if tool := next((tool for tool, its in _GITOPS_TOOLS.items() if marks.intersection(its)), None):
            raise Unusable(f"{tool} manages {name}, and would undo this. Set spec.runId in Git, such as to {run_id}.")
        self._backend.set_run_id(name, run_id)
        return run_id

    def delete_job(self, name: str) -> None:
        """Stops the job and removes it. Its output stays."""
        self._backend.delete(name)

    def download_model(self, name: str, destination: AnyPath | None = None, *, run: str | None = None) -> Path:
        """Copies the model of a job, or at a bucket URL, to a new or empty folder, which it returns.

        Unless it is given, the folder is `./NAME-model`, or `./model` for a URL. `run` names an earlier run.
        """
        job = None if is_bucket_url(name) else self.get_job(name)
        location = models.model_location(job, run) if job else name
        folder = Path(destination or (f"{name}-model" if job else "model")).expanduser().absolute()
        download.check_destination(folder)
        with reading(self._backend) as open_folder:
            download.download_model(open_folder(job, location) if job else BucketFolder(location), folder)
        return folder

    def download_output(self, name: str, destination: AnyPath | None = None, *, run: str | None = None) -> Path:
        """Copies a job's whole output but the checkpoints, by default to `./NAME-output`, and returns that folder."""
        found = _with_output(job := self.get_job(name), run)
        folder = Path(destination or f"{name}-output").expanduser().absolute()
        with reading(self._backend) as open_folder:
            download.download_output(open_folder(job, found.output or ""), folder, f"{job.uid} {found.run}")
        return folder

    def get_history(self, name: str, *, run: str | None = None) -> list[dict[str, float]]:
        """The curves so far: for each step its `loss` or scores such as `eval_f1`. `pandas.DataFrame` takes this."""
        job = self.get_job(name)
        with reading(self._backend) as open_folder:
            return history.as_rows(history.curves_of(job, _with_output(job, run), open_folder))

    def compare(
        self,
        *jobs_or_outputs: AnyPath,
        selector: str | None = None,
        metric: str | None = None,
        plot: AnyPath | None = None,
    ) -> Comparison:
        """Ranks jobs, output folders and the jobs of a label selector. Print the result, or take its `best`."""
        return sources.compare(jobs_or_outputs, selector, metric, plot, lambda: self._backend)

    @staticmethod
    def predict(
        model: AnyPath,
        *,
        question: Texts | None = None,
        context: Texts | None = None,
        text: Texts | None = None,
        text_pair: Texts | None = None,
        prompt: Texts | None = None,
        system: Texts | None = None,
        max_new_tokens: int | None = None,
        top_k: int | None = None,
        device: str = "auto",
        trust_remote_code: bool = False,
    ) -> Any:
        """Asks the model in a folder or at a bucket URL, here. Returns what `finetune predict --json` prints.

        Given a list of texts, it returns a list of those.
        """
        given = {"question": question, "context": context, "text": text, "text_pair": text_pair}
        given |= {"prompt": prompt, "system": system}
        rows = models.input_rows(**given)
        if all(value is None for value in given.values()):
            raise Unusable("Give text, or prompt, or question and context.")
        for name, count in {"top_k": top_k, "max_new_tokens": max_new_tokens}.items():
            if count is not None and count < 1:
                raise Unusable(f"{name} must be at least 1.")
        with models.opened(
            os.fspath(model), trust_remote_code=trust_remote_code, device=device, max_new_tokens=max_new_tokens
        ) as predictor:
            answers = predictor.for_inputs(rows, top_k)
        return answers[0] if all(isinstance(value, str | None) for value in given.values()) else answers


def _with_output(job: Job, run: str | None) -> EarlierRun:
    status = job.stored_status
    if run is None and not (status.run or status.attempts):
        raise Unusable(f"{job.name} has not started, so it has written nothing.")
    if not (found := status.as_earlier_run() if run is None else job.find_run(run)).output:
        raise Unusable(f"{job.name} has no output. Set spec.output, to keep what a job writes.")
    return found


def _packed(func: Callable[..., object], arguments: Fields, packages: Sequence[str]) -> object:
    from finetune_client.functions.errors import Unportable
    from finetune_client.functions.packing import pack

    try:
        return pack(func, arguments, packages)
    except Unportable as error:
        raise Unusable(str(error)) from None


def _node_number(step: str | int | None, name: str, nodes: int) -> int | None:
    if step is None:
        return None
    match = re.fullmatch("(?:node-)?([0-9]{1,9})", str(step))
    if not match or int(match[1]) >= nodes:
        known = "only node-0" if nodes == 1 else f"node-0 to node-{nodes - 1}"
        raise Unusable(f"{name} has no node {step!r}, but {known}.")
    return int(match[1])


def _value_of(job: Job, logged: str | None) -> Any:
    if not (job.result and job.result.value_in_log):
        return json.loads(job.result.value) if job.result and job.result.value else None
    try:
        return json.loads(logged or "")
    except ValueError:
        raise ClientError(f"{job.name} is complete, but its value was in the log of node-0, which is gone.") from None
