"""Writes the job, and the findings that it is based on."""

import json
import logging
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.kubectl_yaml import dump_documents, dump_line
from finetune_api.messages import one_line
from finetune_api.recipe import TaskName
from finetune_api.runs import JOB_VARIABLE, RUN_VARIABLE
from finetune_trainer.data import validation
from finetune_trainer.data.columns import listed, shown
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.files import Undecodable
from finetune_trainer.data.locations import find_files
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.logs import collected_logs
from finetune_trainer.suggest import encoding
from finetune_trainer.suggest.check import Checked, OtherTask, check_data, open_model, parsed, without_none
from finetune_trainer.suggest.language import is_english, tokens_in
from finetune_trainer.suggest.layout import ROLES, Given, Layout, infer_layout, name_for
from finetune_trainer.suggest.roles import GENERATION
from finetune_trainer.suggest.sample import READERS
from finetune_trainer.tasks.labels import in_order
from finetune_trainer.tasks.question_answering.validation import UNANSWERABLE

if TYPE_CHECKING:
    from finetune_trainer.models.source import ModelSource


# For English, and for other text. Capitals help to find names.
_XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
_USUAL_MODELS = ("distilbert/distilbert-base-uncased", _XLM_ROBERTA)
_MODELS = {
    "token-classification": ("google-bert/bert-base-cased", _XLM_ROBERTA),
    GENERATION: ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"),
    "embedding": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ),
}
_USUAL_LENGTHS = (64, 128, 256, 512)
_LENGTHS = {"question-answering": (128, 256, 384), GENERATION: (2048, 4096, 8192)}
# Generating takes a pass for each token of an answer.
_MOST_GENERATED = 200
_TEXTS_MEASURED = 2000
_LONGEST_MEASURED = 10_000


@dataclass(frozen=True)
class Suggestion:
    text: str
    """The job, as YAML."""
    findings: list[str]
    uploads: dict[str, Path]
    """The folders that the job reads, by the name of their volume."""
    claim_size: str


def suggest(location: str, given: Given) -> Suggestion:
    """`location` is a file, a folder or a glob."""
    if "://" in location:
        raise InvalidInput(f"{location} is not on this machine. Run this on a copy, then put the URL in data.train.")
    runs, decoded, task = Path.cwd() / "runs", None, given.task
    files, source = find_files(location, "train", [runs]), open_model(given.model)
    while True:
        try:
            with collected_logs() as logged, tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
                layout = infer_layout(location, files, given)
                if task and task != layout.task:
                    layout = replace(layout, task=task, are_usual=False)
                checked = check_data(location, files, layout, given, source, Path(scratch))
            break
        except OtherTask as error:
            if task:
                raise
            task = error.task
        except Undecodable as error:
            if given.encoding or not (found := encoding.detect(error.path)):
                advice = "Try another --encoding." if given.encoding else "The rest of it is, so fix that line."
                raise InvalidInput(f"{error.cause} {advice}") from None
            given, decoded = replace(given, encoding=found[0]), found[1]
    notes = [f"Note: {text}" for level, text in logged if level >= logging.WARNING]
    if decoded:
        notes.insert(
            0,
            f"Encoding: {given.encoding}. If this line is garbled, use --encoding:\n  {one_line(decoded)}",
        )
    if given.model and source is None:
        notes.append(f"Note: {given.model} could not be opened here, so the data was not checked against it.")
    return _suggestion(location, given, layout, checked, source, runs, notes)


def _suggestion(
    location: str,
    given: Given,
    layout: Layout,
    checked: Checked,
    source: "ModelSource | None",
    runs: Path,
    notes: list[str],
) -> Suggestion:
    facts = checked.examples.facts
    texts = _texts(checked.examples, layout.task)
    english = is_english(texts)
    max_length, on_length = _length(layout, [tokens_in(text, english=english) for text in texts])
    held_out, fraction = checked.data.get("eval"), checked.data.get("evalFraction")
    train = _absolute(location)
    name = given.name or name_for(train)
    model = given.model or _MODELS.get(layout.task, _USUAL_MODELS)[not english]
    model_folder = _absolute(model) if not is_bucket_url(model) and Path(model).is_dir() else None
    longest = min(_LENGTHS.get(layout.task, _USUAL_LENGTHS)[-1], source.max_length if source else math.inf)
    found = {role: column for role, column in facts.first.columns.items() if role in ROLES}
    columns = (found if layout.are_usual else {}) | checked.data["columns"]
    paths = {"train": str(train), "eval": held_out and str(_absolute(held_out))}
    data = (
        paths
        | {key: value for key, value in checked.data.items() if key not in (*paths, "columns")}
        | {"columns": columns}
    )
    training = {
        # The default can make the larger model diverge, and makes an embedding model forget what it knew.
        "learningRate": 2e-5 if model == _XLM_ROBERTA or layout.task == "embedding" else None,
        # Left unset, it adapts to a model with fewer positions. An embedding model keeps its own, for long texts.
        "maxLength": None if layout.task == "embedding" or (given.model and max_length >= longest) else max_length,
    }
    method: JsonObject = {"lora": {}} if layout.task == GENERATION else {}
    if method and facts.eval and "text" not in columns:
        method["generation"] = {}
        data["maxEvalExamples"] = _MOST_GENERATED if facts.eval.total() > _MOST_GENERATED else None
    recipe = {
        "task": layout.task,
        "model": str(model_folder or model),
        **method,
        "data": without_none(data),
        "training": {"epochs": 3} | without_none(training),
    }
    folder = train if train.is_dir() else next(parent for parent in train.parents if parent.is_dir())
    held_out_folder = _absolute(held_out).parent if held_out else None
    mounts = _mounts({"data": folder, "eval": held_out_folder, "model": model_folder, "runs": runs})
    volumes = [{"name": use, "claimName": f"{name}-{use}", "mountPath": str(at)} for use, at in mounts.items()]
    spec = {"recipe": recipe, "volumes": volumes, "output": str(runs / JOB_VARIABLE / RUN_VARIABLE)}
    job = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}
    parsed(FineTuneJob, job)
    language = "English" if english else "not plainly English"
    on_model = f"the text is {language}" + (", and this model trains on a CPU" if method else "")
    comments = {
        "model": "" if given.model else on_model,
        "lora": "trains small adapters; without this line, all weights",
        "generation": "evaluation also generates answers",
        "evalFraction": "held out from train",
        "columns": "by position, from 0" if layout.header is False else "",
        "maxLength": on_length,
        **{key: f"a guess: {p.fixes[0].condition}" for p in checked.guesses for key in p.fixes[0].fields},
        "volumes": "for a cluster: PVCs, mounted so that the paths hold there too",
    }
    findings = [
        *_about_data(layout, columns, facts),
        f"Text: {language}; {on_length}",
        f"Model: {model}" + ("" if given.model else " (--model chooses another)"),
        f"Evaluation: {held_out or (f'{fraction:.0%} of the rows' if fraction else 'none')}",
        *dict.fromkeys(notes),
        *map(_about_guess, checked.guesses),
        *(f"Warning: {warning.message}" for warning in checked.warnings),
    ]
    uploads = {use: at for use, at in mounts.items() if use != "runs"}
    return Suggestion(_with_comments(dump_documents([job]), comments), findings, uploads, _claim_size(model_folder))


