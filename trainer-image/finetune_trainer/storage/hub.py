"""Retries transient errors of the Hugging Face hub, and explains the permanent ones."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tenacity
from huggingface_hub import constants as hub_settings
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from finetune_trainer.runtime.errors import (
    ExplainedError,
    HubUnavailable,
    InvalidInput,
    causes_of,
    is_out_of_memory,
    is_storage_fault,
)

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS = (2, 8)


def fetch(kind: str, name: str, load: Callable[[], T]) -> T:
    """`kind` is "model" or "data set"."""

    def attempt() -> T:
        try:
            return load()
        except Exception as error:
            if isinstance(error, ExplainedError) or is_out_of_memory(error) or is_storage_fault(error):
                raise
            cause = _describe_if_transient(f"The {kind} {name}", error)
            raise HubUnavailable(f"could not fetch {name}: {cause}") from None

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(HubUnavailable),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_SECONDS)),
        stop=tenacity.stop_after_attempt(len(RETRY_SECONDS) + 1),
        before_sleep=lambda state: log.warning(
            "Trying again in %d s: %s.", state.upcoming_sleep, state.outcome and state.outcome.exception()
        ),
        reraise=True,
    )(attempt)


def _describe_if_transient(subject: str, error: Exception) -> str:
    """Raises InvalidInput for a permanent error."""
    causes = list(causes_of(error, also_hidden=True))
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes)
    status = next(filter(None, statuses), None)
    if status in (401, 403, 404):
        raise InvalidInput(
            f"{subject} is neither a folder nor open to this job on the hub (HTTP {status}). "
            "Check the name. A private or gated one needs HF_TOKEN in spec.env."
        ) from None
    if status:
        return f"the hub answered HTTP {status}"
    unreached = any(isinstance(c, LocalEntryNotFoundError | OfflineModeIsEnabled | ConnectionError) for c in causes)
    if unreached and hub_settings.HF_HUB_OFFLINE:
        raise InvalidInput(f"{subject} is not in the cache, and HF_HUB_OFFLINE is set.") from None
    if unreached or any(type(cause).__module__.startswith("httpx") for cause in causes):
        return "the hub cannot be reached"
    if "trust_remote_code" in str(error) and subject.startswith("The model"):
        raise InvalidInput(
            f"{subject} needs its own Python code. If you trust it, set recipe.trustRemoteCode, "
            "or give `finetune predict` --trust-remote-code."
        ) from None
    raise InvalidInput(f"{subject} cannot be loaded: {' '.join(str(error).split())[:400]}") from None
