"""Finds the user's source: the file or notebook cells of a namespace, and the own modules that travel as files."""

import ast
import contextlib
import linecache
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from finetune_api.job import MAIN_FILE
from finetune_client.functions.errors import Unportable
from finetune_client.functions.snapshot import OURS, is_installed

Namespace = dict[str, Any]


@dataclass(frozen=True)
class Source:
    text: str

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text)
        except (SyntaxError, ValueError):  # the history also holds the cells that failed
            return ast.Module([], [])


_parsed = lru_cache(maxsize=256)(Source)


class Sources:
    def __init__(self, namespace: Namespace) -> None:
        self.namespace, self._history = namespace, _history(namespace)
        # A cell that a program ran is not in the history. The cache knows a cell by its having no time of change.
        cached = (e[2] for e in reversed([*linecache.cache.values()]) if len(e) == 4 and e[1] is None)
        texts = [*self._history, *(map("".join, cached) if "get_ipython" in namespace else ())]
        if isinstance(file := namespace.get("__file__"), str):
            linecache.cache.pop(file, None)  # it may have been edited and reloaded
            texts.append("".join(linecache.getlines(file, namespace)))
        self._newest_first = list(map(_parsed, dict.fromkeys(texts)))

    def mentioning(self, word: str) -> Iterator[Source]:
        """The newest comes first."""
        return (source for source in self._newest_first if word in source.text)

    def file(self, name: str) -> Source | None:
        text = "".join(linecache.getlines(name, self.namespace))
        # IPython's cache also breaks lines at U+2028 and the like, even within a string. Its history does not.
        exact = (cell for cell in self._history if "\n".join(cell.splitlines()).rstrip() == text.rstrip())
        return _parsed(next(exact, text)) if text else None


def _history(namespace: Namespace) -> list[str]:
    cells = []
    for cell in reversed(namespace.get("_ih", []) if "get_ipython" in namespace else []):
        # These magics run their body in the notebook's namespace, and may leave no source behind.
        while found := re.fullmatch(r"get_ipython\(\)\.run_cell_magic(\('(?:time|capture|prun)', .*\))\s*", cell):
            cell = namespace["get_ipython"]().transform_cell(ast.literal_eval(found[1])[2])
        cells.append(cell.replace("\r\n", "\n"))
    return cells


def is_own(module: str) -> bool:
    return bool(_places(module.partition(".")[0]))


def imported_by(text: str, package: str = "") -> Iterator[str]:
    """Yields all that may be a module: in `from a import b`, b can be one."""
    for node in ast.walk(Source(text).tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module := absolute_module(node, package)):
            yield from (f"{module}.{alias.name}" for alias in node.names)


def absolute_module(node: ast.ImportFrom, package: str | None) -> str | None:
    try:
        return resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        return None


def own_files(source: str, packages: Sequence[str]) -> dict[str, str]:
    """Returns the files that `source` imports, and those that they import, less what the job installs."""
    installed = {re.split(r"[^\w.-]", package)[0].lower().replace("-", "_") for package in packages}
    files: dict[str, str] = {}
    waiting = list(imported_by(source))
    while waiting:
        module = waiting.pop()
        if module.partition(".")[0].lower() in installed:
            continue
        for name, path in _files_of(module):
            if name not in files:
                files[name] = _read(name, path)
                waiting += imported_by(files[name], name.rpartition("/")[0].replace("/", "."))
    return dict(sorted(files.items()))


def _places(top: str) -> list[Path]:
    """The file, or the folders, of a module of the user's own."""
    with contextlib.suppress(ImportError, ValueError):
        if top not in (*OURS, "__main__", *sys.builtin_module_names) and (spec := find_spec(top)):
            places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
            return [Path(p) for p in places if not is_installed(str(p)) and not _has_record(Path(p))]
    return []


def _has_record(place: Path) -> bool:
    """`pip install --target` leaves its records beside the package."""
    records = place.parent.glob("*.dist-info/RECORD")
    return any(line.startswith(place.name) for record in records for line in record.read_text("utf-8").splitlines())


def _files_of(module: str) -> Iterable[tuple[str, Path]]:
    """Looks in the folders, since importing a module to find it would run it."""
    top, *rest = module.split(".")
    for place in _places(top):
        if not place.is_dir():
            yield f"{top}.py", place
            continue
        for depth in range(len(rest) + 1):
            inner = "/".join(rest[:depth])
            for name in (f"{inner}/__init__.py".lstrip("/"), f"{inner}.py"):
                if (place / name).is_file():
                    yield f"{top}/{name}", place / name


def _read(name: str, path: Path) -> str:
    if name == MAIN_FILE:
        raise Unportable(f"{path} cannot be sent to the job, whose own script is called {MAIN_FILE}. Rename it.")
    if path.suffix != ".py":
        raise Unportable(f"{path} is no Python source, and cannot be sent to the job. Put it in a package or an image.")
    try:
        with tokenize.open(path) as file:
            text = file.read()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise Unportable(f"{path} is imported by the function, but cannot be read: {error}") from None
    # The pod writes UTF-8, so the file must not declare anything else.
    return re.sub(r"\A((?:#.*\n)?#.*coding[:=][ \t]*)[-\w.]+", r"\1utf-8", text)
