"""What the memory of the devices decides: sharding, gradient checkpointing, and the refusal of a model."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import chat_models as models
from finetune_trainer.checkpoints.manager import has_room_for_copy
from finetune_trainer.models.memory import Hardware, Method, ModelSize, plan_memory
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.runtime.memory import host_memory
from finetune_trainer.tasks.text_generation.task import TextGeneration
from jobs import chats
from training import recipe_for, run_here

GIB = 2**30
FULL, LORA = Method(is_trained=True, sharding="auto"), Method(is_trained=True, has_lora=True, sharding="auto")


@pytest.fixture(scope="module")
def llama_7b():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama"))
    return ModelSize.of(model, TextGeneration(None, 0, [], [], None, True, None), None)


def gpus(count, gib):
    return Hardware("cuda", gib * GIB, count, torch.bfloat16)


@pytest.mark.parametrize(
    ("method", "hardware", "longest", "expected"),
    [
        (FULL, gpus(8, 80), 2048, (True, False)),
        (FULL, gpus(2, 80), 4096, (True, True)),
        (LORA, gpus(8, 80), 2048, (False, False)),
        (LORA, gpus(1, 24), 2048, (False, True)),
        (LORA, gpus(4, 12), 2048, (True, True)),
        (replace(LORA, sharding="full", checkpointing=True), gpus(2, 80), 16, (True, True)),
        (replace(LORA, sharding="full", checkpointing=False), gpus(1, 24), 2048, (False, False)),
        (replace(LORA, is_quantized=True), gpus(2, 8), 512, (False, True)),
        (replace(FULL, is_trained=False), gpus(1, 16), 2048, (False, False)),
    ],
)
def test_sharding_and_checkpointing_are_on_when_memory_needs_them(llama_7b, method, hardware, longest, expected):
    plan = plan_memory(llama_7b, method, hardware, longest, "m")
    assert (plan.is_sharded, plan.uses_checkpointing) == expected


@pytest.mark.parametrize(
    ("method", "hardware", "message"),
    [
        (
            FULL,
            gpus(1, 24),
            r"need 100.4 GiB for each GPU, which has 24.0 GiB. It would fit with 8 such GPUs, or with lora: \{\}\.",
        ),
        (FULL, gpus(1, 8), r"or with quantization: nf4 and lora: \{\}\."),
        (replace(FULL, sharding="none"), gpus(8, 80), "2 such GPUs and training.sharding: auto"),
        (LORA, gpus(1, 1), r"1.0 GiB. Or choose a smaller model"),
    ],
)
def test_a_model_that_is_too_large_is_refused_with_what_would_fit(llama_7b, method, hardware, message):
    with pytest.raises(InvalidInput, match=f"m has 6.74 billion parameters.*{message}"):
        plan_memory(llama_7b, method, hardware, 512, "m")


def test_that_needs_none_of_its_weights(tmp_path):
    AutoConfig.for_model("llama", hidden_size=2**15, intermediate_size=2**17).save_pretrained(tmp_path / "huge")
    models.tokenizer_with().save_pretrained(tmp_path / "huge")
    with pytest.raises(InvalidInput, match=r"billion parameters.*for each process"):
        run_here(tmp_path, recipe_for(tmp_path, str(tmp_path / "huge"), chats(4), "text-generation"))


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "3000\n", "memory.stat": "anon 1000\nfile 1900\nanon_thp 0\n"},
        {"memory/memory.limit_in_bytes": "3000\n", "memory/memory.stat": "cache 1900\ntotal_rss 1000\n"},
    ],
)
def test_a_container_has_the_memory_of_its_limit(tmp_path, files):
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory(tmp_path)[0] > GIB
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == (3000, 2000)
    assert [has_room_for_copy(size, *host_memory(tmp_path)) for size in (500, 1000)] == [True, False]