def _absolute(location: str) -> Path:
    return Path(os.path.abspath(location))  # noqa: PTH100  # resolve() would follow a link to a name with no format


def _texts(examples: Examples[Any], task: TaskName) -> list[str]:
    """One for each row that the model would read."""
    spread = examples.known.select(slice(None, None, 1 + len(examples.known) // _TEXTS_MEASURED))
    if task == GENERATION:
        turns = (json.loads(row.messages) if row.messages else [{"content": row.prompt}] for row in spread)
        return [" ".join(turn["content"] for turn in own)[: 5 * _LONGEST_MEASURED] for own in turns]
    parts = [[(getattr(row, name) or "")[:_LONGEST_MEASURED] for name in READERS[task].inputs] for row in spread]
    return [text for own in parts for text in own] if task == "embedding" else list(map(" ".join, parts))


def _length(layout: Layout, tokens: list[int]) -> tuple[int, str]:
    def beyond(length: int) -> float:
        return sum(count > length for count in tokens) / len(tokens)

    lengths = _LENGTHS.get(layout.task, _USUAL_LENGTHS)
    length = next((length for length in lengths if beyond(length) <= 0.005), lengths[-1])
    if beyond(length) <= 0.005:
        return length, f"nearly all rows fit in {length} tokens"
    fate = "read in windows" if layout.task in ("question-answering", "token-classification") else "cut"
    return length, f"about {beyond(length):.0%} of the rows have over {length} tokens, and are {fate}"


def _claim_size(folder: Path | None) -> str:
    """A run's checkpoints and export take up to 16 times the weights, and any model of ours has at most 1.1 GiB."""
    weights = sum(file.stat().st_size for file in folder.glob("*") if file.is_file()) if folder else 0
    return f"{max(20, math.ceil(16 * weights / 2**30))}Gi"


def _mounts(folders: Mapping[str, Path | None]) -> dict[str, Path]:
    """Each is mounted where it is on this machine, so that `finetune run` needs no --volume."""
    mounts: dict[str, Path] = {}
    for name, folder in folders.items():
        if folder and folder != folder.parent and not any(map(folder.is_relative_to, mounts.values())):
            mounts[name] = folder
    return mounts


def _about_data(layout: Layout, columns: Mapping[str, object], facts: validation.Facts) -> Iterator[str]:
    counts = facts.first
    yield f"Read {counts.total:,} rows of {counts.name}" + (", which has no header" if layout.header is False else "")
    is_for_pairs = layout.task == "text-regression" and "textPair" in counts.columns
    yield f"Task: {layout.task}" + (" (--task embedding learns a vector for each text instead)" if is_for_pairs else "")
    unused = f" (not used: {listed(counts.unused_columns)})" if counts.unused_columns else ""
    yield f"Columns: {', '.join(f'{role}={shown(str(column))}' for role, column in columns.items())}{unused}"
    if labels := counts.class_names or in_order(facts.labels_in(counts)):
        yield f"Labels: {len(labels):,} ({listed(labels)})"
    elif unanswerable := counts.noted.count(UNANSWERABLE):
        yield f"Questions with no answer: {unanswerable:,}"


def _about_guess(problem: validation.Problem) -> str:
    first, *others = problem.fixes
    taken = f"The job assumes that {first.condition}, with {dump_line(first.fields)}"
    return "\n  ".join([f"Check this: {problem.message}", taken, *map(str, others)])


def _with_comments(text: str, comments: Mapping[str, str]) -> str:
    lines = ((line, comments.get(line.strip().partition(":")[0])) for line in text.split("\n"))
    return "\n".join(f"{line} # {comment}" if comment else line for line, comment in lines)
