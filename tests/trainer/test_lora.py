"""LoRA and 4-bit weights, for language models and for encoders."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

import chat_models as models
from finetune_api.tasks import TASKS
from finetune_trainer import run_recipe
from finetune_trainer.models.placement import keep_4_bit_layout
from finetune_trainer.predict import InputFile, Predictor
from finetune_trainer.runtime.errors import InvalidInput
from jobs import EXAMPLES, chats, write_lines
from shrunk_models import shrink
from training import changed, checkpoints, history, predictions, recipe_for, run_here, run_until_checkpoint, warnings_of

HELD_OUT = chats(48)[40:]


def recipe(folder, model, task="text-generation", **fields):
    data = (
        {"eval": str(write_lines(folder / "eval.jsonl", HELD_OUT))}
        if task == "text-generation"
        else {"evalFraction": 0.2}
    )
    settings = {"maxSteps": 6, "globalBatchSize": 8, "learningRate": 5e-3, "precision": "fp32"} | fields.pop(
        "training", {}
    )
    return recipe_for(folder, model, EXAMPLES[task](40), task, data, **settings) | {"lora": {}} | fields


def adapter_in(output):
    return load_file(output / "adapter/adapter_model.safetensors")


def loaded_as_the_card_says(output):
    usage = re.search("```python\n(.*?)```", (output / "adapter/README.md").read_text(), re.DOTALL)[1]
    exec(usage, names := {"folder": str(output / "adapter")})
    keep_4_bit_layout(names["model"])
    return names["model"]


@torch.no_grad()
def loss_of(model, output):
    return float(models.plain_loss(model, AutoTokenizer.from_pretrained(output / "adapter"), HELD_OUT))


@pytest.fixture
def placed(monkeypatch):
    """The dtypes of each frozen and trained parameter while the model trains."""
    found, place = {}, run_recipe.place

    def watched(*arguments, **options):
        result = place(*arguments, **options)
        found.update({name: p.dtype for name, p in result.model.named_parameters()})
        found["buffers"] = {buffer.dtype for buffer in result.model.buffers()}
        return result

    monkeypatch.setattr(run_recipe, "place", watched)
    return found


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2_moe"])
def test_the_adapter_in_peft_and_the_merged_model_give_the_reported_loss(tmp_path, family):
    base, output = models.small_decoder(tmp_path / "base", family), tmp_path / "out"
    result = run_here(tmp_path, recipe(tmp_path, base))
    for model in (loaded_as_the_card_says(output), AutoModelForCausalLM.from_pretrained(result.model)):
        assert loss_of(model, output) == pytest.approx(result.metrics["loss"], rel=1e-5)
    assert result.metrics["loss"] < 0.9 * loss_of(AutoModelForCausalLM.from_pretrained(base), output)
    # vLLM takes nothing else.
    assert all(
        re.fullmatch(r"base_model\.model\..*(_proj|c_attn|c_fc)\.lora_[AB]\.weight", key) for key in adapter_in(output)
    )
    saved = load_file(checkpoints(output)[6] / "model.safetensors")
    assert len(saved) == len(adapter_in(output))
    assert {key.partition("/")[0] for key in load_file(checkpoints(output)[6] / "optimizer.safetensors")} == {*saved}


def test_in_half_precision_frozen_weights_have_no_other_form(tmp_path, small_chat, placed):
    result = run_here(tmp_path, recipe(tmp_path, small_chat, training={"precision": "bf16"}))
    assert placed.pop("buffers") == {torch.float32}  # the rotary frequencies
    assert {(".lora_" in name, dtype) for name, dtype in placed.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    merged = AutoModelForCausalLM.from_pretrained(result.model)
    assert merged.dtype == torch.bfloat16
    for model in (merged, loaded_as_the_card_says(tmp_path / "out")):
        assert loss_of(model, tmp_path / "out") == pytest.approx(result.metrics["loss"], rel=0.01)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nf4_trains_on_4_bits_and_merges_into_what_those_stand_for(tmp_path, family, placed):
    base, output = models.small_decoder(tmp_path / "base", family, hidden_size=64), tmp_path / "out"
    result = run_here(tmp_path, recipe(tmp_path, base, quantization="nf4", generation={"maxNewTokens": 3}))
    assert {dtype for name, dtype in placed.items() if "base_layer.weight" in name} == {torch.uint8}
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    keep_4_bit_layout(in_4_bits := AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4))
    for model in (PeftModel.from_pretrained(in_4_bits, output / "adapter"), loaded_as_the_card_says(output)):
        assert loss_of(model, output) == pytest.approx(result.metrics["loss"], rel=1e-5)
    assert loss_of(AutoModelForCausalLM.from_pretrained(result.model), output) == pytest.approx(
        result.metrics["loss"], rel=1e-5
    )
    answers = Predictor(output / "adapter").for_file(InputFile(str(tmp_path / "eval.jsonl")))
    assert [one["prediction"] for one in answers] == [one["prediction"] for one in predictions(output)]
    with pytest.raises(InvalidInput, match="belongs on a base model in 4 bits"):
        run_here(tmp_path, recipe(tmp_path, str(output / "adapter")), "further")


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_base_model_learns_the_tokens_of_a_template_from_the_user(tmp_path, is_tied):
    model = models.decoder(tie_word_embeddings=is_tied, eos_token_id=1, initializer_range=0.1)
    with torch.no_grad():
        model.get_input_embeddings().weight[2:5] = model.get_output_embeddings().weight[2:5] = 0
    model.save_pretrained(base := tmp_path / "base")
    models.tokenizer_with(None).save_pretrained(base)
    fields = {
        "chatTemplate": models.PLAIN,
        "generation": {"maxNewTokens": 8},
        "training": {"maxSteps": 60, "evalEverySteps": 60},
    }
    written, output = recipe(tmp_path, str(base), **fields), tmp_path / "out"
    assert "vLLM ignores" in warnings_of(tmp_path, written)["AdapterHasEmbeddings"]
    metrics = history(output)[-1]["metrics"]
    assert {line["prediction"] for line in predictions(output)} <= {"great", "it was dull"}
    merged = AutoModelForCausalLM.from_pretrained(output / "model")
    asked = models.tokenizer_with().apply_chat_template(
        HELD_OUT[0]["messages"][:-1], add_generation_prompt=True, return_tensors="pt"
    )
    assert (
        loaded_as_the_card_says(output).generate(**asked, max_new_tokens=20).shape[1] <= asked["input_ids"].shape[1] + 4
    )
    assert merged.generation_config.eos_token_id == merged.config.eos_token_id == [3, 1]
    for model in (merged, loaded_as_the_card_says(output)):
        assert loss_of(model, output) == pytest.approx(metrics["loss"], rel=1e-4)
    answers = Predictor(output / "adapter").for_file(InputFile(str(tmp_path / "eval.jsonl")))
    assert [one["prediction"] for one in answers] == [one["prediction"] for one in predictions(output)]


def test_a_folder_with_an_adapter_can_be_the_model(tmp_path, small_chat):
    first = run_here(tmp_path, recipe(tmp_path, small_chat, lora={"rank": 4}, export={"merge": False}), "first")
    assert (first.model, (tmp_path / "first/model").exists()) == (str(tmp_path / "first/adapter"), False)
    assert run_here(tmp_path, recipe(tmp_path, small_chat, lora={"rank": 4}, export={"merge": False}), "first") == first

    def base_loss(output, written):
        run_here(tmp_path, written, output)
        return json.loads((tmp_path / output / "report.json").read_text())["base"]["loss"]

    further = recipe(tmp_path, first.model)
    in_full = {name: value for name, value in further.items() if name != "lora"}
    assert [base_loss("further", further), base_loss("full", in_full)] == pytest.approx(
        [first.metrics["loss"]] * 2, rel=1e-5
    )
    model = loaded_as_the_card_says(tmp_path / "further")
    assert (model.peft_config["default"].r, model.peft_config["default"].base_model_name_or_path) == (4, small_chat)
    assert loss_of(model, tmp_path / "further") == pytest.approx(
        history(tmp_path / "further")[-1]["metrics"]["loss"], rel=1e-5
    )
    with pytest.raises(InvalidInput, match=r"lora\.rank differs from that of the adapter"):
        run_here(tmp_path, further | {"lora": {"rank": 8}})


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ({"use_rslora": True, "rank_pattern": {"v_proj": 2}}, None),
        ({"use_dora": True}, "not plain LoRA: it sets use_dora"),
        ({"target_modules": ["lm_head"]}, "adapts lm_head, which is not a linear layer in the body"),
    ],
)
def test_an_adapter_from_elsewhere(tmp_path, small_chat, settings, refusal):
    config = LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    theirs = get_peft_model(AutoModelForCausalLM.from_pretrained(small_chat), config)
    theirs.save_pretrained(tmp_path / "theirs")
    written = recipe(tmp_path, str(tmp_path / "theirs"), training={"maxSteps": 0})
    del written["lora"]
    if refusal:
        with pytest.raises(InvalidInput, match=refusal):
            run_here(tmp_path, written)
    else:
        expected = models.plain_loss(theirs, models.tokenizer_with(), HELD_OUT).item()
        assert run_here(tmp_path, written).metrics["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["lm_head", "embed_tokens", "qproj"])
def test_only_a_linear_layer_of_the_body_can_be_a_target(tmp_path, small_chat, name):
    with pytest.raises(InvalidInput, match=f"has {name}, which is none of the model's linear layers: down_proj, gate_"):
        run_here(tmp_path, recipe(tmp_path, small_chat, lora={"targetModules": ["q_proj", name]}))


def test_it_resumes_bit_for_bit_with_dropout_and_not_from_other_settings(tmp_path, small_chat):
    written = recipe(tmp_path, small_chat, lora={"dropout": 0.1}, training={"saveEverySteps": 2})
    del written["training"]["learningRate"]
    run_here(tmp_path, written, "whole")
    assert history(tmp_path / "whole")[0]["learningRate"] == 2e-4
    run_until_checkpoint(tmp_path, written, 2)
    for other in (
        written | {"lora": {"rank": 8}},
        changed({k: v for k, v in written.items() if k != "lora"}, learningRate=2e-4),
    ):
        with pytest.raises(InvalidInput, match=r"checkpoints of another run \(lora: "):
            run_here(tmp_path, other)
    run_here(tmp_path, changed(written, gradientCheckpointing=True))
    torch.testing.assert_close(adapter_in(tmp_path / "out"), adapter_in(tmp_path / "whole"), rtol=0, atol=0)


def test_an_adapter_that_was_deleted_is_exported_again(tmp_path, small_chat):
    run_here(tmp_path, written := recipe(tmp_path, small_chat))
    before = adapter_in(tmp_path / "out")
    shutil.rmtree(tmp_path / "out/adapter")
    run_here(tmp_path, written)
    torch.testing.assert_close(adapter_in(tmp_path / "out"), before, rtol=0, atol=0)


ENCODER_TASKS = [task for task in TASKS if task != "text-generation"]


@pytest.mark.integration
@pytest.mark.parametrize("method", [{}, {"training": {"precision": "bf16"}}, {"quantization": "nf4"}], ids=str)
@pytest.mark.parametrize("task", ENCODER_TASKS)
def test_every_task_trains_an_adapter_and_its_head(tmp_path, small, task, method, caplog):
    written, output = recipe(tmp_path, small, task, **method), tmp_path / "out"
    run_here(tmp_path, changed(written, gradientCheckpointing=True))
    assert "Rows are packed" in caplog.text
    assert all(weight.any() for weight in load_file(checkpoints(output)[6] / "model.safetensors").values())
    assert not [key for key in adapter_in(output) if "embeddings" in key or "LayerNorm" in key]
    assert loaded_as_the_card_says(output)
    merged, adapted = (
        [one["prediction"] for one in Predictor(output / name).for_file(InputFile(str(tmp_path / "train.jsonl")))]
        for name in ("model", "adapter")
    )
    if "training" not in method:
        assert merged == (pytest.approx(adapted, rel=1e-4) if isinstance(merged[0], float) else adapted)


def test_a_new_pooler_is_trained_and_saved_with_the_head(tmp_path):
    base, output = shrink("deberta-v2", tmp_path / "base"), tmp_path / "out"
    result = run_here(tmp_path, recipe(tmp_path, base, "text-classification"))
    assert "pooler.dense.weight" in load_file(checkpoints(output)[6] / "model.safetensors")
    inputs = AutoTokenizer.from_pretrained(result.model)("the film was dull", return_tensors="pt")
    forms = loaded_as_the_card_says(output), AutoModelForSequenceClassification.from_pretrained(result.model)
    torch.testing.assert_close(*(model(**inputs).logits for model in forms), rtol=1e-4, atol=1e-5)
    again = run_here(
        tmp_path,
        recipe(tmp_path, str(Path(output, "adapter")), "text-classification", training={"maxSteps": 0}),
        "again",
    )
    assert again.metrics == pytest.approx(result.metrics, rel=1e-4)
