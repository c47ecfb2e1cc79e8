import json

import pytest

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.text_classification.examples import (
    head_order,
    label_key,
    lookalikes,
    positive_class,
    settle_labels,
)
from finetune_trainer.tasks.text_classification.task import classification_metrics


def labels(values, names=None, has_minus_one=False):
    return settle_labels({label_key(value): json.dumps(value) for value in values}, names, has_minus_one=has_minus_one)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("truth", "predicted", "positive", "expected"),
    [
        ([0, 0, 0, 1], [0, 0, 1, 1], 1, (3 / 4, 2 / 3, 3**-0.5)),
        ([0, 0, 0, 1], [0, 0, 1, 1], 0, (3 / 4, 4 / 5, 3**-0.5)),
        ([0, 1, 2, 2], [0, 1, 1, 3], None, (1 / 2, (1 + 2 / 3) / 4, 5 / 10)),
        ([0, 0], [0, 0], 1, (1, 0, 0)),
    ],
)
def test_metrics(truth, predicted, positive, expected):
    named = dict(zip(("accuracy", "f1", "matthews_correlation"), expected, strict=True))
    assert classification_metrics(truth, predicted, positive) == pytest.approx(named)


@pytest.mark.parametrize(
    ("values", "names", "expected"),
    [
        ([10, 2, 1], None, [("1", 1), ("2", 2), ("10", 10)]),
        ([True, False], None, [("false", False), ("true", True)]),
        ([1.0, 0.0], None, [("0", 0.0), ("1", 1.0)]),
        (["pos", "neg"], None, [("neg", "neg"), ("pos", "pos")]),
        (["pos", "neg"], ["pos", "neg"], [("pos", "pos"), ("neg", "neg")]),
        (["none", "some"], None, [("none", "none"), ("some", "some")]),
        ([1, "none"], ["none", "1"], [("none", "none"), ("1", 1)]),
        ([2, 0], ["low", "mid", "high"], [("low", 0), ("mid", 1), ("high", 2)]),
    ],
)
def test_labels_keep_their_spelling(values, names, expected):
    assert repr([(label.name, label.spelling) for label in labels(values, names)]) == repr(expected)


@pytest.mark.parametrize(
    ("values", "names", "message"),
    [
        ([0, 1, "N/A"], None, "numbers, but for N/A"),
        ([1], None, "Two classes"),
        ([1, 2], ["a", "b"], "0 to 1, but the data has 1, 2"),
        ([0, 1], ["a", "a"], "twice"),
    ],
)
def test_labels_that_do_not_fit(values, names, message):
    with pytest.raises(InvalidInput, match=message):
        labels(values, names)


def test_a_class_label_column_indexes_its_names_even_if_they_are_digits():
    settled = settle_labels({"0": "0", "2": "2"}, ["2", "10", "0"], has_minus_one=False, by_position=True)
    assert [(label.name, label.spelling) for label in settled] == [("2", 0), ("10", 1), ("0", 2)]


def test_the_positive_class():
    two = labels([0, 1], ["spam", "ham"])
    assert [positive_class(two, choice) for choice in (None, "spam", 0, "1")] == [1, 0, 0, 1]
    assert positive_class(labels([0, 1, 2]), None) is None
    with pytest.raises(InvalidInput, match="but the labels are spam, ham"):
        positive_class(two, "eggs")


@pytest.mark.parametrize(("values", "names"), [([1], ["neg", "pos"]), ([0, 1], ["neg", "neutral", "pos"])])
def test_minus_one_as_a_class_is_refused(values, names):
    with pytest.raises(InvalidInput, match="number the classes from 0"):
        labels(values, names, has_minus_one=True)


def test_true_is_one_label_however_it_is_written():
    assert label_key(True) == label_key("True") == label_key("TRUE")
    assert label_key(1) == label_key("1.0") == label_key("1.000000000000000000e+00")


def test_labels_that_may_be_slips_of_the_pen_are_pointed_out():
    assert lookalikes(labels(["pos", "Pos.", "neg"])) == ["Pos.", "pos"]


@pytest.mark.parametrize(
    ("ours", "theirs", "order"),
    [
        (["a", "b", "c"], ["C", "A", "B"], [1, 2, 0]),
        (["Pos", "pos"], ["pos", "Pos"], [1, 0]),
        (["0", "1"], ["bad", "good"], [0, 1]),
        (["bad", "good"], ["LABEL_0", "LABEL_1"], [0, 1]),
        (["ham", "spam"], ["bad", "good"], None),
    ],
)
def test_head_order(ours, theirs, order):
    assert head_order(ours, theirs) == order
