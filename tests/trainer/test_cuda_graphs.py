"""All of the graphed encoder that a CPU can run. A replay calls the captured function again. tests/gpu has the rest."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equivalence import (
    CASES,
    assert_as_near_as_padded,
    assert_graphs_follow_rows_and_weights,
    batch_of,
    rows_for,
    small_model,
)
from finetune_trainer.models.packing import attention, cuda_graphs
from finetune_trainer.models.packing.cuda_graphs import fill_up
from finetune_trainer.models.packing.model import PackedModel

HALF = torch.bfloat16


@pytest.fixture
def captures(monkeypatch):
    """The number of shapes that each pool has captured."""
    counts = []

    class Pool:
        def __init__(self, device):
            counts.append(0)

        def capture(self, *works):
            counts[-1] += 1
            return [torch.enable_grad()(torch.autocast("cpu", enabled=False)(work)) for work in works]

        def close(self):
            pass

    def flash_attention(layout, query, key, value, scale, dropout_rate, window_size):
        ends, results = layout.cu_seqlens.tolist(), []
        assert ends[-1] == len(query), "the kernel leaves the output of any other token undefined"
        for start, end in itertools.pairwise(ends):
            assert end - start <= layout.longest
            reach = window_size or end
            is_seen = torch.ones(end - start, end - start, dtype=torch.bool).triu(-reach).tril(reach)
            vectors = (part[start:end].transpose(0, 1) for part in (query, key, value))
            results.append(torch.nn.functional.scaled_dot_product_attention(*vectors, is_seen, scale=scale))
        return torch.cat(results, 1).transpose(0, 1)

    monkeypatch.setattr(cuda_graphs, "GraphPool", Pool)
    monkeypatch.setattr(attention, "flash_attention", flash_attention)
    monkeypatch.setattr("finetune_trainer.models.packing.model.has_flash_kernel", lambda *_: True)
    return counts


@given(st.lists(st.integers(1, 600), min_size=1, max_size=80))
def test_filler_comes_after_the_rows_and_is_little(lengths):
    shape, filled = fill_up(lengths)
    assert filled[: len(lengths)] == lengths
    assert (sum(filled), len(filled)) == (shape.tokens, shape.sequences)
    assert max(filled) <= shape.longest
    assert shape.tokens - sum(lengths) < max(128, sum(lengths) / 16)


@pytest.mark.parametrize(("family", "head"), CASES)
def test_losses_and_gradients_are_as_near_as_those_of_transformers(family, head, captures):
    model = small_model(family, head)
    assert_as_near_as_padded(model, PackedModel(model, HALF), head, rows_for(model, head), HALF)
    assert captures == [1]


@pytest.mark.parametrize("head", ["answers", "classification"])
def test_graphs_are_reused_and_follow_the_rows_and_the_weights(head, captures):
    model = small_model("bert", head)
    assert_graphs_follow_rows_and_weights(model, PackedModel(model, HALF), head, HALF)
    assert captures == [1, 4]


def test_a_backward_pass_whose_activations_were_overwritten_is_refused(captures):
    model = small_model("bert", "answers")
    packed, batch = PackedModel(model, HALF), batch_of(rows_for(model, "answers"))
    with torch.autocast("cpu", HALF):
        first, _ = packed(batch), packed(batch)
    with pytest.raises(RuntimeError, match="overwritten the activations"):
        first.start_logits.sum().backward()
