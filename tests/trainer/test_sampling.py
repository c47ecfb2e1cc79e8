import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from finetune_trainer.data.examples import sample, split

SORTED = np.repeat([0, 1, 2], [900, 98, 2])


@given(st.lists(st.integers(0, 3), min_size=2), st.floats(0.01, 0.99), st.integers(0, 9))
def test_a_split_is_a_partition_in_file_order(classes, fraction, seed):
    train, held_out = (part.tolist() for part in split(np.array(classes), fraction, seed))
    assert sorted(train + held_out) == list(range(len(classes)))
    assert (train, held_out) == (sorted(train), sorted(held_out))
    assert min(len(train), len(held_out)) >= 1


def test_a_sorted_file_splits_with_every_class_in_both_parts():
    train, held_out = split(SORTED, 0.2, 0)
    assert np.bincount(SORTED[held_out]).tolist() == [179, 20, 1]
    assert set(SORTED[train]) == {0, 1, 2}


def test_a_class_of_one_is_trained_on():
    assert all(0 in split(np.array([1] + [0] * 9), 0.5, seed)[0] for seed in range(20))


def test_a_sample_is_seeded_stratified_and_not_the_head():
    chosen = sample(SORTED, 10, 0)
    assert np.bincount(SORTED[chosen]).tolist() == [8, 1, 1]
    assert chosen[:8].tolist() != list(range(8))
    assert chosen.tolist() == sample(SORTED, 10, 0).tolist() != sample(SORTED, 10, 1).tolist()


def test_many_rare_classes_do_not_crowd_out_the_common_one():
    classes = np.repeat(np.arange(101), [9500] + [5] * 100)
    for chosen in (sample(classes, 200, 0), split(classes, 0.02, 0)[1]):
        assert 0.9 < np.mean(classes[chosen] == 0) < 0.99
