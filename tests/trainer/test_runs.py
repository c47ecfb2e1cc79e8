"""What a run keeps, finds again and takes over, on a volume and in a bucket, and what it says made its model."""

import errno
import hashlib
import json
import shutil
from pathlib import Path

import pytest

from finetune_api.runs import LOG_FILE
from finetune_trainer.data.locations import find_files
from finetune_trainer.launcher.stored_log import HEAD_BYTES, TAIL_BYTES, BoundedLog
from finetune_trainer.runtime.channel import ProgressUpdate, RunResult
from finetune_trainer.runtime.errors import InvalidInput
from jobs import distinct_reviews, write_lines
from runs import RunsOfOneJob
from training import new_channel, run_here


@pytest.fixture
def runs(tmp_path):
    return RunsOfOneJob(tmp_path, tmp_path)


@pytest.mark.parametrize("change", ["append", "delete"])
def test_data_that_changes_during_a_run_changes_no_weight(runs, change):
    runs.check_data_is_kept(change)


def test_a_new_run_id_takes_over_the_checkpoints_of_the_same_data_alone(runs):
    runs.check_takeover()


def test_going_back_needs_neither_the_data_nor_the_model_but_another_job_compares_them(runs, tmp_path):
    result = runs.finish("a")[RunResult].result
    runs.append()
    with pytest.raises(InvalidInput, match=r"the training examples differ.*change spec\.runId"):
        run_here(tmp_path, runs.recipe, "runs/a", run="a")
    for name in ("data", "base"):
        shutil.rmtree(tmp_path / name)
    again = runs.finish("a")
    assert (again[RunResult].result, again[RunResult].is_stored, again[ProgressUpdate].progress.step) == (
        result,
        True,
        6,
    )


def test_a_job_that_is_refused_leaves_the_kept_data_alone(runs, tmp_path):
    runs.interrupt("a")
    runs.append()
    with pytest.raises(InvalidInput, match="checkpoints of another run"):
        run_here(tmp_path, runs.recipe, "runs/a")
    assert runs.finish("a")[ProgressUpdate].progress.resumed_from_step == 3


def test_kept_data_stays_private_when_its_file_is_gone(runs, tmp_path):
    (tmp_path / "data/train.jsonl").chmod(0o600)
    runs.interrupt("a")
    (tmp_path / "data/train.jsonl").unlink()
    runs.finish("a")
    assert (tmp_path / "runs/a/model/config.json").stat().st_mode & 0o077 == 0


def test_asking_for_more_steps_says_how(runs, tmp_path):
    run_here(tmp_path, runs.recipe)
    with pytest.raises(InvalidInput, match=r"steps: 6 there, 8 here.*give its model/ as recipe\.model"):
        run_here(tmp_path, runs.recipe | {"training": runs.recipe["training"] | {"maxSteps": 8}})


def test_the_export_and_its_card_say_what_made_the_model(runs, tmp_path):
    second = write_lines(tmp_path / "data/train-2.jsonl", distinct_reviews(5, 100))
    annotations = {"ticket": "ML-7 ```", "api-key": "made-up-0123456789"}
    job = {"image": "trainer:1", "labels": {"team": "search"}, "annotations": annotations}
    runs.finish("a", provenance=job)

    facts = json.loads((tmp_path / "runs/a/model/finetune.json").read_text())["provenance"]
    digest = hashlib.sha256(second.read_bytes()).hexdigest()
    assert {file["file"]: file["rows"] for file in facts["data"]} == {"train.jsonl": 24, "train-2.jsonl": 5}
    assert facts["data"][0] == {
        "use": "train",
        "source": str(second.parent),
        "file": second.name,
        "sha256": digest,
        "rows": 5,
    }
    hidden = annotations | {"api-key": "****"}
    assert facts["job"] == {"name": "job", "run": "a", "labels": job["labels"], "annotations": hidden}
    assert (facts["image"], len(facts["baseModel"]["weightsDigest"]), "torch" in facts["libraries"]) == (
        "trainer:1",
        64,
        True,
    )
    card = (tmp_path / "runs/a/model/README.md").read_text()
    assert (digest in card, "````yaml\njob:" in card, "made-up" in card) == (True, True, False)


def test_the_outputs_of_earlier_runs_are_not_read_as_data(runs, tmp_path):
    recipe = runs.recipe | {"data": runs.recipe["data"] | {"evalFraction": 0.25}}
    run_here(tmp_path, recipe, "data/runs/a")
    log = "logs/0123abcd/job-0123ab-a1-n0.log"
    assert LOG_FILE.fullmatch(log)
    write_lines(tmp_path / "data/runs/b" / log, [{}])
    for location in ("data", "data/**/*"):
        assert find_files(str(tmp_path / location), "train") == [tmp_path / "data/train.jsonl"]


@pytest.mark.parametrize(("refuses", "code"), [(Path.is_dir, errno.EMFILE), (Path.exists, errno.ENOSYS)])
def test_a_mounted_bucket_is_refused_before_training(runs, tmp_path, monkeypatch, refuses, code):
    def rename(source, target, real=Path.rename):
        if refuses(source):
            raise OSError(code, "no")
        return real(source, target)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(InvalidInput, match=r"cannot rename.*gs://, s3://"):
        run_here(tmp_path, runs.recipe, channel=(channel := new_channel(tmp_path)))
    assert (channel.read(ProgressUpdate), list((tmp_path / "out").iterdir())) == (None, [])


def test_a_long_log_keeps_whole_lines_of_its_start_and_its_end():
    log, lines = BoundedLog(), [f"{number:07} {'語' * 300}\n" for number in range(9000)]
    for start in range(0, len(lines), 70):
        log.add("".join(lines[start : start + 70]).encode())
    kept = log.text().splitlines(keepends=True)
    (cut,) = (index for index, line in enumerate(kept) if "left out here" in line)
    assert kept[:cut] + kept[cut + 1 :] == lines[:cut] + lines[cut + 1 - len(kept) :]
    assert len(log.text().encode()) == pytest.approx(HEAD_BYTES + TAIL_BYTES, abs=2000)
