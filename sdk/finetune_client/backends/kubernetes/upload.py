"""Uploads files to a job's volumes. All are staged and verified under hidden names before any gets its own."""

import contextlib
import functools
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from finetune_api.job import JobSpec, Volume
from finetune_api.messages import one_line
from finetune_api.validation import InvalidResource, parse
from finetune_client.backends.kubernetes.transfer_pod import writer_path
from finetune_client.backends.kubernetes.volume_access import AgentConnection, VolumeAccess, VolumeError
from finetune_client.display import Display, TransferBar
from finetune_client.errors import ClientError, ClusterError, Unreachable, Unusable
from finetune_client.formatting import byte_count, listed
from finetune_client.transfer.agent import BLOCK_BYTES, digest_of
from finetune_client.transfer.selection import reading_files
from finetune_client.types import Job

# Each request waits for its answer, which is where a full volume shows.
_REQUEST_BYTES, _REQUEST_PIECES = 2**25, 500


class LocalFile(NamedTuple):
    path: Path
    size: int
    digest: str
    mode: int


class Piece(NamedTuple):
    name: str
    digest: str
    offset: int
    length: int


@dataclass
class Upload:
    volume: Volume
    folder: str
    """Within the volume."""
    files: dict[str, LocalFile]
    lacking: dict[str, tuple[str, int]] = field(default_factory=dict)
    """Of each file that must be sent: what is in its place, and how many bytes of it are staged."""

    @classmethod
    def of(cls, volume: Volume, folder: str, paths: Mapping[str, Path]) -> "Upload":
        with reading_files():
            found = {name: path.stat() for name, path in paths.items()}
            with TransferBar("Reading", sum(one.st_size for one in found.values())) as bar:
                files = {
                    name: LocalFile(
                        path, found[name].st_size, digest_of(path, bar.advance), found[name].st_mode & 0o777
                    )
                    for name, path in paths.items()
                }
        return cls(volume, folder, files)

    @property
    def root(self) -> str:
        return posixpath.normpath(f"{writer_path(self.volume)}/{self.folder}")

    @property
    def changes(self) -> dict[str, tuple[str, int]]:
        return {name: (self.files[name].digest, self.files[name].mode) for name in self.lacking}

    @property
    def unsent_bytes(self) -> int:
        return sum(self.files[name].size - staged for name, (_, staged) in self.lacking.items())

    @property
    def lacking_bytes(self) -> int:
        return sum(self.files[name].size for name in self.lacking)

    @property
    def replaced(self) -> dict[str, str]:
        """The state of each file to be sent that has something in its place."""
        return {name: state for name, (state, _) in self.lacking.items() if state != "missing"}

    def on_claim(self, name: str) -> PurePosixPath:
        return PurePosixPath(self.volume.sub_path or "", self.folder, name)


def upload(access: VolumeAccess, uploads: Sequence[Upload], list_jobs: Callable[[], list[Job]], *, force: bool) -> None:
    free = {one.volume.claim_name: _call(access, one, functools.partial(_inspect, one=one)) for one in uploads}
    _refuse_replacements(uploads, list_jobs, force=force)
    for claim, room in free.items():
        if (needed := sum(one.unsent_bytes for one in uploads if one.volume.claim_name == claim)) > room:
            sizes = f"{byte_count(room)} free, and the upload needs {byte_count(needed)}"
            raise ClusterError(f"The claim {claim} has {sizes}. Delete files from it, or enlarge it.")
    changing = [one for one in uploads if one.lacking]
    try:
        for one in changing:
            _stage(access, one)
        _refuse_replacements(uploads, list_jobs, force=force)  # again, since a job may have started meanwhile
    except Unreachable:
        raise
    except ClientError:
        for one in changing:
            with contextlib.suppress(ClientError):
                _request(access, one, "discard")
        raise
    for one in changing:
        _request(access, one, "commit")
    for one in uploads:
        _report(one)


def _report(one: Upload) -> None:
    sent, count = byte_count(one.lacking_bytes), len(one.lacking)
    skipped = f", which had {len(one.files) - count:,} already" if count < len(one.files) else ""
    claim = one.volume.claim_name
    Display().line(f"Uploaded {count:,} file{'s' * (count != 1)} ({sent}) to the claim {claim}{skipped}.")
    if one.replaced:
        Display().line(f"Replaced there: {listed(list(one.replaced))}")


def _inspect(agent: AgentConnection, one: Upload) -> int:
    """Updates `one.lacking`, and returns the free bytes."""
    found = agent.call("inspect", one.root, {name: (file.size, file.digest) for name, file in one.files.items()})
    one.lacking = found["files"]
    return int(found["free"])


