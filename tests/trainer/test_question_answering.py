from unittest.mock import ANY

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.question_answering.examples import Question
from finetune_trainer.tasks.question_answering.spans import (
    SHORTENED,
    Span,
    best_span,
    choose,
    squad_metrics,
)
from finetune_trainer.tasks.question_answering.task import QuestionAnswering
from finetune_trainer.tasks.tokenising import fit_stride

WORDS = ["naïve", "cat", "unbelievably", "42", "Zürich", "🙂", "a"]


@pytest.fixture(
    scope="module",
    params=["wordpiece", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base"],
)
def task(request, tiny):
    name = tiny if request.param == "wordpiece" else request.param
    return QuestionAnswering(AutoTokenizer.from_pretrained(name), max_length=48, stride=24, may_abstain=False)


def peak(length, position):
    return torch.nn.functional.one_hot(torch.tensor(position), length).float()


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=60), st.sampled_from([" ", "   "]), st.data())
def test_exactly_the_windows_that_hold_the_answer_are_labelled_with_it(task, words, gap, data):
    first = data.draw(st.integers(0, len(words) - 1))
    answer = gap.join(words[first : first + data.draw(st.integers(1, 2))])
    start = len("".join(word + gap for word in words[:first]))
    example = Question("0", "Which?", gap.join(words), [answer], start, start + len(answer))

    rows = task.encode([example], 0).rows
    assert any(row.targets != [0, 0] for row in rows)
    for row in rows:
        edges = [edge for edge in row.offsets if edge >= 0]
        holds_answer = min(edges) <= example.start and example.end <= max(edges)
        assert (row.targets != [0, 0], row.length <= 48) == (holds_answer, True)
        if holds_answer:
            span = best_span(*(peak(row.length, target) for target in row.targets), row.offsets, 30)
            assert task.decode(example, [span]) == {
                "prediction": answer,
                "start": start,
                "end": example.end,
                "score": ANY,
            }


def test_a_long_question_is_shortened_and_reported(task):
    encoded = task.encode([Question("0", "why " * 200, "Rome " * 50, ["Rome"], 0, 4)], 7)
    assert encoded.truncations[SHORTENED] == 1
    assert {row.example for row in encoded.rows} == {7}
    assert max(row.length for row in encoded.rows) == 48


def test_an_empty_context_gives_no_answer(task):
    example = Question("0", "Who?", "", [], 0, 0)
    (row,) = task.encode([example], 0).rows
    span = best_span(torch.zeros(row.length), torch.zeros(row.length), row.offsets, 30)
    assert task.decode(example, [span]) == {"prediction": "", "score": ANY}


def test_the_stride_adapts_or_is_refused(task):
    assert [fit_stride(None, length, task.tokenizer) for length in (512, 384, 96)] == [128, 128, 32]
    with pytest.raises(InvalidInput, match=r"docStride is 60, .* maxLength of 64"):
        fit_stride(60, 64, task.tokenizer)


@given(st.integers(0, 1000))
def test_the_best_span_is_the_best_of_those_in_the_context(seed):
    starts, ends = torch.randn(2, 60, generator=torch.Generator().manual_seed(seed))
    starts[:5] += 100  # the question
    offsets = [-1, -1] * 5 + [edge for token in range(5, 50) for edge in (token, token + 1)] + [-1, -1]
    allowed = [(a, b) for a in range(5, 50) for b in range(a, min(50, a + 7))]
    first, last = max(allowed, key=lambda span: starts[span[0]] + ends[span[1]])
    found = best_span(starts, ends, offsets, 7)
    assert (found.start, found.end) == (first, last + 1)


def test_abstaining():
    weak, empty_window = Span(0, 1, score=1, no_answer_score=2), Span(2, 3, score=0, no_answer_score=9)
    sure = Span(4, 5, score=5, no_answer_score=0)
    assert choose([weak, empty_window], may_abstain=True) is None
    assert choose([weak, empty_window], may_abstain=False) == weak
    assert choose([sure, empty_window], may_abstain=True) == sure


@pytest.mark.parametrize(
    ("answers", "prediction", "expected"),
    [
        (["The Eiffel Tower"], "eiffel  tower!", (100, 100, 100)),
        (["Paris", "in old Paris"], "old Paris town", (0, 200 / 3, 900 / 11)),
        (["Paris"], "", (0, 0, 0)),
        ([], "", (100, 100, 100)),
        ([], "Paris", (0, 0, 0)),
        (["京都府。"], "京都", (0, 0, 80)),
    ],
)
def test_squad_metrics(answers, prediction, expected):
    named = dict(zip(("exact_match", "f1", "character_f1"), expected, strict=True))
    assert squad_metrics([answers], [prediction]) == pytest.approx(named)
