"""Errors that another attempt cannot mend. Any other exception is worth a retry."""

from finetune_api import messages


class FinalError(Exception):
    reason: str


class InvalidInput(FinalError):
    """The data, the model, the output or a setting is wrong."""

    reason = messages.INVALID_INPUT


class Diverged(FinalError):
    reason = messages.DIVERGED
