"""A script's output folder in a bucket."""

import itertools
import shutil
from dataclasses import replace

import pytest

from bucket_files import Killed, dying_after, files_in, fill, on, on_every_kind, put
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.model_download import download_model
from finetune_trainer.storage.sync import BucketSync

pytestmark = pytest.mark.integration

OLD = {"runs/checkpoint-1/weights": b"1", "model/config.json": b"old", "model/weights": b"old"}
NEW = {
    "runs/checkpoint-2/weights": b"2",
    "runs/checkpoint-2/a/b": b"2",
    "model/config.json": b"new",
    "model/weights": b"new",
}


def restored(bucket, folder):
    sync = BucketSync(str(bucket), folder)
    sync.restore()
    return sync


def guard(sync, function):
    sync._bucket = replace(sync._bucket, guard=function)


@on_every_kind
def test_the_bucket_follows_the_folder_and_keeps_what_others_put_there(bucket, tmp_path):
    put(bucket, OLD | {"tensorboard/events": b"0", "notes": b"0"})
    sync = restored(bucket, tmp_path / "a")
    assert files_in(tmp_path / "a") == OLD | {"notes": b"0"}
    bucket.write("later", b"0")
    before = bucket.list()

    shutil.rmtree(tmp_path / "a/runs")
    fill(tmp_path / "a", NEW)
    sync.publish()
    after = bucket.list()
    assert after.keys() == {*NEW, "tensorboard/events", "notes", "later"}
    assert after["notes"] == before["notes"]
    guard(sync, dying_after(0))
    sync.publish()  # has nothing to do

    restored(bucket, tmp_path / "b")
    assert files_in(tmp_path / "b") == NEW | {"notes": b"0", "later": b"0"}
    download_model(f"{bucket}/model", tmp_path / "model")
    assert files_in(tmp_path / "model") == files_in(tmp_path / "a/model")


@on("gcs")
def test_interrupted_anywhere_an_upload_is_complete_or_absent(bucket, tmp_path):
    seen = []
    for count in itertools.count():
        output, folder = bucket / str(count), tmp_path / str(count)
        put(output, OLD)
        sync = restored(output, folder / "first")
        shutil.rmtree(folder / "first/runs")
        fill(folder / "first", NEW)
        guard(sync, dying_after(count))
        try:
            sync.publish()
            break
        except Killed:
            pass
        try:
            download_model(f"{output}/model", folder / "model")
        except InvalidInput as error:
            refusal = str(error)
        else:
            refusal = None
        assert "is incomplete" in refusal if refusal else len(set(files_in(folder / "model").values())) == 1

        successor = restored(output, folder / "second")
        seen.append(files_in(folder / "second"))
        successor.publish()
        assert {name: output.read(name) for name in output.list()} == seen[-1]
    assert [state for state, _ in itertools.groupby(seen)] == [OLD, NEW]


@on("gcs")
def test_the_script_may_remove_a_checkpoint_during_its_upload(bucket, tmp_path):
    sync = restored(bucket, tmp_path)
    fill(tmp_path, OLD)
    guard(sync, lambda: shutil.rmtree(tmp_path / "runs", ignore_errors=True))
    sync.publish()
    assert list(bucket.list()) == ["model/config.json", "model/weights"]


@on("gcs")
def test_a_model_that_is_a_link_to_a_checkpoint_is_uploaded(bucket, tmp_path):
    sync = restored(bucket, tmp_path)
    fill(tmp_path, {"best/weights": b"1"})
    (tmp_path / "model").symlink_to("best")
    sync.publish()
    assert list(bucket.list()) == ["best/weights", "model/weights"]


@on("gcs")
def test_a_journal_cannot_name_objects_outside_the_output(bucket, tmp_path):
    bucket.write(".unfinished", b'{"new": ["../other"], "replaced": [], "removed": []}')
    with pytest.raises(InvalidInput, match="is damaged"):
        restored(bucket, tmp_path)


def test_a_file_whose_name_no_object_can_have_is_kept_under_an_escaped_one(bucket, tmp_path):
    sync = restored(bucket, tmp_path / "a")
    (tmp_path / "a/caf\udce9.txt").write_bytes(b"1")
    sync.publish()
    restored(bucket, tmp_path / "b")
    assert files_in(tmp_path / "b") == {"caf%E9.txt": b"1"}
