"""What is refused before training, what settles it, and what only warns. No model is loaded."""

import re

import datasets
import pandas as pd
import pytest

from finetune_api.kubectl_yaml import parse_documents
from finetune_trainer.data import validation
from finetune_trainer.tasks import task_type
from finetune_trainer.tasks.labels import classes_of, positive_class
from finetune_trainer.tasks.text_classification.validation import joined_labels
from jobs import write_lines
from training import examples_of

QA = "question-answering"


def texts(labels, key="label", **others):
    """One row for each label, repeated to about 60 rows. Each of `others` repeats its own values."""
    return [
        {"text": f"text {n}", key: labels[n % len(labels)]} | {name: of[n % len(of)] for name, of in others.items()}
        for n in range(len(labels) * max(1, 60 // len(labels)))
    ]


@pytest.fixture(params=["jsonl", "csv"])
def judge(tmp_path, request):
    def judge(rows, task="text-classification", **data):
        """Returns the facts and the reasons of the warnings."""
        file = tmp_path / f"rows.{request.param}"
        if request.param == "csv":
            pd.DataFrame(rows, dtype=object).to_csv(file, index=False)
        else:
            write_lines(file, rows)
        facts = examples_of(file, task, check=False, **data).facts
        return facts, [warning.reason for warning in validation.check(facts, task_type(task).reader.rules)]

    return judge


def names_of(facts):
    return [label.name for label in classes_of(facts).labels]


def offered(error):
    """The lines of YAML in a refusal."""
    return [parse_documents(line.encode())[0]["data"] for line in re.findall(r"(?m)^ {4}(data: .*)", str(error))]


AMBIGUOUS = {
    "minus one of three": (texts([-1, 0, 1]), "20 rows .* the label -1", [["-1", "0", "1"], ["0", "1"]]),
    "a rare minus one": (texts([0, 1] * 29 + [-1]), "1 row .* has the label -1", [["0", "1"], ["-1", "0", "1"]]),
    **{
        f"marker {marker}": (texts(["a", "b", marker]), re.escape(marker), [["a", "b"], sorted(["a", "b", marker])])
        for marker in ("-", "?", "NA", "N/A", "n/a", "NaN", "null", "(null)", "\u2014", "#REF!")
    },
    "a word among numbers": (texts([0, 1, "None"]), "the label None", [["0", "1"], ["0", "1", "None"]]),
    "a word among booleans": (
        texts([True, False, "None"]),
        "the label None",
        [["false", "true"], ["None", "false", "true"]],
    ),
    "plus and minus one": (texts(["+1", "0", "-1"]), "the label -1", [["-1", "0", "+1"], ["0", "+1"]]),
    "another label column of floats": (
        texts(["x", "y", "z"], "class", stars=[1.0, 5.0]),
        "or in stars",
        [["x", "y", "z"], ["1", "5"]],
    ),
    "many without a label": (texts(["a", "b", "a", "b", None]), "12 rows with no label, of 60", [["a", "b"]]),
    "letter case": (
        texts(["Spam", "spam", "ham"]),
        "differ only in letter case.*: Spam, spam",
        [["Spam", "ham", "spam"]],
    ),
    "scores": (
        texts([1.5, 2.0, 4.25]),
        "scores, such as 1.5. For those, set task: text-regression",
        [["1.5", "2", "4.25"]],
    ),
    "joined": (
        texts(["a", "b", "a|b"]),
        r"20 rows with several labels .* a\|b. For that, set task: multi-label",
        [["a", "a|b", "b"]],
    ),
    "another label column by its name": (
        texts(["x", "y"], "category", sentiment=["up", "down", "flat"]),
        "column category, or in sentiment. data.columns.label",
        [["x", "y"], ["down", "flat", "up"]],
    ),
    "another label column by its values": (
        texts(["x", "y", "z"], "class", is_spam=[0, 1]),
        "or in is_spam",
        [["x", "y", "z"], ["0", "1"]],
    ),
    "a question beside the text": (texts(["a", "b"], question=["Why?"]), "the column question", [["a", "b"]] * 2),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_ambiguous_data_is_refused_and_each_offered_line_settles_it(judge, case):
    rows, message, outcomes = AMBIGUOUS[case]
    with pytest.raises(validation.InvalidData, match=message) as caught:
        judge(rows)
    assert [names_of(judge(rows, **fields)[0]) for fields in offered(caught.value)] == outcomes


WRONG = {
    "the label under another key": (
        texts(["a", "b"]) + texts(["a"], "tag")[:2],
        {},
        "2 rows with no label but with tag",
    ),
    "also when some may lack one": (
        texts(["a", "b"]) + texts(["a"], "category")[:1],
        {"unlabelled": [""]},
        "1 row with no label but with category",
    ),
    "the text under another key": ([*texts(["a", "b"]), {"review": "x", "label": "a"}], {}, "no text but with review"),
    "the second text under another key": (
        texts(["a", "b"], text_b=["x"]) + texts(["a"], hypothesis=["y"]),
        {},
        "60 rows with no hypothesis but with text_b",
    ),
    "a lost class": ([*texts(["a", "b"]), {"text": "", "label": "c"}], {}, "would lose the class c"),
    "lists": (texts([["a"], ["a", "b"], ["b"]]), {}, "20 rows with several labels"),
    "one class": (texts(["a"]), {}, "Every example has the label a"),
    "a label for each row": (texts(list(range(60))), {}, "a label of its own"),
    "names that do not fit": (texts([1, 2]), {"labelNames": ["a", "b"]}, "0 to 1, .* has 1, 2"),
    "a name twice": (texts([0, 1]), {"labelNames": ["a", "a"]}, "one name twice"),
    "a name to spare for -1": (texts([-1, 0, 1]), {"labelNames": list("abcd")}, "may be a class"),
    "names for some spellings": (texts(["A", "a", "b"]), {"labelNames": ["a", "b"]}, "letter case"),
    "an unknown positive class": (texts(["a", "b"]), {"positiveLabel": "c"}, "is c, but the labels are a, b"),
    "a positive class of three": (texts(list("abc")), {"positiveLabel": "c"}, "needs two classes"),
}


@pytest.mark.parametrize("case", WRONG)
def test_data_that_would_give_a_wrong_result_is_refused(judge, case):
    rows, data, message = WRONG[case]
    with pytest.raises(validation.InvalidData, match=message):
        judge(rows, **data)


def test_all_problems_are_listed_at_once(judge):
    rows = [*texts(["up", "Up", "?"], "category", target=[0, 1]), {"text": "", "category": "down"}]
    with pytest.raises(
        validation.InvalidData, match=r"(?s)4 problems.*lose the class.*or in target.*label \?.*letter case"
    ):
        judge(rows)


CLEAN = {
    "numbers in their order": (texts([10, 2, 1]), {}, ["1", "2", "10"]),
    "white space": (texts(["not ok", " not\u00a0 ok", "not ok\u200b", "\ufeffok"]), {}, ["not ok", "ok"]),
    "composed and decomposed": (texts(["caf\u00e9", "cafe\u0301", "tea"]), {}, ["café", "tea"]),
    "none as a class": (texts(["none", "some"]), {}, ["none", "some"]),
    "names that list a marker": (texts(["NA", "EU"]), {"labelNames": ["NA", "EU"]}, ["NA", "EU"]),
    "names for -1, 0 and 1": (texts([1, -1, 0]), {"labelNames": ["neg", "mid", "pos"]}, ["neg", "mid", "pos"]),
    "names that leave a marker out": (texts([0, 1] * 20 + [-1]), {"labelNames": ["no", "yes"]}, ["no", "yes"]),
    "a few without a label": (texts(["a", "b"] * 20 + [None], note=["x"]), {}, ["a", "b"]),
    "a note on a skipped row": (
        [
            *texts(["a", "b"]),
            {"text": "", "label": "a", "note": "a photo"},
            {"text": "x", "label": None, "note": "not sure"},
        ],
        {},
        ["a", "b"],
    ),
    "the same classes twice": (texts(["a", "b"], "category", category_id=[7, 9]), {}, ["a", "b"]),
    "metadata": (texts(["a", "b"], "intent", lang=["en", "de", "fr"], user=list(range(60))), {}, ["a", "b"]),
    "a column called label": (texts(["a", "b"], category=["x", "y", "z"]), {}, ["a", "b"]),
}


@pytest.mark.parametrize("case", CLEAN)
def test_clean_data_has_no_refusal_and_no_warning(judge, case):
    rows, data, names = CLEAN[case]
    facts, warnings = judge(rows, **data)
    assert (names_of(facts), warnings) == (names, [])


@pytest.mark.parametrize(
    ("values", "names", "expected"),
    [
        ([True, False], None, [("false", False), ("true", True)]),
        ([1.0, 0.0], None, [("0", 0.0), ("1", 1.0)]),
        (["pos", "neg"], ["pos", "neg"], [("pos", "pos"), ("neg", "neg")]),
        ([1, "none"], ["none", "1"], [("none", "none"), ("1", 1)]),
        ([2, 0], ["low", "mid", "high"], [("low", 0), ("mid", 1), ("high", 2)]),
    ],
)
def test_labels_keep_their_spelling(tmp_path, values, names, expected):
    facts = examples_of(write_lines(tmp_path / "rows.jsonl", texts(values)), labelNames=names).facts
    assert repr([(label.name, label.spelling) for label in classes_of(facts).labels]) == repr(expected)


def test_a_class_label_column_indexes_its_names_and_says_that_minus_one_is_none(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["2", "10", "0"]))
    datasets.Dataset.from_list(texts([0, 1, 2, -1]), features=features).to_parquet(tmp_path / "rows.parquet")
    facts = examples_of(tmp_path / "rows.parquet").facts
    warnings = validation.check(facts, task_type("text-classification").reader.rules)
    assert [(label.name, label.spelling) for label in classes_of(facts).labels] == [("2", 0), ("10", 1), ("0", 2)]
    assert [warning.reason for warning in warnings] == ["RowsLeftOut"]


def test_another_label_column_is_found_in_parquet_and_in_a_sorted_file(tmp_path):
    rows = [{"text": f"text {n}", "category": "ab"[n % 2], "urgent": n > 2000} for n in range(3000)]
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(validation.InvalidData, match="or in urgent"):
        validation.check(examples_of(tmp_path / "rows.parquet").facts, task_type("text-classification").reader.rules)


@pytest.mark.parametrize(
    ("keys", "are_joined"),
    [
        ("2 8 8,20 20", True),
        ("a;b b;c a;c", True),
        ("bad good bad#urgent good#urgent", True),
        ("[1,2] [0]", True),
        ("World Sci/Tech Sports", False),
        ("billing billing/refund billing/invoice", False),
        ("C C# C++", False),
        ("[removed] kept", False),
    ],
)
def test_joined_labels(keys, are_joined):
    assert bool(joined_labels(keys.split())) == are_joined


@pytest.mark.parametrize(
    ("labels", "data", "positive"),
    [
        ([1, 1, 0], {}, "1"),
        ([True, True, False], {}, "true"),
        (["Yes", "Yes", "no"], {}, "Yes"),
        (["pos", "pos", "neg"], {}, "pos"),
        ([1, 1, -1], {"unlabelled": []}, "1"),
        (["fraud", "ok", "ok"], {}, "fraud"),
        (["ham", "ham", "spam"], {}, "spam"),
        ([1, 2, 2], {}, "1"),
        (["fraud", "ok", "ok"], {"labelNames": ["fraud", "ok"]}, "ok"),
        ([0, 1], {"labelNames": ["spam", "ham"], "positiveLabel": 0}, "spam"),
        (["fraud", "ok", "ok"], {"positiveLabel": "ok"}, "ok"),
    ],
)
def test_the_positive_class(judge, labels, data, positive):
    facts, _ = judge(texts(labels), **data)
    assert names_of(facts)[positive_class(classes_of(facts), facts)] == positive


@pytest.mark.parametrize(
    ("rows", "data", "reasons"),
    [
        (texts(["a", "b", "?"]), {"unlabelled": ["?"]}, ["RowsLeftOut"]),
        (texts(["a", "b"], id=[1, 2, 3]), {}, ["AmbiguousIds"]),
        (texts([0, 2]), {"labelNames": ["a", "b", "c"]}, ["ClassMissing"]),
        ([*texts(["a", "b"]), {"text": "alone", "label": "c"}], {"evalFraction": 0.2}, ["ClassMissing"]),
    ],
)
def test_what_is_right_but_disappointing_warns(judge, rows, data, reasons):
    assert judge(rows, **data)[1] == reasons


def asked(answers):
    return [{"question": f"Who is {n}?", "context": "It is Ann.", "answer": answer} for n, answer in enumerate(answers)]


def test_a_text_under_a_key_of_any_name_is_refused(tmp_path):
    with pytest.raises(validation.InvalidData, match="1 row with no text but with body"):
        examples_of(write_lines(tmp_path / "rows.jsonl", [*texts(["a", "b"]), {"body": "call me", "label": "a"}]))


@pytest.mark.parametrize("blank", ["", " ", None, {"text": None}], ids=repr)
def test_a_blank_answer_is_refused_until_the_job_says_what_it_means(judge, blank):
    rows = asked(["Ann"] * 30 + [blank])
    with pytest.raises(validation.InvalidData, match="1 row with a blank answer") as caught:
        judge(rows, QA)
    settled = {fields["blankAnswers"]: judge(rows, QA, **fields)[0].train.total() for fields in offered(caught.value)}
    assert settled == {"unlabelled": 30, "unanswerable": 31}


@pytest.mark.parametrize("none", [[], {"text": [], "answer_start": []}, {"text": [""], "answer_start": [-1]}], ids=str)
def test_an_empty_list_of_answers_is_unanswerable(judge, none):
    facts, warnings = judge(asked([["Ann"], none]), QA)
    assert (facts.train.total(), warnings) == (2, [])
