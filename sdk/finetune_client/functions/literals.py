"""Writes a plain value as the Python expression that makes it."""

import datetime
import decimal
import enum
import fractions
import functools
import inspect
import keyword
import logging
import math
import pathlib
import re
from collections.abc import Callable, Mapping
from typing import Any

from finetune_api.script import MAX_CODE_CHARACTERS
from finetune_client.functions.errors import Use

Refer = Callable[[object, Use], str]
"""Returns the script's name for a function, class or module, and refuses anything else."""

_ATOMS = (type(None), type(...), bool, int, str, bytes)
_WIDTH = 80
_MOST_LINES = 40
_DEEPEST = 50


class _NotPlain(Exception):
    pass


def is_plain(value: object) -> bool:
    """Whether the value holds nothing but numbers, text, paths and containers of those."""

    def refer(inner: object, _: Use) -> str:
        if inner is value or not (inspect.isclass(inner) and inner in (float, set, frozenset, pathlib.Path)):
            raise _NotPlain
        return ""

    try:
        literal(value, Use(""), refer)
    except (_NotPlain, ValueError):
        return False
    return True


def literal(value: object, use: Use, refer: Refer) -> str:
    return _Writer(use, refer).write(value, use, 0)


def call(function: str, arguments: list[str], keywords: Mapping[str, str], margin: str = "") -> str:
    # Python normalises names that are not ASCII.
    named = [
        f"{key}={text}"
        if key.isascii() and key.isidentifier() and not keyword.iskeyword(key)
        else f"**{{{key!r}: {text}}}"
        for key, text in keywords.items()
    ]
    return _enclose(f"{function}(", [*arguments, *named], ")").replace("\n", f"\n{margin}")


def _enclose(start: str, items: list[str], end: str) -> str:
    line = ", ".join(items)
    if len(line) <= _WIDTH or len(items) > _MOST_LINES:
        return start + line + end
    return start + "".join(f"\n{item}," for item in items).replace("\n", "\n    ") + f"\n{end}"


class _Writer:
    def __init__(self, whole: Use, refer: Refer) -> None:
        self._whole = whole
        self._refer = refer
        self._size = 0

    def write(self, value: Any, use: Use, depth: int) -> str:
        kind = type(value)
        self._size += 1 + (len(value) if kind in (str, bytes) else 0)
        if self._size > MAX_CODE_CHARACTERS:
            raise self._whole.refused(
                f"is too large for a job, which holds {MAX_CODE_CHARACTERS:,} characters of code. "
                "Put it on a volume or in a bucket, and load it inside the function."
            )
        if depth > _DEEPEST:
            raise self._whole.refused("contains itself, or is nested too deeply. Create it inside the function.")

        def inner(item: object, step: str = "") -> str:
            return self.write(item, use.at(step), depth + 1)

        if kind in _ATOMS or (kind is float and math.isfinite(value)):
            return "..." if value is ... else repr(value)
        if kind is dict:
            return _enclose("{", [f"{inner(k)}: {inner(v, f'[{k!r}]')}" for k, v in value.items()], "}")
        if kind in (list, tuple):
            items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
            if kind is list:
                return _enclose("[", items, "]")
            return f"({items[0]},)" if len(items) == 1 else _enclose("(", items, ")")
        if kind is set and value:
            return _enclose("{", sorted(map(inner, value)), "}")
        if kind in (set, frozenset):
            return call(self._refer(kind, use), [inner(set(value))] if value else [], {})
        if isinstance(value, enum.Enum):
            return f"{self._refer(kind, use)}({inner(value.value)})"
        if inspect.isroutine(value) and inspect.isclass(owner := getattr(value, "__self__", None)):
            return f"{self._refer(owner, use)}.{value.__name__}"
        if kind is functools.partial:
            arguments = [inner(value.func, ".func"), *(inner(a, f".args[{i}]") for i, a in enumerate(value.args))]
            keywords = {key: inner(item, f".keywords[{key!r}]") for key, item in value.keywords.items()}
            return call(self._refer(kind, use), arguments, keywords)
        if made := _maker(value):
            return call(inner(made[0]), [inner(item) for item in made[1:]], {})
        return self._refer(value, use)


def _maker(value: Any) -> tuple[object, ...] | None:
    """The function of the standard library that makes the value, and its arguments."""
    kind = type(value)
    if kind in (float, decimal.Decimal, fractions.Fraction):
        return kind, str(value)
    if kind is complex:
        return kind, value.real, value.imag
    if kind in (range, slice):
        return kind, value.start, value.stop, value.step
    if kind in (pathlib.PosixPath, pathlib.WindowsPath):
        return pathlib.Path, value.as_posix()
    if kind in (pathlib.PurePosixPath, pathlib.PureWindowsPath):
        return kind, str(value)
    if kind in (datetime.date, datetime.time, datetime.datetime):
        return kind.fromisoformat, value.isoformat()
    if kind is datetime.timedelta:
        return kind, value.days, value.seconds, value.microseconds
    if kind is re.Pattern:
        return re.compile, value.pattern, value.flags
    if kind in (logging.Logger, logging.RootLogger):
        return logging.getLogger, value.name
    return None
