"""The packed path, with its flash attention and CUDA graphs, against plain transformers."""

import pytest
import torch

import chat_models
from equivalence import (
    CASES,
    assert_as_near_as_padded,
    assert_decoder_is_as_near_as_padded,
    assert_equal,
    assert_graphs_follow_rows_and_weights,
    packed_results,
    plain_results,
    rows_for,
    same_rows,
    small_model,
)
from finetune_trainer.models.packing.model import PackedModel, maybe_pack
from finetune_trainer.models.packing.padded import PaddedModel
from finetune_trainer.training.precision import DTYPES


@pytest.mark.parametrize(("family", "head"), CASES)
def test_losses_and_gradients_are_those_of_transformers(family, head):
    model = small_model(family, head).cuda()
    packed, rows = maybe_pack(model), rows_for(model, head)
    assert isinstance(packed, PackedModel)
    assert_equal(packed_results(model, packed.train(), head, rows), plain_results(model, head, rows))


@pytest.mark.parametrize(("family", "head"), CASES)
def test_in_half_precision_they_are_as_near_as_those_of_transformers(family, head, half, caplog):
    model = small_model(family, head).cuda()
    packed = maybe_pack(model, dtype=DTYPES[half])
    assert isinstance(packed, PackedModel), caplog.text
    assert_as_near_as_padded(model, packed.train(), head, rows_for(model, head), DTYPES[half])


@pytest.mark.parametrize("family", chat_models.PACKED)
def test_a_decoder_with_a_shared_start_is_as_near_as_transformers(family, half):
    model = chat_models.decoder(family, 0.1, hidden_size=64, **chat_models.WIDER.get(family, {}))
    assert_decoder_is_as_near_as_padded(model.cuda(), DTYPES[half])


@pytest.mark.parametrize("head", ["answers", "classification"])
def test_a_head_size_without_a_flash_kernel(head, half):
    model = small_model("bert", head, hidden_size=40).cuda()
    assert_as_near_as_padded(model, PackedModel(model, DTYPES[half]), head, rows_for(model, head), DTYPES[half])


@pytest.mark.parametrize("head", ["answers", "classification"])
def test_graphs_follow_the_rows_and_the_weights(head, half):
    model = small_model("bert", head).cuda()
    assert_graphs_follow_rows_and_weights(model, PackedModel(model, DTYPES[half]), head, DTYPES[half])


@pytest.mark.parametrize("place", ["attention_probs_dropout_prob", "hidden_dropout_prob"])
def test_dropout_is_as_strong_as_that_of_transformers_and_follows_the_seed(place, half):
    model = small_model("bert", "answers", num_hidden_layers=1)
    model.config.update({place: 0.3})
    noisy = type(model)(model.config).cuda()
    noisy.load_state_dict(model.state_dict())
    noisy.bert.embeddings.dropout.p = 0  # it is outside the graph
    packed = PackedModel(noisy, DTYPES[half])

    def logits(form, seed=None):
        if seed:
            torch.cuda.manual_seed(seed)
        with torch.autocast("cuda", DTYPES[half]):
            return form.train()(same_rows(4000, "cuda"))[0].detach().float()

    captured, following, replayed = logits(packed, 1), logits(packed), logits(packed, 1)
    assert torch.equal(captured, replayed)
    assert not torch.equal(captured, following)
    assert not torch.equal(captured, logits(packed, 2))
    torch.testing.assert_close(captured.std(0), logits(PaddedModel(noisy)).std(0), rtol=0.15, atol=0)
