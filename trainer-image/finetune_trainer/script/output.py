"""A script's output: its lock and run record, its copy of a bucket, and what it left in its working folder.

A script writes where it likes, so its files are told from others' by what was there before it started.
"""

import contextlib
import hashlib
import itertools
import logging
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.job import Script
from finetune_api.messages import IfOutputExists
from finetune_api.names import MODEL_FOLDER
from finetune_api.status import Result
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.script.trainer_checkpoints import set_aside_incomplete
from finetune_trainer.storage import open_storage
from finetune_trainer.storage.base import in_removal_order, in_write_order
from finetune_trainer.storage.lock import OutputLock, Writer
from finetune_trainer.storage.manifest import file_digest, json_digest
from finetune_trainer.storage.run_record import FORMAT_VERSION, RECORD_FILE, SCRIPT_KEY, RunRecord, read_record
from finetune_trainer.storage.sync import BucketSync
from finetune_trainer.storage.volume import Volume

log = logging.getLogger(__name__)

_HASHED_BYTES = 2**26
_MOST_LISTED = 1000
_WORKING_FOLDER = "working-dir"
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_LINKED = ".linked-from-output"
_ADVICE = "Choose another output, or set spec.ifOutputExists to {}Reuse to work beside it."
_OVERWRITE = "Overwrite (locally, --overwrite) to replace it, or to "
Verdict = Literal["continue", "discard", "work beside"]


@dataclass(frozen=True)
class ScriptRun:
    writer: Writer
    run_id: str | None
    settings: JsonObject
    if_output_exists: IfOutputExists | None
    is_first_node: bool


def settings_of(script: Script, env_digest: str | None, output: str) -> JsonObject:
    """Only digests are stored, since an argument may be a credential."""
    words = [*(script.command or []), *(script.args or [])]
    paths = [Path(script.working_dir or "", word.rpartition("=")[2]) for word in words]
    readable = [path for path in paths if os.access(path, os.R_OK) and path.is_file()]
    named = [path for path in readable if not (output and Volume(Path(output)).contains(str(path)))]
    return {
        SCRIPT_KEY: json_digest([script.source, script.command, script.files, script.packages]),
        "arguments": json_digest(script.args),
        "env": env_digest,
        "files that its arguments name": json_digest([fingerprint(path) for path in named]),
    }


def decide(record: RunRecord | None, run: ScriptRun, output: str) -> Verdict:
    """Raises InvalidInput if the output holds another run's work, and the job does not say what to do with it."""
    if record is None or (record.uid, record.run_id) == (run.writer.uid, run.run_id):
        return "continue"
    is_script = SCRIPT_KEY in record.settings
    differing = [name for name, value in run.settings.items() if record.settings.get(name) != value]
    if run.if_output_exists == "Overwrite" and (record.result or differing):
        return "discard"
    if is_script and not (record.result and differing):
        return "continue"
    if run.if_output_exists == "Reuse":
        return "work beside"
    held = f"finished work with other settings ({', '.join(differing)})" if is_script else "the work of a recipe"
    raise InvalidInput(f"{output} holds {held}, from the job {record.job}. {_ADVICE.format(_OVERWRITE)}")


def fingerprint(path: Path) -> str:
    """The SHA-256, or for a large file its size and the SHA-256 of its start: checkpoints can fill terabytes."""
    if path.is_symlink() and not path.is_file():
        return f"link:{json_digest(str(path.readlink()))}"
    with path.open("rb") as file:
        digest, size = hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest(), os.fstat(file.fileno()).st_size
    return digest if size <= _HASHED_BYTES else f"{size}:{digest}"


def files_under(folder: Path, skipped: Collection[str] = (), prefix: str = "") -> Iterator[str]:
    """A link counts as a file. Another job's output within this one is left out."""
    with contextlib.suppress(OSError), os.scandir(folder / prefix) as entries:
        for entry in entries:
            if (name := prefix + entry.name) in skipped or entry.name == "__pycache__":
                continue
            if entry.is_symlink() or entry.is_file():
                yield name
            elif entry.is_dir() and not os.path.lexists(Path(entry, RECORD_FILE)):
                yield from files_under(folder, skipped, f"{name}/")


