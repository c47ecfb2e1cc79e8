"""The errors that need no traceback. Another attempt cannot mend a FinalError. Any other is worth a retry."""

from finetune_api import messages


class ExplainedError(Exception):
    reason = messages.TRAINER_ERROR


class StorageFailed(ExplainedError):
    pass


class HubUnavailable(ExplainedError):
    pass


class Fenced(ExplainedError):
    """This attempt may no longer write to the output."""


class Stopped(ExplainedError):
    """The ranks agreed to stop. The cause is with the node that was told to."""

    reason = messages.PEER_LOST


class FinalError(ExplainedError):
    pass


class InvalidInput(FinalError):
    """The data, the model, the output or a setting is wrong."""

    reason = messages.INVALID_INPUT


class Diverged(FinalError):
    reason = messages.DIVERGED
