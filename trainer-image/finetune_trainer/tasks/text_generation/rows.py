"""Tokenises prompts, answers and plain texts into rows whose targets are the spans of tokens to train."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from transformers import PreTrainedTokenizerBase

from finetune_trainer.tasks.batch import Row
from finetune_trainer.tasks.text_generation.template import Turn
from finetune_trainer.tasks.tokenising import clipped

_SHOWN_CHARACTERS, _SHOWN_SPANS = 200, 4


@dataclass(frozen=True)
class TokenisedTurn:
    tokens: list[int]
    answer_start: int
    is_last: bool


@dataclass(frozen=True)
class RowBuilder:
    tokenizer: PreTrainedTokenizerBase
    max_length: int
    adds_start: bool
    """Whether a prompt gets the start token that the tokenizer would add, since no template writes one."""

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Adds no special token, since a template writes its own."""
        found: list[list[int]] = self.tokenizer(list(texts), add_special_tokens=False)["input_ids"] if texts else []
        return found

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        return list(map(self._with_start, self.tokens(texts))) if self.adds_start else self.tokens(texts)

    def _with_start(self, tokens: list[int]) -> list[int]:
        """As a token and not as text, after which SentencePiece would split the first word otherwise."""
        return tokens if not tokens or tokens[:1] == self._start else self._start + tokens

    @cached_property
    def _start(self) -> list[int]:
        return [token for token in self.tokenizer("a")["input_ids"][:1] if token == self.tokenizer.bos_token_id]

    def fitting(self, turns: Iterable[Turn]) -> Iterator[Turn]:
        """Stops at the first turn that is far too long, and cuts its texts."""
        for turn in turns:
            texts = (text[: len(clipped(text, self.tokenizer, self.max_length))] for text in (turn.prompt, turn.answer))
            yield (short := replace(turn, prompt=next(texts), answer=next(texts)))
            if short != turn:
                return

    def tokenise(self, conversations: Sequence[Sequence[Turn]]) -> list[list[TokenisedTurn]]:
        """A prompt keeps the tokens that it has at inference, even where the answer's first would merge with them."""
        turns = [turn for own in conversations for turn in own]
        prompts, wholes = self.prompts([x.prompt for x in turns]), self.prompts([x.prompt + x.answer for x in turns])

        def joined(turn: Turn, prompt: list[int], whole: list[int]) -> TokenisedTurn:
            tokens = whole if whole[: len(prompt)] == prompt else self._continued(prompt, turn.answer, whole)
            return TokenisedTurn(tokens, len(prompt), turn.is_last)

        found = map(joined, turns, prompts, wholes)
        return [[next(found) for _ in own] for own in conversations]

    def _continued(self, prompt: list[int], answer: str, whole: list[int]) -> list[int]:
        """SentencePiece puts a space before a text of its own, so the answer may have to follow something."""
        leads = ["", "\n", self.tokenizer.eos_token]
        pairs = zip(self.tokens(leads), self.tokens([lead + answer for lead in leads]), strict=True)
        tries = [prompt + own[len(lead) :] for lead, own in pairs if own[: len(lead)] == lead]
        return next((own for own in tries if self.tokenizer.decode(own) == self.tokenizer.decode(whole)), tries[0])

    def of_turns(self, example: int, turns: Sequence[TokenisedTurn]) -> list[Row]:
        """Turns share a row where the later one begins with the earlier. A row that is cut gets no end token.

        `offsets` marks the row and the place where the conversation's last answer starts.
        """
        rows: list[Row] = []
        for turn in (turn for turn in reversed(turns) if 0 < turn.answer_start < self.max_length):
            tokens = turn.tokens[: self.max_length]
            if rows and rows[-1].input_ids[: len(tokens)] == tokens and len(tokens) <= rows[-1].targets[0]:
                rows[-1].targets[:0] = turn.answer_start, len(tokens)
            else:
                offsets = [turn.answer_start] if turn.is_last else []
                rows.append(Row(example, len(tokens), tokens, None, [turn.answer_start, len(tokens)], offsets))
        return rows[::-1]

    def of_texts(self, texts: dict[int, str]) -> list[Row]:
        """A long text becomes several rows, which overlap by one token, so that each token is trained once."""
        start, end, rows = self._start, self.tokenizer.eos_token_id, []
        for example, own in zip(texts, self.tokens(list(texts.values())), strict=True):
            own = self._with_start(own) + ([end] if own[-1:] != [end] else [])
            size = self.max_length - len(start) - 1
            for first in range(1, len(own), size):
                opening = start if first > 1 else []
                tokens = opening + own[first - 1 : first + size]
                rows.append(Row(example, len(tokens), tokens, None, [len(opening) + 1, len(tokens)]))
        return rows

    def marked(self, row: Row) -> str:
        """The row's text, with the trained tokens in double brackets and the middle of long parts left out."""
        edges = [0, *row.targets[: 2 * _SHOWN_SPANS]]
        parts = []
        for number, (start, end) in enumerate(itertools.pairwise(edges)):
            text = str(self.tokenizer.decode(row.input_ids[start:end], clean_up_tokenization_spaces=False))
            if len(text) > 3 * _SHOWN_CHARACTERS:
                text = f"{text[:_SHOWN_CHARACTERS]} ... {text[-_SHOWN_CHARACTERS:]}"
            parts.append(f"\u27e6{text}\u27e7" if number % 2 else text)
        return "".join(parts) + (" ..." if edges[-1] < row.length else "")
