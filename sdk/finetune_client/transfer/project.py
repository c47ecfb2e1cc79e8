"""Makes a job of a project folder, with a snapshot that is the same bytes for the same files."""

import hashlib
import io
import stat
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from finetune_api import FineTuneJob
from finetune_api.base import JsonObject
from finetune_api.credentials import credential_in, line_with_credential
from finetune_api.job import MAX_COMMAND_WORDS, Project
from finetune_api.messages import one_line
from finetune_client.errors import Unusable
from finetune_client.formatting import byte_count
from finetune_client.transfer.selection import IGNORE_FILE, KEYS, Selection, reading_files, select

MAX_BYTES = 10 * 2**20
# A ConfigMap holds 1 MiB.
_PART_BYTES = 10**6
_LARGEST_NAMED = 5
_SETTINGS_FILES = ("", ".sh", ".bash", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".json", ".ipynb")
_NEEDED_FILES = (".py", ".sh", "requirements.txt", "pyproject.toml")


@dataclass(frozen=True)
class Snapshot:
    content: bytes

    @property
    def project(self) -> Project:
        return Project(digest=hashlib.sha256(self.content).hexdigest(), parts=-(-len(self.content) // _PART_BYTES))

    @property
    def parts(self) -> dict[str, bytes]:
        names = self.project.part_names
        return {name: self.content[number * _PART_BYTES :][:_PART_BYTES] for number, name in enumerate(names)}


def with_command(spec: JsonObject, command: Sequence[str]) -> JsonObject:
    """Gives a spec that is not yet known to be valid its command. Any `args` follow that."""
    script = spec.get("script", {})
    if "recipe" in spec or not isinstance(script, dict) or "source" in script:
        raise Unusable("A project folder takes the place of spec.recipe and spec.script.source, so remove those.")
    if not (command or script.get("command")):
        raise Unusable("A project folder needs a command, as in: --code . -- python train.py")
    changes = {"command": list(command[:MAX_COMMAND_WORDS])} if command else {}
    if (rest := command[MAX_COMMAND_WORDS:]) and isinstance(arguments := script.get("args", []), list):
        changes["args"] = [*rest, *arguments]
    return spec | {"script": script | changes}


def with_snapshot(job: FineTuneJob, root: Path, folders: Mapping[str, Path]) -> tuple[FineTuneJob, Snapshot]:
    """`folders` stand for the job's volumes, and so are no part of the project."""
    if not root.is_dir():
        raise Unusable(f"The project {root} is not a folder.")
    selection = select(root.resolve(), [job.spec], folders, is_project=True)
    with reading_files():
        _check_size(selection)
        snapshot = Snapshot(_archive(selection))
    selection.say_what_is_left_out()
    assert job.spec.script
    if not selection.files:
        raise Unusable(f"The project {selection.root} has no files that Git does not ignore.")
    script = job.spec.script.model_copy(update={"project": snapshot.project})
    return job.model_copy(update={"spec": job.spec.model_copy(update={"script": script})}), snapshot


def _check_size(selection: Selection) -> None:
    sizes = {name: path.stat().st_size for name, path in selection.files.items()}
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_NAMED]
        named = ", ".join(f"{one_line(name)} ({byte_count(sizes[name])})" for name in largest)
        raise Unusable(
            f"The project {selection.root} has {byte_count(total)}, and may have {byte_count(MAX_BYTES)}. Its largest "
            f"files are {named}. List them in .gitignore or {IGNORE_FILE}, and send data with --volume."
        )


def _archive(selection: Selection) -> bytes:
    """It has no times and no owners, so that only a change of the code makes another run."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, path in list(selection.files.items()):
            data = path.read_bytes()
            if name not in selection.included and _holds_credential(name, data):
                selection.left_out[KEYS].append(name)
                del selection.files[name]
                continue
            entry = zipfile.ZipInfo(name)
            is_executable = path.stat().st_mode & stat.S_IXUSR or data.startswith(b"#!")
            entry.external_attr = (stat.S_IFREG | (0o755 if is_executable else 0o644)) << 16
            try:
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
            except UnicodeEncodeError:
                raise Unusable(f"The name {name!a} is not UTF-8. Rename that file.") from None
    return content.getvalue()


def _holds_credential(name: str, content: bytes) -> bool:
    """Raises for a file that the job cannot do without."""
    text = "" if b"\0" in content else content.decode(errors="replace")
    if name.endswith(".py"):
        line = found[1] if (found := credential_in(text)) else None
    else:
        line = line_with_credential(text, by_name=Path(name).suffix in _SETTINGS_FILES)
    if line and name.endswith(_NEEDED_FILES):
        raise Unusable(
            f"Line {line} of {one_line(name)} holds a credential, and whoever can see the job could read it. Put it "
            f"in a Secret and name that in spec.secrets, or if it is none, add the line "
            f"!{one_line(name)} to {IGNORE_FILE}."
        )
    return bool(line)
