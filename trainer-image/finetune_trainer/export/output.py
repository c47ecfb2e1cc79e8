"""Decides what a recipe may do to its output: resume, report a finished run, replace an export, or refuse.

No file is replaced or removed unless a job wrote it and nobody has changed it since. The run record says which those
are. An export that has no record, as release 0.3.0 wrote them, is identified by its `finetune.json`.
"""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from finetune_api.base import JsonObject
from finetune_api.names import ADAPTER_FOLDER, MODEL_FOLDER, SETTINGS_FILE
from finetune_api.runs import RUN_VARIABLE
from finetune_api.status import JobWarning, Result
from finetune_trainer.checkpoints import store
from finetune_trainer.checkpoints.fingerprint import differences
from finetune_trainer.data.validation import warning
from finetune_trainer.export.checks import ONNX_FILE
from finetune_trainer.export.model import CARD, HAS_RUN_RECORD, HISTORY, PLOT, PREDICTIONS, REPORT, REPORT_PAGE, SCORED
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.base import UNFINISHED, Storage
from finetune_trainer.storage.manifest import file_digest, files_in
from finetune_trainer.storage.model_download import exported_files
from finetune_trainer.storage.run_record import NEW_RUN_ID, SCRIPT_KEY, RunRecord, read_record
from finetune_trainer.training.history import History

log = logging.getLogger(__name__)

_MODEL = f"{MODEL_FOLDER}/"
_EXPORTS = (MODEL_FOLDER, ADAPTER_FOLDER)
_CARDS = tuple(f"{folder}/{CARD}" for folder in _EXPORTS)
_OF_RELEASE_0_3 = (PREDICTIONS, HISTORY, PLOT)
_BESIDE_MODEL = (*_OF_RELEASE_0_3, REPORT, REPORT_PAGE, SCORED)
# What an export writes into `model`, or what transformers would load from there together with it.
_MODEL_FILE = re.compile(
    rf"{_MODEL}({CARD}|{SETTINGS_FILE}|(adapter_)?config\.json|(pytorch_)?model[^/]*\.(safetensors|bin)(\.index\.json)?"
    r"|tokenizer(_config)?\.json|(special_tokens_map|added_tokens)\.json|vocab\.(txt|json)|merges\.txt|chat_template\.jinja"
    r"|generation_config\.json)"
)
_OS_FILE = re.compile(r"/(\.DS_Store|\._|\.nfs)[^/]*$")
_HOW_TO_OVERWRITE = (
    f"Choose another output, such as one that ends with /{RUN_VARIABLE} so that each recipe and runId has its own, "
    "or replace it with spec.ifOutputExists: Overwrite (locally, --overwrite)."
)
_HOW_TO_TRAIN_LONGER = " To train a finished model for longer, give its model/ as recipe.model, with another output."


def check_output(folder: Storage, source_model: str) -> None:
    """The checks that need neither the lock nor the data."""
    folder.check_writable(MODEL_FOLDER, store.FOLDER)
    refuse_own_model(folder, source_model)


def refuse_own_model(folder: Storage, source_model: str) -> None:
    for export in (folder / name for name in _EXPORTS):
        if export.contains(source_model):
            raise InvalidInput(f"The export would replace {export}, which the job starts from. Choose another output.")


