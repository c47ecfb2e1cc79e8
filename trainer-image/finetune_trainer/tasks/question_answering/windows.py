"""Cuts a long context into overlapping windows, and labels the answer in each."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.tasks.batch import Row
from finetune_trainer.tasks.question_answering.examples import Question
from finetune_trainer.tasks.task import Encoded

NO_ANSWER = 0  # the first token stands for "not in this window"
OUTSIDE = -1  # the offset of a token that is not part of the context
_DEFAULT_STRIDE = 128
_LEAST_ROOM = 8


def fit_stride(wanted: int | None, max_length: int, tokenizer: PreTrainedTokenizerBase) -> int:
    most = _room(tokenizer, max_length, 0) - _LEAST_ROOM
    if wanted is not None and wanted > most:
        raise InvalidInput(
            f"training.docStride is {wanted}, which leaves no room in a maxLength of {max_length}. "
            f"It can be {most} at most."
        )
    return min(_DEFAULT_STRIDE, max_length // 3, most) if wanted is None else wanted


def _room(tokenizer: PreTrainedTokenizerBase, max_length: int, stride: int) -> int:
    """Counts the tokens that the question and the new part of the context share."""
    return max_length - tokenizer.num_special_tokens_to_add(pair=True) - stride


def encode_windows(
    examples: Sequence[Question], first_index: int, tokenizer: PreTrainedTokenizerBase, max_length: int, stride: int
) -> Encoded:
    # A quarter of the room stays for the context, or the windows would hardly move on.
    longest = _room(tokenizer, max_length, stride) * 3 // 4
    asked = [example.question for example in examples]
    spans = tokenizer(asked, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    questions = [text[: at[longest][0]] if at[longest:] else text for text, at in zip(asked, spans, strict=True)]
    tokens = tokenizer(
        questions,
        [example.context for example in examples],
        truncation="only_second",
        max_length=max_length,
        stride=stride,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    types = tokens.get("token_type_ids")
    rows = []
    for i, source in enumerate(tokens["overflow_to_sample_mapping"]):
        offsets = [
            span if part == 1 else (OUTSIDE, OUTSIDE)
            for span, part in zip(tokens["offset_mapping"][i], tokens.sequence_ids(i), strict=True)
        ]
        ids, flat = tokens["input_ids"][i], [edge for span in offsets for edge in span]
        targets = _answer_tokens(examples[source], offsets)
        rows.append(Row(first_index + source, len(ids), ids, types[i] if types else None, targets, flat))
    answered = {row.example - first_index for row in rows if row.targets[0] != NO_ANSWER}
    unreachable = sum(bool(example.answers) and i not in answered for i, example in enumerate(examples))
    shortened = sum(question != whole for question, whole in zip(questions, asked, strict=True))
    return Encoded(rows, {"of the questions are shortened": shortened, "of the answers fit no window": unreachable})


def _answer_tokens(example: Question, offsets: Sequence[tuple[int, int]]) -> list[int]:
    context = [(start, end) for start, end in offsets if start != OUTSIDE]
    if example.answers and context and context[0][0] <= example.start and example.end <= context[-1][1]:
        touched = [i for i, (start, end) in enumerate(offsets) if start < example.end and end > example.start]
        if touched:
            return [touched[0], touched[-1]]
    return [NO_ANSWER, NO_ANSWER]
