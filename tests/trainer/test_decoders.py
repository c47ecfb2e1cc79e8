"""Each family of language models, packed or padded, against plain transformers and peft."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import chat_models as models
from equivalence import assert_equal, batch_of, decoder_results, decoder_rows, plain_decoder_results
from finetune_api.recipe import Lora
from finetune_trainer.models import lora
from finetune_trainer.models.generation import Generator
from finetune_trainer.models.memory import MemoryPlan
from finetune_trainer.models.packing import causal_attention, token_loss
from finetune_trainer.models.packing.decoder import FAMILIES, PackedDecoder, PaddedDecoder
from finetune_trainer.models.packing.model import batch_model
from finetune_trainer.models.placement import PlacedModel
from finetune_trainer.tasks.text_generation.task import TextGeneration
from finetune_trainer.training.micro_batches import MicroBatcher

TASK = TextGeneration(models.tokenizer_with(), 64, [1, 3], [], None, True, None)
EVERY_FAMILY = [*models.PACKED, *models.PADDED]


def test_every_packed_family_is_tested():
    assert set(models.PACKED) == set(FAMILIES)


@pytest.mark.parametrize("shared", [0, 12])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_loss_and_all_gradients_are_those_of_transformers(family, shared, monkeypatch, caplog):
    monkeypatch.setitem(token_loss._LOGITS_AT_ONCE, "cpu", 7 * 401)
    model, rows = models.decoder(family, 0.15), decoder_rows(shared)
    expected = plain_decoder_results(model, rows)
    ours = batch_model(model, TASK)
    assert type(ours) is (PackedDecoder if family in models.PACKED else PaddedDecoder), caplog.text
    assert_equal(decoder_results(model, ours, rows), expected)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_the_loss_and_the_gradients_of_adapters_are_those_of_peft(family, checkpointing):
    model, rows = models.decoder(family, 0.15), decoder_rows(12)
    config = lora.new_config(model, TASK, Lora(rank=4), ())
    theirs = get_peft_model(copy.deepcopy(model), LoraConfig(r=4, lora_alpha=32, target_modules=config.target_modules))
    for parameter in (p for name, p in theirs.named_parameters() if "lora_B" in name):
        torch.nn.init.normal_(parameter, std=0.02)
    lora.inject(model, config)
    model.load_state_dict(theirs.get_base_model().state_dict())
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    expected = plain_decoder_results(theirs.get_base_model(), rows)
    assert all(".lora_" in name for name in expected[1])
    assert_equal(decoder_results(model, batch_model(model, TASK), rows), expected)


def test_the_shared_start_runs_once_and_logits_exist_only_for_a_few_labels(monkeypatch):
    monkeypatch.setitem(token_loss._LOGITS_AT_ONCE, "cpu", 7 * 401)
    model, rows, seen = models.decoder(), decoder_rows(12), {"tokens": [], "logits": []}
    packed = batch_model(model, TASK).train()
    model.model.norm.register_forward_hook(lambda _, __, output: seen["tokens"].append(output.shape[1]))
    model.lm_head.register_forward_hook(lambda _, __, output: seen["logits"].append(len(output)))
    packed(batch := batch_of(rows)).total.backward()
    assert seen["tokens"] == [12 + sum(row.length - 12 - 1 for row in rows)]
    assert (max(seen["logits"]), sum(seen["logits"])) == (7, TASK.loss_count(batch))


def test_a_micro_batch_counts_the_shared_start_once():
    packed, plan = batch_model(models.decoder(), TASK), MemoryPlan(max_tokens=250)
    sizes = [
        list(map(len, MicroBatcher(packed, torch.device("cpu"), None, plan).split(batch_of(decoder_rows(*shape)))))
        for shape in ((100, [10] * 8), (0, [110] * 8))
    ]
    assert sizes == [[8], [2] * 4]


def test_a_window_that_no_longer_reaches_our_attention_is_found_out(monkeypatch, caplog):
    mask = causal_attention.CausalLayout.mask
    monkeypatch.setattr(
        causal_attention.CausalLayout, "mask", lambda self, q, k, _, dtype: mask(self, q, k, None, dtype)
    )
    assert type(batch_model(models.decoder("mistral", 0.15), TASK)) is PaddedDecoder
    assert "gives other results when packed" in caplog.text


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_answers_in_a_batch_are_those_of_each_prompt_alone(family):
    model = models.decoder(family, 0.15).eval()
    model.generation_config.repetition_penalty = 5.0
    TASK.adapted_to(model, has_trained_head=True)
    prompts = [row.input_ids for row in decoder_rows(12, [3, 8, 1, 8])]

    @torch.no_grad()
    def greedy(prompt):
        tokens = list(prompt)
        while len(tokens) < len(prompt) + 6:
            if (token := int(model(torch.tensor([tokens])).logits[0, -1].argmax())) in TASK.end_tokens:
                break
            tokens.append(token)
        return tokens[len(prompt) :]

    expected = list(map(greedy, prompts))
    batch_model(model, TASK)
    generator = Generator(PlacedModel(model, None, MemoryPlan(max_cached_tokens=80)), 6)
    assert generator.answers(prompts) == expected
    assert generator.answers([[], [5] * 256]) == [None, None]
