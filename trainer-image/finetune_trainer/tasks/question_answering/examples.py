"""Reads questions, and places their answers in the context."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.cells import parse_cell
from finetune_trainer.data.columns import Column, normalised
from finetune_trainer.data.reader import BadValue, Parsing, Reader, UnlabelledRow, UnusableRow, as_text
from finetune_trainer.tasks.question_answering.validation import BLANK, UNANSWERABLE, rules
from finetune_trainer.tasks.texts import locate

# An answer such as "[1]" or "{a}" is plain text.
_STRUCTURE = re.compile(r"""\s*(\[\s*\]\s*$|\[\s*["'].*["']\s*\]\s*$|\[?\s*\{\s*["'])""", re.DOTALL)
# All of a context is tokenised at once.
MAX_CONTEXT_CHARACTERS = 2**20


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    answers: list[str]
    """Every answer that counts as right. Empty if the context holds none."""
    start: int
    end: int
    """`context[start:end]` is the answer to train on."""

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "question", "context"), pa.string())
        | {"answers": pa.list_(pa.string()), "start": pa.int32(), "end": pa.int32()}
    )


def _from_cell(value: Any) -> Any:
    """A CSV cell holds a question's answers as JSON, or as Python and NumPy print them."""
    if not (isinstance(value, str) and _STRUCTURE.match(value)):
        return value
    try:
        return parse_cell(value)
    except ValueError:
        raise BadValue(f"the answers are neither JSON nor plain text: {value[:60]}") from None


def _answers(value: Any) -> list[tuple[str, int | None]]:
    """Takes a list of objects, an object of lists, one object, or bare texts. An offset of -1 marks no answer."""
    found = []
    for item in _as_list(value):
        fields = {normalised(key): field for key, field in item.items()} if isinstance(item, dict) else {"text": item}
        if fields and "text" not in fields:
            raise BadValue(f"an answer needs a text, but is {json.dumps(item, default=str)[:60]}")
        starts = _as_list(fields.get("answerstart", fields.get("start")))
        if spans := _as_list(fields.get("charspans")):  # MRQA's
            starts = _as_list(spans[0])[:1]
        texts = fields.get("text", [])
        for position, text in enumerate(texts if isinstance(texts, list) else [texts]):
            start = str(starts[position]).strip().removesuffix(".0") if position < len(starts) else ""
            is_offset = start.isdecimal() and len(start) < 10
            if (answer := as_text(text, "answer") or "").strip() or start != "-1":
                found.append((answer, int(start) if is_offset else None))
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _parse(name: str, values: JsonObject, parsing: Parsing) -> Question:
    question, context = as_text(values["question"], "question"), as_text(values["context"], "context")
    if question is None or not question.strip() or context is None:
        raise UnusableRow("with no question or no context")
    if len(context) > MAX_CONTEXT_CHARACTERS:
        raise BadValue(f"the context has more than {MAX_CONTEXT_CHARACTERS:,} characters. Split it into several rows")
    given_answers = _from_cell(values["answers"])
    if not isinstance(given_answers, list | dict):
        offset = values.get("answerStart") if (as_text(given_answers, "answer") or "").strip() else None
        given_answers = {"text": [given_answers], "answer_start": offset}
    written = _answers(given_answers)
    answers = [(text, start) for text, start in written if text.strip()]
    texts = [text.strip() for text, _ in answers]
    if written and not answers and parsing.data.blank_answers != "unanswerable":
        raise UnlabelledRow(BLANK)
    if not answers:
        parsing.counts.note(UNANSWERABLE)
        return Question(name, question.strip(), context, [], 0, 0)
    # MRQA lists the accepted texts, and beside them those that it found in the context, in any letter case.
    detected = [(text, at) for text, at in _answers(values.get("answerSpans")) if at is not None and text.strip()]
    spans = [(found, at) for text, at in detected if (found := context[at : at + len(text)]).lower() == text.lower()]
    for text, given in (*spans, *answers):
        bare = text.strip()
        expected = None if given is None else given + text.index(bare)
        if (start := locate(bare, expected, context, legacy=parsing.legacy)) is not None:
            if start != expected:
                parsing.counts.note("whose answer was found by its text")
            return Question(name, question.strip(), context, texts, start, start + len(bare))
    if not context.strip():
        raise UnusableRow("with an answer but no context")
    # Exact match and F1 need only the text.
    unplaced = Question(name, question.strip(), context, texts, 0, 0)
    raise UnusableRow("whose answer has no plain place in the context", scorable=unplaced)


READER = Reader(
    Question,
    (
        Column("question", ("question", "query"), is_text=True),
        Column("context", ("context", "passage", "paragraph"), is_text=True),
        Column("answers", ("answers", "answer", "answer_text")),
        Column("answerStart", ("answer_start",), required=False),
        Column("answerSpans", ("detected_answers",), required=False, newer_names=("detected_answers",)),
    ),
    _parse,
    rules,
    content=("question", "context", "start", "end"),
    inputs=("question", "context"),
    split_by=("context",),
    head="ForQuestionAnswering",
)
