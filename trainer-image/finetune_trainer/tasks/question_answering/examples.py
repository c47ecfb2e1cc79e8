"""Reads questions, and places their answers in the context."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column, normalised
from finetune_trainer.data.reader import BadValue, Reader, SuspectRow, as_text

# An offset this close is taken for a slip in counting, also where the text occurs again elsewhere.
_NEAR = 3
# An answer such as "[1]" or "{a}" is plain text.
_STRUCTURE = re.compile(r"""\s*(\[\s*\]\s*$|\[\s*["'].*["']\s*\]\s*$|\[?\s*\{\s*["'])""", re.DOTALL)
_STRING = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')(\s+(?=["']))?""", re.DOTALL)
_LONGEST_CELL = 100_000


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
    if len(value) <= _LONGEST_CELL:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_WithoutArrays().visit(ast.parse(_with_commas(value.strip()), mode="eval")))
    raise BadValue(f"the answers are neither JSON nor plain text: {value[:60]}")


def _with_commas(text: str) -> str:
    """NumPy prints `['a' 'b']`, which to Python is one string."""
    return _STRING.sub(lambda match: match[1] + "," * bool(match[2]), text)


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        """`array([1], dtype=int32)` stands for `[1]`."""
        return self.visit(node.args[0]) if node.args else node


def _answers(value: Any) -> list[tuple[str, int | None]]:
    """Takes a list of objects, an object of lists, one object, or bare texts."""
    found = []
    for item in _as_list(value):
        fields = {normalised(key): field for key, field in item.items()} if isinstance(item, dict) else {"text": item}
        if fields and "text" not in fields:
            raise BadValue(f"an answer needs a text, but is {json.dumps(item, default=str)[:60]}")
        starts = _as_list(fields.get("answerstart", fields.get("start")))
        for position, text in enumerate(_as_list(fields.get("text"))):
            start = str(starts[position]).strip().removesuffix(".0") if position < len(starts) else ""
            is_offset = start.isdecimal() and len(start) < 10
            found.append((as_text(text, "answer") or "", int(start) if is_offset else None))
    return [(text, start) for text, start in found if text.strip()]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _place(text: str, start: int | None, context: str) -> int | None:
    """Returns where the answer is, unless that is ambiguous."""
    if start is not None:
        if context.startswith(text, start):
            return start
        # Reading a CSV file turns each CRLF into one character, and the offset counted two.
        breaks = (found.start() + number for number, found in enumerate(re.finditer("\n", context), 2))
        shortened = start - sum(end <= start for end in breaks)
        for place in (shortened, *(start + shift for shift in sorted(range(-_NEAR, _NEAR + 1), key=abs))):
            if place >= 0 and context.startswith(text, place):
                return place
    first = context.find(text)
    return first if first >= 0 and context.find(text, first + 1) < 0 else None


def _parse(name: str, values: JsonObject, repaired: Callable[[str], None]) -> Question:
    question, context = as_text(values["question"], "question"), as_text(values["context"], "context")
    if question is None or not question.strip() or context is None:
        raise SuspectRow("with no question or no context")
    if values["answers"] is None:
        raise SuspectRow("with no answers (a question that has none needs an empty list)")
    given_answers = _from_cell(values["answers"])
    if values.get("answerStart") is not None and isinstance(given_answers, str | int | float):
        given_answers = {"text": given_answers, "answer_start": values["answerStart"]}
    answers = _answers(given_answers)
    texts = [text.strip() for text, _ in answers]
    if not answers:
        return Question(name, question.strip(), context, [], 0, 0)
    for (text, given), bare in zip(answers, texts, strict=True):
        expected = None if given is None else given + text.index(bare)
        if (start := _place(bare, expected, context)) is not None:
            if start != expected:
                repaired("whose answer_start is off or missing")
            return Question(name, question.strip(), context, texts, start, start + len(bare))
    if not context.strip():
        raise SuspectRow("with an answer but no context")
    # Exact match and F1 need only the text.
    unplaced = Question(name, question.strip(), context, texts, 0, 0)
    raise SuspectRow("whose answer has no plain place in the context", scorable=unplaced)


READER = Reader(
    Question,
    (
        Column("question", ("question", "query")),
        Column("context", ("context", "passage", "paragraph")),
        Column("answers", ("answers", "answer", "answer_text")),
        Column("answerStart", ("answer_start",), required=False),
    ),
    _parse,
    content=("question", "context", "start", "end"),
)
