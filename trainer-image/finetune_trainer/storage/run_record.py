"""The run record: which run an output belongs to, and which files that run wrote. `docs/checkpoints.md` has the format.

Only a file that the record lists, and whose checksum still matches, is ever replaced or removed.
"""

from collections.abc import Iterable

from pydantic import Field, ValidationError

from finetune_api.base import JsonObject
from finetune_api.names import RECORD_FILE
from finetune_api.status import JobWarning, Result
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import Storage
from finetune_trainer.storage.manifest import Versioned

FORMAT_VERSION = 1
# Only a script's record has this among its settings.
SCRIPT_KEY = "script"
NEW_RUN_ID = (
    "To train on the files as they are now, change spec.runId, which gives the run an output of its own, "
    "or replace this one with spec.ifOutputExists: Overwrite (locally, --overwrite)."
)


class RunRecord(Versioned):
    job: str
    uid: str
    run_id: str | None = None
    run: str | None = None
    settings: JsonObject
    """All that shapes the export. Two runs with the same settings are the same run."""
    spec: JsonObject | None = None
    """The recipe or the script, with credentials hidden, for `finetune compare`."""
    result: Result | None = None
    """Set once the export is complete."""
    warnings: list[JobWarning] = Field(default_factory=list)
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each exported file."""
    replacing: dict[str, str] = Field(default_factory=dict)
    """The same for an earlier export's files, while they are being replaced."""
    foreign: list[str] | None = None
    """While a script runs, in place of `files`: the files and folders that are not its own."""
    is_complete: bool = False
    """This very run of a script has ended well. `result` may also be that of an earlier one, whose work it found."""
    folders: str | None = None
    """A digest of the folders that a script's arguments named when its run began."""
    earlier_model: str | None = None
    """A digest of the `model/` that was there before the script's run, and so is not its result."""

    def is_named_in(self, output: object) -> bool:
        """Then the output has `$(FINETUNE_RUN)` in it, and a new runId is all that another run needs."""
        return bool(self.run and self.run in str(output))

    def write(self, output: Storage) -> None:
        output.write(RECORD_FILE, (self.model_dump_json(indent=2, exclude_defaults=True) + "\n").encode())

    def unchanged_files(self, output: Storage, present: Iterable[str]) -> dict[str, str]:
        """Those of the present files that are still as a run wrote them, with their checksums."""
        digests = {name: output.digest(name) for name in present if name in self.files or name in self.replacing}
        return {
            name: digest
            for name, digest in digests.items()
            if digest and digest in (self.files.get(name), self.replacing.get(name))
        }


def read_record(output: Storage) -> RunRecord | None:
    if (content := output.read(RECORD_FILE)) is None:
        return None
    place = output / RECORD_FILE
    try:
        if (version := Versioned.model_validate_json(content).format_version) > FORMAT_VERSION:
            raise InvalidInput(
                f"{place} has format {version}, and this release reads {FORMAT_VERSION}. Use a newer trainer image."
            )
        return RunRecord.model_validate_json(content)
    except ValidationError:
        raise InvalidInput(
            f"{place} is damaged, so the job cannot tell which files there are its own. Choose another output."
        ) from None
