"""Fills and reads folders, on disk and in buckets."""

import pytest

from finetune_trainer.storage.bucket import Bucket

on_every_kind = pytest.mark.parametrize("server", ["s3", "gcs", "azure"], indirect=True)


def on(kind):
    return pytest.mark.parametrize("server", [kind], indirect=True)


class Killed(BaseException):
    pass


def dying_after(count):
    """Returns a function that can be called that many times."""
    lives = iter(range(count))

    def call():
        if next(lives, None) is None:
            raise Killed

    return call


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def put(bucket, files):
    for name, content in files.items():
        bucket.write(name, content)
    return str(bucket)


def upload_file(path, url):
    folder, _, name = url.rpartition("/")
    Bucket.at(folder).upload(path, name)


def fetched(bucket, folder):
    for name in bucket.list():
        bucket.download(name, folder / name)
    return folder
