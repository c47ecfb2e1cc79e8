"""The folder through which a node's workers and its launcher talk."""

import json
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from finetune_api.messages import PEER_LOST, Fault, ProgressReport
from finetune_api.status import Progress, Result
from finetune_trainer.runtime.redaction import redacted

FOLDER_VARIABLE = "FINETUNE_SCRATCH"
# With JSON's escapes and the progress beside it, a fault must still fit a termination message.
_MAX_FAULT_BYTES = 1500


@dataclass(frozen=True)
class WorkerChannel:
    folder: Path

    @classmethod
    def from_environment(cls) -> Self:
        return cls(Path(os.environ[FOLDER_VARIABLE]))

    def post_progress(self, progress: Progress) -> None:
        before = self.progress().progress
        if before is None or before.step != progress.step:
            (self.folder / "stepped").touch()
        if before is None or before.checkpoint_step != progress.checkpoint_step:
            (self.folder / "saved").touch()
        self._post("progress", ProgressReport(progress=progress).encode())

    def seconds_since_step(self) -> float | None:
        return self._age("stepped")

    def seconds_since_checkpoint(self) -> float | None:
        """Until this attempt has saved one, since its first progress."""
        return self._age("saved")

    def post_token_rate(self, tokens_per_second: float | None) -> None:
        self._post("token-rate", json.dumps(tokens_per_second))

    def token_rate(self) -> float | None:
        rate: float | None = json.loads(self._read("token-rate") or "null")
        return rate

    def post_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds a line to the file that the tracker follows."""
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, "time": time.time(), "metrics": dict(metrics)}) + "\n")

    @property
    def metrics_file(self) -> Path:
        return self.folder / "metrics.jsonl"

    def post_result(self, result: Result) -> None:
        self._post("result", result.model_dump_json())

    def post_value(self, value: str) -> None:
        self._post("value", value)

    def value(self) -> str | None:
        return self._read("value").decode() or None

    def post_fault(
        self,
        sender: str,
        reason: str,
        message: str,
        *,
        is_secondary: bool = False,
        at: float | None = None,
        traceback: str | None = None,
    ) -> None:
        """Keeps a sender's first fault, since later ones follow from it."""
        if (self.folder / f"fault-{sender}.json").exists():
            return
        one_line = " ".join("".join(c if c.isprintable() else " " for c in redacted(message, os.environ)).split())
        clipped = one_line.encode()[:_MAX_FAULT_BYTES].decode(errors="ignore")
        fault = Fault(
            reason=reason, message=clipped, time=at or time.time(), is_secondary=is_secondary, traceback=traceback
        )
        self._post(f"fault-{sender}", fault.model_dump_json())

    def post_training(self) -> None:
        """From now on the workers have steps to lose, and they look for a request to stop."""
        (self.folder / "training").touch()

    def is_training(self) -> bool:
        return (self.folder / "training").exists()

    def request_stop(self) -> None:
        (self.folder / "stop").touch()

    def is_stop_requested(self) -> bool:
        return (self.folder / "stop").exists()

    def post_group(self, rank: int) -> None:
        """The caller leads the process group of a script's rank."""
        self._post(f"group-{rank}", str(os.getpid()))

    def groups(self) -> set[int]:
        return {int(path.read_text()) for path in self.folder.glob("group-*.json")}

    def request_upload(self) -> None:
        (self.folder / "upload").touch()

    def is_upload_requested(self) -> bool:
        return (self.folder / "upload").exists()

    def answer_upload(self, *, is_behind: bool) -> None:
        self._post("behind", json.dumps(is_behind))
        (self.folder / "upload").unlink()

    def has_checkpointed(self) -> bool:
        return bool(self._read("behind"))

    def is_output_behind(self) -> bool:
        return self._read("behind") == b"true"

    def progress(self) -> ProgressReport:
        return ProgressReport.decode(self._read("progress")) or ProgressReport()

    def result(self) -> Result | None:
        return Result.model_validate_json(text) if (text := self._read("result")) else None

    def first_fault(self) -> Fault | None:
        """A rank that only lost its peer is never the cause, even if it was quicker to say so."""
        faults = [Fault.model_validate_json(path.read_bytes()) for path in self.folder.glob("fault-*.json")]
        return min(faults, key=lambda fault: (fault.reason == PEER_LOST, fault.time), default=None)

    def _post(self, name: str, text: str) -> None:
        # A script's own processes and threads may post at once.
        draft = self.folder / f"{name}.{os.getpid()}.{threading.get_ident()}.draft"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.folder / f"{name}.json")

    def _age(self, name: str) -> float | None:
        path = self.folder / name
        return max(0.0, time.time() - path.stat().st_mtime) if path.exists() else None

    def _read(self, name: str) -> bytes:
        path = self.folder / f"{name}.json"
        return path.read_bytes() if path.exists() else b""
