"""Decides which MLflow run an attempt writes to. The run's tags are the only record, so nothing can disagree."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_api.base import is_bucket_url
from finetune_trainer.tracking.desk import TrackerConfig

KEY_TAG = "finetune.key"
LINEAGE_TAG = "finetune.lineage"
ATTEMPT_TAG = "finetune.attempt"
_OUTPUT_ID_FILE = ".mlflow-output-id"


@dataclass(frozen=True)
class Candidate:
    id: str
    status: str
    tags: Mapping[str, str]

    @property
    def is_used(self) -> bool:
        """The attempt's tag is set after the run is made, by a tracker that has heard of it."""
        return ATTEMPT_TAG in self.tags


def key(order: TrackerConfig) -> str:
    """The same in all attempts of one runId of one job."""
    return _digest(order.uid, order.run_id)


def lineage(order: TrackerConfig, parameters: Mapping[str, str]) -> str:
    """The same also for a job that is made again, or run again locally, and so resumes from the output."""
    return _digest(_output_id(order.output) or order.uid, order.job, order.run_id, parameters)


def choose(with_key: Sequence[Candidate], with_lineage: Sequence[Candidate]) -> Candidate | None:
    """Both lists are newest first. Another job's run is continued only if it was interrupted."""
    if with_key:
        return next((run for run in with_key if run.is_used), with_key[-1])
    latest = next((run for run in with_lineage if run.is_used), None)
    return latest if latest and latest.status in ("RUNNING", "KILLED") else None


def is_superseded(order: TrackerConfig, tags: Mapping[str, str]) -> bool:
    """A pod can live on behind a partition, and its end is not the run's."""
    attempt = tags.get(ATTEMPT_TAG, "")
    return tags.get(KEY_TAG) == key(order) and attempt.isdecimal() and int(attempt) > order.attempt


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
