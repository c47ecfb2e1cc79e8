"""Writes a value as source: a plain one as the expression that makes it, and any other as the import that gives it."""

import ast
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import itertools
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


def is_plain(value: object) -> bool:
    """Whether the value holds nothing but numbers, text, paths and containers of those."""

    def refer(inner: object, _: Use) -> str:
        if inner is value or not (inspect.isclass(inner) and inner in (float, set, frozenset, pathlib.Path)):
            raise ValueError
        return ""

    try:
        literal(value, Use(""), refer)
    except ValueError:
        return False
    return True


def call(function: str, arguments: list[str], keywords: Mapping[str, str], margin: str = "") -> str:
    # Python normalises names that are not ASCII.
    plain = {key for key in keywords if key.isascii() and key.isidentifier() and not keyword.iskeyword(key)}
    named = [f"{key}={text}" if key in plain else f"**{{{key!r}: {text}}}" for key, text in keywords.items()]
    return _enclose(f"{function}(", [*arguments, *named], ")").replace("\n", f"\n{margin}")


def _enclose(start: str, items: list[str], end: str) -> str:
    line = ", ".join(items)
    if len(line) <= _WIDTH or len(items) > _MOST_LINES:
        return start + line + end
    return start + "".join(f"\n{item}," for item in items).replace("\n", "\n    ") + f"\n{end}"


def literal(whole: object, whole_use: Use, refer: Refer) -> str:
    size = 0

    def write(value: Any, use: Use, depth: int) -> str:
        nonlocal size
        kind = type(value)
        size += 1 + (len(value) if kind in (str, bytes) else 0)
        if size > MAX_CODE_CHARACTERS:
            raise whole_use.refused(
                f"is too large for a job, which holds {MAX_CODE_CHARACTERS:,} characters of code. "
                "Put it on a volume or in a bucket, and load it inside the function."
            )
        if depth > _DEEPEST:
            raise whole_use.refused("contains itself, or is nested too deeply. Create it inside the function.")

        def inner(item: object, step: str = "") -> str:
            return write(item, use.at(step), depth + 1)

        if kind in _ATOMS or (kind is float and math.isfinite(value)):
            return "..." if value is ... else repr(value)
        if kind is dict:
            return _enclose("{", [f"{inner(k)}: {inner(v, f'[{k!r}]')}" for k, v in value.items()], "}")
        if kind in (list, tuple):
            items = [inner(item, f"[{index}]") for index, item in enumerate(value)]
            start, end = "[]" if kind is list else "()"
            return f"({items[0]},)" if kind is tuple and len(items) == 1 else _enclose(start, items, end)
        if kind is set and value:
            return _enclose("{", sorted(map(inner, value)), "}")
        if kind in (set, frozenset):
            return call(refer(kind, use), [inner(set(value))] if value else [], {})
        if isinstance(value, enum.Enum):
            return f"{refer(kind, use)}({inner(value.value)})"
        if inspect.isroutine(value) and inspect.isclass(owner := getattr(value, "__self__", None)):
            return f"{refer(owner, use)}.{value.__name__}"
        if kind is functools.partial:
            arguments = [inner(value.func, ".func"), *(inner(a, f".args[{i}]") for i, a in enumerate(value.args))]
            keywords = {key: inner(item, f".keywords[{key!r}]") for key, item in value.keywords.items()}
            return call(refer(kind, use), arguments, keywords)
        if made := _maker(value):
            return call(inner(made[0]), [inner(item) for item in made[1:]], {})
        return refer(value, use)

    return write(whole, whole_use, 0)


def _maker(value: Any) -> tuple[object, ...] | None:
    """The function of the standard library that makes the value, and its arguments."""
    kind = type(value)
    if kind in (float, complex, decimal.Decimal, fractions.Fraction, pathlib.PurePosixPath, pathlib.PureWindowsPath):
        return kind, str(value)
    if kind in (range, slice):
        return kind, value.start, value.stop, value.step
    if kind in (pathlib.PosixPath, pathlib.WindowsPath):
        return pathlib.Path, value.as_posix()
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
        with contextlib.suppress(AttributeError, ImportError):
            found = getattr(module, self.attribute) if self.attribute else module
            # Each look-up of a method makes a new object.
            return found is value or (inspect.ismethod(found) and inspect.ismethod(value) and found == value)
        return False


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
    names = itertools.accumulate([module.__name__, *attributes], lambda parent, child: f"{parent}.{child}")
    loaded = [name for name in names if getattr(sys.modules.get(name), "__name__", None) == name]
    return loaded[-1] if loaded[1:] else None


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