def _stage(access: VolumeAccess, one: Upload) -> None:
    total = one.lacking_bytes

    def send(agent: AgentConnection) -> None:
        unsent = one.unsent_bytes
        _inspect(agent, one)  # after a lost connection, only the volume knows how much has arrived
        if one.unsent_bytes < unsent:
            access.note_progress()
        bar.advance(total - one.unsent_bytes - bar.done)
        for pieces in _requests(one):
            agent.call("receive", one.root, pieces, content=_content(one, pieces, bar))
            access.note_progress()

    with TransferBar(f"Uploading to {one.volume.claim_name}", total) as bar:
        _call(access, one, send)
    _request(access, one, "verify")


def _requests(one: Upload) -> Iterator[list[Piece]]:
    pieces, room = list[Piece](), _REQUEST_BYTES
    for name, (_, offset) in one.lacking.items():
        file, is_first = one.files[name], True
        while is_first or offset < file.size:  # an empty file has a piece too
            pieces.append(piece := Piece(name, file.digest, offset, min(room, file.size - offset)))
            offset, room, is_first = offset + piece.length, room - piece.length, False
            if not room or len(pieces) == _REQUEST_PIECES:
                yield pieces
                pieces, room = [], _REQUEST_BYTES
    if pieces:
        yield pieces


def _content(one: Upload, pieces: Sequence[Piece], bar: TransferBar) -> Iterator[bytes]:
    for name, _, offset, length in pieces:
        with reading_files(), one.files[name].path.open("rb") as file:
            file.seek(offset)
            while length:
                if not (block := file.read(min(length, BLOCK_BYTES))):
                    raise _changed(one, name)
                length -= len(block)
                yield block
                bar.advance(len(block))


def _changed(one: Upload, name: str) -> Unusable:
    return Unusable(f"{one_line(str(one.files[name].path))} changed while it was uploaded. Try again.")


def _request(access: VolumeAccess, one: Upload, function: str) -> None:
    _call(access, one, lambda agent: agent.call(function, one.root, one.changes))


def _call(access: VolumeAccess, one: Upload, work: Callable[[AgentConnection], Any]) -> Any:
    try:
        return access.run(work)
    except VolumeError as error:
        if error.code == "ESTALE" and error.path in one.files:
            raise _changed(one, error.path) from None
        raise _explained(error, one.volume) from None


def _explained(error: VolumeError, volume: Volume) -> ClusterError:
    claim = volume.claim_name
    if error.code in ("ENOSPC", "EDQUOT"):
        return ClusterError(f"The claim {claim} is full. Delete files from it, or enlarge it.")
    if error.code in ("EACCES", "EPERM", "EROFS"):
        advice = "Give that user or its group the right to write there, or name another claim."
        return ClusterError(f"The job's user cannot write to the claim {claim} ({error}). {advice}")
    return ClusterError(f"The claim {claim} cannot be written: {error}")


def _refuse_replacements(uploads: Sequence[Upload], list_jobs: Callable[[], list[Job]], *, force: bool) -> None:
    taken = [(one, name, state) for one in uploads for name, state in one.replaced.items()]
    jobs = [job for job in list_jobs() if not job.finished] if taken else []
    readers = [(job.name, reads(job)) for job in jobs]
    for one, name, state in taken:
        claim, path = one.volume.claim_name, one.on_claim(name)
        other = f"The claim {claim} has another {one_line(str(path))}"
        if state == "blocked":
            raise Unusable(
                f"{other}, which is a folder or lies under a file. Rename yours, or give the volume a subPath."
            )
        if reader := next((job for job, is_read in readers if is_read(claim, path)), None):
            raise Unusable(f"{other}, which the job {reader} may read. Rename yours, or wait until that job has ended.")
        if state == "foreign" and not force:
            raise Unusable(f"{other}, which no upload put there. Rename yours, or add --force to replace it.")


def reads(job: Job) -> Callable[[str, PurePosixPath], bool]:
    """Whether the job may read a path of a claim. A script can read anything that it mounts."""
    written = job.resource["spec"]
    try:
        spec = parse(JobSpec, written)
    except InvalidResource:  # it is of a later release
        return lambda claim, _: json.dumps(claim) in json.dumps(written)
    in_template = json.dumps([written.get("podTemplate"), job.resource.get("status", {}).get("runtime")])
    starts = [*spec.named_paths, job.stored_status.output or ""] if spec.recipe else ["/"]
    # Up to a wildcard, or else up to the end of a name.
    prefixes = tuple(re.split(r"[*?\[]", f"{posixpath.normpath(start).rstrip('/')}/")[0] for start in starts if start)

    def is_read(claim: str, path: PurePosixPath) -> bool:
        return f'"claimName": "{claim}"' in in_template or any(
            f"{PurePosixPath(volume.mount_path, path.relative_to(volume.sub_path or ''))}/".startswith(prefixes)
            for volume in spec.volumes or []
            if volume.claim_name == claim and path.is_relative_to(volume.sub_path or "")
        )

    return is_read
