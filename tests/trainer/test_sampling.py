import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune_trainer.data.splits import hash_texts, sample, split
from finetune_trainer.runtime.errors import InvalidInput
from jobs import distinct_reviews, questions, reviews, write_lines
from training import examples_of

SORTED = np.repeat([0, 1, 2], [900, 98, 2])


def split_texts(texts, classes, fraction, seed=0):
    return split(hash_texts(([str(text)] for text in texts), seed), np.array(classes), fraction)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1), st.floats(0.01, 0.99), st.integers(0, 9))
def test_a_split_is_a_partition_that_keeps_equal_texts_together_and_trains_on_every_class(rows, fraction, seed):
    texts, classes = np.array(rows).T
    train, held_out = split_texts(texts, classes, fraction, seed)
    assert sorted([*train, *held_out]) == list(range(len(rows)))
    assert (list(train), list(held_out)) == (sorted(train), sorted(held_out))
    assert (set(texts[train]) & set(texts[held_out]), set(classes[train])) == (set(), set(classes))


def test_a_sorted_file_splits_with_every_class_in_both_parts():
    train, held_out = split_texts(range(1000), SORTED, 0.2)
    assert np.bincount(SORTED[held_out]).tolist() == pytest.approx([180, 20, 1], abs=25)
    assert set(SORTED[train]) == set(SORTED[held_out]) == {0, 1, 2}


def test_many_small_classes_are_all_evaluated():
    classes = np.repeat(np.arange(77), 5)
    assert len(set(classes[split_texts(range(len(classes)), classes, 0.2)[1]])) == 77


def test_the_hashes_never_change():
    assert hash_texts([["a text ", None], ["a text", "more"]], 42).tolist() == [
        4756423739750420723,
        1325915830477903167,
    ]


def test_appending_or_shuffling_rows_moves_none_and_the_seed_does(tmp_path):
    def held_out(rows, **training):
        examples = examples_of(write_lines(tmp_path / "rows.jsonl", rows), training=training, evalFraction=0.2)
        return set(examples.eval.values("text"))

    rows = distinct_reviews(600)
    before = held_out(rows[:300])
    assert held_out(rows[::-1]) & {row["text"] for row in rows[:300]} == before != held_out(rows[:300], seed=1)


def test_questions_about_one_context_stay_together(tmp_path):
    rows = [row | {"question": f"Where, {number}?"} for row in questions(40) for number in range(3)]
    examples = examples_of(write_lines(tmp_path / "rows.jsonl", rows), "question-answering", evalFraction=0.3)
    assert len(examples.eval) > 0
    assert set(examples.train.values("context")).isdisjoint(examples.eval.values("context"))


def test_rows_that_are_evaluated_are_left_out_of_training_and_counted(tmp_path, caplog):
    rows = distinct_reviews(30)
    write_lines(tmp_path / "a.jsonl", rows[:22])
    held_out = write_lines(tmp_path / "b.jsonl", [row | {"text": row["text"] + " "} for row in rows[20:]])
    examples = examples_of(tmp_path / "*.jsonl", eval=str(held_out), maxEvalExamples=2)
    assert list(examples.train.values("text")) == [row["text"] for row in rows[:20]]
    assert "left out 12 rows that the evaluation data has too" in caplog.text


def test_an_overlap_that_loses_a_class_or_every_row_is_refused_unless_one_file_is_named_as_both(tmp_path):
    file = write_lines(tmp_path / "data/rows.jsonl", reviews(10))
    with pytest.raises(InvalidInput, match="leaves no row to train on"):
        examples_of(file.parent, eval=str(file.parent))
    with pytest.raises(InvalidInput, match="leaves no row of the class 1 to train on"):
        examples_of(file, eval=str(write_lines(tmp_path / "eval.jsonl", reviews(10)[1::2])))
    assert len(examples_of(file, eval=f"{tmp_path}/data/../data/rows.jsonl").train) == 10


def test_a_sample_is_seeded_stratified_and_not_the_head():
    chosen = sample(SORTED, 10, 0)
    assert np.bincount(SORTED[chosen]).tolist() == [8, 1, 1]
    assert chosen[:8].tolist() != list(range(8))
    assert chosen.tolist() == sample(SORTED, 10, 0).tolist() != sample(SORTED, 10, 1).tolist()


def test_many_rare_classes_do_not_crowd_out_the_common_one():
    classes = np.repeat(np.arange(101), [9500] + [5] * 100)
    for chosen in (sample(classes, 200, 0), split_texts(range(len(classes)), classes, 0.02)[1]):
        assert 0.9 < np.mean(classes[chosen] == 0) < 0.99


def test_line_ends_do_not_hide_an_overlap(tmp_path):
    (tmp_path / "train.csv").write_bytes(b'text,label\r\n"a\r\nb",0\r\nc,0\r\n')
    held_out = write_lines(tmp_path / "eval.jsonl", [{"text": "a\r\nb", "label": 0}])
    assert list(examples_of(tmp_path / "train.csv", eval=str(held_out)).train.values("text")) == ["c"]
