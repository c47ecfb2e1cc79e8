"""Uploads and downloads, with the real agent as a process. The tests in e2e have it in a pod."""

import contextlib
import os
import subprocess
import sys
from pathlib import PurePosixPath

import pytest

from client_functions import files_in
from finetune_api.job import Volume
from finetune_client import ClientError, ClusterError, Unusable
from finetune_client.backends.kubernetes import upload, volume_access
from finetune_client.backends.kubernetes.volume_access import AgentConnection, VolumeAccess, VolumeFolder
from finetune_client.errors import Unreachable
from finetune_client.transfer import download
from finetune_client.transfer.folders import Entry, LocalFolder
from finetune_client.types import Job
from jobs import DATA_VOLUME, document, script

BIG = os.urandom(3 * 2**20)
FILES = {"big": BIG, "inner/語 empty": b"", "inner/same": b"a", "same": b"a", "line\nbreak": b"b"}


class Process:
    def __init__(self, access, command):
        prelude = [sys.executable, "-c", f"{access.prelude}\n{command[2]}", *command[3:]]
        self._process = subprocess.Popen(prelude, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._access, self._left = access, access.breaks_after.pop(0) if access.breaks_after else 2**40

    def _count(self, content):
        self._left -= len(content)
        if self._left < 0:
            raise self._access.fault
        self._access.moved += len(content)
        return content

    def write(self, content):
        self._process.stdin.write(self._count(content))
        self._process.stdin.flush()

    def read(self):
        return self._count(self._process.stdout.read1())

    def close(self):
        with contextlib.suppress(OSError), self._process:
            pass


class Access(VolumeAccess):
    """Each connection breaks after the next of `breaks_after` bytes."""

    def __init__(self, *breaks_after, fault=None, prelude=""):
        super().__init__(None, "default", ({}, []))
        self.breaks_after, self.fault, self.prelude, self.moved = (
            list(breaks_after),
            fault or Unreachable("Cut."),
            prelude,
            0,
        )

    def _connect(self):
        return AgentConnection(lambda command: Process(self, command))


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def visible(root):
    return {name: content for name, content in files_in(root).items() if not name.startswith(".")}


def job_of(phase="Running", **spec):
    written = document("other", **{"volumes": [DATA_VOLUME]} | spec)
    written["metadata"] |= {"creationTimestamp": "2026-01-01T00:00:00Z", "generation": 1}
    return Job.of(written | {"status": {"phase": phase, "observedGeneration": 1}})


@pytest.fixture
def claim(tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "writer_path", lambda _: str(tmp_path / "claim"))
    monkeypatch.setattr(volume_access.time, "sleep", lambda _: None)
    return write(tmp_path / "claim", {".keep": b""})


@pytest.fixture
def send(tmp_path, claim):
    def run(files, access=None, jobs=(), force=False, before=lambda: None):
        local = write(tmp_path / "local", files)
        one = upload.Upload.of(Volume(**DATA_VOLUME), "", {name: local / name for name in files})
        before()
        with contextlib.closing(access := access or Access()):
            upload.upload(access, [one], lambda: list(jobs), force=force)
        return access.moved

    return run


def test_an_upload_sends_only_what_the_claim_lacks(send, claim, tmp_path, capsys):
    write(claim, {"same": b"a"})
    write(tmp_path / "local", FILES).joinpath("big").chmod(0o600)
    send(FILES)
    assert (visible(claim), (claim / "big").stat().st_mode & 0o777) == (FILES, 0o600)
    assert "Uploaded 4 files (3.0 MiB) to the claim data, which had 1 already." in capsys.readouterr().err
    assert send(FILES | {"inner/same": b"changed"}) < len(BIG) / 100
    assert visible(claim) == FILES | {"inner/same": b"changed"}
    assert sorted(path.name for path in claim.glob(".*")) == [".finetune-uploads.json", ".keep"]


def test_an_upload_goes_on_from_where_its_connection_broke(send, claim, monkeypatch):
    monkeypatch.setattr(volume_access, "STALL_SECONDS", 1e-6)  # so each try must count as progress
    assert send(FILES, Access(*[2**20] * 9)) < 1.2 * len(BIG)
    assert visible(claim) == FILES


def test_an_interrupted_upload_shows_no_file_and_is_resumed(send, claim):
    with pytest.raises(KeyboardInterrupt):
        send({"a": b"first"} | FILES, Access(2 * 2**20, fault=KeyboardInterrupt()))
    assert visible(claim) == {}
    assert send(FILES) < len(BIG) / 2
    assert visible(claim) == FILES


def test_an_upload_gives_up_once_it_makes_no_progress(send, monkeypatch):
    monkeypatch.setattr(volume_access, "STALL_SECONDS", 0)
    with pytest.raises(Unreachable, match="Run the command again, and it resumes"):
        send(FILES, Access(2**20))


@pytest.mark.parametrize(
    ("prelude", "words"),
    [
        (
            "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=2048)",
            "has 2.0 KiB free, and",
        ),
        ("import os\ndef fsync(_): raise OSError(122, 'Disk quota exceeded')\nos.fsync = fsync", "is full. Delete"),
        ("import os; os.access = lambda *_: False", "The job's user cannot write to the claim data"),
    ],
)
def test_a_claim_that_takes_no_more_is_left_as_it_was(send, claim, prelude, words):
    with pytest.raises(ClusterError, match=words):
        send(FILES, Access(prelude=prelude))
    assert files_in(claim) == {".keep": b""}


@pytest.mark.parametrize("content", [b"x", BIG[::-1]], ids=["shorter", "as long"])
def test_a_file_that_changes_during_its_upload_is_refused(send, claim, tmp_path, content):
    with pytest.raises(Unusable, match="big changed while it was uploaded"):
        send(FILES, before=lambda: write(tmp_path / "local", {"big": content}))
    assert files_in(claim) == {".keep": b""}


def test_only_an_uploaded_file_that_no_job_reads_is_replaced(send, claim):
    reading = {"spec.recipe.data.train": "/data/train.csv"}
    send({"train.csv": b"1"})
    with pytest.raises(Unusable, match=r"has another train\.csv, which the job other may read"):
        send({"new": b"", "train.csv": b"2"}, jobs=[job_of(changes=reading)], force=True)
    assert visible(claim) == {"train.csv": b"1"}
    send({"train.csv": b"2"}, jobs=[job_of("Complete", changes=reading), job_of()])

    write(claim, {"train.csv": b"a teammate's", "folder/a": b""})
    with pytest.raises(Unusable, match="which no upload put there"):
        send({"train.csv": b"3"})
    with pytest.raises(Unusable, match="which is a folder or lies under a file"):
        send({"folder": b""}, force=True)
    send({"train.csv": b"3"}, force=True)
    assert visible(claim) == {"train.csv": b"3", "folder/a": b""}


@pytest.mark.parametrize(
    ("spec", "is_read"),
    [
        ({"changes": {"spec.recipe.data.train": "/data/a"}}, True),
        ({"changes": {"spec.recipe.data.train": "/data/a/b"}}, False),
        ({"changes": {"spec.recipe.data.train": "/data/a/b*"}}, True),
        ({"changes": {"spec.recipe.model": "/data//a/"}}, True),
        ({"changes": {"spec.recipe.model": "/data/b.csv"}, "volumes": [DATA_VOLUME | {"subPath": "a"}]}, True),
        ({"changes": script(source="pass")}, True),
        ({"changes": script(source="pass"), "volumes": [DATA_VOLUME | {"subPath": "c"}]}, False),
        ({"changes": script(source="pass"), "volumes": [DATA_VOLUME | {"claimName": "other"}]}, False),
        ({"podTemplate": {"spec": {"volumes": [{"name": "a", "persistentVolumeClaim": {"claimName": "data"}}]}}}, True),
        ({"fieldOfALaterRelease": 1}, True),
    ],
)
def test_what_a_job_may_read(spec, is_read):
    assert upload.reads(job_of(**spec))("data", PurePosixPath("a/b.csv")) == is_read


def test_a_download_goes_on_after_a_broken_connection_and_after_an_interruption(claim, tmp_path):
    model, copy = str(write(claim / "model", FILES)), tmp_path / "home/model"
    with pytest.raises(KeyboardInterrupt):
        download.download_model(VolumeFolder(Access(2 * 2**20, fault=KeyboardInterrupt()), model), copy)
    assert not copy.exists()
    with contextlib.closing(Access(*[2**19] * 9)) as access:
        download.download_model(VolumeFolder(access, model), copy)
    assert (files_in(copy), os.listdir(copy.parent), access.moved < len(BIG)) == (FILES, ["model"], True)  # noqa: PTH208


def test_a_model_that_is_replaced_during_its_download_is_refused(claim, tmp_path):
    class Changing(LocalFolder):
        def copy(self, name, *others):
            super().copy(name, *others)
            write(self.path, {"a": b"newer"} if name == "a" else {})

    with pytest.raises(ClientError, match="changed while it was downloaded"):
        download.download_model(Changing(write(claim, {"a": b"", "b": b""})), tmp_path / "home/model")
    assert list((tmp_path / "home").iterdir()) == []


def test_a_running_jobs_output_is_downloaded_but_for_what_it_is_writing(claim, tmp_path, capsys):
    class Running(LocalFolder):
        def list(self, *arguments, **options):
            files = super().list(*arguments, **options)
            write(self.path, {"events": (self.path / "events").read_bytes() + b"more"})
            (self.path / "draft").unlink(missing_ok=True)
            return files

    download.download_output(Running(write(claim, {"events": b"", "draft": b"", "kept": b"1"})), tmp_path / "copy", "1")
    assert visible(tmp_path / "copy") == {"kept": b"1"}
    assert "Left out, as still being written: draft, events" in capsys.readouterr().err


def test_a_pod_cannot_write_outside_the_destination(tmp_path):
    class Hostile(LocalFolder):
        def list(self, start="", skipped=""):
            return {"../escaped": Entry(0, "", 0o644)}

    with pytest.raises(ClientError, match="outside its folder"):
        download.download_model(Hostile(tmp_path), tmp_path / "home/model")
    assert list(tmp_path.rglob("escaped")) == []


def test_an_output_is_downloaded_without_its_checkpoints_and_then_kept_up_to_date(claim, tmp_path, capsys):
    results = {".finetune-run.json": b"{}", "model/weights": BIG, "logs/a.log": b"1", "checkpoint-notes.txt": b""}
    others = [
        "checkpoints/a/b",
        "trainer/checkpoint-5/a",
        ".cache-of-this-run/a",
        ".writer-1.json",
        f".export-{'0' * 32}/a",
    ]
    write(claim, results | dict.fromkeys(others, b"")).joinpath(".keep").unlink()
    (claim / "latest").symlink_to("gone")
    copy = tmp_path / "copy"

    def fetch(run="1"):
        with contextlib.closing(Access()) as access:
            download.download_output(VolumeFolder(access, str(claim)), copy, run)
        return {name: content for name, content in files_in(copy).items() if name != download.DOWNLOADED}, access.moved

    assert fetch()[0] == results
    assert "Left out, as broken symlinks: latest" in capsys.readouterr().err
    write(claim, later := {"logs/a.log": b"12", "report.html": b""})
    files, moved = fetch()
    assert (files, moved < len(BIG) / 100) == (results | later, True)

    write(copy, {"logs/a.log": b"my notes"})
    with pytest.raises(Unusable, match=r"a\.log was changed here"):
        fetch()
    with pytest.raises(Unusable, match="holds the download of another run"):
        fetch("2")
    assert (copy / "logs/a.log").read_bytes() == b"my notes"
