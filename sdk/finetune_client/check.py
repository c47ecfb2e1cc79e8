"""`finetune check`: what a cluster would say of a job, and a dry run of its recipe on this machine."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune_api import FineTuneJob, names
from finetune_api.base import is_bucket_url
from finetune_api.check import REPORT_FILE, CheckReport, CheckRequest
from finetune_api.job import JobSpec
from finetune_api.messages import one_line
from finetune_api.pod_template import parse_quantity
from finetune_api.status import MAX_WARNING_LENGTH, JobStatus, JobWarning
from finetune_api.validation import parse
from finetune_client.backends.base import Inputs
from finetune_client.backends.local import devices
from finetune_client.backends.local.placement import LocalJob, adapt, place
from finetune_client.backends.local.runner import require_launcher, run_locally
from finetune_client.display import Display
from finetune_client.errors import ClientError, Unusable
from finetune_client.formatting import aligned, byte_count, duration, warning_lines
from finetune_client.job_input import JobFile
from finetune_client.overrides import Override, overridden
from finetune_operator import planning

# Up to this many ranks may oversubscribe the CPU. More need a core each.
_FEW_PROCESSES = 4


class WouldFail(ClientError):
    def __init__(self, name: str, reason: str, cause: str) -> None:
        super().__init__(f"{name} would fail ({reason}): {cause}")
        self.reason, self.cause = reason, cause


def resolved(file: JobFile) -> planning.ResolvedPodSpec:
    try:
        return planning.resolve_pod_spec(file.job.spec, file.runtimes, None, None)
    except planning.Blocked as blocked:
        raise Unusable(f"{file.name}: {blocked.message}") from None


def refusal_of(file: JobFile) -> str | None:
    try:
        pod_spec = planning.resolve_pod_spec(file.job.spec, file.runtimes, None, planning.Policy())
        planning.check_new_run(file.job.spec, JobStatus(), pod_spec)
    except planning.Blocked as blocked:
        return f"An operator with the chart's default values would refuse this. {blocked.message}"
    return None


def check(file: JobFile, inputs: Inputs, start_time: float, *, uses_gpus: bool) -> CheckReport:
    if file.job.spec.runtime and not file.named_runtime:
        note = f"the runtime {file.job.spec.runtime} is not known here. To use it, add --runtime FILE."
        report = check(_changed(file, {"runtime": None}), inputs, start_time, uses_gpus=uses_gpus)
        return report.replace(notes=[note, *report.notes])
    pod_spec, refusal = resolved(file), refusal_of(file) or _about_local_paths(file.job.spec)
    warnings = [JobWarning(reason="RefusedOnACluster", message=refusal[:MAX_WARNING_LENGTH])] if refusal else []
    if file.job.spec.script:
        note = "only the spec of a script can be checked. To try its code, use `finetune run`."
        return CheckReport(warnings=warnings, notes=[note])
    processes, accelerator = file.job.spec.nodes * pod_spec.processes, pod_spec.accelerator
    is_here = (
        devices.has_gpus(accelerator, processes)
        if accelerator
        else processes <= max(_FEW_PROCESSES, os.cpu_count() or 1)
    )
    folders = inputs.folders
    local = place(file, folders, uses_gpus=uses_gpus) if is_here else adapt(devices.on_one_cpu(file), folders)
    require_launcher(local, "`finetune check`")
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        output = local.job.spec.output
        request = CheckRequest(
            folder=scratch,
            start_time=start_time,
            output=None if not output or is_bucket_url(output) else output,
            is_for_this_machine=is_here,
            processes=processes,
            uses_accelerator=bool(accelerator),
        )
        report = _dry_run(local, request, inputs.tables)
    notes = list(report.notes)
    if not is_here:
        wanted = f"{processes} of {accelerator}" if accelerator else f"{processes} processes"
        steps = "Its steps were tried on the CPU" if report.steps_taken else "Its model was not loaded"
        notes.append(f"the job asks for {wanted}, which this machine lacks. {steps}, and no time or peak is given.")
    elif "limits" in (resources := planning.trainer_of(pod_spec.template).get("resources", {})):
        warnings += _about_memory(report, resources["limits"].get("memory"))
    return report.replace(warnings=[*warnings, *report.warnings], notes=notes)


def _about_local_paths(spec: JobSpec) -> str | None:
    """The operator cannot know that a path under /tmp, or a model's name, is a folder of this machine."""
    mounts = [volume.mount_path for volume in spec.volumes or []]
    for path in spec.named_paths if spec.recipe and not (spec.image or spec.runtime or spec.pod_template) else ():
        if os.path.lexists(path) and not any(Path(path).is_relative_to(mount) for mount in mounts):
            return f"{path} is on this machine, but under the mountPath of no volume, so a pod would not find it."
    return None


