import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune_api.recipe import Training
from finetune_trainer.models.packing.padded import BatchModel
from finetune_trainer.tasks.batch import Batch, Row
from finetune_trainer.training.micro_batches import MicroBatcher
from finetune_trainer.training.optimizer import learning_rate
from finetune_trainer.training.sampler import BatchSampler, partition_by_tokens

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, 30), ({"epochs": 1.1}, 11), ({"epochs": 0}, 0), ({"max_steps": 7}, 7), ({"max_steps": 0}, 0)],
)
def test_total_steps(settings, steps):
    assert BatchSampler.for_settings(300, Training(**settings)).total_steps == steps


def test_each_epoch_has_every_row_once_in_a_new_order():
    schedule = BatchSampler(row_count=10, batch_size=4, seed=1, total_steps=6)
    first, second = (np.concatenate([schedule.rows_of(s) for s in steps]).tolist() for steps in ((0, 1, 2), (3, 4, 5)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@given(st.lists(st.integers(1, 512), min_size=1), st.integers(1, 5))
def test_ranks_get_each_row_once_and_about_the_same_tokens(lengths, ranks):
    shares = partition_by_tokens(np.arange(len(lengths)), np.array(lengths), ranks)
    assert sorted(row for share in shares for row in share) == list(range(len(lengths)))
    loads = [sum(lengths[row] for row in share) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)


@pytest.mark.parametrize(
    ("lengths", "most_rows", "are_packed", "sizes"),
    [
        ([512, *[100] * 20], None, False, [4, 17]),
        ([512, *[100] * 20], None, True, [16, 5]),
        ([512, *[5] * 20], None, True, [16, 5]),
        ([9000, 3000, 5], None, True, [1, 1, 1]),
        ([512] * 7, 5, True, [5, 2]),
    ],
)
def test_a_micro_batch_is_bounded_by_the_tokens_that_it_holds(lengths, most_rows, are_packed, sizes):
    rows = [Row(0, length, [], None, []) for length in lengths]
    model = BatchModel()
    model.is_packed = are_packed
    assert list(map(len, MicroBatcher(model, CPU, most_rows).split(Batch.of(rows, pa.int32(), CPU)))) == sizes


@pytest.mark.parametrize("most_rows", [None, 7])
def test_micro_batches_shrink_until_each_has_one_row(most_rows):
    batch = Batch.of([Row(0, length, [], None, []) for length in [300, *[40] * 6]], pa.int32(), CPU)
    batcher, largest = MicroBatcher(BatchModel(), CPU, most_rows), []
    while batcher.shrink(parts := list(batcher.split(batch))):
        assert sum(map(len, parts)) == len(batch)
        largest.append(max(map(len, parts)))
    assert largest == ([7, 3] if most_rows else [6, 6, 3])
    assert list(map(len, parts)) == [1] * 7


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464]), ("constant", [1, 1, 1, 1])],
)
def test_learning_rates(schedule, after_warmup):
    settings = Training(learning_rate=1, warmup_ratio=0.3, schedule=schedule)
    assert [learning_rate(step, 6, settings) for step in range(6)] == pytest.approx([0.5, 1, *after_warmup], abs=1e-4)


def test_a_batch_is_flat_and_its_targets_may_be_ragged_floats():
    rows = [Row(0, 3, [5, 6, 7], None, [0.5, 1.5]), Row(1, 1, [8], None, []), Row(2, 2, [9, 4], None, [2.5])]
    batch = Batch.of(rows, pa.float32(), CPU)[[2, 1, 0]][1:]
    assert (batch.lengths, batch.flat("targets").tolist()) == ([1, 3], [0.5, 1.5])
    assert {name: values.tolist() for name, values in batch.inputs().items()} == {"input_ids": [8, 5, 6, 7]}
    assert {name: values.tolist() for name, values in batch.padded_inputs(pad_id=1).items()} == {
        "input_ids": [[8, 1, 1], [5, 6, 7]],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
    }
