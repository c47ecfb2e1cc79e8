"""Chooses the files of a local folder that go to a job, and says what it leaves out."""

import os
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from finetune_api.base import is_bucket_url
from finetune_api.job import JobSpec
from finetune_api.messages import one_line
from finetune_api.names import RECORD_FILE
from finetune_api.runs import common_folder
from finetune_client.display import Display, listed
from finetune_client.errors import Unusable

MAX_FILES, MAX_DEPTH = 20_000, 64
IGNORE_FILE = ".finetuneignore"
KEYS, _OUTPUTS, _TOOLS, _VOLUMES = "keys or .env files", "outputs", "hidden folders or virtual environments", "volumes"
_JUNK = re.compile(r"\.git|__pycache__|\.ipynb_checkpoints|\.DS_Store|\._.*|\.finetune-uploads?(\.json)?", re.DOTALL)
_KEY_NAME = re.compile(
    r"\.env([-_.].*|rc)?|.*\.(env|pem|key|p12|pfx|jks|keystore|ppk|kubeconfig)|id_(rsa|dsa|ecdsa|ed25519)(_sk)?"
    r"|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|boto|s3cfg|ssh|aws|azure|kube|docker|gnupg|\w+_history)"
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

    def say_what_is_left_out(self) -> None:
        for kind, names in self.left_out.items():
            Display().line(f"Left out of {one_line(str(self.root))}, as {kind}: {listed(sorted(names))}")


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
    walk = _Walk(
        Selection(root),
        outputs=_local_paths(written, spec, folders),
        named=_local_paths({path for one in specs for path in one.named_paths}, spec, folders),
        volumes=list(folders.values()),
        is_project=is_project,
    )
    try:
        walk.visit(root, (), is_in_output=False)
    except OSError as error:
        raise Unusable(f"{one_line(str(error.filename))} cannot be read: {error.strerror}.") from None
    return walk.selection


@dataclass
class _Walk:
    selection: Selection
    outputs: list[Path]
    named: list[Path]
    volumes: list[Path]
    is_project: bool
    ignored: set[Path] = field(default_factory=set)

    def visit(self, folder: Path, above: tuple[Path, ...], *, is_in_output: bool) -> None:
        files, root = self.selection.files, self.selection.root
        if len(above) > MAX_DEPTH:
            raise Unusable(f"{root} has folders more than {MAX_DEPTH} levels deep.")
        if self.is_project and (not above or (folder / ".git").exists()):
            self.ignored.update(_ignored_by_git(folder))
        above = (*above, folder.resolve())
        for path in sorted(folder.iterdir()):
            if _JUNK.fullmatch(path.name) or path in self.ignored:
                continue
            name, real = path.relative_to(root).as_posix(), Path(os.path.realpath(path))
            is_output = is_in_output or real in self.outputs or (path.is_dir() and (path / RECORD_FILE).exists())
            is_needed = any(one.is_relative_to(real) for one in self.named)
            if kind := self._unwanted_kind(path, real, is_output=is_output, is_needed=is_needed):
                self.selection.left_out[kind].append(name)
            elif path.is_dir() and not any(one.is_relative_to(real) for one in above):
                self.visit(path, above, is_in_output=is_output and real not in self.named)
            elif path.is_file():
                files[name] = path
            elif not path.exists():
                raise Unusable(f"{one_line(str(path))} is a link to nothing. Remove it.")
            if len(files) > MAX_FILES:
                raise Unusable(
                    f"{root} has more than {MAX_FILES:,} files. Choose a folder with only what the job needs."
                )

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


def _ignored_by_git(folder: Path) -> Iterator[Path]:
    """Git itself decides. For a folder that is in no repository, or that one ignores whole, it gets an empty one."""

    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        try:
            return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
        except FileNotFoundError:
            raise Unusable(
                "A project folder needs the program git, which says what to leave out. Install it."
            ) from None

    def ignored(repository: list[str], rules: str) -> Iterator[Path]:
        found = git(*repository, "ls-files", "-z", "--others", "--ignored", "--directory", rules)
        if found.returncode:
            raise Unusable(f"git cannot list {folder}: {one_line(os.fsdecode(found.stderr).strip())}")
        return (folder / os.fsdecode(name) for name in found.stdout.split(b"\0") if name)

    with tempfile.TemporaryDirectory(prefix="finetune-") as scratch:
        git("init", "--bare", scratch)
        empty = [f"--git-dir={scratch}", f"--work-tree={folder}"]
        is_in_repository = (folder / ".git").exists() or git("check-ignore", "--quiet", str(folder)).returncode == 1
        yield from ignored([] if is_in_repository else empty, "--exclude-standard")
        if (folder / IGNORE_FILE).exists():
            yield from ignored(empty, f"--exclude-from={IGNORE_FILE}")