def _changed(file: JobFile, changes: Mapping[str, object]) -> JobFile:
    spec = overridden(file.job.spec.as_written(), [Override.of(*change) for change in changes.items()])
    return replace(file, job=parse(FineTuneJob, file.job.as_written() | {"spec": spec}))


def _dry_run(local: LocalJob, request: CheckRequest, tables: Mapping[str, Path]) -> CheckReport:
    """The job has no output and no tracker, so it leaves nothing behind."""
    assert local.job.spec.recipe
    changes: dict[str, object] = {"output": None, "tracking": None, "discardOutput": True, "backoffLimit": 0}
    changes["minNodes"] = None
    changes |= {f"env.{names.CHECK_VARIABLE}": request.model_dump_json()}
    changes["recipe.data"] = _with_tables(local.job.spec.recipe.data.as_written(), tables)
    cache = Path(local.job.spec.recipe.data.cache_dir or "").absolute()
    if not request.is_for_this_machine or (request.output and cache.is_relative_to(request.output)):
        changes["recipe.data.cacheDir"] = None
    job = _changed(JobFile("", local.job, local.runtimes), changes).job
    with Display() as display:
        for note in local.notes:
            display.line(f"Note: {note}")
        status = run_locally(lambda: job, local.run, local.runtimes, _LogOnly(display))
    if status.phase != "Complete":
        last = status.attempts[-1]
        raise WouldFail(job.metadata.name, last.reason or "", last.message or "")
    return CheckReport.model_validate_json(Path(request.folder, REPORT_FILE).read_bytes())


def _with_tables(value: Any, tables: Mapping[str, Path]) -> Any:
    """A DataFrame is read from its temporary file. The end of its location is the same after a volume is mapped."""
    if isinstance(value, dict):
        return {field: _with_tables(item, tables) for field, item in value.items()}
    if isinstance(value, list):
        return [_with_tables(item, tables) for item in value]
    return next((str(file) for at, file in tables.items() if Path(at).parts[-2:] == Path(str(value)).parts[-2:]), value)


class _LogOnly:
    """The Events and the progress would be those of a job that trains."""

    def __init__(self, display: Display) -> None:
        self.log = display.log

    def line(self, text: str) -> None:
        pass

    def update(self, status: JobStatus) -> None:
        pass


def _about_memory(report: CheckReport, limit: str | int | None) -> Iterator[JobWarning]:
    if limit and (peak := report.peak_memory_bytes or 0) > parse_quantity(limit):
        message = f"A node needed {byte_count(peak)}, and its limit is {limit}. Raise resources.limits.memory."
        yield JobWarning(reason="OverMemoryLimit", message=message)


def described(name: str, report: CheckReport) -> str:
    rows: dict[str, str] = {}
    if report.total_steps is not None:
        rows["data"] = f"{report.train_examples:,} examples to train on, and {report.eval_examples:,} to evaluate"
        rows["steps"] = f"{report.total_steps:,}, with {report.total_tokens:,} tokens; {report.steps_taken} were tried"
    if row := report.row:
        rows["first row"] = f"{row.text} ({row.tokens} tokens)"
        rows |= {"its target": row.target} if row.target else {}
    if report.parameters and report.state_bytes:
        sharded = f", or {byte_count(size)} when sharded" if (size := report.sharded_state_bytes) else ""
        state = f"{byte_count(report.state_bytes)} in each process{sharded}"
        rows["model"] = f"{report.parameters:,} parameters; weights, gradients and optimizer take at most {state}"
    if report.peak_memory_bytes:
        on_gpu = f", and {byte_count(size)} on a GPU" if (size := report.peak_gpu_memory_bytes) else ""
        rows["peak memory"] = f"about {byte_count(report.peak_memory_bytes)} on a node{on_gpu}"
    if expected := report.expected_seconds:
        parts = ", ".join(f"{part} {duration(seconds)}" for part, seconds in expected if part != "total")
        rows["time"] = f"about {duration(expected.total)} ({parts})"
        rows["measured on"] = f"this machine, as {report.hardware}"
    count = len(report.warnings)
    caveat = f", with {count} warning{'s' * (count > 1)}" if count else ""
    return "\n".join(
        [
            f"{name} passes the check{caveat}.",
            *aligned([(label, one_line(text)) for label, text in rows.items()], indent="  "),
            *warning_lines(report.warnings),
            *(f"Note: {one_line(note)}" for note in report.notes),
        ]
    )
