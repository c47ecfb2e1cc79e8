"""No work is lost: what a job may replace in its output, and what it does when that holds a finished run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from bucket_files import files_in, fill
from finetune_trainer.predict import Predictor
from finetune_trainer.runtime.errors import Diverged, InvalidInput, StorageFailed
from jobs import read_lines, reviews, write_lines
from training import (
    changed,
    checkpoints,
    history,
    new_channel,
    run_here,
    run_until_checkpoint,
    watching,
    weights_digest,
)

FORMAT_1 = Path(__file__).with_name("format-1")
RECIPE = json.loads((FORMAT_1 / "held-out/recipe.json").read_text())
OTHER = changed(RECIPE, learningRate=0.02)
RECORD = ".finetune-run.json"


@pytest.fixture(autouse=True)
def _beside_the_data(monkeypatch):
    monkeypatch.chdir(FORMAT_1)


@pytest.fixture(params=["finished", "recorded"], ids=["of 0.3.0", "with a run record"])
def finished(request, tmp_path):
    """Outputs as they were stored. Never write them anew."""
    return shutil.copytree(FORMAT_1 / "held-out" / request.param, tmp_path / "out")


@pytest.fixture
def recorded(tmp_path):
    run_here(tmp_path, RECIPE)
    return tmp_path / "out"


def state_of(output):
    return {name: (content, (output / name).stat().st_mtime_ns) for name, content in files_in(output).items()}


def test_a_stored_export_predicts(finished):
    rows = read_lines(Path("train.jsonl"))
    predictor = Predictor(finished / "model")
    for line in read_lines(finished / "predictions.jsonl"):
        assert predictor.for_inputs([{"text": rows[line["id"]]["text"]}])[0]["prediction"] == line["prediction"]


@pytest.mark.parametrize("overwrite", [{}, {"overwrite": True}], ids=str)
def test_a_finished_job_that_runs_again_changes_nothing_and_says_so(finished, caplog, overwrite):
    fill(finished, {"model/README.md": b"my card, for the weights of step 6", "predictions.jsonl": b"mine"})
    before = state_of(finished)
    result = run_here(finished.parent, RECIPE, **overwrite)
    assert state_of(finished) == before
    assert "has already finished" in caplog.text
    assert (result.model, result.step, result.eval_examples) == (str(finished / "model"), 6, 2)
    stored = history(finished)[-1]["metrics"]  # release 0.3.0 had fewer
    assert {name: result.metrics[name] for name in stored} == pytest.approx(stored, abs=1e-5)


def test_files_that_appear_during_training_stay(tmp_path):
    mine = {"model/notes/todo.txt": b"1", "checkpoints/step-00000003-00000000/notes.txt": b"2", ".export-list/a": b"3"}
    channel = watching(new_channel(tmp_path), lambda *_: fill(tmp_path / "out", mine))
    run_until_checkpoint(tmp_path, RECIPE, 3, channel=channel)
    run_here(tmp_path, RECIPE)
    assert mine.items() <= files_in(tmp_path / "out").items()
    assert Predictor(tmp_path / "out/model").for_inputs([{"text": "good"}])[0]


@pytest.mark.parametrize("name", ["model/README.md", "model/adapter_config.json", "predictions.jsonl"])
def test_a_file_in_the_way_of_the_export_costs_neither_the_file_nor_the_training(tmp_path, caplog, name):
    output = tmp_path / "out"
    with pytest.raises(InvalidInput, match=f"{name} exists, and no job exported it"):
        run_here(tmp_path, RECIPE, channel=watching(new_channel(tmp_path), lambda *_: fill(output, {name: b"mine"})))
    assert (output / name).rename(tmp_path / "moved").read_bytes() == b"mine"
    run_here(tmp_path, RECIPE)
    assert "Resuming from step 6" in caplog.text


@pytest.mark.parametrize("trains", [True, False], ids=["other settings", "no training"])
def test_a_finished_model_stays_when_its_checkpoints_are_gone(finished, trains):
    other = OTHER if trains else changed(RECIPE, maxSteps=0) | {"model": "held-out/recorded/model"}
    shutil.rmtree(finished / "checkpoints")
    before = state_of(finished)
    with pytest.raises(InvalidInput, match=r"holds (a|the) finished model.*ifOutputExists: Overwrite"):
        run_here(finished.parent, other)
    assert state_of(finished) == before


def test_other_evaluation_data_or_label_names_are_another_run(recorded, tmp_path):
    named = RECIPE | {"data": RECIPE["data"] | {"labelNames": ["bad", "good"]}}
    fewer = RECIPE | {"data": RECIPE["data"] | {"maxEvalExamples": 1}}
    for other, difference in [(named, "export.labels"), (fewer, "the evaluation examples differ")]:
        with pytest.raises(InvalidInput, match=f"the finished model of another run .{difference}"):
            run_here(tmp_path, other)


def test_corrected_evaluation_data_is_not_given_the_stored_scores(tmp_path, small):
    row = {"id": "a", "question": "who", "context": "the film was good", "answers": ["film"]}
    data = {
        "train": str(write_lines(tmp_path / "train.jsonl", [row | {"question": "where"}])),
        "eval": str(tmp_path / "eval.jsonl"),
    }
    recipe = {"task": "question-answering", "model": str(small), "data": data, "training": {"maxSteps": 1}}
    write_lines(tmp_path / "eval.jsonl", [row])
    run_here(tmp_path, recipe)
    for correction in ({"answers": ["film", "good"]}, {"id": "b"}):
        write_lines(tmp_path / "eval.jsonl", [row | correction])
        with pytest.raises(InvalidInput, match="the evaluation examples differ"):
            run_here(tmp_path, recipe)


def test_another_head_or_vocabulary_on_the_same_encoder_is_another_run(recorded, tmp_path):
    model = shutil.copytree(recorded / "model", tmp_path / "base")
    recipe = changed(RECIPE, epochs=0, maxSteps=None) | {"model": str(model)}
    run_here(tmp_path, recipe, "scored")
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights | {"classifier.weight": -weights["classifier.weight"]}, model / "model.safetensors")
    with pytest.raises(InvalidInput, match="the model's weights differ"):
        run_here(tmp_path, recipe, "scored")

    save_file(weights, model / "model.safetensors")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["renamed"] = vocabulary.pop(max(vocabulary, key=vocabulary.get))
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InvalidInput, match=r"\(the tokenizer's vocabulary differs\)"):
        run_here(tmp_path, recipe, "scored")


def test_an_output_that_lost_its_record_is_recognised_and_never_overwritten(recorded, tmp_path):
    (recorded / RECORD).unlink()
    (recorded / "model/README.md").write_text("edited")
    before = state_of(recorded)
    run_here(tmp_path, RECIPE)
    with pytest.raises(InvalidInput, match="Move it, or choose another output"):
        run_here(tmp_path, OTHER, overwrite=True)
    assert state_of(recorded) == before


def test_a_new_checkpoint_does_not_vouch_for_an_export_of_0_3_0(recorded, tmp_path):
    """As when an overwrite is killed between its last checkpoint and its export."""
    (recorded / RECORD).unlink()
    shutil.copyfile(FORMAT_1 / "held-out/finished/model/finetune.json", recorded / "model/finetune.json")
    with pytest.raises(InvalidInput, match="no checkpoint there shows"):
        run_here(tmp_path, RECIPE)


def test_what_a_killed_save_left_is_removed_before_the_next_save(tmp_path):
    leftover = tmp_path / "out/checkpoints/step-00000099-0123abcd/model.safetensors"
    leftover.parent.mkdir(parents=True)
    leftover.write_bytes(b"half")
    run_until_checkpoint(tmp_path, changed(RECIPE, saveEverySteps=2), 2)
    assert not leftover.parent.exists()


def test_the_best_model_stays_when_only_the_last_checkpoint_is_kept(tmp_path):
    """No model is right about more than one of two equal texts, so the first evaluation stays the best."""
    contrary = write_lines(tmp_path / "eval.jsonl", [{"text": "the film", "label": label} for label in (0, 1)])
    recipe = changed(RECIPE, bestMetric="accuracy") | {"data": {"train": "train.jsonl", "eval": str(contrary)}}
    first, output = run_here(tmp_path, recipe), tmp_path / "out"
    weights = weights_digest(output)
    shutil.rmtree(checkpoints(output)[first.step])
    assert (first.step, run_here(tmp_path, recipe), weights_digest(output)) == (2, first, weights)


def test_overwrite_keeps_the_old_model_until_the_new_one_is_ready_and_replaces_nothing_else(finished):
    mine = {"model/notes.txt": b"1", "notes.txt": b"2", "checkpoints/notes.txt": b"3"}
    old = files_in(fill(finished, mine) / "model")
    run_until_checkpoint(finished.parent, OTHER, 3, overwrite=True)
    assert (files_in(finished / "model"), list(checkpoints(finished))) == (old, [4])
    with pytest.raises(InvalidInput, match="finished model"):
        run_here(finished.parent, OTHER)
    run_here(finished.parent, OTHER, overwrite=True)
    assert "learningRate: 0.02" in (finished / "model/README.md").read_text()
    assert mine.items() <= files_in(finished).items()


def test_overwrite_does_not_replace_a_file_that_somebody_changed(recorded):
    before = state_of(fill(recorded, {"model/README.md": b"my card"}))
    with pytest.raises(InvalidInput, match=r"README\.md was changed after a job exported it"):
        run_here(recorded.parent, OTHER, overwrite=True)
    assert state_of(recorded) == before


@pytest.mark.parametrize("failing", range(1, 14, 3))
def test_an_export_that_fails_halfway_leaves_the_old_model(recorded, monkeypatch, failing):
    old, rename, calls = files_in(recorded / "model"), Path.rename, iter(range(1, 100))

    def rename_or_fail(source, target):
        if ".probe-" not in str(source) and next(calls) == failing:
            raise OSError(5, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(StorageFailed, match="Input/output error"):
        run_here(recorded.parent, OTHER, overwrite=True)
    assert files_in(recorded / "model") == old
    run_here(recorded.parent, OTHER, overwrite=True)
    assert "learningRate: 0.02" in (recorded / "model/README.md").read_text()


def test_a_model_that_was_removed_is_exported_again_and_a_damaged_one_is_not_reported_as_complete(recorded):
    weights = weights_digest(recorded)
    (recorded / "model/tokenizer.json").unlink()
    with pytest.raises(InvalidInput, match=r"this run's model, but model/tokenizer\.json is missing"):
        run_here(recorded.parent, RECIPE)
    shutil.rmtree(recorded / "model")
    run_here(recorded.parent, RECIPE)
    assert weights_digest(recorded) == weights


@pytest.mark.parametrize(("content", "message"), [(b'{"formatVersion": 2}', "has format 2"), (b"{", "is damaged")])
def test_a_record_that_cannot_be_read_protects_the_output(recorded, content, message):
    before = state_of(fill(recorded, {RECORD: content}))
    with pytest.raises(InvalidInput, match=f"{RECORD} {message}"):
        run_here(recorded.parent, OTHER, overwrite=True)
    assert state_of(recorded) == before


def test_the_card_says_how_the_weights_were_made(recorded, tmp_path):
    def card(name):
        return (tmp_path / name / "model/README.md").read_text()

    in_bf16 = changed(RECIPE, precision="bf16")
    run_here(tmp_path, in_bf16)
    assert "examples, in fp32. " in card("out")
    shutil.rmtree(recorded / "model")
    run_here(tmp_path, in_bf16)
    assert ("examples, in fp32. " in card("out"), "bf16" in card("out")) == (True, False)
    run_until_checkpoint(tmp_path, RECIPE, 3, "mixed")
    run_here(tmp_path, in_bf16, "mixed")
    assert "examples, in fp32 and in bf16 from step 5. " in card("mixed")


def test_an_overflow_in_fp16_keeps_the_checkpoint_and_names_the_precision(tmp_path):
    model = shutil.copytree("source", tmp_path / "large")
    weights = load_file(model / "model.safetensors")
    save_file({name: w + 1e6 * name.endswith("intermediate.dense.bias") for name, w in weights.items()}, model / "new")
    (model / "new").replace(model / "model.safetensors")
    recipe = RECIPE | {"model": str(model)}
    run_until_checkpoint(tmp_path, recipe, 3)
    with pytest.raises(Diverged) as raised:
        run_here(tmp_path, changed(recipe, precision="fp16"))
    assert list(checkpoints(tmp_path / "out")) == [4]
    assert "overflow in fp16: set training.precision" in str(raised.value)


def test_trained_weights_do_not_depend_on_the_base_models_file(tmp_path, small):
    """Copying a file over itself truncates it first, which undoes every change to a private memory map of it."""
    model = shutil.copytree(small, tmp_path / "base")
    train = write_lines(tmp_path / "train.jsonl", reviews(8))
    recipe = changed(RECIPE, maxSteps=4, saveEverySteps=2) | {"model": str(model), "data": {"train": str(train)}}

    def copy_over(_, progress):
        if progress.checkpoint_step == 2:
            shutil.copyfile(Path(small, "model.safetensors"), model / "model.safetensors")

    run_here(tmp_path, recipe, "undisturbed")
    run_here(tmp_path, recipe, channel=watching(new_channel(tmp_path), copy_over))
    ours, theirs = (load_file(tmp_path / name / "model/model.safetensors") for name in ("out", "undisturbed"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
