"""The text-generation task from a recipe to its export, its report and `finetune predict`."""

import json
import math
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import chat_models as models
from finetune_client import Client
from finetune_client.cli import main
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import BadExport, InvalidInput
from finetune_trainer.tasks.generative import GenerativeTask
from jobs import chats, distinct_reviews, read_lines, write_lines
from training import changed, predictions, recipe_for, run_here, run_until_checkpoint, warnings_of

HELD_OUT = chats(72)[60:]


def recipe(folder, model, rows=None, data=None, **training):
    data = {"eval": str(write_lines(folder / "eval.jsonl", HELD_OUT))} if data is None else data
    settings = {"maxSteps": 2, "globalBatchSize": 16, "learningRate": 5e-3, "precision": "fp32"} | training
    return recipe_for(folder, model, rows or chats(60), "text-generation", data, **settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its base has settings for generation that would change the answers."""
    folder = tmp_path_factory.mktemp("trained")
    model = models.small_decoder(folder / "base")
    GenerationConfig(do_sample=True, repetition_penalty=9.0, eos_token_id=[1, 3]).save_pretrained(model)
    written = recipe(folder, model, maxSteps=80, evalEverySteps=80) | {"generation": {"maxNewTokens": 8}}
    return run_here(folder, written), folder / "out"


def test_transformers_gives_the_loss_and_the_answers_that_were_reported(trained):
    result, output = trained
    model, tokenizer = AutoModelForCausalLM.from_pretrained(result.model), AutoTokenizer.from_pretrained(result.model)
    with torch.no_grad():
        assert float(models.plain_loss(model, tokenizer, HELD_OUT)) == pytest.approx(result.metrics["loss"], rel=1e-4)
    assert result.metrics["perplexity"] == pytest.approx(math.exp(result.metrics["loss"]), rel=1e-5)
    assert (result.metrics["exact_match"], result.metrics["rouge_l"]) == (100, 100)
    for row, line in zip(HELD_OUT, predictions(output), strict=True):
        asked = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        answer = model.generate(**asked, max_new_tokens=8)[0, asked["input_ids"].shape[1] :]
        assert tokenizer.decode(answer) == f"{line['prediction']}<|close|>"
        assert line["label"] == row["messages"][-1]["content"]


def test_the_report_compares_the_model_with_its_base(trained):
    result, output = trained
    report, base = json.loads((output / "report.json").read_text()), str(output.with_name("base"))
    with torch.no_grad():
        loss = models.plain_loss(AutoModelForCausalLM.from_pretrained(base), models.tokenizer_with(), HELD_OUT)
    assert (report["base"]["loss"], report["base"]["exact_match"]) == (pytest.approx(float(loss), rel=1e-4), 0)
    assert report["metrics"] == result.metrics
    assert report["baseline"]["metrics"]["exact_match"] == 50
    assert len(report["samples"]) == 10
    assert all(one["label"] == one["prediction"] != one["baseModel"] for one in report["samples"])


def test_a_prompt_is_answered_piece_by_piece_with_the_system_prompt_of_training(trained):
    pieces, prompt, model = [], HELD_OUT[2]["messages"][-2]["content"], trained[0].model
    assert Predictor(Path(model)).stream({"prompt": prompt}, pieces.append)
    assert ("".join(pieces), len(list(filter(None, pieces)))) == ("it was dull", 3)
    assert CliRunner().invoke(main, ["predict", model, "--prompt", prompt]).stdout == "it was dull\n"
    assert Client.predict(model, prompt=[prompt, ""], max_new_tokens=2) == [
        {"prediction": "it was"},
        {"prediction": None},
    ]
    for arguments, message in [(["--prompt", "a " * 300], "takes 256"), (["--question", "a"], "Give it --prompt")]:
        refused = CliRunner().invoke(main, ["predict", model, *arguments])
        assert (refused.exit_code, message in refused.stderr) == (2, True)


def test_a_file_of_conversations_or_of_prompts_is_answered(trained, tmp_path):
    result, output = trained
    predictor, expected = Predictor(Path(result.model)), [line["prediction"] for line in predictions(output)]
    answers = predictor.for_file(InputFile(str(output.with_name("eval.jsonl"))))
    assert [answer["prediction"] for answer in answers] == expected
    for column in ("question", "text"):
        (tmp_path / "asked.csv").write_text(f"{column},note\n{HELD_OUT[1]['messages'][-2]['content']},x\n")
        predictor.score_file(InputFile(str(tmp_path / "asked.csv")), tmp_path / "scored.jsonl")
        assert [(row["note"], row["prediction"]) for row in read_lines(tmp_path / "scored.jsonl")] == [("x", "great")]


def test_the_end_token_is_trained_where_it_is_the_padding_token(tmp_path):
    """The base model has no template, and its tokenizer pads with the end token."""
    model = models.small_decoder(tmp_path / "base", "gpt_neox", None, eos_token_id=1, pad_token_id=1)
    rows = [{"prompt": f"{row['text']}.", "completion": " great" * (1 + row["label"])} for row in distinct_reviews(40)]
    result = run_here(tmp_path, recipe(tmp_path, model, rows, {}, maxSteps=80))
    answers = Predictor(Path(result.model)).for_inputs([{"prompt": row["prompt"]} for row in rows[:2]])
    assert [answer["prediction"] for answer in answers] == [" great", " great great"]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "phi3", "phi"])
def test_the_export_has_the_rope_settings_that_transformers_4_reads(tmp_path, family):
    model = models.small_decoder(tmp_path / "base", family)
    exported = run_here(tmp_path, recipe(tmp_path, model, maxSteps=1)).model
    stored, before = json.loads(Path(exported, "config.json").read_text()), AutoConfig.from_pretrained(model)
    expected = {
        "llama": {"rope_theta": 500},
        "gemma3_text": {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        "phi3": {"rope_scaling": stored.get("rope_scaling", {}) | {"rope_type": "longrope", "long_factor": [3.0] * 4}},
        "phi": {"partial_rotary_factor": 0.5},
    }[family]
    assert stored | expected == stored
    assert AutoConfig.from_pretrained(exported).rope_parameters == before.rope_parameters


def test_a_model_that_is_stored_in_half_precision_computes_in_fp32(tmp_path):
    """Gemma scales its embeddings by a number that is not stored, and that bf16 would round."""
    model = models.small_decoder(tmp_path / "base", "gemma3_text", dtype=torch.bfloat16, hidden_size=24)
    result = run_here(tmp_path, recipe(tmp_path, model, maxSteps=0))
    with torch.no_grad():
        plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        assert result.metrics["loss"] == pytest.approx(
            float(models.plain_loss(plain, models.tokenizer_with(), HELD_OUT)), abs=2e-6
        )
    assert {weight.dtype for weight in load_file(f"{result.model}/model.safetensors").values()} == {torch.float32}


def test_weights_that_are_stored_in_fp32_beside_others_in_half_precision_are_not_rounded(tmp_path):
    model = models.small_decoder(tmp_path / "base", "qwen3")
    stored = load_file(path := f"{model}/model.safetensors")
    stored |= {name: weight.bfloat16() for name, weight in stored.items() if "mlp" not in name}
    save_file(stored, path, {"format": "pt"})
    exported = load_file(f"{run_here(tmp_path, recipe(tmp_path, model, maxSteps=0)).model}/model.safetensors")
    torch.testing.assert_close(exported, {name: weight.float() for name, weight in stored.items()}, rtol=0, atol=0)


def test_a_template_with_the_date_resumes_on_another_day(tmp_path, caplog, monkeypatch):
    model = models.small_decoder(tmp_path / "base", template="{{ strftime_now('%Z') }}" + models.PLAIN)
    written = recipe(tmp_path, model, maxSteps=4, saveEverySteps=1)
    with monkeypatch.context() as patch:
        patch.setattr("transformers.utils.chat_template_utils.datetime", dated("Monday"))
        run_here(tmp_path, written, "whole")
        run_until_checkpoint(tmp_path, written, 1)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", dated("Tuesday"))
    result = run_here(tmp_path, written)
    assert ("Resuming from step 2" in caplog.text, "Tuesday" in caplog.text) == (True, False)
    assert result.metrics == run_here(tmp_path, written, "whole").metrics


def dated(day):
    class Clock:
        now = classmethod(lambda kind: kind)
        strftime = staticmethod(lambda _: day)

    return Clock


def test_a_model_that_training_made_worse_is_warned_of(tmp_path, trained):
    contrary = [{"prompt": row["text"], "completion": "where does she live?"} for row in distinct_reviews(20)]
    assert "NoBetterThanBase" in warnings_of(tmp_path, recipe(tmp_path, trained[0].model, contrary, maxSteps=5))


def test_an_export_that_differs_from_the_trained_model_fails_the_job(tmp_path, small_chat, monkeypatch):
    monkeypatch.setattr(GenerativeTask, "save", lambda _, __, folder: models.decoder().save_pretrained(folder))
    with pytest.raises(BadExport, match="other answers"):
        run_here(tmp_path, recipe(tmp_path, small_chat))


def test_a_model_or_a_metric_that_does_not_fit_the_task_is_refused(tmp_path, small, small_chat):
    rows = [{"text": row["text"]} for row in distinct_reviews(8)]
    with pytest.raises(InvalidInput, match="has no end token"):
        run_here(tmp_path, recipe(tmp_path, small, rows, {}))
    encoder = AutoConfig.for_model("bert", vocab_size=401, hidden_size=8, num_attention_heads=1, initializer_range=1.0)
    AutoModelForCausalLM.from_config(encoder).save_pretrained(tmp_path / "encoder")
    models.tokenizer_with().save_pretrained(tmp_path / "encoder")
    with pytest.raises(InvalidInput, match="not a causal language model"):
        run_here(tmp_path, recipe(tmp_path, str(tmp_path / "encoder"), rows, {}))
    with pytest.raises(InvalidInput, match=r"exact_match, which needs recipe\.generation"):
        run_here(tmp_path, changed(recipe(tmp_path, small_chat), bestMetric="exact_match"))
