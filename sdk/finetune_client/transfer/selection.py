"""Chooses the files of a local folder that go to a job, and says what it leaves out."""

import contextlib
import glob
import itertools
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pathspec import GitIgnoreSpec

from finetune_api.base import is_bucket_url
from finetune_api.job import JobSpec
from finetune_api.messages import one_line
from finetune_api.names import RECORD_FILE
from finetune_api.runs import common_folder
from finetune_client.display import Display
from finetune_client.errors import Unusable
from finetune_client.formatting import listed
from finetune_client.job_input import folders_used_by

MAX_FILES, MAX_DEPTH = 20_000, 64
IGNORE_FILE = ".finetuneignore"
KEYS, _OUTPUTS, _TOOLS, _VOLUMES = "keys or .env files", "outputs", "hidden folders or virtual environments", "volumes"
_JUNK = re.compile(r"\.git|__pycache__|\.ipynb_checkpoints|\.DS_Store|\.[_#].*|\.finetune-uploads?(\.json)?", re.DOTALL)
_KEY_NAME = re.compile(
    r"\.env([-_.].*|rc)?|.*\.(env|pem|key|p12|pfx|jks|keystore|ppk|kubeconfig)|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|[._]netrc|\.(pypirc|npmrc|secrets?|pgpass|git-credentials|boto|s3cfg|ssh|aws|azure|kube|docker|gnupg|\w+_history)"
    r"|kubeconfig|kaggle\.json|(.*[-_])?credentials(\.json)?|secrets?\.(toml|ya?ml|json)|client_secret.*\.json",
    re.IGNORECASE | re.DOTALL,
)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\s|\\n)+[A-Za-z0-9+/:-]{8}|client-key-data:")
# A larger file that has a key in it is data about keys.
_LARGEST_KEY = 2**14


@dataclass
class Selection:
    root: Path
    files: dict[str, Path] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """Names, by the kind that they are of."""
    included: set[str] = field(default_factory=set)
    """Files that the ignore file names after a `!`, and which are sent whatever they seem to be."""

    def say_what_is_left_out(self) -> None:
        for kind, names in self.left_out.items():
            Display().line(f"Left out of {one_line(str(self.root))}, as {kind}: {listed(sorted(names))}")
        if KEYS in self.left_out:
            Display().line(f"To send such a file all the same, add the line !NAME to {IGNORE_FILE} in that folder.")


def _local_paths(paths: Collection[str | None], spec: JobSpec, folders: Mapping[str, Path]) -> list[Path]:
    """Where on this machine the job's paths may be, when `folders` stand for its volumes."""
    given = [PurePosixPath(path) for path in paths if path and not is_bucket_url(path)]
    mapped = [
        folders[volume.name] / path.relative_to(volume.mount_path)
        for volume in spec.volumes or []
        for path in given
        if volume.name in folders and path.is_relative_to(volume.mount_path)
    ]
    return [Path(os.path.realpath(path)) for path in (*given, *mapped)]


def select(root: Path, specs: Sequence[JobSpec], folders: Mapping[str, Path], *, is_project: bool) -> Selection:
    """Links are followed. An output is left out, but for what a job names in it, such as an earlier model."""
    spec = specs[0]
    written = [spec.output and common_folder(spec.output), spec.recipe.data.cache_dir if spec.recipe else None]
    named = _local_paths({path for one in specs for path in one.named_paths}, spec, folders)
    globs = (glob.iglob(str(path), recursive=True) for path in named if spec.recipe and not os.path.lexists(path))  # noqa: PTH207
    named += [Path(os.path.realpath(match)) for matches in globs for match in itertools.islice(matches, MAX_FILES)]
    used = list(folders_used_by(spec, folders).values())
    if is_project and root in used:
        raise Unusable(
            f"{root} is both the project and a volume, so the data would be part of the code. Use two folders."
        )
    walk = _Walk(Selection(root), _local_paths(written, spec, folders), {*named}, used, is_project)
    with reading_files():
        walk.read_rules()
        walk.visit(root, (), is_in_output=False)
    return walk.selection


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unusable(f"{one_line(str(error.filename))} cannot be read: {error.strerror}.") from None


