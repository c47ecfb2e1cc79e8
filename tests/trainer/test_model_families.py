"""Both tasks with each family of models, and with a model that brings its own code."""

import json
import shutil
import string
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from transformers import AutoTokenizer

from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import InvalidInput
from jobs import questions, reviews, write_lines
from shrunk_models import FAMILIES, OTHERS, shrink
from training import answers_in, predictions, recipe_for, run_here, warnings_of

# XLM-R's vocabulary of 250,000 tokens makes its tests take a minute.
MODELS = [pytest.param(name, marks=pytest.mark.integration) if "xlm" in name else name for name in (*FAMILIES, *OTHERS)]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return shrink(request.param, tmp_path_factory.mktemp("model"))


def test_classification(model, tmp_path, caplog):
    recipe = recipe_for(tmp_path, model, reviews(80), data={"evalFraction": 0.2}, learningRate=3e-3, maxSteps=50)
    recipe["training"] |= {"evalEverySteps": 50, "globalBatchSize": 16}
    result = run_here(tmp_path, recipe)
    assert result.metrics["accuracy"] == 1
    is_deberta = transformers.AutoConfig.from_pretrained(model).model_type == "deberta-v2"
    assert ("Rows are padded" if is_deberta else "Rows are packed") in caplog.text
    plain = transformers.pipeline("text-classification", result.model)
    assert [answer["label"] for answer in plain(["the plot was dull", "the cast was superb"])] == ["0", "1"]


def test_question_answering(model, tmp_path):
    settings = {"learningRate": 5e-3, "maxSteps": 50, "evalEverySteps": 50, "globalBatchSize": 16}
    recipe = recipe_for(tmp_path, model, questions(80), "question-answering", {"evalFraction": 0.2}, **settings)
    result = run_here(tmp_path, recipe)
    assert result.metrics["exact_match"] > 75  # a guess would score about 1
    answers = Predictor(Path(result.model)).for_file(InputFile(recipe["data"]["train"]))
    predicted = answers_in(answers)
    assert [line for line in answers_in(predictions(tmp_path / "out")) if line not in predicted] == []


