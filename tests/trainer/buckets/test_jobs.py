"""Recipes whose model, data and output are in a bucket."""

import http.client
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import pytest

from bucket_files import Killed, fetched, files_in, on, on_every_kind, put
from equivalence import distance
from finetune_trainer.data import remote
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import Fenced, InvalidInput
from finetune_trainer.storage import lock
from finetune_trainer.storage.bucket import Bucket
from finetune_trainer.storage.lock import Lease, OutputLock, Writer
from finetune_trainer.storage.model_download import download_model
from jobs import chats, queries_with_documents, read_lines, reviews
from local_runs import job_file, started, workers
from training import (
    checkpoints,
    finetune,
    history,
    new_channel,
    recipe_for,
    run_here,
    run_until_checkpoint,
    watching,
    weights_digest,
)

pytestmark = pytest.mark.integration

FORMAT_1 = Path(__file__).parents[1] / "format-1"
SETTINGS = {"maxSteps": 6, "globalBatchSize": 4, "saveEverySteps": 2, "learningRate": 1e-2, "keepCheckpoints": 2}


@pytest.fixture(autouse=True)
def _quick_beats(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def recipe_in(bucket, **training):
    model = put(bucket / "base", files_in(FORMAT_1 / "source"))
    bucket.write("data/train.jsonl", (FORMAT_1 / "train.jsonl").read_bytes())
    data = {"train": f"{bucket}/data"}
    return {"task": "text-classification", "model": model, "data": data, "training": SETTINGS | training}


def run_into(output, folder, recipe, at_checkpoint=lambda channel, step: None, **options):
    channel = watching(new_channel(folder), lambda channel, progress: at_checkpoint(channel, progress.checkpoint_step))
    return run_here(folder, recipe, str(output), channel, **options)


def run_until(step, output, folder, recipe):
    run_until_checkpoint(folder, recipe, step, str(output))


def manifests(output):
    return {int(name.split("-")[1]): name for name in output.list("checkpoints/") if name.endswith("manifest.json")}


def held(output, uid="a", attempt=1):
    return OutputLock(output, Writer(job=f"job-{uid}", uid=uid, attempt=attempt)).held(lambda: False)


@on_every_kind
def test_a_stopped_job_ends_as_an_unbroken_one_on_a_volume(bucket, tmp_path, caplog):
    recipe, output = recipe_in(bucket), bucket / "data/out"
    run_here(tmp_path, recipe, "unbroken")
    run_until(2, output, tmp_path, recipe)

    def check_the_disk(channel, step):
        assert len(list(channel.folder.rglob("optimizer.safetensors"))) <= 1

    assert run_into(output, tmp_path, recipe, check_the_disk).model == f"{output}/model"
    assert f"Resuming from step 3, in {output}/checkpoints/step-00000003-" in caplog.text
    copy, unbroken = fetched(output, tmp_path / "copy"), tmp_path / "unbroken"
    assert (weights_digest(copy), history(copy)) == (weights_digest(unbroken), history(unbroken))
    assert sorted(path.name for path in copy.iterdir()) == sorted(path.name for path in unbroken.iterdir())
    assert list(checkpoints(copy)) == [4, 6]

    before = output.list()
    run_into(output, tmp_path, recipe)  # which does not take the export for data
    run_here(tmp_path, recipe, "copy")
    assert (caplog.text.count("has already finished"), output.list()) == (2, before)


def test_format_1_resumes_from_a_bucket(bucket, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(FORMAT_1)
    put(bucket / "checkpoints", files_in(FORMAT_1 / "checkpoints"))
    run_into(bucket, tmp_path, json.loads((FORMAT_1 / "recipe.json").read_text()))
    assert ("Resuming from step 4" in caplog.text, "Skipping" in caplog.text) == (True, False)


@on("gcs")
@pytest.mark.parametrize("file", ["manifest.json", "history.json", "model.safetensors"])
def test_the_last_complete_checkpoint_is_used(bucket, tmp_path, caplog, file):
    recipe, output = recipe_in(bucket), bucket / "out"
    run_until(2, output, tmp_path, recipe)
    name = manifests(output)[3].replace("manifest.json", file)
    if file == "model.safetensors":
        output.write(name, output.read(name)[::-1])
    else:
        output.delete(name)
    run_into(output, tmp_path, recipe)
    assert re.search(f"Skipping incomplete checkpoint .*: {file}", caplog.text)
    assert "Resuming from step 2" in caplog.text
    assert len(output.list("checkpoints/")) == 2 * 4


@on("gcs")
def test_the_best_model_is_kept_and_exported_across_a_restart(bucket, tmp_path):
    """No model is right about more than one of two equal texts, so the first evaluation stays the best."""
    recipe, output = recipe_in(bucket, evalEverySteps=2, keepCheckpoints=1, bestMetric="accuracy"), bucket / "out"
    bucket.write("contrary.jsonl", lines({"text": "the film", "label": label} for label in (0, 1)))
    recipe["data"]["eval"] = f"{bucket}/contrary.jsonl"
    run_until(4, output, tmp_path, recipe)
    assert (run_into(output, tmp_path, recipe).step, list(manifests(output))) == (2, [2, 6])
    run_here(tmp_path, recipe)
    assert weights_digest(fetched(output, tmp_path / "copy")) == weights_digest(tmp_path / "out")
    answers = Predictor(tmp_path / "copy/model").for_file(InputFile(f"{bucket}/contr*"))
    assert [answer["id"] for answer in answers] == [0, 1]


@on("gcs")
def test_an_export_with_folders_its_report_and_scored_rows_are_uploaded(bucket, tmp_path, small):
    bucket.write("pairs.jsonl", lines(rows := queries_with_documents(8)))
    data = dict.fromkeys(("train", "predict"), f"{bucket}/pairs.jsonl")
    run_into(bucket / "out", tmp_path, {"task": "embedding", "model": small, "data": data, "training": {"maxSteps": 1}})
    copy = fetched(bucket / "out", tmp_path / "copy")
    assert {"report.html", "report.json"} <= {path.name for path in copy.iterdir()}
    assert [row["anchor"] for row in read_lines(copy / "scored.jsonl")] == [row["anchor"] for row in rows]
    download_model(f"{bucket}/out/model", tmp_path / "model")
    assert (tmp_path / "model/1_Pooling/config.json").is_file()


@on("gcs")
def test_nothing_of_another_is_overwritten(bucket, tmp_path):
    recipe, output = recipe_in(bucket), bucket / "out"
    run_into(output, tmp_path, recipe)
    before = output.list()
    with pytest.raises(InvalidInput, match=f"{output} holds the finished model of another run"):
        run_into(output, tmp_path, recipe | {"training": SETTINGS | {"seed": 1}})
    with pytest.raises(InvalidInput, match="which the job starts from"):
        run_into(output, tmp_path, recipe | {"model": f"{output}/model/"})
    with held(output), pytest.raises(InvalidInput, match=f"The job job-a is running and writes to {output}"):
        run_into(output, tmp_path, recipe)
    assert output.list() == before
    for folder, name in [(bucket / "a", "model/x"), (bucket / "b", "history.png")]:
        folder.write(name, b"mine")
        with pytest.raises(InvalidInput, match=f"{folder}/{name} exists, and no job exported it"):
            run_into(folder, tmp_path, recipe)

    output.write("model/notes.txt", b"mine")
    weights = output.read("model/model.safetensors")
    run_into(output, tmp_path, recipe | {"training": SETTINGS | {"seed": 1}}, overwrite=True)
    assert (output.read("model/notes.txt"), output.read("model/model.safetensors") == weights) == (b"mine", False)


@on("gcs")
def test_an_export_that_was_interrupted_is_completed_by_the_next_attempt(bucket, tmp_path, monkeypatch):
    recipe, output, upload = recipe_in(bucket), bucket / "out", Bucket.upload

    def die_before_the_config(self, path, name):
        if name == "model/config.json":
            raise Killed
        upload(self, path, name)

    with monkeypatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(Bucket, "upload", die_before_the_config)
        run_into(output, tmp_path, recipe)
    assert {"model/.unfinished", "model/model.safetensors"} <= output.list().keys()
    download_model(run_into(output, tmp_path, recipe).model, tmp_path / "copy")
    assert "label" in Predictor(tmp_path / "copy").for_inputs([{"text": "good"}])[0]


@on_every_kind
def test_a_lease_that_is_renewed_during_a_read_never_looks_deleted(bucket, monkeypatch):
    """With latency, a heartbeat falls between any two requests. Here one comes before each."""
    name, send = ".writer-t.json", http.client.HTTPConnection.putrequest
    bucket.write(name, b"0")
    with ThreadPoolExecutor(1) as other_writer:

        def renew_first(connection, method, url, **options):
            if threading.current_thread() is threading.main_thread():
                other_writer.submit(bucket.write, name, uuid4().hex.encode()).result()
                # GCS no longer has the generation that was just replaced. Its emulator ignores the parameter.
                url = url.replace("?generation=", ".replaced?generation=")
            send(connection, method, url, **options)

        monkeypatch.setattr(http.client.HTTPConnection, "putrequest", renew_first)
        assert bucket.read(name) not in (None, b"0")


@pytest.mark.parametrize("step", [2, 3], ids=["before pruning", "before the export"])
def test_a_fenced_attempt_removes_and_exports_nothing(bucket, tmp_path, step):
    output = bucket / "out"

    def overtake(_, saved):
        if saved == step and (step == 2 or len(manifests(output)) == 1):
            (name,) = (name for name in output.list(".writer-") if name.endswith(".json"))
            lease = output.read(name)
            with held(output, Lease.model_validate_json(lease).uid, attempt=2):
                output.write(name, lease)  # as a heartbeat that was under way would

    with pytest.raises(Fenced, match="has taken over the output"):
        run_into(output, tmp_path, recipe_in(bucket, maxSteps=3, saveEverySteps=1, keepCheckpoints=1), overtake)
    assert (list(manifests(output)), output.list("model")) == ([1, 2] if step == 2 else [3], {})


@on("gcs")
def test_a_dead_writer_is_replaced(bucket):
    lease = Lease(job="j", uid="b", attempt=1, token="t", state="writing")
    put(bucket, {".writer-t.json": lease.model_dump_json().encode(), ".writer-t.held": b""})
    with held(bucket):
        assert bucket.list(".writer-t.") == {}


@on("gcs")
@pytest.mark.parametrize(
    ("location", "purpose", "chosen"),
    [
        ("set", "train", ["train-2.csv", "train-10.csv"]),
        ("set/", "eval", ["dev.csv"]),
        ("set/*-1?.csv", "train", ["train-10.csv"]),
        ("s*/**/dev.csv", "train", ["dev.csv"]),
        ("set2/a[1].csv", "train", ["a[1].csv"]),
        ("saved", "eval", ["1.arrow"]),
    ],
)
def test_only_the_files_that_are_meant_are_downloaded(bucket, location, purpose, chosen):
    names = ["set/train-10.csv", "set/train-2.csv", "set/dev.csv", "set/_SUCCESS", "set2/a[1].csv", "set2/a1.csv"]
    put(bucket, dict.fromkeys([*names, "saved/test/1.arrow", "saved/test/2.arrow"], b"data"))
    put(bucket / "saved", {"dataset_dict.json": b'{"splits": ["test"]}', "test/dataset_info.json": b"{}"})
    bucket.write("saved/test/state.json", b'{"_data_files": [{"filename": "1.arrow"}]}')
    with remote.downloads() as scratch:
        files = remote.fetch_from_bucket(f"{bucket}/{location}", purpose, scratch)
        assert [file.name for file in files] == chosen
        assert list(files_in(scratch).values()).count(b"data") == len(chosen)


@on("gcs")
def test_messages_name_the_url_and_not_its_copy(bucket, tmp_path, caplog):
    recipe = recipe_in(bucket)
    put(bucket, {"set/train.jsonl": lines(reviews(2)) + b"{broken\n", "set/test.jsonl": b"", "empty/vocab.txt": b""})
    for change, message in [
        ({"data": {"train": f"{bucket}/set"}}, f"^{bucket}/set/train.jsonl, line 3"),
        ({"data": {"train": f"{bucket}/set/*.csv"}}, f"^No file matches {bucket}/set/..csv. {bucket}/set holds test"),
        ({"data": {"train": f"{bucket}/se"}}, f"^The data {bucket}/se does not exist"),
        ({"model": f"{bucket}/empty"}, f"^The model {bucket}/empty is not a folder with a config.json"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            run_here(tmp_path, recipe | change, None)
    assert f"Of {bucket}/set, using train.jsonl" in caplog.text


def test_a_job_whose_only_storage_is_s3_survives_a_kill_and_an_outage(server, bucket, tmp_path):
    recipe, output = recipe_in(bucket, maxSteps=120, saveEverySteps=20), bucket / "out"
    with started(job_file(tmp_path, recipe, nodes=2, output=str(output)), "Saved the checkpoint") as run:
        for rank in workers(run):
            rank.kill()
        assert any("Resuming from step" in line for line in run.stderr)
        server.stop()
        try:
            assert any("Trying for" in line for line in run.stderr)
            time.sleep(20)
        finally:
            server.start()
        printed, log = run.communicate()
    status = json.loads(printed)["status"]
    assert (status["phase"], status["restarts"], status["result"]["model"]) == ("Complete", 1, f"{output}/model"), log
    assert 20 <= status["attempts"][-1]["resumedFromStep"] < 120
    assert server.environment["AWS_SECRET_ACCESS_KEY"] not in printed + log
    copy = fetched(output, tmp_path / "copy")
    assert (list(checkpoints(copy)), history(copy)[-1]["step"]) == ([100, 120], 120)
    assert "label" in Predictor(copy / "model").for_inputs([{"text": "good"}])[0]


def test_sharded_ranks_save_to_a_bucket_and_resume_from_it_at_another_size(server, bucket, tmp_path, small_chat):
    settings = {"maxSteps": 4, "globalBatchSize": 4, "saveEverySteps": 2, "precision": "fp32", "sharding": "full"}
    recipe = recipe_for(tmp_path, small_chat, chats(8), "text-generation", **settings) | {"lora": {}}
    run_here(tmp_path, recipe, "one")

    def finish(processes):
        run = finetune("run", job_file(tmp_path, recipe, processesPerNode=processes, output=str(bucket)))
        assert run.returncode == 0, run.stderr
        return run.stderr

    finish(3)
    for name in (*bucket.list("model/"), manifests(bucket)[4]):
        bucket.delete(name)
    assert "Resuming from step 2" in finish(2)
    download_model(f"{bucket}/model", tmp_path / "copy/model")
    assert distance(tmp_path / "copy", tmp_path / "one", small_chat) < 1e-3
    run_here(tmp_path, recipe | {"model": f"{bucket}/adapter"}, "further")
