"""Predicting with what a script saved, which has no finetune.json."""

import json

import pytest
import transformers

from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import InvalidInput
from jobs import write_lines


def saved(folder, tiny, kind, **config):
    model = getattr(transformers, kind).from_pretrained(tiny, **config).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize("inputs", [{"text": "a fine film"}, {"text": "a fine film", "textPair": "it was dull"}])
def test_a_classifier_answers_as_transformers_does(tmp_path, tiny, inputs):
    names = {0: "no", 1: "maybe", 2: "yes"}
    model, tokenizer = saved(tmp_path, tiny, "BertForSequenceClassification", id2label=names)
    score, index = model(**tokenizer(*inputs.values(), return_tensors="pt")).logits[0].softmax(-1).max(-1)
    predictor = Predictor(tmp_path)
    answer = predictor.for_inputs([inputs])[0]
    assert (answer["label"], answer["score"]) == (names[index.item()], pytest.approx(score.item(), abs=1e-4))
    file = write_lines(tmp_path / "rows.jsonl", [inputs])
    assert list(predictor.for_file(InputFile(str(file)))) == [{"id": 0} | answer]


def test_a_question_is_answered_from_a_context_of_several_windows(tmp_path, tiny):
    saved(tmp_path, tiny, "BertForQuestionAnswering")
    context = "She lives in Lima. " * 150
    answer = Predictor(tmp_path).for_inputs([{"question": "Where?", "context": context}])[0]["prediction"]
    assert answer
    assert answer in context


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("BertModel", {}, "is a BertModel, which fits none of the tasks question-answering, text-classification"),
        ("BertModel", {"architectures": ["MyBertForQuestionAnswering"]}, "lacks the weight qa_outputs.bias"),
        (
            "BertForSequenceClassification",
            {"problem_type": "regression"},
            "for regression, which fits none of the tasks",
        ),
    ],
)
def test_a_model_that_would_answer_by_chance_is_refused(tmp_path, tiny, kind, changes, message):
    saved(tmp_path, tiny, kind)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InvalidInput, match=message):
        Predictor(tmp_path)