CODE = """
import pathlib
import transformers

pathlib.Path({trace!r}).touch()

class OwnConfig(transformers.BertConfig):
    model_type = "own"

class OwnModel(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_when_the_job_says_so(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, trace = shutil.copytree(tiny, tmp_path / "own"), tmp_path / "ran"
    AutoTokenizer.from_pretrained(tiny).save_pretrained(folder)
    (folder / "own.py").write_text(CODE.format(trace=str(trace)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    recipe = recipe_for(tmp_path, str(folder), reviews(8), maxSteps=1)

    with pytest.raises(InvalidInput, match=r"needs its own Python code.*trustRemoteCode"):
        run_here(tmp_path, recipe)
    assert not trace.exists()

    exported = Path(run_here(tmp_path, recipe | {"trustRemoteCode": True}).model)
    assert trace.exists()
    with pytest.raises(InvalidInput, match="--trust-remote-code"):
        Predictor(exported)
    assert Predictor(exported, trust_remote_code=True).for_inputs([{"text": "a"}])[0]["label"] in ("0", "1")


BLOCKS = {"num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
SEQ2SEQ = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
UNUSUAL = {
    "xlnet": {"d_model": 32, "n_layer": 1, "n_head": 2, "d_head": 16, "d_inner": 32},
    "fnet": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32},
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2},
    "bart": SEQ2SEQ | {"d_model": 32, "eos_token_id": 3, "decoder_start_token_id": 3},
}


def agrees_with_transformers(model, texts):
    """Ours predicts the texts in one batch, and the pipeline one by one."""
    file = write_lines(Path(model).with_name("texts.jsonl"), [{"text": text} for text in texts])
    ours = [(answer["label"], answer["score"]) for answer in Predictor(Path(model)).for_file(InputFile(str(file)))]
    plain = transformers.pipeline("text-classification", model)(texts)
    return ours == [(answer["label"], pytest.approx(answer["score"], abs=2e-4)) for answer in plain]


@pytest.mark.parametrize("kind", UNUSUAL)
def test_other_architectures_train_and_a_row_does_not_depend_on_its_batch(tmp_path, small, kind):
    tokenizer = AutoTokenizer.from_pretrained(small, model_input_names=["input_ids", "attention_mask"])
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=0, **UNUSUAL[kind])
    torch.manual_seed(0)
    for part in (transformers.AutoModel.from_config(config), tokenizer):
        part.save_pretrained(tmp_path / "base")
    texts = ["the film was dull", "great", "the cast [SEP] was really really superb", "the plot was boring"]
    rows = [*reviews(20), {"text": texts[2], "label": 1}]
    result = run_here(tmp_path, recipe_for(tmp_path, str(tmp_path / "base"), rows, maxSteps=8, learningRate=5e-3))
    assert agrees_with_transformers(result.model, texts)
    answered = recipe_for(tmp_path, str(tmp_path / "base"), questions(8), "question-answering", {"evalFraction": 0.5})
    assert run_here(tmp_path, answered, "answers").metrics["loss"] < 5


def with_vocabulary(folder, kind, size, **config):
    transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=size, **config)
    ).save_pretrained(folder)
    return str(folder)


def test_a_model_with_only_a_sentencepiece_file(tmp_path):
    model = with_vocabulary(tmp_path / "base", "deberta-v2", 64, pooler_hidden_size=32, **BLOCKS)
    pieces = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    with Path(model, "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(row["text"] for row in reviews(40)),
            model_writer=file,
            vocab_size=32,
            minloglevel=2,
            **{f"{name}_piece": piece for name, piece in pieces.items()},
            **{f"{name}_id": number for number, name in enumerate(pieces)},
        )
    assert warnings_of(tmp_path, recipe_for(tmp_path, model, reviews(8), maxSteps=1)) == {}
    assert agrees_with_transformers(str(tmp_path / "out/model"), ["the film was dull", "great"])


def test_a_slow_tokenizer_classifies_and_is_refused_for_questions(tmp_path):
    model = with_vocabulary(tmp_path / "base", "roberta", 128, tokenizer_class="BertweetTokenizer", **BLOCKS)
    Path(model, "bpe.codes").write_text("t h 1\n")
    Path(model, "vocab.txt").write_text(
        "".join(f"{c}{end} 1\n" for c in ["th", *string.ascii_letters, "."] for end in ("", "@@"))
    )
    recipe = recipe_for(tmp_path, model, reviews(8), data={"cacheDir": str(tmp_path / "cache")}, maxSteps=1)
    assert agrees_with_transformers(run_here(tmp_path, recipe).model, ["the film was dull", "great"])
    with pytest.raises(InvalidInput, match="does not say where its tokens lie"):
        run_here(tmp_path, recipe_for(tmp_path, model, questions(4), "question-answering"), None)


def test_a_tokenizer_with_no_padding_token_pads_with_its_end_token(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("FacebookAI/roberta-base", pad_token=None)
    model = with_vocabulary(tmp_path / "base", "gpt2", len(tokenizer), **UNUSUAL["gpt2"])
    tokenizer.save_pretrained(model)
    assert AutoTokenizer.from_pretrained(model).pad_token is None
    result = run_here(tmp_path, recipe_for(tmp_path, model, reviews(8), maxSteps=1))
    assert agrees_with_transformers(result.model, ["the film was dull", "great"])


@pytest.mark.parametrize("settings", ["", '{"do_lower_case": true}'], ids=["unsaid", "said"])
def test_a_cased_vocabulary_is_not_lowercased(tmp_path, small, settings):
    model = shutil.copytree(small, tmp_path / "base")
    words = (model / "vocab.txt").read_text().split("\n")
    (model / "vocab.txt").write_text("\n".join([*words[:5], *map(str.title, words[5:])]))
    if settings:
        (model / "tokenizer_config.json").write_text(settings)
    rows = [row | {"text": row["text"].title()} for row in reviews(8)]
    assert warnings_of(tmp_path, recipe_for(tmp_path, str(model), rows, maxSteps=1)) == {}
    assert AutoTokenizer.from_pretrained(tmp_path / "out/model").tokenize("The Film") == ["The", "Film"]


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("bert-generation", BLOCKS, "transformers has no AutoModelForSequenceClassification for .* bert-generation"),
        ("bert", BLOCKS | {"type_vocab_size": 1}, r"BertForSequenceClassification\) cannot run .* IndexError"),
    ],
)
def test_a_model_that_cannot_do_the_task_is_refused_before_training(tmp_path, small, kind, config, message):
    model = with_vocabulary(tmp_path / "base", kind, 64, **config)
    AutoTokenizer.from_pretrained(small).save_pretrained(model)
    with pytest.raises(InvalidInput, match=message):
        run_here(tmp_path, recipe_for(tmp_path, model, [row | {"text_b": "film"} for row in reviews(8)]))
