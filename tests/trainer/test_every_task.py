"""What holds for each task: it learns, resumes, splits its batches freely, and exports what it evaluated."""

import json
import re

import pytest
import torch

from equivalence import distance
from finetune_api.tasks import TASKS
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import BadExport
from finetune_trainer.tasks.task import Task, output_layer
from jobs import EXAMPLES, GOALS, distinct_reviews, read_lines
from local_runs import job_file
from shrunk_models import shrink
from training import finetune, predictions, recipe_for, run_here, run_until_checkpoint, weights_digest

pytestmark = pytest.mark.integration

GENERATES = {"generation": {"maxNewTokens": 8}}


def recipe(folder, model, task, rows=None, data=None, **changes):
    settings = {"learningRate": 1e-3, "maxSteps": 6, "globalBatchSize": 16, "precision": "fp32"} | changes
    data, more = {"evalFraction": 0.2} | (data or {}), GENERATES if task == "text-generation" else {}
    return recipe_for(folder, model, rows or EXAMPLES[task](160), task, data, **settings) | more


@pytest.mark.parametrize("task", TASKS)
def test_it_learns_and_its_export_predicts_what_was_evaluated(tmp_path, model_for, task):
    small = model_for(task)
    metric, least = GOALS[task]
    result = run_here(
        tmp_path, recipe(tmp_path, small, task, learningRate=3e-3, maxSteps=150, evalEverySteps=50, bestMetric=metric)
    )
    assert result.metrics[metric] > least
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["metrics"] == result.metrics
    assert report["baseline"]["metrics"][metric] < least
    answers = {
        one["id"]: one for one in Predictor(tmp_path / "out/model").for_file(InputFile(str(tmp_path / "train.jsonl")))
    }
    for line in predictions(tmp_path / "out"):
        expected = line["score" if task == "embedding" else "prediction"]
        assert answers[line["id"]]["prediction"] == (
            pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected
        )
        assert "label" in line
    usage = re.search("```python\n(.*?)```", (tmp_path / "out/model/README.md").read_text(), re.DOTALL)[1]
    exec(usage, names := {"folder": result.model, "queries": ["it"], "texts": ["it"], "prompt": "it"})
    assert names["model"]


CASES = {task: (task, None, {}) for task in TASKS if task not in ("question-answering", "text-classification")} | {
    "weighted classes": (
        "text-classification",
        distinct_reviews(160)[::2] + distinct_reviews(40)[1::2],
        {"balanceClasses": True},
    ),
    "scored pairs": ("embedding", [row | {"score": n % 4} for n, row in enumerate(EXAMPLES["embedding"](160))], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_three_processes_train_and_score_as_one_does(tmp_path, model_for, case):
    small = model_for(CASES[case][0])
    task, rows, settings = CASES[case]
    data = {"predict": str(tmp_path / "train.jsonl")}
    written = recipe(tmp_path, small, task, rows, data, dropout=0, **settings)
    one = run_here(tmp_path, written, "one")
    written["training"]["microBatchSize"] = 4
    run = finetune("run", job_file(tmp_path, written, processesPerNode=3, output=str(tmp_path / "out")), "--json")
    assert run.returncode == 0, run.stderr
    assert distance(tmp_path / "out", tmp_path / "one", small) < 1e-3
    status = json.loads(run.stdout)["status"]
    assert status["result"]["metrics"]["loss"] == pytest.approx(one.metrics["loss"], rel=1e-4)
    assert status["progress"]["metrics"] == status["result"]["metrics"]
    scored = (read_lines(tmp_path / name / "scored.jsonl") for name in ("out", "one"))
    for given, ours, theirs in zip(read_lines(tmp_path / "train.jsonl"), *scored, strict=True):
        assert given.items() <= ours.items()
        assert ours == {
            key: pytest.approx(x, rel=1e-3, abs=1e-4) if isinstance(x, float) else x for key, x in theirs.items()
        }


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_job_ends_as_an_undisturbed_one(tmp_path, model_for, case):
    small = model_for(CASES[case][0])
    task, rows, settings = CASES[case]
    written = recipe(tmp_path, small, task, rows, saveEverySteps=2, microBatchSize=8, **settings)
    run_here(tmp_path, written, "whole")
    run_until_checkpoint(tmp_path, written, 2)
    run_here(tmp_path, written)
    assert weights_digest(tmp_path / "out") == weights_digest(tmp_path / "whole")


def test_an_export_that_differs_from_the_trained_model_fails_the_job(tmp_path, small, monkeypatch):
    @torch.no_grad()
    def save(_, model, folder):
        output_layer(model).bias[0] += 1
        model.save_pretrained(folder)
        output_layer(model).bias[0] -= 1

    monkeypatch.setattr(Task, "save", save)
    with pytest.raises(BadExport, match="other answers"):
        run_here(tmp_path, recipe(tmp_path, small, "text-classification", maxSteps=1))
    assert not (tmp_path / "out/model").exists()


@pytest.mark.parametrize("task", ["text-regression", "token-classification", "embedding"])
def test_onnx_runs_in_onnxruntime(tmp_path, model_for, task):
    small = model_for(task)
    import onnxruntime
    from transformers import AutoTokenizer

    run_here(tmp_path, recipe(tmp_path, small, task, maxSteps=1) | {"export": {"onnx": True}})
    inputs = AutoTokenizer.from_pretrained(tmp_path / "out/model")(
        ["it", "the film was dull"] * 2, padding=True, return_tensors="np"
    )
    (found,) = onnxruntime.InferenceSession(tmp_path / "out/model/onnx/model.onnx").run(None, dict(inputs))
    assert found.shape == {"text-regression": (4, 1), "token-classification": (4, 6, 5), "embedding": (4, 6, 32)}[task]


@pytest.mark.parametrize(
    "family", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"]
)
def test_words_have_the_tokens_that_transformers_gives_them(tmp_path, family, caplog):
    from transformers import AutoTokenizer

    result = run_here(tmp_path, recipe(tmp_path, shrink(family, tmp_path / "base"), "token-classification", maxSteps=1))
    assert "Rows are packed" in caplog.text
    tokenizer, words = AutoTokenizer.from_pretrained(result.model), ["Ada", "left", "Köln", "."]
    assert tokenizer(words, is_split_into_words=True)["input_ids"] == tokenizer(" ".join(words))["input_ids"]
    assert len(Predictor(tmp_path / "out/model").for_inputs([{"tokens": words}])[0]["prediction"]) == len(words)
