"""`finetune predict --output`, class weights, and lists of files."""

import csv
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from sklearn import metrics

from finetune_client import Client
from finetune_client.cli.result_commands import predict
from finetune_trainer.runtime.errors import InvalidInput
from jobs import distinct_reviews, write_lines
from training import examples_of, predictions, problems_of, recipe_for, run_here

ROWS = [
    {"zip": "007", "text": 'the film, "it" was\ngreat', "note": "é"},
    {"zip": "1e3", "text": "", "note": "NA"},
    {"zip": "", "text": "dull", "note": ""},
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, small):
    folder = tmp_path_factory.mktemp("scoring")
    recipe = recipe_for(
        folder, small, distinct_reviews(60), data={"evalFraction": 0.4}, maxSteps=3, classWeights={"1": 3}
    )
    return run_here(folder, recipe), predictions(folder / "out")


def ask(trained, *arguments):
    return CliRunner().invoke(predict, [trained[0].model, *map(str, arguments)], catch_exceptions=False)


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def test_the_scores_and_the_weighted_loss_are_those_of_scikit_learn(trained):
    result, lines = trained
    true, predicted = ([line[name] for line in lines] for name in ("label", "prediction"))
    scores = [line["score"] if line["prediction"] else 1 - line["score"] for line in lines]
    expected = {
        "loss": metrics.log_loss(true, scores, sample_weight=[3 if label else 1 for label in true]),
        "precision": metrics.precision_score(true, predicted, zero_division=0),
        "recall": metrics.recall_score(true, predicted),
        "macro_f1": metrics.f1_score(true, predicted, average="macro"),
        "roc_auc": metrics.roc_auc_score(true, scores),
        "average_precision": metrics.average_precision_score(true, scores),
    }
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=0.01)
    assert result.metrics["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_a_weight_for_a_label_that_the_data_lacks_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"classWeights.*spam"):
        problems_of(
            write_lines(tmp_path / "a.jsonl", distinct_reviews(8)), "text-classification", {"classWeights": {"spam": 2}}
        )


@pytest.mark.parametrize("target", ["out.csv", "out.jsonl", "out.parquet"])
@pytest.mark.parametrize("source", ["in.csv", "in.jsonl", "in.parquet"])
def test_every_row_comes_out_in_order_with_its_columns(trained, tmp_path, source, target):
    write_lines(tmp_path / "in.jsonl", ROWS)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    assert ask(trained, "--file", tmp_path / source, "-o", tmp_path / target).exit_code == 0
    found = read(tmp_path / target)
    assert [{name: row[name] for name in ROWS[0]} for row in found] == ROWS
    assert [str(row["prediction"]) in "01" and bool(row["score"]) for row in found] == [True, False, True]


def test_nothing_is_written_over_or_half_written(trained, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", ROWS)
    assert "--force" in ask(trained, "--file", source, "-o", source).stderr
    assert "is the input" in ask(trained, "--file", source, "-o", source, "--force").stderr
    assert read(source) == ROWS
    source.write_text(source.read_text() + "{")
    assert ask(trained, "--file", source, "-o", tmp_path / "out.csv").exit_code == 2
    assert list(tmp_path.iterdir()) == [source]


def test_a_column_of_the_input_keeps_its_name(trained, tmp_path):
    ask(
        trained,
        "--file",
        write_lines(tmp_path / "in.jsonl", [{"text": "it", "score": 7}]),
        "-o",
        tmp_path / "out.jsonl",
    )
    (row,) = read(tmp_path / "out.jsonl")
    assert (list(row), row["score"]) == (["text", "score", "model_prediction", "model_score"], 7)


def test_a_task_of_label_studio_keeps_its_data_and_annotations(trained, tmp_path):
    results = [{"type": "choices", "from_name": name, "value": {"choices": ["a"]}} for name in ("topic", "tone")]
    task = {"id": 1, "annotations": [{"result": results}], "meta": {}}
    source = write_lines(tmp_path / "in.jsonl", [task | {"data": {"text": "it", "label": "mine"}}])
    ask(trained, "--file", source, "-o", tmp_path / "out.jsonl")
    assert (task | {"label": "mine"}).items() < read(tmp_path / "out.jsonl")[0].items()
    assert "meta has empty objects" in ask(trained, "--file", source, "-o", tmp_path / "out.parquet").stderr


def test_the_top_k(trained):
    answer = json.loads(ask(trained, "--text", "dull", "--top-k", 5, "--json").stdout)
    first, second = answer["top"]
    assert first == {"label": answer["label"], "score": answer["score"]}
    assert math.isclose(first["score"] + second["score"], 1, abs_tol=1e-5)


def test_the_client_takes_a_list_of_texts(trained):
    answers = Client.predict(trained[0].model, text=["dull", "", "the film was great"])
    assert answers[1] == {"prediction": None}
    assert answers[::2] == [
        pytest.approx(Client.predict(trained[0].model, text=text)) for text in ("dull", "the film was great")
    ]


def test_lists_of_files_are_read_in_order(tmp_path):
    rows = distinct_reviews(16)
    files = [str(write_lines(tmp_path / f"{name}.jsonl", rows[4 * n : 4 * n + 4])) for n, name in enumerate("dcba")]
    found = examples_of(None, trainFiles=files[:2], evalFiles=files[2:])
    assert [one.text for part in (found.train, found.eval) for one in part] == [row["text"] for row in rows]
