"""The packed path against plain transformers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from equivalence import (
    CASES,
    assert_equal,
    batch_of,
    packed_results,
    plain_results,
    relative_errors,
    rows_for,
    same_rows,
    small_model,
)
from finetune_trainer.models.packing import attention, cpu_layers
from finetune_trainer.models.packing.cpu_layers import dropout
from finetune_trainer.models.packing.layout import Layout, group_by_length
from finetune_trainer.models.packing.model import PackedModel, maybe_pack
from finetune_trainer.models.packing.padded import PaddedModel
from finetune_trainer.tasks.batch import Row

# Attention takes another way with dropout than without. At this rate it takes that way, and drops nothing.
NEVER = 1e-30


@pytest.mark.parametrize("rate", [0.0, NEVER])
@pytest.mark.parametrize(("family", "head"), CASES)
def test_losses_and_gradients_are_those_of_transformers(family, head, rate):
    model = small_model(family, head, rate)
    packed, rows = maybe_pack(model), rows_for(model, head)
    assert isinstance(packed, PackedModel)
    packed.expect_tokens_per_step(1 if rate else 1000)
    assert packed.model.get_input_embeddings().sparse == bool(rate)
    assert_equal(packed_results(model, packed.train(), head, rows), plain_results(model.eval(), head, rows))


@pytest.mark.parametrize(("family", "head"), [("bert", "answers"), ("bert", "classification"), CASES[-1]])
def test_in_bf16_they_are_as_near_as_those_of_transformers(family, head):
    model = small_model(family, head, NEVER)
    packed, rows = PackedModel(model), rows_for(model, head)
    exact = plain_results(model.eval(), head, rows)
    ours, theirs = (packed_results(model, form, head, rows, torch.bfloat16) for form in (packed, PaddedModel(model)))
    for our_error, their_error in zip(relative_errors(ours, exact), relative_errors(theirs, exact), strict=True):
        assert 0 < our_error < 2 * their_error


@pytest.mark.parametrize("head", ["answers", "classification"])
@pytest.mark.parametrize("is_onednn", [False, True])
def test_with_either_library_whatever_this_processor_prefers(is_onednn, head, monkeypatch):
    monkeypatch.setattr(cpu_layers, "prefers_onednn", lambda dtype: is_onednn and cpu_layers.has_onednn(dtype))
    model = small_model("bert", head)
    rows = rows_for(model, head, lengths=(5, 40, 5))  # and rows in any order
    assert_equal(packed_results(model, PackedModel(model), head, rows), plain_results(model, head, rows))


@pytest.mark.parametrize(
    ("name", "has_avx512", "is_onednn"),
    [("AMD EPYC", False, False), ("AMD EPYC", True, True), ("Intel Xeon", True, False)],
)
def test_fp32_takes_onednn_only_where_mkl_leaves_the_wide_vectors_unused(name, has_avx512, is_onednn, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_f": has_avx512})
    monkeypatch.setattr(cpu_layers, "has_onednn", lambda _: True)
    assert cpu_layers.prefers_onednn.__wrapped__(torch.float32) == is_onednn


@pytest.mark.parametrize("head", ["answers", "classification"])
def test_the_padded_fallback_gives_the_same(head):
    model = small_model("roberta", head)
    rows = rows_for(model, head)
    assert_equal(packed_results(model, PaddedModel(model), head, rows), plain_results(model, head, rows))


@pytest.mark.parametrize("place", ["attention_probs_dropout_prob", "hidden_dropout_prob"])
@pytest.mark.parametrize("head", ["answers", "classification"])
def test_dropout_disturbs_the_output_as_much_as_that_of_transformers(place, head):
    model = small_model("bert", head, num_hidden_layers=1)
    model.config.update({place: 0.3})
    noisy = type(model)(model.config)
    noisy.load_state_dict(model.state_dict())
    with torch.no_grad():
        ours, theirs = (
            form.train()(same_rows(4000, model.device))[0] for form in (PackedModel(noisy), PaddedModel(noisy))
        )
    assert theirs.std(0).min() > 0.01
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.1, atol=0)
    assert ((ours.mean(0) - theirs.mean(0)).abs() < 0.1 * theirs.std(0)).all()


@pytest.mark.parametrize("count", [500_000, 9_000_001])
def test_masks_are_independent_and_follow_the_seed(count):
    def masks(seed):
        torch.manual_seed(seed)
        return torch.stack([dropout(torch.ones(count), 0.25) for _ in range(2)])

    first, second = drawn = masks(1)
    assert first[:1000].unique().tolist() == pytest.approx([0, 4 / 3])
    assert float(first.mean()) == pytest.approx(1, abs=0.005)
    for other in (second, first.roll(1), first.roll(2**22), masks(2)[0]):
        assert float((first * other).mean()) == pytest.approx(1, abs=0.005)
    assert torch.equal(drawn, masks(1))


@given(st.lists(st.integers(1, 512), min_size=1, max_size=64))
def test_groups_hold_each_row_once_with_little_padding(lengths):
    groups = group_by_length(sorted(lengths, reverse=True), torch.device("cpu"))
    assert [length for group in groups for bin_ in group.bins for length in bin_] == sorted(lengths, reverse=True)
    assert all(group.width >= sum(bin_) for group in groups for bin_ in group.bins)
    assert sum(group.scores for group in groups) <= sum((length + 8) ** 2 + 2048 for length in lengths)


def test_short_rows_share_a_bin():
    (group,) = group_by_length([20, 12, 11, 9, 1], torch.device("cpu"))
    assert group.bins == ((20, 12), (11, 9, 1))
    assert [bin_.unique_consecutive(return_counts=True)[1].tolist() for bin_ in group.owners()] == [
        [20, 12],
        [11, 9, 1, 11],
    ]


def test_the_call_of_the_gpu_kernel_fits_its_signature_and_has_a_gradient():
    """Tensors with no data are as far as it goes without a GPU. tests/gpu has the rest."""
    query = torch.empty(5, 2, 16, dtype=torch.bfloat16, device="meta", requires_grad=True)
    layout = Layout(batch_of([Row(0, length, [1] * length, None, []) for length in (3, 2)]), heads=2)
    assert layout.cu_seqlens.tolist() == [0, 3, 5]
    attention.flash_attention(layout, query, query, query, 0.25, 0.1, 4).sum().backward()
    assert query.grad.shape == query.shape


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deberta-v2", {"pooler_hidden_size": 32}, "the architecture deberta-v2 is not one of albert, bert,"),
        ("bert", {"is_decoder": True}, "the model's config sets is_decoder"),
    ],
)
def test_other_models_are_padded_and_the_log_says_why(family, changes, reason, caplog):
    model = small_model(family, "classification", **changes)
    assert isinstance(maybe_pack(model), PaddedModel)
    assert f"Rows are padded, which is slower than packing them, because {reason}" in caplog.text


def test_packing_can_be_turned_off(monkeypatch, caplog):
    monkeypatch.setenv("FINETUNE_PACKING", "off")
    model = small_model("bert", "answers")
    assert isinstance(maybe_pack(model), PaddedModel)
    assert "because FINETUNE_PACKING is off" in caplog.text


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda x: x.cumsum(1), "gives other results when packed"), (lambda x: x.view(2, 7, -1), "fails when packed")],
)
def test_a_model_whose_tokens_meet_outside_attention_is_found_out(change, reason, caplog):
    model = small_model("bert", "answers")
    model.bert.embeddings.register_forward_hook(lambda _, __, output: change(output))
    assert isinstance(maybe_pack(model), PaddedModel)
    assert reason in caplog.text


def test_a_window_that_no_longer_reaches_our_attention_is_found_out(monkeypatch, caplog):
    def attend_to_all(*vectors, **options):
        return attention.attend(*vectors, **options | {"window_size": None})

    monkeypatch.setattr("finetune_trainer.models.packing.model.attend", attend_to_all)
    model = small_model("modernbert", "classification", local_attention=32)
    assert isinstance(maybe_pack(model), PaddedModel)
    assert "gives other results when packed" in caplog.text
