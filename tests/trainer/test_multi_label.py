import csv
import json

import numpy as np
import pytest
import torch
from sklearn import metrics

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.labels import Label
from finetune_trainer.tasks.multi_label_classification.examples import TextWithLabels
from finetune_trainer.tasks.multi_label_classification.task import MultiLabelClassification
from jobs import write_lines
from training import examples_of, problems_of

TASK = "multi-label-classification"
LABELS = [["bill", "late fee"], ["bill"], ["spam"]]


def studio(number, labels):
    result = [{"type": "choices", "from_name": "topic", "value": {"choices": labels}}]
    return {"id": number, "data": {"text": f"text {number}"}, "annotations": [{"result": result}]}


def table(path, spell, names=("labels",)):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", *names), *((f"text {n}", *spell(own)) for n, own in enumerate(LABELS))])
    return path


def read(path, **data):
    assert not problems_of(path, TASK, **data)
    return [example.labels for example in examples_of(path, TASK, **data).known]


@pytest.mark.parametrize(
    ("spell", "data"),
    [
        (json.dumps, {}),
        (str, {}),
        (lambda own: f"[{', '.join(own)}]", {}),
        (lambda own: "{" + ",".join(own) + "}", {"labelSeparator": ","}),
        (", ".join, {"labelSeparator": ","}),
        ("#".join, {"labelSeparator": "#"}),
        (lambda own: json.dumps({"choices": own}) if own[1:] else own[0], {}),
    ],
)
def test_labels_in_one_cell(tmp_path, spell, data):
    assert read(table(tmp_path / "a.csv", lambda own: [spell(own)]), **data) == LABELS


@pytest.mark.parametrize("marks", [(0, 1), ("0.0", "1.0"), ("FALSE", "TRUE"), ("", "x")])
def test_a_column_for_each_label(tmp_path, marks):
    names = ["bill", "late fee", "spam"]
    path = table(tmp_path / "a.csv", lambda own: [marks[name in own] for name in names], names)
    assert read(path, columns={"labels": names}) == LABELS


@pytest.mark.parametrize("spell", ["[{}, {}, {}]", "{},{},{}", "{} {} {}", "[{}. {}. {}.]"])
def test_a_vector_of_zeros_and_ones(tmp_path, spell):
    path = table(tmp_path / "a.csv", lambda own: [spell.format(*(int(x in own) for x in ("bill", "late fee", "spam")))])
    assert read(path) == [["0", "1"], ["0"], ["2"]]


def test_a_vector_of_two_does_not_give_every_row_both_labels(tmp_path):
    with pytest.raises(InvalidInput, match=r"Every row .* has the labels 0, 1"):
        read(table(tmp_path / "a.csv", lambda own: ["[0, 1]" if own[1:] else "[1, 0]"]))


def test_label_studio_leaves_out_tasks_that_were_skipped(tmp_path):
    skipped = studio(99, []) | {"annotations": [{"result": [], "was_cancelled": True}]}
    (tmp_path / "a.json").write_text(json.dumps([skipped, *(studio(*one) for one in enumerate(LABELS * 9))]))
    assert [one.labels for one in examples_of(tmp_path / "a.json", TASK).known] == LABELS * 9


def test_one_choice_of_label_studio_or_doccano_is_a_class(tmp_path):
    doccano = [{"id": n, "text": f"text {n}", "label": [name]} for n, name in enumerate("ab")]
    for rows in (doccano, [studio(0, ["a"]), studio(1, ["b"])]):
        assert [one.label for one in examples_of(write_lines(tmp_path / "a.jsonl", rows)).known] == ["a", "b"]


@pytest.mark.parametrize("separator", ",;|#")
def test_joined_labels_are_not_taken_for_one(tmp_path, separator):
    with pytest.raises(InvalidInput, match="labelSeparator"):
        read(table(tmp_path / "a.csv", lambda own: [separator.join(own) if own != ["spam"] else "late fee"]))


def test_a_blank_is_not_taken_for_no_labels_unless_the_job_says_so(tmp_path):
    path = table(tmp_path / "a.csv", lambda own: [json.dumps(own) if own != ["spam"] else ""])
    with pytest.raises(InvalidInput, match=r"data\.unlabelled"):
        read(path)
    assert read(path, unlabelled=[]) == [*LABELS[:2], []]


def test_metrics_are_those_of_scikit_learn():
    chance, names = np.random.default_rng(0), list("abcd")
    truth, probabilities = chance.random((50, 4)) < [0.5, 0.2, 0.1, 0], chance.random((50, 4)) * [1, 1, 0.7, 0.4]
    task = MultiLabelClassification(None, 0, False, [Label(name, name) for name in names])
    examples = [TextWithLabels("0", "", None, np.array(names)[row].tolist()) for row in truth]
    outcomes = task.outcomes(examples, [[one] for one in task.rankings(torch.tensor(probabilities), 0.1)])
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(truth, probabilities > 0.5, average="micro")
    macro_f1 = metrics.f1_score(truth, probabilities > 0.5, average="macro", zero_division=0)
    assert task.metrics(outcomes) == pytest.approx(
        {"f1": f1, "precision": precision, "recall": recall, "macro_f1": macro_f1}
    )
