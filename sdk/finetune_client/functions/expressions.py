"""Writes a value as source: a plain one as the expression that makes it, and any other as the import that gives it."""

import ast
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
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from finetune_api.job import MAX_CODE_CHARACTERS
from finetune_client.functions.errors import Use
from finetune_client.functions.sources import Namespace, Sources, absolute_module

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


@dataclass(frozen=True)
class Import:
    module: str
    attribute: str | None = None

    def statement(self, name: str) -> str:
        start = f"from {self.module} import " if self.attribute else "import "
        imported = self.attribute or self.module
        return start + (name if name == imported else f"{imported} as {name}")

    def gives(self, value: object) -> bool:
        module = sys.modules.get(self.module)
        if module is None or self.module == "__main__":
            return False
        try:
            found = getattr(module, self.attribute) if self.attribute else module
        except (AttributeError, ImportError):
            return False
        # Each look-up of a method makes a new object.
        return found is value or (type(found) is type(value) and hasattr(type(value), "__func__") and found == value)


def as_written(name: str, value: object, sources: Sources) -> Import | None:
    """The user's own import is the public one, and so the likeliest to work with another version in the pod."""
    return next((found for found in _written(name, sources) if found.gives(value)), None)


def as_exported(value: object, namespace: Namespace) -> Import | None:
    """Looks in the module that the value or its type comes from, and before that in the packages above it."""
    if isinstance(value, ModuleType):
        return Import(value.__name__) if value.__name__ != "__main__" and value.__name__ in sys.modules else None
    named = callable(value)
    module = getattr(value, "__module__", None) if named else None
    steps = (module if isinstance(module, str) else type(value).__module__).split(".")
    parents = [".".join(steps[:depth]) for depth in range(1, len(steps) + 1)]
    # What comes from a private module may be public in one that the user has imported.
    imported = [member.__name__ for member in namespace.values() if isinstance(member, ModuleType)]
    parents += [name for name in imported if name.partition(".")[0] == steps[0]]
    for parent in sorted(parents, key=lambda name: "._" in name):
        members = vars(sys.modules[parent]) if parent in sys.modules else {}
        names = [name for name, member in list(members.items()) if member is value and not name.startswith("_")]
        own_name = getattr(value, "__name__", None) if named else None
        for name in [own_name, *names]:
            if isinstance(name, str) and Import(parent, name).gives(value):
                return Import(parent, name)
    return None


def submodule(module: ModuleType, attributes: list[str]) -> str | None:
    """`import torch` alone may not load `torch.distributed`."""
    name = module.__name__
    for attribute in attributes:
        inner = sys.modules.get(f"{name}.{attribute}")
        if inner is None or inner.__name__ != f"{name}.{attribute}":
            break
        name = inner.__name__
    return name if name != module.__name__ else None


def _written(name: str, sources: Sources) -> Iterator[Import]:
    for source in sources.mentioning("import"):
        for node in ast.walk(source.tree) if name in source.text or "*" in source.text else ():
            if isinstance(node, ast.Import):
                yield from (Import(alias.name) for alias in node.names if alias.asname == name)
            elif isinstance(node, ast.ImportFrom):
                module = absolute_module(node, sources.namespace.get("__package__"))
                for alias in node.names:
                    if module and (alias.asname or alias.name) in (name, "*"):
                        yield Import(module, name if alias.name == "*" else alias.name)
