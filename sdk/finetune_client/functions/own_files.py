"""The user's own modules, which no pod has installed, and which so travel as files."""

import ast
import re
import sys
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, resolve_name
from pathlib import Path

from finetune_api.script import MAIN_FILE
from finetune_client.functions.errors import Unportable
from finetune_client.functions.sources import Source

# The image has these, also where they are installed here from a checkout.
_OURS = ("finetune_api", "finetune_client", "finetune_operator", "finetune_trainer")


def is_installed(path: str) -> bool:
    file = Path(path)
    return (
        path.startswith("<frozen ")
        or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
        or file.is_relative_to(sysconfig.get_path("stdlib"))
    )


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


def _spec(top: str) -> ModuleSpec | None:
    try:
        return find_spec(top)
    except (ImportError, ValueError):
        return None


def _places(top: str) -> list[Path]:
    """The file, or the folders, of a module of the user's own."""
    if top in (*_OURS, "__main__") or top in sys.builtin_module_names or not (spec := _spec(top)):
        return []
    places = spec.submodule_search_locations or ([spec.origin] if spec.origin and spec.has_location else [])
    # `pip install --target` leaves its records beside the package.
    return [Path(p) for p in places if not is_installed(str(p)) and not _has_record(Path(p))]


def _has_record(place: Path) -> bool:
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
    return (
        text if file.encoding.startswith("utf-8") else re.sub(r"(coding[:=][ \t]*)[-\w.]+", r"\1utf-8", text, count=1)
    )
