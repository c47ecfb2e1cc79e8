"""The launchers of a script: once on each node, or once for each rank under torchrun, MPI or MLX."""

import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import psutil

from finetune_api.credentials import redacted, redacted_json, redacted_script, redacted_variables
from finetune_api.job import Script
from finetune_api.messages import INVALID_INPUT, Assignment
from finetune_api.names import PARENT_PID_VARIABLE
from finetune_api.runtime import Launcher as LauncherName
from finetune_api.status import Result
from finetune_trainer.launcher.launchers import Launcher, Process
from finetune_trainer.runtime.channel import (
    CommandEnded,
    HandlesStop,
    ProcessGroup,
    ReturnValue,
    RunResult,
    StopRequested,
    UploadFinished,
    UploadRequested,
    WorkerChannel,
)
from finetune_trainer.runtime.errors import Fenced, InvalidInput, explain
from finetune_trainer.runtime.process import in_background
from finetune_trainer.script.commands import starts_own_processes
from finetune_trainer.script.files import files_under, stamp_of
from finetune_trainer.script.output import ScriptOutput, ScriptRun, named_paths, settings_of
from finetune_trainer.script.processes import ScriptProcesses
from finetune_trainer.script.reporting import OUTPUT_FOLDER_VARIABLE
from finetune_trainer.script.startup.finetune_hooks import ALONE, REFUSED
from finetune_trainer.script.workspace import CODE_FOLDER, prepare_workspace
from finetune_trainer.storage.lock import Writer

log = logging.getLogger(__name__)

_LOCK_CHECK_SECONDS = 5


