"""Decides which MLflow run an attempt writes to, and with which parameters and metric names.

The run's tags are the only record of that, so nothing else can disagree with them.
"""

import contextlib
import hashlib
import itertools
import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.recipe import Recipe
from finetune_api.validation import InvalidResource, parse
from finetune_trainer.runtime.logs import redacted
from finetune_trainer.tracking.messages import TrackerConfig

KEY_TAG = "finetune.key"
LINEAGE_TAG = "finetune.lineage"
ATTEMPT_TAG = "finetune.attempt"
_OUTPUT_ID_FILE = ".mlflow-output-id"
_MOST_CHARACTERS = 240  # of 250, with room for a number


@dataclass(frozen=True)
class Candidate:
    id: str
    status: str
    tags: Mapping[str, str]

    @property
    def is_used(self) -> bool:
        """The attempt's tag is set after the run is made, by a tracker that has heard of it."""
        return ATTEMPT_TAG in self.tags


def key(config: TrackerConfig) -> str:
    """The same in all attempts of one runId of one job."""
    return _digest(config.uid, config.run_id)


def lineage(config: TrackerConfig, parameters: Mapping[str, str]) -> str:
    """The same also for a job that is made again, or run again locally, and so resumes from the output."""
    return _digest(_output_id(config.output) or config.uid, config.job, config.run_id, parameters)


def choose(with_key: Sequence[Candidate], with_lineage: Sequence[Candidate]) -> Candidate | None:
    """Both lists are newest first. Another job's run is continued only if it was interrupted."""
    if with_key:
        return next((run for run in with_key if run.is_used), with_key[-1])
    latest = next((run for run in with_lineage if run.is_used), None)
    return latest if latest and latest.status in ("RUNNING", "KILLED") else None


def is_superseded(config: TrackerConfig, tags: Mapping[str, str]) -> bool:
    """A pod can live on behind a partition, and its end is not the run's."""
    attempt = tags.get(ATTEMPT_TAG, "")
    return tags.get(KEY_TAG) == key(config) and attempt.isdecimal() and int(attempt) > config.attempt


def _output_id(output: str | None) -> str | None:
    """A path does not tell two volumes apart, nor an output from the one that was deleted before it."""
    if output is None or is_bucket_url(output):
        return output
    path = Path(output, _OUTPUT_ID_FILE)
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(uuid.uuid4().hex)
        return path.read_text(errors="replace")
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def parameters_of(config: TrackerConfig, environment: Mapping[str, str]) -> dict[str, str]:
    given = dict(_flattened(_with_defaults(config.recipe))) if config.recipe else config.script_parameters
    return {name: redacted(value, environment) for name, value in given.items()}


def _with_defaults(written: JsonObject) -> JsonObject:
    try:
        recipe = parse(Recipe, written)
    except InvalidResource:  # a worker fails the job for it
        return written
    return recipe.model_dump(mode="json", exclude_none=True) | {"training": recipe.training.with_defaults()}


def _flattened(fields: JsonObject, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Names:
    """Fits users' names to MLflow's rules, since it refuses a batch for one bad name."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        """Two names never become one."""
        if name not in self._given:
            fitted, taken = _fitted(name), set(self._given.values())
            choices = itertools.chain([fitted], (f"{fitted}_{number}" for number in itertools.count(2)))
            self._given[name] = next(choice for choice in choices if choice not in taken)
        return self._given[name]


def _fitted(name: str) -> str:
    """It must also be a plain relative path."""
    parts = re.sub(r"[^\w/.\- :]", "_", name[:_MOST_CHARACTERS]).split("/")
    path = "/".join(part for part in parts if part.strip(". "))
    return re.sub(r"^\.\.", "__", path) or "_"
