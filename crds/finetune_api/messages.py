"""What the operator and a trainer tell each other, and the format of the trainer's JSON log.

A running job keeps its image while the operator is upgraded, so the two may be of different releases. Messages
therefore only ever gain optional fields.
"""

import re
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError
from pydantic_core import from_json

from finetune_api.base import JsonObject, Record
from finetune_api.status import Progress, Result, StepTimes, Tally, Warnings

MAX_MESSAGE_BYTES = 4096  # where Kubernetes cuts a termination message
# A script's value that does not fit there follows this, as one line of node 0's log.
VALUE_LINE_PREFIX = "finetune-value: "
MAX_VALUE_BYTES = 2**20

NEEDS_NEW_LAUNCHER = 3

IfOutputExists = Literal["Fail", "Overwrite", "Reuse"]

INVALID_INPUT = "InvalidInput"
DIVERGED = "Diverged"
TRAINER_ERROR = "TrainerError"
OUT_OF_MEMORY = "OutOfMemory"
PEER_LOST = "PeerLost"
STALLED = "Stalled"
STARTUP_DEADLINE_EXCEEDED = "StartupDeadlineExceeded"
# What another attempt cannot fix.
FINAL_REASONS = frozenset({INVALID_INPUT, DIVERGED})

HOLD_SECONDS = 20
# As text or as JSON, and perhaps after a line that a script has left unfinished.
_BANNER = re.compile(r'Attempt [0-9]+ starts in this pod, as node-([0-9]{1,4}) of [0-9]+("})?$')

# These are terminal escapes or bidirectional overrides, or make `kubectl get -o yaml` fail for the whole list.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")


def printable(text: str) -> str:
    """Spells such characters as JSON does, so that a text which is JSON keeps its meaning."""
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def one_line(text: str) -> str:
    """For a user's text inside a line of ours, where a line break could pass for the start of another."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _with_printable_texts(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_printable_texts, value))
    if isinstance(value, dict):
        return {printable(key): _with_printable_texts(item) for key, item in value.items()}
    return printable(value) if isinstance(value, str) else value


class Message(Record):
    version: Literal[1] = 1
    max_bytes: ClassVar[int] = MAX_MESSAGE_BYTES

    def encode(self) -> str:
        return self.model_dump_json(exclude_none=True)

    @property
    def fits(self) -> bool:
        return len(self.encode().encode()) <= self.max_bytes

    @classmethod
    def decode(cls, text: str | bytes) -> Self | None:
        """Returns None for anything else: a user's image can write what it likes."""
        content = text.encode(errors="replace") if isinstance(text, str) else text
        if len(content) > cls.max_bytes:
            return None
        try:
            # Escapes lengthen a text, and the limits must hold for what reaches the status.
            return cls.model_validate(_with_printable_texts(from_json(content)))
        except ValueError:
            return None


class Assignment(Record):
    """From the operator to every node, in an environment variable."""

    version: int | None = None
    """`NEEDS_NEW_LAUNCHER` where release 0.3.0 would overlook a field, and so train something else."""
    is_standby: bool | None = None
    """The launcher starts no ranks until an `Order` says which node it is."""
    recipe: JsonObject | None = None
    script_parts: int | None = None
    """In place of a recipe: the number of variables that the script is cut into."""
    launcher: str | None = None
    """Unset for torchrun."""
    tracking: JsonObject | None = None
    accelerator: str | None = None
    job_uid: str | None = None
    run_id: str | None = None
    if_output_exists: IfOutputExists | None = None
    startup_deadline_seconds: int = 1800
    stall_timeout_seconds: int = 1800
    env_digest: str | None = None
    """For a script, whose settings may lie in `spec.env`."""
    env_names: list[str] | None = None
    """The names of the variables in `spec.env` that have a literal value."""
    run: str | None = None
    pod: str | None = None
    micro_batch_limit: int | None = None
    unfinished_outputs: list[str] | None = None
    """Of earlier runs whose checkpoints this one may take over, newest first."""
    completed_before: bool | None = None
    """The job has gone back to a run in which every node succeeded. Node 0's record alone cannot tell that."""
    provenance: JsonObject | None = None
    """The job's part of it: the image, and the labels and annotations that people wrote."""


