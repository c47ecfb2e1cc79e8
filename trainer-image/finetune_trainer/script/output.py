"""A script's output: its lock and run record, its copy of a bucket, and what it left in its working folder.

A script writes where it likes, so its files are told from others' by what was there before it started.
"""

import contextlib
import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.credentials import redacted_json
from finetune_api.job import Script
from finetune_api.messages import IfOutputExists
from finetune_api.names import MODEL_FOLDER
from finetune_api.runs import LOG_FILE, LOGS_FOLDER
from finetune_api.status import Result
from finetune_trainer.runtime.errors import ExplainedError, InvalidInput
from finetune_trainer.script.files import (
    copy,
    files_under,
    fingerprint,
    link_as_model,
    listing_digest,
    move,
    remove,
    stamp_of,
    top_folders,
)
from finetune_trainer.script.trainer_checkpoints import set_aside_incomplete
from finetune_trainer.storage import open_storage
from finetune_trainer.storage.base import Storage, in_write_order
from finetune_trainer.storage.lock import OutputLock, Writer
from finetune_trainer.storage.manifest import file_digest, json_digest
from finetune_trainer.storage.run_record import FORMAT_VERSION, NEW_RUN_ID, SCRIPT_KEY, RunRecord, read_record
from finetune_trainer.storage.sync import BucketSync
from finetune_trainer.storage.volume import Volume

log = logging.getLogger(__name__)

_WAIT_SECONDS = 30
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".keras", ".msgpack", ".onnx")
_MOST_LISTED = 1000
_WORKING_FOLDER = "working-dir"
_MODEL_CONFIGS = ("config.json", "adapter_config.json")
_ADVICE = "Choose another output, or set spec.ifOutputExists to {}Reuse to work beside it."
_OVERWRITE = "Overwrite (locally, --overwrite) to replace it, or to "
Verdict = Literal["continue", "discard"]


@dataclass(frozen=True)
class ScriptRun:
    writer: Writer
    run_id: str | None
    name: str | None
    settings: JsonObject
    if_output_exists: IfOutputExists | None
    is_first_node: bool
    unfinished_outputs: Sequence[str] = ()
    named_paths: Sequence[Path] = ()
    spec: JsonObject | None = None

    def wrote(self, record: RunRecord) -> bool:
        """`spec.env` may change during a run, but with another one a complete run's result is not this job's."""
        is_same = (record.uid, record.run_id, record.run) == (self.writer.uid, self.run_id, self.name)
        return is_same and not (record.is_complete and record.settings.get("env") != self.settings["env"])


def named_paths(script: Script, output: str) -> list[Path]:
    """The files and folders that its command and arguments name, apart from its output."""
    values = [word.rpartition("=")[2] for word in (*(script.command or []), *(script.args or []))]
    paths = [Path(script.working_dir or "", value) for value in values if value]
    return [
        path for path in paths if os.access(path, os.R_OK) and not (output and Volume(Path(output)).contains(str(path)))
    ]


def settings_of(script: Script, env_digest: str | None, named: Sequence[Path]) -> JsonObject:
    """Digests, since an argument may be a credential, which must still count."""
    project = [script.project.digest] if script.project else []
    return {
        SCRIPT_KEY: json_digest([script.source, script.command, script.files, script.packages, *project]),
        "arguments": json_digest(script.args),
        "env": env_digest,
        "files that its arguments name": json_digest([fingerprint(path) for path in named if path.is_file()]),
    }


def finished_result(script: Script, output: str, run: str) -> Result | None:
    """Of any job that has completed this very run in the output, on the files that its arguments name now."""
    if not ((record := read_record(storage := open_storage(output))) and record.run == run):
        return None
    is_same = record.settings == settings_of(script, record.settings.get("env"), named_paths(script, output))
    return _result_in(storage, record) if is_same else None


def _result_in(storage: Storage, record: RunRecord) -> Result | None:
    """None unless the run is complete and still has its model."""
    if not (record.result and record.is_complete) or (record.result.model and not storage.list(f"{MODEL_FOLDER}/")):
        return None
    return record.result.replace(model=record.result.model and str(storage / MODEL_FOLDER))