class PlainLauncher(Launcher):
    """Runs a script's command once on the node, and looks after its output."""

    runs_script = True
    kind: LauncherName = "plain"

    def __init__(self, channel: WorkerChannel, script: Script, assignment: Assignment) -> None:
        super().__init__(channel)
        self._script, self._accelerator = script, assignment.accelerator
        job, location = os.environ["FINETUNE_JOB"], os.environ["FINETUNE_OUTPUT"]
        self._is_first_node = os.environ["RANK"] == "0"
        named = named_paths(script, location)
        variables = {name: os.environ.get(name, "") for name in assignment.env_names or ()}
        run = ScriptRun(
            Writer(job=job, uid=assignment.job_uid or job, attempt=int(os.environ["FINETUNE_ATTEMPT"])),
            assignment.run_id,
            assignment.run,
            settings_of(script, assignment.env_digest, named),
            assignment.if_output_exists,
            self._is_first_node,
            assignment.unfinished_outputs or (),
            named,
            {"script": redacted_script(script.as_written()), "env": redacted_variables(variables)},
        )
        self._completed_before = assignment.completed_before
        self._output = ScriptOutput(location, channel.folder, run)
        self._code = channel.folder / CODE_FOLDER
        self._given_files: set[tuple[str, object]] = set()
        self._processes = ScriptProcesses()
        self._upload: Future[None] | None = None
        self._lock_check: Future[None] | None = None
        self._next_lock_check = 0.0

    def set_up(self) -> None:
        channel = self._channel
        if self._completed_before and (stored := self._output.stored_result()):
            log.info("This run has already finished in %s. The script does not run again", self._output.location)
            channel.send(RunResult(result=stored.replace(value=None), is_stored=True))
            if stored.value:
                channel.send(ReturnValue(as_json=stored.value))
            self.has_stored_result = True
            return
        # First, so that a script which cannot start has removed nothing.
        channel.send(prepare_workspace(self._script, channel.folder, self.kind, self._accelerator))
        self._given_files = self._code_files()
        self._output.open(lambda: channel.has(StopRequested))
        if self._output.is_retry_from_nothing and self._is_first_node:
            message = "This attempt starts from the beginning, since the earlier ones saved nothing in spec.output."
            self._warn("StartedOver", f"{message} To resume, save checkpoints in finetune_trainer.output_folder().")

    def start(self, environment: Mapping[str, str]) -> None:
        own = {OUTPUT_FOLDER_VARIABLE: str(self._output.folder), PARENT_PID_VARIABLE: str(os.getpid())}
        self._child = self._spawn({**environment, **own})

    def _spawn(self, environment: Mapping[str, str]) -> Process:
        return Process([sys.executable, "-m", "finetune_trainer.script.rank"], env=environment, start_new_session=True)

    def forward_stop(self) -> bool:
        groups = [group.id for group in self._channel.read_all(ProcessGroup)]
        # A script that calls `should_stop` gets no signal, but what it leaves behind does.
        if not self._channel.has(HandlesStop) or len(self._channel.read_all(CommandEnded)) == len(groups):
            self._processes.terminate()
        return not (self._processes.running() or any(map(psutil.pid_exists, groups)))  # torchrun would wait for others

    def poll(self) -> int | None:
        self._look_after_output()
        return self._child.poll()

    def _look_after_output(self) -> None:
        self._raise_for(REFUSED)
        if (self._upload is None or self._upload.done()) and self._channel.has(UploadRequested):
            self._upload = in_background(self._upload_checkpoint)
        # A script writes to a volume directly, so only ending it keeps it from an output that it has lost.
        if self._lock_check and self._lock_check.done() and isinstance(error := self._lock_check.exception(), Fenced):
            raise error
        if (self._lock_check is None or self._lock_check.done()) and time.monotonic() > self._next_lock_check:
            self._lock_check = in_background(self._output.check_lock)
            self._next_lock_check = time.monotonic() + _LOCK_CHECK_SECONDS

    def kill(self) -> int:
        self._processes.kill()
        self._child.kill()
        return self._child.wait()

    def finish(self, code: int, is_grace_over: Callable[[], bool]) -> int:
        channel, output = self._channel, self._output
        # The shell that started them has gone.
        while (was_stopped := channel.has(StopRequested)) and self._processes.running() and not is_grace_over():
            self.forward_stop()
            self._look_after_output()
            time.sleep(0.1)
        channel.send(StopRequested())  # so that no rank reports the kill as a fault of its own
        self._processes.kill()
        if self._upload:
            self._upload.result()
        # A script that exits with 0 after it was told to stop has saved its work, but has not finished it.
        code = code or int(was_stopped)
        self._raise_for(REFUSED)
        if code == 0:
            self._raise_for(ALONE)
        if self._is_first_node:
            self._keep_working_folder()
        result = None
        if self._is_first_node and not code:
            reported = channel.read(RunResult) or RunResult(result=Result())
            result = reported.result.replace(model=output.find_model())
            channel.send(RunResult(result=result))
        # An interrupted script may have left an incomplete checkpoint, which must not follow a complete one.
        if not (code and channel.has(UploadFinished)):
            output.upload()
        value = channel.read(ReturnValue)
        output.record_end(
            result and result.replace(value=value and json.dumps(redacted_json(json.loads(value.as_json))))
        )
        return code

    def close(self) -> None:
        self._processes.kill()
        self._output.close()

    def _raise_for(self, kind: str) -> None:
        """For a message that the hooks in the script's own processes have left."""
        left = []
        for path in self._channel.folder.glob(f"{kind}*"):
            with contextlib.suppress(FileNotFoundError):
                left.append((path.stat().st_mtime, path.read_text()))
        if left:
            # The earliest timestamp makes this fault precede every exit that the hooks caused.
            at, message = min(left)
            self._channel.send_fault("launcher", INVALID_INPUT, message, at=at)
            raise InvalidInput(message)

    def _code_files(self) -> set[tuple[str, object]]:
        return {(name, stamp_of(self._code / name)) for name in files_under(self._code)}

    def _keep_working_folder(self) -> None:
        """Files within the working folder keep their relative paths, and so do those beside it."""
        created = sorted(name for name, _ in self._code_files() - self._given_files)
        inner = f"{os.path.normpath(self._script.working_dir or '.')}/"
        within = [name.removeprefix(inner) for name in created if name.startswith(inner)]
        self._output.keep(self._code / inner, within)
        self._output.keep(self._code, [name for name in created if not name.startswith(inner)])
        if created and not self._output.location:
            self._warn(
                "FilesNotKept", f"The script created {redacted(created[0])[:200]}, which is lost. Set spec.output."
            )

    def _warn(self, reason: str, message: str) -> None:
        log.warning("%s: %s", reason, message)
        self._channel.warn(reason, message)

    def _upload_checkpoint(self) -> None:
        try:
            self._output.upload()
        except Exception as error:
            log.warning("The checkpoint is on this node only. %s", explain(error, "The upload")[1])
            self._channel.send(UploadFinished(succeeded=False))
        else:
            self._channel.send(UploadFinished(succeeded=True))
        self._channel.remove(UploadRequested)


class TorchrunLauncher(PlainLauncher):
    """Runs a script's command once for each rank, under torchrun."""

    kind = "torchrun"

    def _spawn(self, environment: Mapping[str, str]) -> Process:
        torchrun = [sys.executable, "-m", "finetune_trainer.launcher.torchrun"]
        return Process([*torchrun, "--module", "finetune_trainer.script.rank"], env=environment)


class MpiLauncher(PlainLauncher):
    """Runs a script's command once for each rank, under MPICH's process manager."""

    kind = "mpi"

    def _spawn(self, environment: Mapping[str, str]) -> Process:
        return Process([sys.executable, "-m", "finetune_trainer.launcher.mpi"], env=environment)


class MlxLauncher(PlainLauncher):
    """Runs a script's command once for each rank, in a ring of MLX's."""

    kind = "mlx"

    def _spawn(self, environment: Mapping[str, str]) -> Process:
        return Process([sys.executable, "-m", "finetune_trainer.launcher.mlx"], env=environment)


def script_launcher(assignment: Assignment, script: Script, channel: WorkerChannel) -> Launcher:
    if own := {"mpi": MpiLauncher, "mlx": MlxLauncher}.get(assignment.launcher or ""):
        return own(channel, script, assignment)
    runs_once = assignment.launcher == "plain" or starts_own_processes(
        [*(script.command or ["python", "main.py"]), *(script.args or [])]
    )
    return (PlainLauncher if runs_once else TorchrunLauncher)(channel, script, assignment)