class ProgressReport(Message):
    """From node 0, on its progress port. It is empty until training starts."""

    attempt: Tally | None = None
    step_times: StepTimes | None = None
    progress: Progress | None = None
    warnings: Warnings | None = None


class Fault(Record):
    reason: str
    message: str
    time: float
    """Seconds since the epoch, to tell the first fault from those that followed."""
    is_secondary: bool = False
    """The cause is probably on another node, as it always is with PeerLost."""
    traceback: str | None = None
    exit_code: int | None = None
    """Of a script's command."""
    micro_batch_limit: Annotated[int, Field(ge=1, le=2**31)] | None = None
    """After a GPU ran out of memory: the rows or tokens in a micro-batch with which the next attempt may fit."""


class Outcome(Message):
    """From every node, as its termination message. Only node 0 has a result."""

    attempt: Tally | None = None
    """The attempt that this is about, which may be an earlier one if the launcher was waiting for the next."""
    step_times: StepTimes | None = None
    result: Result | None = None
    progress: Progress | None = None
    fault: Fault | None = None
    warnings: Warnings | None = None


class Rendezvous(Record):
    """A node's place in an attempt."""

    node: int
    nodes: int
    master: str
    port: int

    def variables(self, attempt: int, processes: int) -> dict[str, str]:
        values = {
            "WORLD_SIZE": self.nodes * processes,
            "RANK": self.node * processes,
            "LOCAL_RANK": 0,
            "MASTER_ADDR": self.master,
            "MASTER_PORT": self.port,
            "PET_NNODES": self.nodes,
            "PET_NPROC_PER_NODE": processes,
            "PET_NODE_RANK": self.node,
            "PET_MASTER_ADDR": self.master,
            "PET_MASTER_PORT": self.port,
            "FINETUNE_ATTEMPT": attempt,
        }
        return {name: str(value) for name, value in values.items()}


class Start(Record):
    """All that can differ between two attempts in one pod. It has no command and no variable of its own choice."""

    rendezvous: Rendezvous
    micro_batch_limit: int | None = None
    if_output_exists: IfOutputExists | None = None
    startup_deadline_seconds: int


class Order(Message):
    """From the operator to a launcher, on its progress port. It states what should be, so it can be repeated."""

    ended: int
    """This attempt and all before it are over, so their ranks must stop."""
    grace_seconds: int
    """How long they may take to save."""
    has_dead_node: bool | None = None
    """A machine is down, so a rank that waits in a collective would wait in vain."""
    start: Start | None = None
    """For the attempt after `ended`, if this pod is one of its nodes."""


class LauncherState(Message):
    """A launcher's answer to an `Order`."""

    max_bytes = 2 * MAX_MESSAGE_BYTES

    attempt: Tally
    """The attempt that runs in this pod, or else the latest one that never will again."""
    is_waiting: bool
    """No rank is left, and the next attempt can start at once."""
    is_setting_up: bool = False
    """The attempt has begun, but its script has not: it lacks its packages or its output."""
    outcome: Outcome | None = None
    """Of that attempt, if it ran and has ended here."""

    @property
    def tag(self) -> str:
        """The ETag. A request that has it in If-None-Match is answered once it changes, or after `HOLD_SECONDS`."""
        return f'"{self.attempt}-{int(self.is_waiting)}-{int(self.is_setting_up)}"'


def attempt_banner(attempt: int, rendezvous: Rendezvous) -> str:
    """A launcher logs this, so that a reader of the pod's log knows which node the next lines are from."""
    return f"Attempt {attempt} starts in this pod, as node-{rendezvous.node} of {rendezvous.nodes}"


def node_in_banner(line: str) -> int | None:
    found = _BANNER.search(line[-100:])
    return int(found[1]) if found else None


class LogRecord(Record):
    time: datetime
    level: str
    logger: str
    job: str
    attempt: int
    node: int
    message: str
    exception: str | None = None


def readable(line: str) -> str:
    """Returns a record as the text log would have had it. Any other line, a script's own JSON too, stays as it is."""
    try:
        record = LogRecord.model_validate_json(line) if line.startswith("{") else None
    except ValidationError:
        record = None
    if record is None:
        return line
    text = f"{record.time:%H:%M:%S} {record.logger}: {record.message}"
    return f"{text}\n{record.exception}" if record.exception else text
