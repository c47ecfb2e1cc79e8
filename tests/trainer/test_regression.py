import numpy as np
import pytest
from scipy import stats

from finetune_api.recipe import Recipe
from finetune_api.validation import InvalidResource, parse
from finetune_trainer.runtime.errors import InvalidInput
from jobs import priced_reviews
from training import examples_of, predictions, problems_of, recipe_for, run_here

TASK = "text-regression"


@pytest.mark.parametrize("label", ["high", "3,5", "1e999", "12%", "true"])
def test_a_label_that_is_no_number_is_refused_with_its_line(tmp_path, label):
    (tmp_path / "a.tsv").write_text(f"text\tlabel\none\t1.5\ntwo\t{label}\n")
    with pytest.raises(InvalidInput, match=r"a\.tsv, line 3: the label"):
        problems_of(tmp_path / "a.tsv", TASK)


def test_the_total_under_a_table_is_no_example(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"item {n},{n}\n" for n in range(20)) + "Total,190\n")
    assert [one.label for one in examples_of(tmp_path / "a.csv", TASK).known] == list(range(20))


def test_a_metric_of_another_task_is_refused():
    data = {"train": "a.csv", "evalFraction": 0.1}
    with pytest.raises(InvalidResource, match="bestMetric"):
        parse(Recipe, {"task": TASK, "model": "m", "data": data, "training": {"bestMetric": "accuracy"}})


@pytest.mark.integration
def test_the_export_gives_numbers_on_the_scale_of_the_data_everywhere(tmp_path, small):
    from sentence_transformers import CrossEncoder

    rows = [row | {"textPair": "the film"} for row in priced_reviews(80)]
    settings = {"maxSteps": 12, "evalEverySteps": 4, "bestMetric": "mse", "learningRate": 3e-3}
    result = run_here(tmp_path, recipe_for(tmp_path, small, rows, TASK, {"evalFraction": 0.3}, **settings))
    lines = predictions(tmp_path / "out")
    true, predicted = (np.array([line[name] for line in lines]) for name in ("label", "prediction"))
    assert 5000 < predicted.min() < predicted.max() < 7400
    expected = {"mse": np.mean((true - predicted) ** 2), "mae": np.mean(abs(true - predicted))}
    expected |= {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    pairs = [(rows[line["id"]]["text"], "the film") for line in lines]
    assert CrossEncoder(result.model).predict(pairs) == pytest.approx(predicted, rel=1e-5)

    again = recipe_for(tmp_path, result.model, rows, TASK, {"evalFraction": 0.3}, maxSteps=1, learningRate=1e-9)
    assert run_here(tmp_path, again, "again").metrics["mse"] == pytest.approx(result.metrics["mse"], rel=1e-3)
