"""Classification's metrics, and what becomes of a head that is trained already."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from equivalence import small_model
from finetune_trainer.data.validation import InvalidData
from finetune_trainer.models.packing.model import FAMILIES
from finetune_trainer.predict import Predictor
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.labels import Label, head_rows, label_key
from finetune_trainer.tasks.task import output_layer
from finetune_trainer.tasks.text_classification.task import classification_metrics
from jobs import distinct_reviews, questions, reviews, write_lines
from training import recipe_for, run_here, warnings_of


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
    found = classification_metrics(truth, predicted, positive, predicted)
    assert {name: found[name] for name in named} == pytest.approx(named)


def test_true_is_one_label_however_it_is_written():
    assert label_key(True) == label_key("True") == label_key("TRUE")
    assert label_key(1) == label_key("1.0") == label_key("1.000000000000000000e+00")


def labels(text):
    """`neg=0` is the label 0 under the name neg."""
    return [Label(word.partition("=")[0], word.rpartition("=")[2]) for word in text.split()]


@pytest.mark.parametrize(
    ("ours", "theirs", "is_order_stated", "rows"),
    [
        ("a b c", "C A B", False, [1, 2, 0]),
        ("Pos pos", "pos Pos", True, [1, 0]),
        ("b d", "a b c", False, [1, None]),
        ("0 2", "0 1 2", False, [0, 2]),
        ("0 1", "0", False, [None] * 2),
        ("1 2 3", "0 1", False, [None] * 3),
        ("ham spam", "bad good", True, [None] * 2),
        ("good poor", "0 1", False, [None] * 2),
        ("poor good", "0 1", True, [0, 1]),
        ("0 1", "bad good", False, [None] * 2),
        ("good=0 bad=1", "bad good", True, [1, 0]),
        ("0 1", "bad=0 good=1", False, [0, 1]),
        ("cheerful=0 gloomy=1", "bad=0 good=1", True, [None] * 2),
    ],
)
def test_which_rows_of_a_trained_head_are_kept(ours, theirs, is_order_stated, rows):
    assert head_rows(labels(ours), labels(theirs), is_order_stated=is_order_stated) == rows


def relabelled(rows, names):
    return [row | {"label": names[row["label"]]} for row in rows]


def scoring(folder, model, rows, **data):
    held_out = str(write_lines(folder / "eval.jsonl", rows))
    return {"task": "text-classification", "model": model, "data": {"eval": held_out} | data, "training": {"epochs": 0}}


@pytest.fixture(scope="module")
def numbered(tmp_path_factory, small):
    """Trained on 0 and 1, with rows of 24 tokens, and with 0 as its positive class."""
    folder = tmp_path_factory.mktemp("numbered")
    settings = {"maxSteps": 50, "learningRate": 3e-3, "maxLength": 24}
    return run_here(folder, recipe_for(folder, small, reviews(60), data={"positiveLabel": 0}, **settings)).model


def test_words_get_a_numbered_head_only_in_a_stated_order(numbered, tmp_path):
    rows = relabelled(reviews(20), ["weak", "fine"])
    with pytest.raises(InvalidData, match=r"(?s)labels 0, 1, and nothing says .*labelNames: \[weak, fine\]"):
        run_here(tmp_path, scoring(tmp_path, numbered, rows))
    assert (
        run_here(tmp_path, scoring(tmp_path, numbered, rows, labelNames=["weak", "fine"]), None).metrics["accuracy"]
        == 1
    )

    assert (
        "So a new head is trained"
        in warnings_of(tmp_path, recipe_for(tmp_path, numbered, rows, maxSteps=1))["HeadReplaced"]
    )
    before, after = (
        load_file(f"{model}/model.safetensors")["classifier.weight"] for model in (numbered, tmp_path / "out/model")
    )
    assert not torch.allclose(after, before, atol=1e-3)


@pytest.mark.parametrize("names", ["acd", "bcde", "dx", "abcdx"])
def test_the_rows_of_known_classes_are_kept(tmp_path, small, names):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(small, id2label=dict(enumerate("dcba")))
    for part in (model, transformers.AutoTokenizer.from_pretrained(small)):
        part.save_pretrained(tmp_path / "base")
    rows = [row | {"label": names[number % len(names)]} for number, row in enumerate(distinct_reviews(10))]
    assert (
        warnings_of(tmp_path, recipe_for(tmp_path, str(tmp_path / "base"), rows, maxSteps=1, learningRate=1e-12)) == {}
    )
    after = load_file(tmp_path / "out/model/model.safetensors")["classifier.weight"]
    sources = [
        [old for old, row in zip("dcba", model.classifier.weight, strict=True) if new.allclose(row)] for new in after
    ]
    assert sources == [[name] * (name in "abcd") for name in names]


def test_an_export_is_evaluated_with_its_own_settings(numbered, tmp_path):
    result = run_here(tmp_path, scoring(tmp_path, numbered, reviews(20)))
    settings = json.loads(Path(result.model, "finetune.json").read_text())
    assert (settings["maxLength"], result.positive_label, result.metrics["accuracy"]) == (24, "0", 1)
    with pytest.raises(InvalidData, match=r"trained on single texts, and .* has pairs"):
        run_here(tmp_path, scoring(tmp_path, numbered, [row | {"text_b": "film"} for row in reviews(4)]), None)


def test_an_untrained_head_is_not_evaluated(numbered, small, tmp_path):
    with pytest.raises(InvalidData, match="has no head for classification"):
        run_here(tmp_path, scoring(tmp_path, small, reviews(4)))
    with pytest.raises(InvalidInput, match="no trained head for question-answering"):
        run_here(tmp_path, scoring(tmp_path, numbered, questions(4)) | {"task": "question-answering"})
    assert not (tmp_path / "out/model").exists()


def test_the_exported_tokenizer_cuts_where_training_did_and_a_later_job_may_go_further(numbered, tmp_path):
    text = "the film was dull " * 6 + "the cast was superb " * 200
    (plain,) = transformers.pipeline("text-classification", numbered)(text, truncation=True)
    ours = Predictor(Path(numbered)).for_inputs([{"text": text}])[0]
    assert (plain["label"], plain["score"]) == (ours["label"], pytest.approx(ours["score"], abs=1e-4))
    assert ours["label"] == "0"
    longer = run_here(tmp_path, recipe_for(tmp_path, numbered, reviews(4), maxSteps=1, maxLength=64)).model
    assert transformers.AutoTokenizer.from_pretrained(longer).model_max_length == 64


@pytest.mark.parametrize("family", [*FAMILIES, "deberta-v2"])
def test_the_output_layer_is_the_one_that_gives_the_logits(family):
    model = small_model(family, "classification", num_labels=3, pooler_hidden_size=32).eval()
    with torch.no_grad():
        output_layer(model).weight.zero_()
        assert torch.equal(model(torch.tensor([[3, 4]])).logits[0], output_layer(model).bias)