@dataclass
class _Walk:
    selection: Selection
    outputs: list[Path]
    named: set[Path]
    volumes: list[Path]
    is_project: bool
    _ignored: set[Path] = field(default_factory=set)
    """Real paths."""
    _own_rules: GitIgnoreSpec = field(default_factory=lambda: _rules([]))
    _rules_beyond_git: GitIgnoreSpec = field(default_factory=lambda: _rules([]))
    """Of .gitignore files, for what Git does not look at: a linked folder, or a project that it ignores entirely."""
    _above_named: set[Path] = field(default_factory=set)
    _is_beyond_git: bool = False

    def read_rules(self) -> None:
        root, self._above_named = self.selection.root, {parent for path in self.named for parent in path.parents}
        lines = _lines_of(root / IGNORE_FILE)
        if any("\0" in line for line in lines):  # as PowerShell writes it
            raise Unusable(f"{root / IGNORE_FILE} is not UTF-8, so none of its lines would match. Save it as UTF-8.")
        self._own_rules = _rules(lines)
        self.selection.included = {line[1:].strip().lstrip("/") for line in lines if line.startswith("!")}
        if self.is_project:
            top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
            folders = [folder for folder in (*reversed(root.parents), root) if folder.is_relative_to(top)]
            inherited = [line for folder in folders for line in _lines_of(folder / ".gitignore")]
            self._rules_beyond_git = _rules([line for line in inherited if line.strip("/* ")])
            self._is_beyond_git = top != root and not _is_in_repository(root)

    def visit(self, folder: Path, above: tuple[Path, ...], *, is_in_output: bool) -> None:
        files, root, real_folder = self.selection.files, self.selection.root, folder.resolve()
        if len(above) > MAX_DEPTH:
            raise Unusable(f"{root} has folders more than {MAX_DEPTH} levels deep.")
        if self.is_project and (not above or folder.is_symlink() or (folder / ".git").exists()):
            self._ignored.update(_ignored_by_git(real_folder))
        above = (*above, real_folder)
        for path in sorted(folder.iterdir()):
            name, real = path.relative_to(root).as_posix(), Path(os.path.realpath(path))
            is_included = name in self.selection.included and path.is_file()
            if not is_included and self._is_ignored(path, name, {real, real_folder / path.name}, real_folder != folder):
                continue
            is_output = is_in_output or real in self.outputs or (path.is_dir() and (path / RECORD_FILE).exists())
            is_needed = real in self.named or real in self._above_named
            if not is_included and (kind := self._unwanted_kind(path, real, is_output=is_output, is_needed=is_needed)):
                self.selection.left_out[kind].append(name)
            elif path.is_dir() and not any(one.is_relative_to(real) for one in above):
                self.visit(path, above, is_in_output=is_output and real not in self.named)
            elif path.is_file():
                files[name] = path
            elif not path.exists():
                raise Unusable(f"{one_line(str(path))} is a broken symlink. Remove it.")
            if len(files) > MAX_FILES:
                raise Unusable(f"{root} has more than {MAX_FILES:,} files. List some of its folders in {IGNORE_FILE}.")

    def _is_ignored(self, path: Path, name: str, real_paths: set[Path], is_linked: bool) -> bool:
        if path.is_dir():
            name += "/"
        is_in_ignored = any(self._ignored.intersection((one, *one.parents)) for one in real_paths if one != path)
        if _JUNK.fullmatch(path.name) or path in self._ignored or is_in_ignored or self._own_rules.match_file(name):
            return True
        return (is_linked or self._is_beyond_git) and self._rules_beyond_git.match_file(name)

    def _unwanted_kind(self, path: Path, real: Path, *, is_output: bool, is_needed: bool) -> str | None:
        if path.is_dir() and ((path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()):
            return _TOOLS
        if _is_key(path, real):
            return KEYS
        if self.is_project and real in self.volumes:
            return _VOLUMES
        if is_needed:
            return None
        return _OUTPUTS if is_output else _TOOLS if path.is_dir() and path.name.startswith(".") else None


def _is_key(path: Path, real: Path) -> bool:
    """A folder called `credentials` may be a package, and its files are judged one by one."""
    if path.is_dir() and not path.name.startswith("."):
        return False
    if _KEY_NAME.fullmatch(path.name) or _KEY_NAME.fullmatch(real.name):
        return True
    is_small = path.is_file() and path.suffix != ".py" and path.stat().st_size <= _LARGEST_KEY
    return is_small and bool(_PRIVATE_KEY.search(path.read_bytes()))


def _lines_of(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines() if path.is_file() else []


def _rules(lines: list[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(lines)
    except (ValueError, re.error) as error:
        raise Unusable(f"A line of {IGNORE_FILE} or .gitignore is no pattern: {one_line(str(error))}") from None


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        raise Unusable("A project folder needs the program git, which says what to leave out. Install it.") from None


def _is_in_repository(folder: Path) -> bool:
    """False also for a folder that its repository ignores entirely."""
    return _git(folder, "check-ignore", "--quiet", str(folder)).returncode == 1 or (
        _git(folder, "rev-parse", "--show-prefix").stdout == b"\n"
    )


def _ignored_by_git(folder: Path) -> list[Path]:
    """Git itself decides. For a folder that is in no repository, it gets an empty one."""
    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        repository = [] if _is_in_repository(folder) else [f"--git-dir={scratch}", f"--work-tree={folder}"]
        if repository:
            _git(folder, "init", "--bare", scratch)
        found = _git(
            folder, *repository, "ls-files", "-z", "--others", "--ignored", "--directory", "--exclude-standard"
        )
    if found.returncode:
        raise Unusable(f"git cannot list {folder}: {one_line(os.fsdecode(found.stderr).strip())}")
    return [folder / os.fsdecode(name) for name in found.stdout.split(b"\0") if name]
