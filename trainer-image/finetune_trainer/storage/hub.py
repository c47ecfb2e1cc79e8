"""The Hugging Face hub: which commit a run uses, its copies in a cache, and which of its errors are transient."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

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
from finetune_trainer.storage.cache import Cache, version_of

log = logging.getLogger(__name__)

T = TypeVar("T")
RETRY_SECONDS = (2, 8)
_RESOLVE_SECONDS = 10
_XET_ERROR = re.compile(r"(?i)\b(CAS (client|service) error|xethub)")


@dataclass(frozen=True)
class Repository:
    kind: Literal["model", "dataset"]
    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}s/{self.name}@{self.revision or ''}"

    def latest_commit(self) -> str | None:
        """None if the hub does not say. The download, if one is needed, then reports why."""
        import huggingface_hub

        try:
            if self.kind == "dataset":
                commit = huggingface_hub.dataset_info(self.name, timeout=_RESOLVE_SECONDS).sha
            else:
                url = huggingface_hub.hf_hub_url(self.name, "config.json", revision=self.revision)
                huggingface_hub.get_hf_file_metadata(url, timeout=_RESOLVE_SECONDS)  # which does not retry
                # A download by name also records the commit for later runs with HF_HUB_OFFLINE.
                commit = Path(
                    huggingface_hub.hf_hub_download(self.name, "config.json", revision=self.revision)
                ).parent.name
        except Exception as error:
            log.info("The hub did not say which commit of %s is the latest (%s)", self.name, type(error).__name__)
            return None
        return commit if commit and re.fullmatch("[0-9a-f]{40}", commit) else None


@dataclass(frozen=True)
class Downloads:
    """One run's view of the hub. It resolves each repository once, and checkpoints carry that to later attempts."""

    cache: Cache
    commits: dict[str, str] = field(default_factory=dict)
    legacy: bool = False
    """A run of release 0.3.0 used the cache's copy whatever its commit, and must get that copy again."""

    def commit_of(self, repository: Repository) -> str | None:
        return self.commits.get(str(repository))

    def find(self, repository: Repository, key: object) -> Path | None:
        """Returns the cache's copy of the run's commit, or its newest one if the hub does not answer."""
        kind = f"{repository.kind}s"
        if self.legacy and (entry := self.cache.get(kind, key, lambda entry: not version_of(entry))):
            return entry
        commit = self.commit_of(repository) or repository.latest_commit()
        entry = self.cache.get(kind, key, lambda entry: commit in (None, version_of(entry)))
        if commit := commit or (version_of(entry) if entry else None):
            self.commits[str(repository)] = commit
        return entry

    def keep(self, repository: Repository, key: object, files: Mapping[str, Path]) -> Path | None:
        return self.cache.put(f"{repository.kind}s", key, files, self.commit_of(repository) or "")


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
            "Check the name. A private or gated one needs HF_TOKEN in a Secret of spec.secrets."
        ) from None
    if status:
        return f"the hub answered HTTP {status}"
    # Its own errors are plain RuntimeErrors, which transformers reports as a missing file.
    if xet := next((str(c) for c in causes if isinstance(c, RuntimeError) and _XET_ERROR.search(str(c))), None):
        host = re.search(r"https?://([-.\w]+)", xet)
        return f"the hub's Xet storage at {host[1] if host else 'xethub.hf.co'} is busy or cannot be reached"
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
