"""Saving and resuming, in one process. tests/sdk/test_resume.py has several."""

import json
import math
import resource
import shutil
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file

from finetune_trainer.checkpoints.store import CheckpointStore
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import Diverged, InvalidInput, StorageFailed
from finetune_trainer.training.train_step import TrainStep
from jobs import read_lines, reviews, write_lines
from training import (
    answers_in,
    changed,
    checkpoints,
    history,
    predictions,
    recipe_for,
    run_here,
    run_until_checkpoint,
    warnings_of,
    weights_digest,
)

SETTINGS = {"maxSteps": 9, "globalBatchSize": 4, "saveEverySteps": 2, "learningRate": 1e-3}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small):
    """A recipe, its unbroken run, and a run that stopped at step 5."""
    folder = tmp_path_factory.mktemp("runs")
    recipe = recipe_for(folder, small, reviews(16), data={"evalFraction": 0.25}, **SETTINGS)
    run_here(folder, recipe, "unbroken")
    run_until_checkpoint(folder, recipe, 4)
    return recipe, folder / "unbroken", folder / "out"


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs[2], tmp_path / "out")


def test_a_stopped_run_loses_no_step_and_ends_as_an_unbroken_one(runs, stopped, caplog):
    recipe, unbroken, _ = runs
    assert list(checkpoints(stopped)) == [2, 4, 5]
    run_here(stopped.parent, changed(recipe, keepCheckpoints=2, logEverySteps=1))
    assert "Resuming from step 5" in caplog.text
    assert "tokenised already" in caplog.text
    assert "Read 16 examples" in caplog.text
    assert (weights_digest(stopped), history(stopped)) == (weights_digest(unbroken), history(unbroken))
    assert (list(checkpoints(stopped)), list(checkpoints(unbroken))) == ([8, 9], [6, 8, 9])
    assert [path.name for path in stopped.glob(".*")] == [".finetune-run.json"]


def test_training_goes_on_during_a_save_and_a_stop_waits_for_it(runs, tmp_path, monkeypatch, caplog):
    recipe, unbroken, _ = runs
    commit, run, passed = CheckpointStore.commit, TrainStep.run, threading.Event()

    def late_commit(store, state, fingerprint):
        assert passed.wait(60), "training waited for the save"
        commit(store, state, fingerprint)

    def watched(self, step, **options):
        result = run(self, step, **options)
        if step == 8:
            assert not checkpoints(tmp_path / "out")
            passed.set()
        return result

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "commit", late_commit)
        patch.setattr(TrainStep, "run", watched)
        run_until_checkpoint(tmp_path, changed(recipe, saveEverySteps=8), 8)
    saved = checkpoints(tmp_path / "out")
    assert (list(saved), caplog.text.count("of which training paused")) == ([8, 9], 1)
    for name in ("model.safetensors", "optimizer.safetensors"):  # of step 8, though written after step 9
        assert (saved[8] / name).read_bytes() == (checkpoints(unbroken)[8] / name).read_bytes()


def test_with_no_room_for_a_copy_it_saves_in_the_foreground(runs, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("finetune_trainer.checkpoints.manager.host_memory", lambda: (2**30, 2**27))
    run_here(tmp_path, runs[0])
    assert (caplog.text.count("Saved the checkpoint"), "paused" in caplog.text) == (5, False)


def test_fp16_resumes_with_its_loss_scale(tmp_path, small):
    recipe = recipe_for(tmp_path, small, reviews(16), **SETTINGS, precision="fp16")
    run_here(tmp_path, recipe, "unbroken")
    run_until_checkpoint(tmp_path, recipe, 4)
    run_here(tmp_path, recipe)
    assert weights_digest(tmp_path / "out") == weights_digest(tmp_path / "unbroken")
    assert load_file(checkpoints(tmp_path / "out")[9] / "optimizer.safetensors")["loss_scaler/good_steps"] > 4


def test_a_finished_run_is_exported_again_without_training(runs, tmp_path, caplog):
    recipe, unbroken, _ = runs
    shutil.copytree(unbroken / "checkpoints", tmp_path / "out/checkpoints")
    assert run_here(tmp_path, recipe).metrics == history(unbroken)[-1]["metrics"]
    assert ("Training for" in caplog.text, weights_digest(tmp_path / "out")) == (False, weights_digest(unbroken))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:100])


