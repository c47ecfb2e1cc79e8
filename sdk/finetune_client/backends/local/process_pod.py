"""A pod's trainer container, run as a process."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from finetune_api import names
from finetune_api.base import JsonObject
from finetune_client.backends.local.environment import Placement, process_command, process_environment
from finetune_operator.planning import Exit, Pod, trainer_of


class ProcessPod:
    def __init__(self, manifest: JsonObject, placement: Placement, show: Callable[[str], None]) -> None:
        self._metadata = manifest["metadata"]
        self._grace = timedelta(seconds=manifest["spec"]["terminationGracePeriodSeconds"])
        self._placement = placement
        self._deadline: datetime | None = None
        self._exit: Exit | None = None
        self._last_line = ""
        trainer = trainer_of(manifest)
        placement.folder.mkdir(parents=True)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._process = subprocess.Popen(
            process_command(trainer),
            cwd=trainer.get("workingDir"),
            env=process_environment(trainer, placement, os.environ, cores)
            | {names.PARENT_PID_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._relay_log, args=(show,), daemon=True)
        self._relay.start()

    def observe(self) -> Pod:
        if self._deadline and datetime.now(UTC) > self._deadline:
            self.kill()
        if self._exit is None and (code := self._process.poll()) is not None:
            self._exit = self._finish(code)
        return Pod(
            name=self._metadata["name"],
            attempt=int(self._metadata["labels"][names.ATTEMPT_LABEL]),
            node=int(self._metadata["labels"][names.NODE_LABEL]),
            started=True,
            exit=self._exit,
            active=self._exit is None,
            deletion_deadline=self._deadline,
            progress_address=self._placement.progress_address,
        )

    def terminate(self) -> None:
        if self._deadline is None:
            self._deadline = datetime.now(UTC) + self._grace
            self._process.terminate()

    def kill(self) -> None:
        """Ends the launcher's child too, as the end of a container would. The ranks then end themselves."""
        if self._exit is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _finish(self, code: int) -> Exit:
        self.kill()
        self._relay.join(timeout=5)
        outcome = self._placement.outcome_file
        if outcome.exists():
            message = outcome.read_text(encoding="utf-8")
        else:
            message = self._last_line if code > 0 else "the launcher was killed."
        return Exit(code if code >= 0 else 128 - code, datetime.now(UTC), message)

    def _relay_log(self, show: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            for line in log:
                # As on a terminal, a progress bar shows only as it was last drawn.
                self._last_line = line.decode(errors="replace").rstrip().rpartition("\r")[2]
                show(self._last_line)
