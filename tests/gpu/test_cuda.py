"""`make test-gpu`. CI has no GPU, so it leaves this folder out."""

import json

import pytest
import torch

from equivalence import (
    CASES,
    assert_equal,
    packed_results,
    plain_results,
    relative_errors,
    rows_for,
    same_rows,
    small_model,
)
from finetune_trainer.models.packing.model import PackedModel, maybe_pack
from finetune_trainer.models.packing.padded import PaddedModel
from jobs import questions, reviews
from local_runs import job_file
from training import finetune, recipe_for

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture(autouse=True)
def _gpu():
    assert torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU"


@pytest.fixture(params=HALVES)
def half(request):
    if request.param == "bf16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    return request.param


@pytest.mark.parametrize(("family", "head"), CASES)
def test_losses_and_gradients_are_those_of_transformers(family, head):
    model = small_model(family, head).cuda()
    packed, rows = maybe_pack(model), rows_for(model, head)
    assert isinstance(packed, PackedModel)
    assert_equal(packed_results(model, packed.train(), head, rows), plain_results(model, head, rows))


@pytest.mark.parametrize(("family", "head"), CASES)
def test_in_half_precision_they_are_as_near_as_those_of_transformers(family, head, half):
    model = small_model(family, head).cuda()
    rows = rows_for(model, head)
    exact = plain_results(model, head, rows)
    ours, theirs = (
        packed_results(model, form, head, rows, HALVES[half]) for form in (PackedModel(model), PaddedModel(model))
    )
    for our_error, their_error in zip(relative_errors(ours, exact), relative_errors(theirs, exact), strict=True):
        assert 0 < our_error < 3 * their_error


def test_attention_drops_as_much_as_that_of_transformers(half):
    model = small_model("bert", "answers", num_hidden_layers=1).cuda()
    model.bert.encoder.layer[0].attention.self.dropout.p = 0.3
    with torch.no_grad(), torch.autocast("cuda", HALVES[half]):
        ours, theirs = (
            form.train()(same_rows(4000, model.device))[0].float() for form in (PackedModel(model), PaddedModel(model))
        )
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.15, atol=0)


@pytest.mark.parametrize(
    ("task", "examples", "metric", "least"),
    [("text-classification", reviews, "accuracy", 0.9), ("question-answering", questions, "exact_match", 75)],
)
def test_a_job_learns_on_all_gpus_over_nccl(tmp_path, tiny, half, task, examples, metric, least):
    settings = {"learningRate": 1e-3, "maxSteps": 60, "globalBatchSize": 16, "precision": half}
    recipe = recipe_for(tmp_path, tiny, examples(80), task, {"evalFraction": 0.2}, **settings)
    resources = {"limits": {"nvidia.com/gpu": torch.cuda.device_count()}}
    run = finetune("run", job_file(tmp_path, recipe, resources=resources, output=str(tmp_path / "out")), "--json")
    assert run.returncode == 0, run.stderr
    assert "Rows are packed" in run.stderr
    assert "with one GPU" in run.stderr
    assert json.loads(run.stdout)["status"]["result"]["metrics"][metric] > least
