"""What `finetune check` asks of the trainer, and the report that it gets back."""

from pydantic import Field

from finetune_api.base import Record
from finetune_api.status import JobWarning


class CheckRequest(Record):
    folder: str
    """A temporary folder that all nodes see."""
    start_time: float
    """When the command began, in seconds since the epoch."""
    output: str | None
    """The job's own, if it is a folder of this machine. It is only read."""
    is_for_this_machine: bool
    processes: int
    """Those of the job itself, which for other hardware are not started."""
    uses_accelerator: bool


class ShownRow(Record):
    tokens: int
    text: str
    """The tokens, decoded."""
    target: str | None


class ExpectedSeconds(Record):
    total: float
    start: float
    training: float
    evaluation: float
    saving: float
    """The checkpoints and the export."""


class CheckReport(Record):
    """A field that is None could not be measured, or worked out, on this machine."""

    train_examples: int | None = None
    eval_examples: int | None = None
    total_steps: int | None = None
    total_tokens: int | None = None
    row: ShownRow | None = None
    parameters: int | None = None
    state_bytes: int | None = None
    """The weights, the gradients and the optimizer of one process, by their sizes."""
    sharded_state_bytes: int | None = None
    steps_taken: int = 0
    hardware: str | None = None
    """What the time and the memory were measured on."""
    peak_memory_bytes: int | None = None
    """Of all processes of the fullest node."""
    peak_gpu_memory_bytes: int | None = None
    expected_seconds: ExpectedSeconds | None = None
    warnings: list[JobWarning] = Field(default_factory=list)
    notes: list[str] = Field(default_factory=list)


REPORT_FILE = "report.json"
