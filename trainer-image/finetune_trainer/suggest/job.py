"""Writes the job, and the findings that it is based on."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject, is_bucket_url
from finetune_api.kubectl_yaml import dump_documents
from finetune_api.validation import InvalidResource, parse
from finetune_trainer.data.locations import find_files
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.logs import collected_logs
from finetune_trainer.suggest.layout import Given, Layout, evaluation_data, infer_layout, name_for
from finetune_trainer.suggest.roles import is_english, tokens_in
from finetune_trainer.suggest.sample import Sample
from finetune_trainer.tasks.text_classification.examples import listed

ENGLISH_MODEL = "distilbert/distilbert-base-uncased"
MULTILINGUAL_MODEL = "FacebookAI/xlm-roberta-base"
_LENGTHS = {"question-answering": (128, 256, 384), "text-classification": (64, 128, 256, 512)}
_TEXTS_MEASURED = 2000
_FEW_ROWS = 1000


@dataclass(frozen=True)
class Suggestion:
    text: str
    """The job, as YAML."""
    findings: list[str]


def suggest(location: str, given: Given) -> Suggestion:
    """`location` is a file, a folder or a glob."""
    if "://" in location:
        raise InvalidInput(f"{location} is not on this machine. Run this on a copy, then put the URL in data.train.")
    runs = Path.cwd() / "runs"
    with collected_logs() as logged:
        files = find_files(location, "train", [runs])
        layout, sample = infer_layout(location, files, given)
        held_out = evaluation_data(location, files, layout, sample, runs)
    texts = _texts(layout, sample)
    english = is_english(texts)
    max_length, on_length = _length(layout, [tokens_in(text, english=english) for text in texts])
    fraction = None if held_out or sample.rows < 2 else 0.2 if sample.rows < _FEW_ROWS else 0.1
    train = _absolute(location)
    name = given.name or name_for(train)
    model = given.model or (ENGLISH_MODEL if english else MULTILINGUAL_MODEL)
    data = {
        "train": str(train),
        "eval": held_out and str(_absolute(held_out)),
        "evalFraction": fraction,
        "header": layout.header,
        "columns": dict(layout.columns),
    }
    training = {
        # The default can make the larger model diverge.
        "learningRate": 2e-5 if model == MULTILINGUAL_MODEL else None,
        # Left unset, it adapts to a model with fewer positions.
        "maxLength": None if given.model and max_length == _LENGTHS[layout.task][-1] else max_length,
    }
    recipe = {"task": layout.task, "model": model, "data": _set(data), "training": {"epochs": 3} | _set(training)}
    folder = train if train.is_dir() else next(parent for parent in train.parents if parent.is_dir())
    spec = {"recipe": recipe, "volumes": _volumes(folder, runs), "output": str(runs / name)}
    job = {"apiVersion": "finetune.dev/v1", "kind": "FineTuneJob", "metadata": {"name": name}, "spec": spec}
    try:
        parse(FineTuneJob, job)
    except InvalidResource as error:
        raise InvalidInput(str(error).replace("metadata.name", "--name")) from None
    language = "English" if english else "not plainly English"
    comments = {
        "model": "" if given.model else f"the text is {language}",
        "evalFraction": "held out from train",
        "columns": "by position, from 0" if layout.header is False else "",
        "maxLength": on_length,
        "volumes": "for a cluster: PVCs of yours, mounted so that the paths hold there too",
    }
    findings = [
        *_about_data(location, layout, sample),
        f"Text: {language}; {on_length}",
        f"Model: {model}" + " (--model chooses another)" * (not given.model),
        f"Evaluation: {held_out or (f'{fraction:.0%} of the rows' if fraction else 'none')}",
        *dict.fromkeys(f"Note: {text}" for level, text in logged if level >= logging.WARNING),
    ]
    if not is_bucket_url(model) and Path(model).is_dir():
        findings.append("Note: on a cluster, the model's folder must be on a volume too.")
    return Suggestion(_with_comments(dump_documents([job]), comments), findings)


def _absolute(location: str) -> Path:
    return Path(os.path.abspath(location))  # noqa: PTH100  # resolve() would follow a link to a name with no format


def _set(fields: Mapping[str, object]) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def _texts(layout: Layout, sample: Sample) -> list[str]:
    spread = sample.examples[:: 1 + len(sample.examples) // _TEXTS_MEASURED]
    if layout.task == "question-answering":
        return [f"{row.question} {row.context}" for row in spread]
    return [f"{row.text} {row.text_pair or ''}" for row in spread]


def _length(layout: Layout, tokens: list[int]) -> tuple[int, str]:
    def beyond(length: int) -> float:
        return sum(count > length for count in tokens) / len(tokens)

    lengths = _LENGTHS[layout.task]
    length = next((length for length in lengths if beyond(length) <= 0.005), lengths[-1])
    if beyond(length) <= 0.005:
        return length, f"nearly all rows fit in {length} tokens"
    fate = "read in windows" if layout.task == "question-answering" else "cut"
    return length, f"about {beyond(length):.0%} of the rows have over {length} tokens, and are {fate}"


def _volumes(data: Path, runs: Path) -> list[JsonObject]:
    """Each is mounted where it is on this machine, so that `finetune run` needs no --volume."""
    folders = {"data": data} if runs.is_relative_to(data) else {"data": data, "runs": runs}
    return [{"name": name, "claimName": name, "mountPath": str(at)} for name, at in folders.items() if at != at.parent]


def _about_data(location: str, layout: Layout, sample: Sample) -> Iterator[str]:
    rows = f"{'all' if sample.is_whole else 'the first'} {sample.rows:,} rows"
    yield f"Read {rows} of {location}" + ", which has no header" * (layout.header is False)
    yield f"Task: {layout.task}"
    unused = f" (not used: {listed(sample.unused_columns)})" if sample.unused_columns else ""
    yield f"Columns: {', '.join(f'{role}={column}' for role, column in layout.columns.items())}{unused}"
    if layout.task == "text-classification":
        labels = sample.class_names or sorted({row.label for row in sample.examples})
        yield f"Labels: {len(labels):,}{'' if sample.is_whole else ' so far'} ({listed(labels)})"
    elif unanswerable := sum(not row.answers for row in sample.examples):
        yield f"Questions with no answer: {unanswerable:,}"


def _with_comments(text: str, comments: Mapping[str, str]) -> str:
    lines = ((line, comments.get(line.strip().partition(":")[0])) for line in text.split("\n"))
    return "\n".join(f"{line} # {comment}" if comment else line for line, comment in lines)
