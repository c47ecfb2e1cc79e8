"""A script's output folder in a bucket."""

import itertools
import shutil
from dataclasses import replace

import pytest

from bucket_files import Killed, dying_after, files_in, fill, on, on_every_kind, put
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.sync import Mirror
from finetune_trainer.storage.transfer import download_model

OLD = {"runs/checkpoint-1/weights": b"1", "model/config.json": b"old", "model/weights": b"old"}
NEW = {
    "runs/checkpoint-2/weights": b"2",
    "runs/checkpoint-2/a/b": b"2",
    "model/config.json": b"new",
    "model/weights": b"new",
}


def restored(bucket, folder):
    mirror = Mirror(str(bucket), folder)
    mirror.restore()
    return mirror


def guard(mirror, function):
    mirror._bucket = replace(mirror._bucket, guard=function)


@on_every_kind
def test_the_bucket_follows_the_folder_and_keeps_what_others_put_there(bucket, tmp_path):
    put(bucket, OLD | {"tensorboard/events": b"0", "notes": b"0"})
    mirror = restored(bucket, tmp_path / "a")
    assert files_in(tmp_path / "a") == OLD | {"notes": b"0"}
    bucket.write("later", b"0")
    before = bucket.list()

    shutil.rmtree(tmp_path / "a/runs")
    fill(tmp_path / "a", NEW)
    mirror.publish()
    after = bucket.list()
    assert after.keys() == {*NEW, "tensorboard/events", "notes", "later"}
    assert after["notes"] == before["notes"]
    guard(mirror, dying_after(0))
    mirror.publish()  # has nothing to do

    restored(bucket, tmp_path / "b")
    assert files_in(tmp_path / "b") == NEW | {"notes": b"0", "later": b"0"}
    download_model(f"{bucket}/model", tmp_path / "model")
    assert files_in(tmp_path / "model") == files_in(tmp_path / "a/model")


@on("gcs")
def test_cut_short_anywhere_a_publication_is_whole_or_absent(bucket, tmp_path):
    seen = []
    for count in itertools.count():
        output, folder = bucket / str(count), tmp_path / str(count)
        put(output, OLD)
        mirror = restored(output, folder / "first")
        shutil.rmtree(folder / "first/runs")
        fill(folder / "first", NEW)
        guard(mirror, dying_after(count))
        try:
            mirror.publish()
            break
        except Killed:
            pass
        try:
            download_model(f"{output}/model", folder / "model")
        except InvalidInput as error:
            refusal = str(error)
        else:
            refusal = None
        assert "is not whole" in refusal if refusal else len(set(files_in(folder / "model").values())) == 1

        successor = restored(output, folder / "second")
        seen.append(files_in(folder / "second"))
        successor.publish()
        assert {name: output.read(name) for name in output.list()} == seen[-1]
    assert [state for state, _ in itertools.groupby(seen)] == [OLD, NEW]


@on("gcs")
def test_the_script_may_remove_a_checkpoint_during_its_upload(bucket, tmp_path):
    mirror = restored(bucket, tmp_path)
    fill(tmp_path, OLD)
    guard(mirror, lambda: shutil.rmtree(tmp_path / "runs", ignore_errors=True))
    mirror.publish()
    assert list(bucket.list()) == ["model/config.json", "model/weights"]


@on("gcs")
def test_a_model_that_is_a_link_to_a_checkpoint_is_uploaded(bucket, tmp_path):
    mirror = restored(bucket, tmp_path)
    fill(tmp_path, {"best/weights": b"1"})
    (tmp_path / "model").symlink_to("best")
    mirror.publish()
    assert list(bucket.list()) == ["best/weights", "model/weights"]


@on("gcs")
def test_a_journal_cannot_name_objects_outside_the_output(bucket, tmp_path):
    bucket.write(".unfinished", b'{"new": ["../other"], "replaced": [], "removed": []}')
    with pytest.raises(InvalidInput, match="is damaged"):
        restored(bucket, tmp_path)
