"""Guesses from their values which role each of a file's columns plays, and for which task."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune_api.recipe import TaskName
from finetune_trainer.data.columns import match, normalised, shown
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.suggest.sample import Survey
from finetune_trainer.tasks.labels import label_key
from finetune_trainer.tasks.text_classification.validation import looks_like_score
from finetune_trainer.tasks.texts import UNSPACED, unwrapped

MULTI_LABEL, GENERATION = "multi-label-classification", "text-generation"
_MOST = 0.8
_MOST_CLASSES = 1000
_LONGEST_LABEL = 60
_FEW_ROWS = 10
_LABEL_STUDIO_METADATA = ("annotator", "annotationid", "leadtime", "createdat", "updatedat")
_ANSWER_CELL = re.compile(r"""\s*\[?\s*\{.*["']text["']""", re.DOTALL)
_SPAN_CELL = re.compile(r"""\s*(\{["']entities["']:\s*)?\[\s*([\[(]\s*[0-9]+\s*,|\{.*["'](start|begin))""", re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+")
_TWO_WORDS = re.compile(f"\\S\\s+\\S|[{UNSPACED}]{{4}}")


@dataclass(frozen=True)
class RoleGuess:
    task: TaskName
    columns: dict[str, str]
    other_labels: Sequence[str] = ()
    """Columns that also look like classes."""
    multi_hot: Sequence[str] = ()
    """Columns with a 0 or a 1 for one label each."""


def guess(
    survey: Survey, tasks: Sequence[TaskName], known: Mapping[TaskName, Mapping[str, str]], file: str
) -> RoleGuess:
    """`known` has, for each of the possible tasks, the columns that the user or their names have settled."""
    if "question-answering" in tasks:
        columns = _for_questions(survey, known["question-answering"])
        missing = [role for role in ("question", "context", "answers") if role not in columns]
        if not missing:
            return RoleGuess("question-answering", columns)
        if not tasks[1:]:
            raise _cannot_tell(survey, file, f"the {missing[0]} column", _options(missing))
    task = "text-classification" if "text-classification" in tasks else tasks[0]
    if task == "token-classification":
        options = f"{_options(['tokens', 'tags'])}, or {_options(['text', 'entities'])}"
        raise _cannot_tell(survey, file, "the words, and which their tags", options)
    if task == GENERATION:
        if not ({"messages", "text"} & (columns := dict(known[task])).keys() or {"prompt", "completion"} <= {*columns}):
            options = f"{_options(['prompt', 'completion'])}, or {_options(['messages'])}, or {_options(['text'])}"
            raise _cannot_tell(survey, file, "the prompt, and which its completion", options)
        return RoleGuess(task, columns)
    if task == "embedding":
        return _for_pairs(survey, dict(known[task]), file)
    return _for_labels(survey, task, dict(known[task]), file, is_task_open=bool(tasks[1:]))


def confirms(task: TaskName, found: Mapping[str, str], head: Mapping[str, Sequence[Any]]) -> bool:
    """Whether columns with a task's usual names show that it is that task, and none of the others."""
    values = {role: head[name] for role, name in found.items()}
    match task:
        case "question-answering":
            return not are_yes_or_no(values["answers"])
        case "token-classification" if "tags" in values:
            return all(any(map(_has_several, values[role][1:])) for role in ("tokens", "tags"))
        case "token-classification":
            return any(_SPAN_CELL.match(_as_cell(value)) for value in values["entities"])
        case "embedding":
            return bool(match(["anchor", "positive", "pos"], found.values())) and is_prose(values["textPair"])
        case "text-generation" if "prompt" in values:
            # A question with its answer may as well be a pair for embeddings.
            return bool(match(["prompt", "instruction"], [found["prompt"]])) and not match(
                ["label", "labels", "score"], head
            )
        case "text-generation":
            return "messages" in values
        case "multi-label-classification":
            return bool(match(["labels", "label"], found.values()))
    return task == "text-classification"


def _has_several(value: Any) -> bool:
    return isinstance(value, list) or " " in str(value).strip()


def _as_cell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def may_be_header(survey: Survey, label: str) -> bool:
    """A first row of short words, with a label that no other row has."""
    first, labels = [str(values[0] or "") for values in survey.values.values()], survey.values[label]
    return labels.count(labels[0]) == 1 and not any(len(cell.split()) > 2 or cell.isdecimal() for cell in first)


def are_yes_or_no(answers: Sequence[Any]) -> bool:
    """Such answers are classes, and no part of the context."""
    return {str(answer).lower() for answer in answers} in ({"true", "false"}, {"yes", "no"})


def _for_questions(survey: Survey, known: Mapping[str, str]) -> dict[str, str]:
    columns = dict(known)
    free = {name: values for name, values in survey.values.items() if name not in columns.values()}
    texts = sorted((name for name in free if is_prose(free[name])), key=lambda name: -len(str(free[name][:200])))
    if "context" not in columns and texts:
        columns["context"] = texts[0]
    if "context" not in columns:
        return columns
    contexts = survey.values[columns["context"]]
    if "answers" in columns and are_yes_or_no(survey.values[columns["answers"]]):
        del columns["answers"]
    answers = [name for name in free if name not in columns.values() and _are_answers(free[name], contexts)]
    if "answers" not in columns and len(answers) == 1:
        columns["answers"] = answers[0]
    questions = [name for name in texts if name not in columns.values()]
    asking = [
        name for name in questions if _mostly([str(text).rstrip()[-1:] in "?\uff1f\u061f" for text in free[name]])
    ]
    if "question" not in columns and len(asking or questions) == 1:
        columns["question"] = (asking or questions)[0]
    return columns


def _are_answers(values: Sequence[Any], contexts: Sequence[Any]) -> bool:
    pairs = [(value, context) for value, context in zip(values[:1000], contexts, strict=False) if value]
    cells = [_as_cell(value) for value, _ in pairs]
    if _mostly([bool(_ANSWER_CELL.match(cell)) for cell in cells]):
        return True
    found = [str(value[0] if isinstance(value, list) else value) in str(context) for value, context in pairs]
    return _mostly(found) and len(set(cells)) > len(cells) / 3


def _for_pairs(survey: Survey, columns: dict[str, str], file: str) -> RoleGuess:
    """Takes the texts in their order. A column of numbers is the label, unless it holds unique integers, as ids do."""
    free = {name: values for name, values in survey.values.items() if name not in columns.values()}
    texts = [name for name in free if is_prose(free[name])]
    missing = [role for role in ("text", "textPair") if role not in columns]
    numbers = [] if "label" in columns else _numeric_columns(free, texts)
    if missing and len(texts) != len(missing):
        raise _cannot_tell(survey, file, "the text, and which the one that belongs to it", _options(missing))
    scores = [
        name for name in numbers if len({*map(str, free[name])}) < len(free[name]) or _are_scores_or_lists(free[name])
    ]
    if scores[1:]:
        raise _cannot_tell(survey, file, "the label", _options(["label"]))
    return RoleGuess(
        "embedding", columns | dict(zip(missing, texts, strict=False)) | dict(zip(["label"], scores, strict=False))
    )


def _for_labels(survey: Survey, task: TaskName, columns: dict[str, str], file: str, *, is_task_open: bool) -> RoleGuess:
    free = {name: values for name, values in survey.values.items() if name not in columns.values()}
    free = {name: values for name, values in free.items() if normalised(name) not in _LABEL_STUDIO_METADATA}
    classes = {name: found for name in free if (found := _classes(free[name], is_complete=survey.is_complete))}
    texts = [name for name in free if is_prose(free[name])]
    # A label may have several words, and a file may have the same text again and again.
    texts = [name for name in texts if name not in classes] or ([] if "text" in columns else texts)
    labels = [name for name in classes if name not in texts]
    # A file that is sorted by label may begin with one class alone.
    labels = [name for name in labels if len(classes[name]) > 1] or labels
    numbered = [name for name in labels if classes[name] == set(map(str, range(len(classes[name]))))]
    choice = numbered if len(numbered) == 1 else labels
    binary = [] if "label" in columns else [name for name in labels if classes[name] <= {"0", "1", "false", "true"}]
    multi_hot = []
    if len(binary) > 1 and (task == MULTI_LABEL or (is_task_open and len(binary) > 2 and binary == labels)):
        task, choice, multi_hot = MULTI_LABEL, binary[:1], binary
    if task == "text-regression":
        numbers = _numeric_columns(free, texts)
        choice = [name for name in numbers if _are_scores_or_lists(free[name])] or numbers
    missing = []
    if "text" not in columns and len(texts) not in ((1,) if "textPair" in columns else (1, 2)):
        missing.append("text")
    if "label" not in columns and len(choice) != 1:
        missing.append("label")
    if missing == ["label"] and not choice:
        # Scores and lists of labels are named as such when the data is checked.
        choice = [name for name in free if name not in texts and _are_scores_or_lists(free[name])]
        if len(choice) == 1:
            missing = []
    if missing:
        tasks = (
            ". If it has no labels, add --task text-generation, --task question-answering or --task embedding instead"
        )
        other = tasks * (is_task_open and len(free) > 1 and not choice)
        raise _cannot_tell(survey, file, f"the {' and the '.join(missing)}", _options(missing) + other)
    if "text" not in columns:
        columns |= dict(zip(("text", "textPair"), texts, strict=False))
    if "label" in columns or multi_hot:
        return RoleGuess(task, columns, multi_hot=multi_hot)
    return RoleGuess(task, columns | {"label": choice[0]}, [name for name in labels if name != choice[0]])


def _classes(values: Sequence[Any], *, is_complete: bool) -> set[str]:
    """Is empty unless nearly every row has one of a few short values."""
    if any(isinstance(value, list | dict | bytes) for value in values):
        return set()
    counts = Counter(key for key in map(label_key, values) if key)
    most = min(_MOST_CLASSES, len(values) / 2 if len(values) > _FEW_ROWS else len(values) - 1)
    are_few = (2 if is_complete else 1) <= len(counts) <= most and counts.total() >= _MOST * len(values)
    are_short = all(len(key) <= _LONGEST_LABEL and not looks_like_score(key) for key in counts)
    return set(counts) if are_few and are_short else set()


def _are_scores_or_lists(values: Sequence[Any]) -> bool:
    return any(isinstance(one, list) or looks_like_score(label_key(one)) for one in map(unwrapped, values[:1000]))


def _numeric_columns(columns: Mapping[str, Sequence[Any]], texts: Sequence[str]) -> list[str]:
    return [
        name
        for name, values in columns.items()
        if name not in texts and _mostly([bool(_NUMBER.fullmatch(str(value).strip())) for value in values[:1000]])
    ]


def _mostly(facts: Sequence[bool]) -> bool:
    return bool(facts) and sum(facts) >= _MOST * len(facts)


def _options(roles: Sequence[str]) -> str:
    return " ".join(f"--column {role}=COLUMN" for role in roles)


def _cannot_tell(survey: Survey, file: str, what: str, options: str) -> InvalidInput:
    lines = [f"Cannot tell which column of {file} is {what.removesuffix(' column')}. It has:"]
    for name, values in list(survey.values.items())[:30]:
        different = list(dict.fromkeys(str(value) for value in values if value not in (None, "")))
        such_as = ", ".join(repr(text[:37] + "..." if text[40:] else text) for text in different[:2])
        lines.append(
            f"  {shown(name)}: " + (f"{len(different):,} different, such as {such_as}" if different else "empty")
        )
    hint = "" if survey.has_names else " If its first row has the names of the columns, add --header."
    return InvalidInput("\n".join([*lines, f"Add {options}.{hint}"]))


def is_prose(values: Sequence[Any]) -> bool:
    """Whether most of the values have several words. A date and its time are not words."""
    texts = [value[:200] for value in values[:1000] if isinstance(value, str)]
    wordy = sum(bool(_TWO_WORDS.search(text)) and sum(map(str.isalpha, text)) > len(text) / 2 for text in texts)
    return wordy > len(values[:1000]) / 2