class ScriptOutput:
    """The folder that a script writes to. With an output in a bucket, it is the node's own copy."""

    def __init__(self, location: str, scratch: Path, run: ScriptRun) -> None:
        is_mounted = location and not is_bucket_url(location)
        self.folder = Path(location).absolute() if is_mounted else scratch / "output"
        self.location = str(self.folder) if is_mounted else location.rstrip("/")
        self.is_retry_from_nothing = not location and run.writer.attempt > 1
        self._run, self._held = run, contextlib.ExitStack()
        self._lock: OutputLock | None = None
        self._sync: BucketSync | None = None
        self._record: RunRecord | None = None
        self._foreign: set[str] = set()
        self._stamps: dict[str, object] = {}
        self._model_before: object = None

    def open(self, is_stopping: Callable[[], bool]) -> None:
        """Node 0 takes the lock, and makes room for the run. The other nodes only read the record."""
        Volume(self.folder).check_writable()
        if not self.location:
            return
        storage = open_storage(self.location)
        if not self._run.is_first_node:
            while decide(read_record(storage), self._run, self.location) == "discard":
                time.sleep(1)
            self._restore(lambda: None)
            if self._sync:
                set_aside_incomplete(self.folder)
            return
        storage.check_writable()
        lock = OutputLock(storage, self._run.writer)
        self._held.enter_context(lock.held(is_stopping))
        self._lock, earlier = lock, read_record(storage)
        verdict = decide(earlier, self._run, self.location)
        self._restore(lock.check)
        self._begin(earlier, verdict)

    def _restore(self, guard: Callable[[], None]) -> None:
        if is_bucket_url(self.location):
            self._sync = BucketSync(self.location, self.folder, guard)
            self._sync.restore()

    def _begin(self, earlier: RunRecord | None, verdict: Verdict) -> None:
        run, own = self._run, self._files_of(earlier) if verdict != "work beside" else set()
        is_retry = bool(earlier and (earlier.uid, earlier.run_id) == (run.writer.uid, run.run_id))
        if verdict == "discard":
            log.info("Removing what the earlier run wrote in %s", self.location)
            _remove(self.folder, own)
            own = set()
        # Release 0.3.0 kept no record, and a later attempt may be one of its jobs.
        if earlier is None and run.writer.attempt == 1 and run.if_output_exists != "Reuse" and self._model_files():
            raise InvalidInput(f"{self.location} holds a model that no job has recorded. {_ADVICE.format('')}")
        self._stamps = {name: _stamp(self.folder / name) for name in own}
        self._foreign, self._model_before = self._files_besides(own), self._model_files()
        self.is_retry_from_nothing = is_retry and not own
        if own and not is_retry:
            log.info("%s holds the work of an earlier run, which the script will find there", self.location)
        set_aside_incomplete(self.folder)
        self.upload()
        self._record = RunRecord(
            format_version=FORMAT_VERSION,
            job=run.writer.job,
            uid=run.writer.uid,
            run_id=run.run_id,
            settings=run.settings,
            result=earlier.result if earlier and verdict == "continue" else None,
        )
        self._write_record(foreign=sorted(self._foreign))

    def _files_of(self, record: RunRecord | None) -> set[str]:
        """Those that the run wrote, and that nobody has changed since it finished."""
        if record is None or record.foreign is not None:  # its last attempt was killed
            return set(self._walk(record.foreign or ())) if record else set()

        def is_unchanged(path: Path, stored: str) -> bool:
            return not stored or stored == fingerprint(path) or (":" not in stored and stored == file_digest(path))

        present = self._walk({path.name for path in self.folder.iterdir()} - _tops(record.files))
        return {
            name for name in present if name in record.files and is_unchanged(self.folder / name, record.files[name])
        }

    def _files_besides(self, own: Collection[str]) -> set[str]:
        """Where there are very many, a folder in which the run has no file stands for all of its files."""
        if len(found := set(itertools.islice(self._walk(own), _MOST_LISTED))) < _MOST_LISTED:
            return found
        tops = {path.name for path in self.folder.iterdir()} - _tops(own)
        return tops | set(self._walk({*own, *tops}))

    def _walk(self, skipped: Collection[str]) -> Iterator[str]:
        ours = {"tensorboard", *(path.name for path in self.folder.glob(".*"))}
        return files_under(self.folder, {*skipped, *ours})

    def _model_files(self) -> dict[Path, object]:
        return {path: _stamp(path) for path in (self.folder / MODEL_FOLDER).glob("*")}

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def upload(self) -> None:
        if self._sync and self._run.is_first_node:
            self._sync.publish()
        elif self._sync:
            self._sync.add_own_files()

    def keep(self, working_folder: Path, names: Collection[str]) -> None:
        """Moves files into the output, or into a subfolder where they would replace more than an earlier attempt's."""
        if not (names and self._record):
            return
        self.check_lock()
        replaceable = {name for name, stamp in self._stamps.items() if stamp == _stamp(self.folder / name)}
        in_the_way = set(files_under(self.folder, replaceable | {p.name for p in self.folder.iterdir()} - _tops(names)))
        taken = _tops(name for name in names if in_the_way & {name, *map(str, Path(name).parents)})
        taken |= _tops(name for name in names if (self.folder / name).is_dir() or name.startswith("."))
        for name in in_write_order(names):
            target = self.folder / (_WORKING_FOLDER if _tops([name]) <= taken else "") / name
            target.parent.mkdir(parents=True, exist_ok=True)
            source = working_folder / name
            if source.is_symlink() and source.resolve().is_relative_to(self.folder.resolve()):
                continue
            shutil.move(source, draft := target.with_name(f".{target.name[:100]}.partial"))
            draft.replace(target)
        log.info("Kept %s from the working folder in %s", ", ".join(sorted(_tops(names))[:10]), self.location)

    def find_model(self) -> str | None:
        """A model that was there before, and that this run has not touched, is not its result."""
        if not self._record:
            return None
        own, model = set(self._walk(self._foreign)), self.folder / MODEL_FOLDER
        if own & set(_MODEL_CONFIGS) and ((model / _LINKED).exists() or not os.path.lexists(model)):
            _link_as_model(self.folder, [name for name in own if "/" not in name and name != MODEL_FOLDER])
        is_own = MODEL_FOLDER in _tops(own) or self._model_files() != self._model_before
        return f"{self.location}/{MODEL_FOLDER}" if is_own and self._model_files() else None

    def record_end(self, result: Result | None) -> None:
        """Takes the result of a script that has completed. The files of any other may still change."""
        if self._record:
            finished = (result and Result(metrics=result.metrics)) or self._record.result
            files = dict.fromkeys(self._walk(self._foreign), "")
            for name in files if result else ():
                with contextlib.suppress(OSError):  # another node may still be removing its own
                    files[name] = fingerprint(self.folder / name)
            self._write_record(files=files, result=finished)

    def _write_record(self, **changes: object) -> None:
        assert self._record
        assert self._lock
        self._record.replace(**changes).write(self._lock.folder)

    def close(self) -> None:
        self._held.close()


def _tops(names: Iterable[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.lstat().st_mtime_ns, path.lstat().st_ino
    return None


def _remove(folder: Path, names: Iterable[str]) -> None:
    for name in in_removal_order(names):
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in list(Path(name).parents)[:-1]:
                (folder / parent).rmdir()


def _link_as_model(folder: Path, names: Iterable[str]) -> None:
    """For a model that was saved into the output itself, where checkpoints lie too."""
    shutil.rmtree(model := folder / MODEL_FOLDER, ignore_errors=True)
    model.mkdir()
    (model / _LINKED).touch()
    for name in in_write_order(name for name in names if (folder / name).is_file()):
        try:
            (model / name).hardlink_to((folder / name).resolve())
        except OSError:  # some mounts have no hard links
            shutil.copyfile(folder / name, model / name)
