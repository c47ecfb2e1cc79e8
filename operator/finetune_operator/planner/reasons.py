"""The reasons in conditions, attempts and Events. `docs/status.md` explains each."""

from finetune_api import messages

# The trainer reports these itself.
DIVERGED = messages.DIVERGED
INVALID_INPUT = messages.INVALID_INPUT
OUT_OF_MEMORY = messages.OUT_OF_MEMORY
PEER_LOST = messages.PEER_LOST
STALLED = messages.STALLED
STARTUP_DEADLINE_EXCEEDED = messages.STARTUP_DEADLINE_EXCEEDED
TRAINER_ERROR = messages.TRAINER_ERROR
FINAL = messages.FINAL_REASONS

# All is well.
QUEUED = "Queued"
STARTING = "Starting"
TRAINING = "Training"
SUCCEEDED = "Succeeded"
SPEC_CHANGED = "SpecChanged"
RUNTIME_CHANGED = "RuntimeChanged"
RUN_ID_CHANGED = "RunIdChanged"
SUSPENDING = "Suspending"
SUSPENDED = "Suspended"
RESUMED = "Resumed"
NODES_JOINED = "NodesJoined"
NORMAL = frozenset(
    {QUEUED, STARTING, TRAINING, SUCCEEDED}
    | {SPEC_CHANGED, RUNTIME_CHANGED, RUN_ID_CHANGED, SUSPENDING, SUSPENDED, RESUMED, NODES_JOINED}
)

# The job waits until someone fixes the cause.
RUNTIME_UNUSABLE = "RuntimeUnusable"
NOT_ALLOWED = "NotAllowed"
INVALID_SPEC = "InvalidSpec"
POD_REFUSED = "PodRefused"
QUEUE_UNAVAILABLE = "QueueUnavailable"
UNSCHEDULABLE = "Unschedulable"
CONTAINER_WAITING = "ContainerWaiting"

# Warnings about a job that keeps running.
CHANGE_NOT_APPLIED = "ChangeNotApplied"
NO_OUTPUT = "NoOutput"
QUEUE_LABEL_IGNORED = "QueueLabelIgnored"

# These never pass by themselves. Argo CD's health check has the same list.
NEEDS_A_PERSON = frozenset({RUNTIME_UNUSABLE, NOT_ALLOWED, INVALID_SPEC, QUEUE_UNAVAILABLE, CHANGE_NOT_APPLIED})

# An attempt ended, for a cause that the trainer does not report itself.
DISRUPTED = "Disrupted"
NODE_NOT_STARTED = "NodeNotStarted"
POD_FAILED = "PodFailed"
DEADLINE_EXCEEDED = "DeadlineExceeded"
BACKOFF_LIMIT_EXCEEDED = "BackoffLimitExceeded"


class Blocked(Exception):
    """No pods can be made for the job as things stand."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
