"""Finds the data files that a path, a folder or a glob stands for, and chooses a split by their names."""

import glob
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from finetune_api.kubectl_yaml import dump_line
from finetune_api.messages import one_line
from finetune_api.names import RECORD_FILE
from finetune_api.recipe import Purpose
from finetune_api.runs import LOG_FILE
from finetune_trainer.data.formats import format_of
from finetune_trainer.runtime.errors import InvalidInput

log = logging.getLogger(__name__)

MAX_FILES = 10_000
# The first group that is there is used.
_SPLITS: dict[Purpose, list[set[str]]] = {
    "train": [{"train", "training"}],
    "eval": [{"validation", "valid", "val", "dev", "eval"}, {"test"}],
    "predict": [{"predict", "unlabelled", "unlabeled"}, {"test"}],
}
_NOT_DATA = re.compile(
    r"[._~].*|(readme|licen[cs]e)\.(txt|md)|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
# What published data sets keep beside their splits.
_BESIDE_SPLITS = re.compile(
    r"(?i)(.*/)?((label|class)(s|es|[-_]?(names|map))?|vocab|meta(data)?|config|(sample_?)?submission|unsupervised|unlabell?ed)"
    r"(\..*|[-_][0-9].*|/.*)"
)
_OF_AN_OUTPUT = re.compile(
    r"/(checkpoints|model|tensorboard)/|/((predictions|scored)\.jsonl|history\.(jsonl|png)|report\.(json|html))$"
)


def find_files(location: str, purpose: Purpose, written: Sequence[Path] = ()) -> list[Path]:
    """`written` has the folders that the job writes to, which may lie among the data."""
    path = Path(location)
    try:
        if path.is_file():
            return [path]
        if path.is_dir():
            files = _in_folder(path, purpose, written)
        elif path.exists():
            raise InvalidInput(f"The data {path} is not a file or a folder.")
        else:
            files = _matches(path, written)
    except PermissionError:
        raise InvalidInput(f"{path} cannot be reached by UID {os.geteuid()}.") from None
    if len(files) > MAX_FILES:
        raise InvalidInput(f"The data {path} has {len(files):,} files, and the limit is {MAX_FILES:,}.")
    return files


def choose_split(names: Sequence[str], purpose: Purpose, place: str) -> list[str]:
    """Of names such as `train-00001.parquet`, returns those for the purpose, or all if none names a split."""
    words = {name: _words(name) for name in names}
    for group in _SPLITS[purpose]:
        if chosen := [name for name in names if words[name] & group]:
            if len(chosen) < len(names):
                log.info("Of %s, using %s", place, _listing(chosen))
            return chosen
    if any(map(_names_a_split, names)):
        raise InvalidInput(f"{place} has nothing named for data.{purpose}: {_listing(names)}. Name the one to use.")
    return list(names)


def _words(name: str) -> set[str]:
    """Also of `TestData.csv` and `trainset.csv`."""
    return {re.sub("(data)?(set)?$", "", word.lower()) for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def _names_a_split(name: str) -> bool:
    return any(_words(name) & group for group in (*_SPLITS["train"], *_SPLITS["eval"]))


def _in_folder(folder: Path, purpose: Purpose, written: Sequence[Path]) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = choose_split(_saved_list(folder / "dataset_dict.json", "splits"), purpose, str(folder))
        return [file for split in splits for file in _in_folder(folder / split, purpose, written)]
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        files = [folder / name for name in _saved_list(folder / "state.json", "_data_files")]
        if missing := [file for file in files if not file.is_file()]:
            raise InvalidInput(f"{folder} is incomplete: {missing[0].name} is missing.")
        return files
    names = [str(file.relative_to(folder)) for file in _data_files(folder, "**/*", written) if format_of(file)]
    if not names:
        raise InvalidInput(f"The folder {folder} holds no data files: {_contents(folder)}.")
    stems = {name.rpartition(".")[0] for name in names if not name.lower().endswith(".xlsx")}
    # A workbook beside its own export to CSV is the same rows twice.
    names = [name for name in names if not (name.lower().endswith(".xlsx") and name.rpartition(".")[0] in stems)]
    chosen = choose_split(names, purpose, str(folder))
    # Other formats in other subfolders are mostly a model, a cache, or another job's output.
    formats, parents = {str(format_of(folder / name)) for name in chosen}, {Path(name).parent for name in chosen}
    strays = [
        name
        for name in names
        if not (_names_a_split(name) or _BESIDE_SPLITS.fullmatch(name) or _OF_AN_OUTPUT.search(f"/{name}"))
        if "/" not in name or Path(name).parent in parents or format_of(folder / name) in formats
    ]
    if strays and len(chosen) < len(names):
        choices = {"For that file alone": chosen[0]} if len(chosen) == 1 else {}
        if not any(map(_names_a_split, set(names) - set(chosen))):  # or the glob would take another split too
            choices["For all of them"] = "**/*" if any("/" in name for name in names) else "*"
        lines = (f"\n  {case}:\n    {dump_line({'data': {purpose: str(folder / at)}})}" for case, at in choices.items())
        raise InvalidInput(
            f"{folder} holds {_listing(chosen)}, which may be a split, and {_listing(strays)}, "
            f"which may belong with it. Name a file or a glob in data.{purpose}.{''.join(lines)}"
        )
    files = [folder / name for name in chosen]
    if len(formats) > 1:
        # They are mostly the same rows twice.
        raise InvalidInput(f"{folder} holds {' and '.join(sorted(formats))} files. Choose with a glob.")
    return files


def _saved_list(file: Path, key: str) -> list[str]:
    try:
        return [item if isinstance(item, str) else item["filename"] for item in json.loads(file.read_bytes())[key]]
    except (ValueError, KeyError, TypeError):
        raise InvalidInput(f"{file} is not as `save_to_disk` writes it.") from None


def _matches(pattern: Path, written: Sequence[Path]) -> list[Path]:
    # The part that exists is a path, even if it has brackets in it.
    root = next(parent for parent in pattern.absolute().parents if parent.is_dir())
    rest = str(pattern.absolute().relative_to(root))
    is_glob = glob.escape(rest) != rest
    if files := _data_files(root, rest, written) if is_glob else []:
        return files
    problem = f"No file matches {pattern}" if is_glob else f"The data file {pattern} does not exist"
    raise InvalidInput(f"{problem}. {root} holds {_contents(root)}.")


def _data_files(root: Path, pattern: str, written: Sequence[Path]) -> list[Path]:
    """`part-2` comes before `part-10`."""
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207  # pathlib's enters hidden folders
    names.sort(key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name))
    inner = [folder.resolve() for folder in written if not root.resolve().is_relative_to(folder.resolve())]
    return [
        root / name
        for name in names
        if (root / name).is_file() and not any(map(_NOT_DATA.fullmatch, Path(name).parts))
        if not any(map((root.resolve() / name).is_relative_to, inner))
        if "**" not in pattern or not _is_of_another_run(root, name)
    ]


def _is_of_another_run(root: Path, name: str) -> bool:
    """Each run has an output of its own, so the earlier ones may lie among the data too."""
    found = _OF_AN_OUTPUT.search(f"/{name}")
    is_exported = found and found.start() and (root / name[: found.start() - 1] / RECORD_FILE).exists()
    return bool(is_exported or LOG_FILE.search(name))


def _contents(folder: Path) -> str:
    return _listing(sorted(entry.name for entry in folder.iterdir())) or "nothing"


def _listing(names: Sequence[str]) -> str:
    return ", ".join(map(one_line, names[:8])) + (", ..." if names[8:] else "")
