"""From a job as it was given, and the options beside it, to the jobs that are started. The commands share this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_client.grid import Axis, grid_jobs
from finetune_client.overrides import Override, overridden
from finetune_client.transfer.project import Snapshot, with_command, with_snapshot


@dataclass(frozen=True)
class Changes:
    overrides: Sequence[Override] = ()
    axes: Sequence[Axis] = ()
    project: Path | None = None
    command: Sequence[str] = ()
    name: str | None = None
    folders: Mapping[str, Path] = field(default_factory=dict)
    """Those that stand for volumes."""

    def __bool__(self) -> bool:
        return bool(self.overrides or self.axes or self.project or self.name)

    def edit(self, document: JsonObject) -> JsonObject:
        """Comes before validation, since a required field may be in the options alone."""
        if not isinstance(spec := document.get("spec", {}), dict) or not isinstance(document.get("metadata", {}), dict):
            return document
        spec = with_command(spec, self.command) if self.project else spec
        # Each of the grid's jobs sets these again. A value that removes something could not be given twice.
        firsts = [value for axis in self.axes if all(one.value is not None for one in axis) for value in axis[:1]]
        spec = overridden(spec, [*self.overrides, *firsts])
        named = {"metadata": document.get("metadata", {}) | {"name": self.name}} if self.name else {}
        return document | {"spec": spec} | named

    def jobs_of(self, edited: FineTuneJob) -> tuple[list[FineTuneJob], Snapshot | None]:
        job, snapshot = with_snapshot(edited, self.project, self.folders) if self.project else (edited, None)
        return grid_jobs(job, self.axes) if self.axes else [job], snapshot