def decide(record: RunRecord | None, run: ScriptRun, output: str) -> Verdict:
    """Raises InvalidInput if the output holds another run's work, and the job does not say what to do with it."""
    if record is None or run.wrote(record):
        return "continue"
    is_script = SCRIPT_KEY in record.settings
    differing = [name for name, value in run.settings.items() if record.settings.get(name) != value]
    if run.if_output_exists == "Overwrite" and (record.result or differing):
        return "discard"
    if run.if_output_exists == "Reuse" or (is_script and not (record.result and differing)):
        return "continue"
    held = f"finished work with other settings ({', '.join(differing)})" if is_script else "the work of a recipe"
    advice = NEW_RUN_ID if record.is_named_in(output) else _ADVICE.format(_OVERWRITE)
    raise InvalidInput(f"{output} holds {held}, from the job {record.job}. {advice}")


def _walk(folder: Path, skipped: Collection[str]) -> Iterator[str]:
    return files_under(folder, {*skipped, "tensorboard", *(path.name for path in folder.glob(".*"))})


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

    @functools.cached_property
    def _folders(self) -> str:
        return listing_digest(filter(Path.is_dir, self._run.named_paths), self.folder)

    def stored_result(self) -> Result | None:
        """None if the output is no longer this run's, or has lost its model."""
        storage = open_storage(self.location) if self.location else None
        record = read_record(storage) if storage else None
        return _result_in(storage, record) if storage and record and self._run.wrote(record) else None

    def open(self, is_stopping: Callable[[], bool]) -> None:
        """Node 0 takes the lock, and makes room for the run. The other nodes only read the record."""
        Volume(self.folder).check_writable()
        if not self.location:
            return
        storage = open_storage(self.location)
        if not self._run.is_first_node:
            self._wait_for_first_node(storage)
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
        self._begin(earlier or self._take_over(), verdict)

    def _unfinished_run(self) -> tuple[str, RunRecord] | None:
        """The latest earlier run that has left work to resume, with the same settings."""
        for location in self._run.unfinished_outputs if self._run.if_output_exists != "Overwrite" else ():
            record = read_record(open_storage(location))
            if record and record.settings == self._run.settings and (record.files or record.foreign is not None):
                return location, record
        return None

    def _take_over(self) -> RunRecord | None:
        """Copies that run's files, and returns its record. An interrupted copy has no record, and is made again."""
        if not (found := self._unfinished_run()) or found[1].folders != self._folders:
            return None
        location, record = found
        log.info("Taking over the unfinished work in %s", location)
        if is_bucket_url(location):
            BucketSync(location, self.folder).restore()
        else:
            copy(Path(location), _walk(Path(location), ()), self.folder)
        return record.replace(result=None)

    def _wait_for_first_node(self, storage: Storage) -> None:
        """It must list the output before anyone writes. The wait ends, as the nodes need not share the volume."""
        deadline = math.inf if self._unfinished_run() else time.monotonic() + _WAIT_SECONDS
        while not ((record := read_record(storage)) and self._run.wrote(record)):
            if decide(record, self._run, self.location) != "discard" and time.monotonic() > deadline:
                return
            time.sleep(0.2)

    def _restore(self, guard: Callable[[], None]) -> None:
        if is_bucket_url(self.location):
            self._sync = BucketSync(self.location, self.folder, guard)
            self._sync.restore()

    def _begin(self, earlier: RunRecord | None, verdict: Verdict) -> None:
        run, own = self._run, self._files_of(earlier)
        is_retry = bool(earlier and run.wrote(earlier))
        if verdict == "discard":
            log.info("Removing what the earlier run wrote in %s", self.location)
            remove(self.folder, own)
            self._remove_curves()
            own = set()
        # Release 0.3.0 kept no record, and a later attempt may be one of its jobs.
        if earlier is None and run.writer.attempt == 1 and run.if_output_exists != "Reuse" and self._model_files():
            raise InvalidInput(f"{self.location} holds a model that no job has recorded. {_ADVICE.format('')}")
        self._stamps = {name: stamp_of(self.folder / name) for name in own if run.if_output_exists != "Reuse"}
        self._foreign, self._model_before = self._files_besides(own), self._model_files()
        self.is_retry_from_nothing = is_retry and not own
        if own and not is_retry:
            log.info("%s holds the work of an earlier run, which the script will find there", self.location)
        set_aside_incomplete(self.folder)
        self.upload()
        is_same_script = is_retry or (earlier and earlier.settings == run.settings and verdict == "continue")
        self._record = RunRecord(
            format_version=FORMAT_VERSION,
            job=run.writer.job,
            uid=run.writer.uid,
            run_id=run.run_id,
            run=run.name,
            settings=run.settings,
            spec=run.spec,
            folders=earlier.folders if earlier and verdict == "continue" and own else self._folders,
            result=earlier.result if earlier and verdict == "continue" else None,
            earlier_model=earlier.earlier_model if earlier and is_same_script else self._model_digest(),
        )
        self._write_record(foreign=sorted(self._foreign))

    def _remove_curves(self) -> None:
        """The discarded run may have had this one's name, and its metrics would pass for an earlier attempt's."""
        assert self._lock
        for name in self._lock.folder.list(f"{LOGS_FOLDER}/{self._run.name}/"):
            if (found := LOG_FILE.fullmatch(name)) and found["kind"] == "curves":
                self._lock.folder.delete(name)

    def _files_of(self, record: RunRecord | None) -> set[str]:
        """Those that the run wrote, and that nobody has changed since its last attempt ended."""
        if record is None or record.foreign is not None:  # its last attempt was killed
            return set(self._walk(record.foreign or ())) if record else set()

        def is_unchanged(path: Path, stored: str) -> bool:
            return stored == fingerprint(path) or (":" not in stored and stored == file_digest(path))

        present = self._walk({path.name for path in self.folder.iterdir()} - top_folders(record.files))
        return {
            name for name in present if name in record.files and is_unchanged(self.folder / name, record.files[name])
        }

    def _files_besides(self, own: Collection[str]) -> set[str]:
        """Where there are very many, a folder in which the run has no file stands for all of its files."""
        if len(found := set(itertools.islice(self._walk(own), _MOST_LISTED))) < _MOST_LISTED:
            return found
        tops = {path.name for path in self.folder.iterdir()} - top_folders(own)
        return tops | set(self._walk({*own, *tops}))

    def _walk(self, skipped: Collection[str]) -> Iterator[str]:
        return _walk(self.folder, skipped)

    def _model_files(self) -> dict[Path, object]:
        return {path: stamp_of(path) for path in (self.folder / MODEL_FOLDER).glob("*")}

    def _model_digest(self) -> str | None:
        files = {path.name: fingerprint(path) if path.is_file() else "" for path in self._model_files()}
        return json_digest(files) if files else None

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
        replaceable = {name for name, stamp in self._stamps.items() if stamp == stamp_of(self.folder / name)}
        for top, group in itertools.groupby(sorted(names), lambda name: name.partition("/")[0]):
            files = in_write_order(group)
            numbered = (f"{_WORKING_FOLDER}-{n}/" for n in itertools.count(2))
            places = itertools.chain([] if top.startswith(".") else [""], [f"{_WORKING_FOLDER}/"], numbered)
            place = next(p for p in places if not any(self._is_in_the_way(p + name, replaceable) for name in files))
            for name in files:
                move(working_folder, name, self.folder / place)
        log.info("Kept %s from the working folder in %s", ", ".join(sorted(top_folders(names))[:10]), self.location)

    def _is_in_the_way(self, name: str, replaceable: Collection[str]) -> bool:
        parents = (self.folder / parent for parent in list(Path(name).parents)[:-1])
        is_below_a_file = any(os.path.lexists(path) and (path.is_symlink() or not path.is_dir()) for path in parents)
        return is_below_a_file or (os.path.lexists(self.folder / name) and name not in replaceable)

    def find_model(self) -> str | None:
        """A model that was there before, and that this run has not touched, is not its result."""
        if not self._record:
            return None
        saved = [name for name in self._walk(self._foreign) if "/" not in name and name != MODEL_FOLDER]
        if set(saved) & set(_MODEL_CONFIGS) and any(name.endswith(_WEIGHTS) for name in saved):
            link_as_model(self.folder, saved)
        is_own = self._model_files() != self._model_before or self._model_digest() != self._record.earlier_model
        return f"{self.location}/{MODEL_FOLDER}" if is_own and self._model_files() else None

    def record_end(self, result: Result | None) -> None:
        """Takes the result of a script that has completed."""
        if self._record:
            files = {}
            for name in self._walk(self._foreign):
                with contextlib.suppress(OSError):  # another node may still be removing its own
                    files[name] = fingerprint(self.folder / name)
            kept = result and result.replace(model=result.model and MODEL_FOLDER, metrics=redacted_json(result.metrics))
            self._write_record(files=files, result=kept or self._record.result, is_complete=bool(kept))
            self._record = None

    def _write_record(self, **changes: object) -> None:
        assert self._record
        assert self._lock
        self._record.replace(**changes).write(self._lock.folder)

    def close(self) -> None:
        """Also after an error the record lists the run's files, or those that somebody adds later would count too."""
        with self._held, contextlib.suppress(OSError, ExplainedError):
            self.record_end(None)