class RunOutput:
    """The output as one run sees it. Only rank 0 has one, while it holds the output's lock.

    The checkpoints must have been scanned.
    """

    def __init__(self, folder: Storage, checkpoints: store.CheckpointStore, run: RunRecord, *, overwrite: bool) -> None:
        self._folder, self._checkpoints, self._run, self._overwrite = folder, checkpoints, run, overwrite
        self._record = read_record(folder)
        self.stored_warnings: list[JobWarning] | None = None
        """Set by `begin`, with a result that the run record holds."""

    def own_result(self) -> Result | None:
        """The result of `run` itself, if its export is complete. It needs no data, which may have changed."""
        present = self._list()
        if self._record == self._run and self._has_export(present) and not self._obstacle_to_reuse(present):
            return self._recorded_result(present, self._own_files(present))
        return None

    def begin(self, writes: Collection[str], score_export: Callable[[Path], Result]) -> Result | None:
        """Returns the result if the output already holds this run's export. Otherwise it makes room for the run.

        `writes` names the files beside the model that this run will export. Nothing changes before the last check.
        """
        present = self._list()
        own = self._own_files(present)
        if self._is_finished(writes, present, own):
            return self._recorded_result(present, own) if self._record else self._scored_result(score_export)
        others, has_export = self._other_checkpoints(), self._has_export(present)
        if others or has_export:
            log.info(
                "Overwriting the earlier run in %s. Any model there stays until the new one is ready", self._folder
            )
        self._checkpoints.remove(others)
        if not has_export:
            self._write_record(replacing=own)
        return None

    def is_finished(self, writes: Collection[str]) -> bool:
        """Refuses what `begin` would, and changes nothing."""
        present = self._list()
        return self._is_finished(writes, present, self._own_files(present))

    def _other_checkpoints(self) -> dict[store.Checkpoint, str]:
        return {c: found for c, stored in self._checkpoints.fingerprints.items() if (found := self._compare(stored))}

    def _is_finished(self, writes: Collection[str], present: Collection[str], own: Collection[str]) -> bool:
        if self._has_export(present):
            obstacle = self._obstacle_to_reuse(present)
            if obstacle is None:
                return True
            if not self._overwrite:
                raise InvalidInput(f"{self._folder} holds {obstacle}. {self._advice(obstacle)}")
        if (others := self._other_checkpoints()) and not self._overwrite:
            place, found = self._checkpoints.folder, others[max(others)]
            raise InvalidInput(f"{place} holds checkpoints of another run ({found}). {self._advice(found)}")
        # Files in `model` that no job has ever used mean that the folder is something else.
        is_new = self._record is None and not own and not self._checkpoints.fingerprints
        self._refuse_foreign(present, own, [*writes, *(name for name in present if is_new and name.startswith(_MODEL))])
        return False

    @contextlib.contextmanager
    def publishing(self, result: Result, warnings: Sequence[JobWarning]) -> Iterator[tuple[Path, Path]]:
        """Yields a draft folder to fill and a scratch folder, and then moves the draft's files into the output."""
        with self._folder.draft("the model") as draft:
            with self._folder.draft("the model") as scratch:
                yield draft, scratch
            files = {name: file_digest(draft / name) for name in files_in(draft)}
            present = self._list()  # again, since somebody may have added a file during training
            own = self._own_files(present)
            self._refuse_foreign(present, own, files)
            self._write_record(files=files, replacing=own)
            self._folder.publish(draft, own)
            moveable = result.replace(model=None)  # the output may be moved
            self._write_record(files=files, result=moveable, warnings=list(warnings))
        log.info("Exported the model to %s", result.model)

    def _write_record(self, **changes: object) -> None:
        self._record = self._run.replace(**changes)
        self._record.write(self._folder)

    def _list(self) -> list[str]:
        names = [name for prefix in (*_EXPORTS, *_BESIDE_MODEL) for name in self._folder.list(prefix)]
        return [
            name
            for name in names
            if name.partition("/")[0] in (*_EXPORTS, *_BESIDE_MODEL) and not _OS_FILE.search(name)
        ]

    def _own_files(self, present: Collection[str]) -> dict[str, str]:
        if self._record:
            return self._record.unchanged_files(self._folder, present)
        if self._folder.read(_MODEL + UNFINISHED) == b"export":
            listed = list(filter(_MODEL_FILE.fullmatch, present))
        elif not (listed := self._listed_files()) or self._has_lost_record():
            return {}
        names = [name for name in present if name in (*listed, *_OF_RELEASE_0_3)]
        return {name: digest for name in names if (digest := self._folder.digest(name))}

    def _has_lost_record(self) -> bool:
        """As after `cp -r output/*`. Then nothing shows which of the exported files somebody has edited."""
        return f'"{HAS_RUN_RECORD}"'.encode() in (self._folder.read(_MODEL + SETTINGS_FILE) or b"")

    def _listed_files(self) -> list[str]:
        if self._record:
            return [name for name in self._record.files if name.partition("/")[0] in _EXPORTS]
        return [_MODEL + name for name in exported_files(self._folder.read(_MODEL + SETTINGS_FILE) or b"")]

    def _has_export(self, present: Collection[str]) -> bool:
        """A model that somebody has deleted or moved away is exported again."""
        is_finished = self._record.result is not None if self._record else _MODEL + UNFINISHED not in present
        kept = {name.partition("/")[0] for name in self._listed_files() if name in present and name not in _CARDS}
        return is_finished and bool(kept) and kept == {name.partition("/")[0] for name in self._listed_files()}

    def _obstacle_to_reuse(self, present: Collection[str]) -> str | None:
        """Completes "The output holds ...", unless the export there is this run's."""
        if self._record and (found := self._compare(self._record.settings)):
            return f"the finished model of another run ({found})"
        if self._record is None and not self._is_export_of_latest_checkpoint():
            return "a finished model, and no checkpoint there shows that it was trained with these settings"
        asked = {_MODEL + ONNX_FILE: "export.onnx", SCORED: "predictRows"}
        needed = [*self._listed_files(), *(name for name, key in asked.items() if self._run.settings.get(key))]
        missing = [name for name in needed if name not in (*present, *_CARDS)]
        return f"this run's model, but {missing[0]} is missing" if missing else None

    def _is_export_of_latest_checkpoint(self) -> bool:
        checkpoints = self._checkpoints
        if any(map(self._compare, checkpoints.fingerprints.values())) or not (found := checkpoints.latest_history()):
            return False
        history = History.model_validate_json(found)
        if history.precisions and not self._has_lost_record():  # the checkpoint is newer than the export
            return False
        losses = [(point.step, point.loss) for point in history.losses]
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            lines = map(json.loads, (self._folder.read(HISTORY) or b"").splitlines())
            exported = {"export": json.loads(self._folder.read(_MODEL + SETTINGS_FILE) or b"")}
            exported["export"].pop("positive", None)  # it shapes only the scores, and those are computed again
            is_same_training = losses == [(line["step"], line["loss"]) for line in lines if "loss" in line]
            return is_same_training and not self._compare(prefixed(exported))
        return False

    def _recorded_result(self, present: Collection[str], own: Collection[str]) -> Result:
        assert self._record
        assert self._record.result
        self.stored_warnings = self._record.warnings
        if changed := [name for name in self._record.files if name in present and name not in own]:
            message = f"The scores are those of the export, but these have changed since: {', '.join(changed)}."
            advice = "To score the model as it is now, give it to a job with epochs: 0."
            self.stored_warnings = [warning("ExportChanged", f"{message} {advice}"), *self.stored_warnings]
        is_merged = any(name.startswith(_MODEL) for name in self._record.files)
        return self._record.result.replace(model=str(self._folder / (MODEL_FOLDER if is_merged else ADAPTER_FOLDER)))

    def _scored_result(self, score_export: Callable[[Path], Result]) -> Result:
        """With no record there is no stored result, so the exported model is evaluated again."""
        with self._folder.fetch(self._listed_files()) as copy:
            result = score_export(copy / MODEL_FOLDER)
        step = re.search(rb"weights of step ([0-9]{1,10})", self._folder.read(_MODEL + CARD) or b"")
        return result.replace(step=int(step[1]) if step else None, model=str(self._folder / MODEL_FOLDER))

    def _advice(self, found: str) -> str:
        if self._run.is_named_in(self._folder):
            return NEW_RUN_ID
        return _HOW_TO_OVERWRITE + _HOW_TO_TRAIN_LONGER * bool(re.search(r"(^|\()steps: [^;]*$", found))

    def _refuse_foreign(self, present: Collection[str], own: Collection[str], writes: Collection[str]) -> None:
        for name in present:
            is_in_the_way = (
                name == MODEL_FOLDER or _MODEL_FILE.fullmatch(name) or {name, name.split("/")[0]} & {*writes}
            )
            if is_in_the_way and name not in own:
                was_exported = self._record and name in self._record.files | self._record.replacing
                problem = "was changed after a job exported it" if was_exported else "exists, and no job exported it"
                raise InvalidInput(f"{self._folder / name} {problem}. Move it, or choose another output.")

    def _compare(self, stored: JsonObject) -> str:
        return "a script's" if SCRIPT_KEY in stored else "; ".join(differences(stored, self._run.settings))


def prefixed(groups: dict[str, JsonObject]) -> JsonObject:
    """`{"a": {"b": 1}}` becomes `{"a.b": 1}`, so that a message can name the one setting that differs."""
    return {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}