def change_the_fingerprint(path):
    path.write_text(path.read_text().replace("0.001", "0.003"))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("manifest.json", Path.unlink),
        ("manifest.json", cut_short),
        ("manifest.json", change_the_fingerprint),
        ("model.safetensors", cut_short),
        ("optimizer.safetensors", flip_a_bit),
        ("history.json", Path.unlink),
    ],
)
def test_the_last_complete_checkpoint_is_used(runs, stopped, caplog, file, damage):
    damaged = checkpoints(stopped)[5]
    damage(damaged / file)
    run_here(stopped.parent, runs[0])
    assert f"Skipping incomplete checkpoint {damaged}: {file}" in caplog.text
    assert "Resuming from step 4" in caplog.text
    assert (weights_digest(stopped), list(checkpoints(stopped))) == (weights_digest(runs[1]), [6, 8, 9])


def test_a_save_that_finds_no_room_removes_nothing(runs, stopped):
    weights_bytes = (checkpoints(stopped)[5] / "model.safetensors").stat().st_size
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (weights_bytes * 3 // 2, before[1]))  # the optimizer does not fit
    try:
        with pytest.raises(StorageFailed, match=r"cannot write the checkpoint of step 6 to .*: File too large"):
            run_here(stopped.parent, changed(runs[0], keepCheckpoints=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert list(checkpoints(stopped)) == [2, 4, 5]


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*/**/*")}


def test_checkpoints_of_another_run_are_refused_with_the_difference(runs, stopped, tmp_path):
    recipe, unbroken, _ = runs
    other_data = recipe["data"] | {"train": str(write_lines(tmp_path / "other.jsonl", reviews(16, seed=1)))}
    before = files_in(stopped)
    for other, difference in [
        (changed(recipe, learningRate=2e-5), r"training.learningRate: 0.001 there, 2e-05 here"),
        (changed(recipe, maxSteps=10), "steps: 9 there, 10 here"),
        (recipe | {"data": other_data}, "the training examples differ"),
        (recipe | {"model": str(unbroken / "model")}, "the model's weights differ"),
    ]:
        with pytest.raises(InvalidInput, match=f"holds checkpoints of another run .*{difference}"):
            run_here(tmp_path, other)
    assert files_in(stopped) == before


def test_data_and_model_may_move_and_change_format(runs, stopped, tmp_path, caplog):
    recipe = runs[0]
    (tmp_path / "moved.csv").write_text("label,text\n" + "".join(f"{r['label']},{r['text']}\n" for r in reviews(16)))
    model = shutil.copytree(recipe["model"], tmp_path / "moved")
    run_here(tmp_path, recipe | {"model": str(model), "data": recipe["data"] | {"train": str(tmp_path / "moved.csv")}})
    assert "Resuming from step 5" in caplog.text


def test_a_checkpoint_of_a_later_release_is_not_taken_for_a_damaged_one(runs, stopped):
    (checkpoints(stopped)[5] / "manifest.json").write_text(json.dumps({"formatVersion": 3}))
    with pytest.raises(InvalidInput, match="has format 3, and this release reads 2"):
        run_here(stopped.parent, runs[0])


@pytest.mark.parametrize("steps", [1, 5])
def test_weights_that_give_no_finite_loss_are_not_kept(tmp_path, small, steps):
    settings = {"learningRate": 1e30, "maxSteps": steps, "saveEverySteps": 1}
    with pytest.raises(Diverged, match="not finite"):
        run_here(tmp_path, recipe_for(tmp_path, small, reviews(8), data={"evalFraction": 0.5}, **settings))
    assert [path.name for path in (tmp_path / "out").rglob("*") if path.is_file()] == [".finetune-run.json"]


def test_a_checkpoint_that_has_replaced_all_others_is_kept_when_the_job_diverges(tmp_path, small):
    settings = {"learningRate": 1e30, "maxSteps": 5, "saveEverySteps": 1, "keepCheckpoints": 1}
    with pytest.raises(Diverged):
        run_here(tmp_path, recipe_for(tmp_path, small, reviews(8), **settings))
    assert len(checkpoints(tmp_path / "out")) == 1


@pytest.fixture
def worsening(tmp_path, small):
    """The evaluation labels are the opposite of the training labels, so the first evaluation is the best."""
    contrary = write_lines(
        tmp_path / "eval.jsonl", [{"text": f"film {row['text']}", "label": 1 - row["label"]} for row in reviews(8)]
    )
    settings = {"maxSteps": 40, "learningRate": 1e-3, "evalEverySteps": 5, "saveEverySteps": 5, "keepCheckpoints": 1}
    return recipe_for(tmp_path, small, reviews(16), data={"eval": str(contrary)}, bestMetric="loss", **settings)


def test_the_best_model_is_kept_and_exported_across_a_restart(tmp_path, worsening):
    output = tmp_path / "out"
    run_until_checkpoint(tmp_path, worsening, 20)
    result = run_here(tmp_path, worsening)
    scores = {line["step"]: line["metrics"] for line in history(output) if "metrics" in line}
    assert list(scores) == list(range(5, 45, 5))
    assert (result.step, result.metrics, list(checkpoints(output))) == (5, scores[5], [5, 40])
    exported, saved = (load_file(folder / "model.safetensors") for folder in (output / "model", checkpoints(output)[5]))
    assert exported["classifier.weight"].equal(saved["classifier.weight"])
    assert run_here(tmp_path, worsening, None).metrics == result.metrics


def test_the_scores_are_those_of_the_exported_model_when_the_best_is_lost(tmp_path, worsening, caplog):
    run_until_checkpoint(tmp_path, worsening, 20)
    flip_a_bit(checkpoints(tmp_path / "out")[5] / "model.safetensors")
    result = run_here(tmp_path, worsening)
    assert "BestModelLost: Step 5 scored better, but its checkpoint is gone or damaged" in caplog.text
    assert (result.step, result.metrics) == (40, history(tmp_path / "out")[-1]["metrics"])


def test_early_stopping(tmp_path, worsening):
    for _ in range(2):  # the second run resumes, and must not train on
        assert run_here(tmp_path, changed(worsening, earlyStoppingPatience=2)).step == 5
        assert history(tmp_path / "out")[-1]["step"] == 15
        shutil.rmtree(tmp_path / "out/model")


def assert_same_history(output, expected):
    """Later releases have more metrics."""
    for line, then in zip(history(output), expected, strict=True):
        now, before = line.get("metrics", line), then.get("metrics", then)
        assert {name: now[name] for name in before} == pytest.approx(before, abs=1e-5)


def test_format_1_resumes_as_it_did_when_it_was_written(tmp_path, monkeypatch, caplog):
    """Checkpoints like these exist. Never write the folder anew."""
    stored = Path(__file__).with_name("format-1")
    monkeypatch.chdir(stored)
    shutil.copytree("checkpoints", tmp_path / "out/checkpoints")
    run_here(tmp_path, json.loads((stored / "recipe.json").read_text()))
    assert "Resuming from step 4" in caplog.text
    assert "Skipping" not in caplog.text
    expected = read_lines(stored / "expected-history.jsonl")
    assert_same_history(tmp_path / "out", expected)


def test_format_1_resumes_with_the_rows_that_eval_fraction_held_out(tmp_path, monkeypatch, caplog):
    """Release 0.3.0 wrote `held-out`. Never write it anew."""
    monkeypatch.chdir(Path(__file__).with_name("format-1"))
    output, then = shutil.copytree("held-out/stopped", tmp_path / "out"), Path("held-out/finished")
    run_here(tmp_path, json.loads(Path("held-out/recipe.json").read_text()))
    assert "Resuming from step 4" in caplog.text
    assert answers_in(predictions(output)) == predictions(then)
    assert_same_history(output, history(then))
    assert "on 6 examples, in fp32 from step 5." in (output / "model/README.md").read_text()


@pytest.mark.parametrize("task", ["token-classification", "multi-label-classification", "text-regression", "embedding"])
def test_format_1_of_the_later_tasks_resumes_and_predicts(tmp_path, monkeypatch, caplog, task):
    """Release 0.4.0 wrote `tasks`, with the rows that a run keeps. Never write it anew."""
    monkeypatch.chdir(Path(__file__).with_name("format-1") / "tasks")
    stored, recipe = Path(task), json.loads(Path(task, "recipe.json").read_text())
    output = shutil.copytree(stored / "stopped", tmp_path / "out")
    run_here(tmp_path, recipe)
    assert f"Resuming from step {max(checkpoints(stored / 'stopped'))}" in caplog.text
    assert history(output)[-1]["metrics"] == pytest.approx(history(stored)[-1]["metrics"], rel=1e-3, abs=1e-5)
    answers = Predictor(stored / "model").for_file(InputFile(recipe["data"]["train"]))
    for answer, then in zip(answers, read_lines(stored / "answers.jsonl"), strict=True):
        for key, value in then.items():
            is_number = key == "score" or (key == "prediction" and "classification" not in task)
            assert answer[key] == (pytest.approx(value, rel=1e-4, abs=1e-5) if is_number else value)


@pytest.mark.parametrize("method", ["full", "lora"])
def test_format_2_resumes_as_it_did_when_it_was_written(tmp_path, monkeypatch, caplog, method):
    """Release 0.4.0 wrote these on three sharded ranks. Never write them anew."""
    monkeypatch.chdir(Path(__file__).with_name("format-2"))
    output = shutil.copytree(Path(method, "checkpoints"), tmp_path / "out/checkpoints").parent
    run_here(tmp_path, json.loads(Path(method, "recipe.json").read_text()))
    assert "Resuming from step 2" in caplog.text
    assert history(output)[-1]["metrics"] == pytest.approx(history(Path(method))[-1]["metrics"], rel=1e-4)


def test_a_stored_adapter_gives_the_answers_that_it_gave(monkeypatch):
    monkeypatch.chdir(Path(__file__).with_name("format-2"))
    answers = Predictor(Path("lora/adapter")).for_file(InputFile("eval.jsonl"))
    assert answers_in(answers) == answers_in(predictions(Path("lora")))


@pytest.fixture
def earlier_rows(tmp_path, monkeypatch):
    """Release 0.3.0 wrote `earlier-rows`. It ignored text_b, trained on an evaluation row, and scored the class ok."""
    monkeypatch.chdir(Path(__file__).with_name("format-1") / "earlier-rows")
    shutil.copytree("checkpoints", tmp_path / "out/checkpoints")
    return json.loads(Path("recipe.json").read_text())


@pytest.mark.parametrize("overwrite", [False, True])
def test_format_1_resumes_with_rows_that_a_new_run_would_not_use(earlier_rows, tmp_path, caplog, overwrite):
    run_until_checkpoint(tmp_path, changed(earlier_rows, saveEverySteps=1), 3, overwrite=overwrite)
    result = run_here(tmp_path, earlier_rows, overwrite=overwrite)
    assert ("Resuming from step 2" in caplog.text, "Resuming from step 4" in caplog.text) == (True, True)
    assert (result.train_examples, result.positive_label) == (6, "ok")
    expected = read_lines(Path("expected-history.jsonl"))
    assert_same_history(tmp_path / "out", expected)
    assert (
        "1 row of train.csv is also in the evaluation data" in warnings_of(tmp_path, earlier_rows)["EvaluationOverlap"]
    )


def test_a_run_that_overwrites_format_1_inherits_none_of_its_rows(earlier_rows, tmp_path):
    other = changed(earlier_rows, learningRate=0.02)
    with pytest.raises(InvalidInput, match=r"another run \(training.learningRate: 0.01 there, 0.02 here\)"):
        run_here(tmp_path, other)
    result = run_here(tmp_path, other, overwrite=True)
    assert (result.train_examples, result.positive_label) == (5, "fraud")


def test_a_tokenizer_that_splits_the_texts_differently_is_another_run(tmp_path, small):
    model = shutil.copytree(small, tmp_path / "model")
    rows = [row | {"text": f"The {row['text']}"} for row in reviews(8)]
    recipe = recipe_for(tmp_path, str(model), rows, **SETTINGS)
    run_until_checkpoint(tmp_path, recipe, 2)
    (model / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    with pytest.raises(InvalidInput, match="the tokenizer splits the texts differently"):
        run_here(tmp_path, recipe)


@pytest.mark.parametrize("data", [{}, {"evalFraction": 0.2}], ids=["alone", "evaluated"])
def test_a_finite_loss_far_above_the_first_and_above_chance_has_diverged(tmp_path, tiny, data):
    rows = [row | {"label": number % 7} for number, row in enumerate(reviews(70))]
    recipe = recipe_for(tmp_path, tiny, rows, data=data, learningRate=0.5, maxSteps=3, schedule="constant")
    with pytest.raises(Diverged, match=r"loss rose from 1\.9\d? to .* chance would give 1\.95\. Lower training"):
        run_here(tmp_path, recipe)
    assert not (tmp_path / "out/model").exists()


def test_a_model_that_only_fails_on_the_evaluation_data_has_not_diverged(tmp_path, worsening):
    result = run_here(tmp_path, changed(worsening, bestMetric=None, learningRate=5e-3, maxSteps=60, evalEverySteps=60))
    assert result.metrics["loss"] > 2 * math.log(2)
