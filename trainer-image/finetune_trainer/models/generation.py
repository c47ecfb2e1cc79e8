"""Greedy generation in batches, with the tokens that all prompts start with computed once."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from finetune_trainer.models.packing.causal_attention import shared_length
from finetune_trainer.models.packing.decoder import FAMILIES, rope_switch
from finetune_trainer.models.placement import PlacedModel
from finetune_trainer.runtime.devices import autocast
from finetune_trainer.runtime.heartbeat import heartbeat

Tokens = list[int]
_MOST_ROWS = 128


@dataclass
class _Watcher(StoppingCriteria):
    on_tokens: Callable[[torch.Tensor], object]

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        heartbeat.beat()
        return input_ids.new_full((len(input_ids),), bool(self.on_tokens(input_ids)), dtype=torch.bool)


@dataclass(frozen=True)
class Generator:
    """Uses the model's `generation_config`, which its task has set."""

    placed: PlacedModel
    max_new_tokens: int

    @property
    def positions(self) -> int:
        """A prompt and its answer together can have this many tokens."""
        return getattr(self.placed.model.config.get_text_config(), "max_position_embeddings", None) or 2**31

    def answers(self, prompts: Sequence[Tokens], wants_stop: Callable[[], bool] = lambda: False) -> list[Tokens | None]:
        """None for a prompt that is empty or leaves no room. After a stop, the answers are cut short or None."""
        found: list[Tokens | None] = [None] * len(prompts)
        usable = [row for row, prompt in enumerate(prompts) if 0 < len(prompt) < self.positions]
        order, start = sorted(usable, key=lambda row: -len(prompts[row])), None
        shared = self._shared_length([prompts[row] for row in order])
        for rows in itertools.takewhile(lambda _: not wants_stop(), self._batches(order, prompts)):
            start = start or self._cache_of(prompts[rows[0]][:shared])
            answers = self._generate([prompts[row] for row in rows], shared, start, lambda _: wants_stop())
            for row, answer in zip(rows, answers, strict=True):
                found[row] = answer
        return found

    def stream(self, prompt: Tokens, on_answer: Callable[[Tokens], None]) -> None:
        """Calls `on_answer` with all of the answer so far, after each token."""
        self._generate([prompt], 0, None, lambda tokens: on_answer(self._until_end(tokens[0, len(prompt) :].tolist())))

    def _shared_length(self, prompts: Sequence[Tokens]) -> int:
        """The padding goes after the shared start, where a sliding window would count it."""
        model = self.placed.model
        window_size = min(
            getattr(model.config, "sliding_window", None) or self.positions, rope_switch(model) or self.positions
        )
        if (
            not prompts
            or model.config.model_type not in FAMILIES
            or len(prompts[0]) + self.max_new_tokens > window_size
        ):
            return 0
        return shared_length(list(map(np.array, prompts)))

    def _batches(self, order: Sequence[int], prompts: Sequence[Tokens]) -> Iterator[Sequence[int]]:
        """A row is alone where others would change its answer or its room."""
        model, done = self.placed.model, 0
        while done < len(order):
            total = len(prompts[order[done]]) + self.max_new_tokens
            is_alone = total > min(rope_switch(model) or total, self.positions) or not self._takes_left_padding
            size = 1 if is_alone else max(1, min(_MOST_ROWS, self.placed.plan.max_cached_tokens // total))
            yield order[done : done + size]
            done += size

    @property
    def _takes_left_padding(self) -> bool:
        """A recurrent state would take the padding in."""
        return not getattr(self.placed.model, "_is_stateful", False)

    @torch.no_grad()
    def _cache_of(self, start: Tokens) -> Any:
        model = self.placed.model.eval()
        if not start:
            return None
        with autocast(model.device, self.placed.plan.frozen_dtype):
            return model(torch.tensor([start], device=model.device), use_cache=True, logits_to_keep=1).cache

    @torch.no_grad()
    def _generate(
        self, prompts: Sequence[Tokens], shared: int, start: Any, on_tokens: Callable[[torch.Tensor], object]
    ) -> list[Tokens]:
        model: Any = self.placed.model.eval()
        longest, options = len(prompts[0]), {}
        gaps = [longest - len(prompt) for prompt in prompts]
        tokens = [prompt[:shared] + [0] * gap + prompt[shared:] for prompt, gap in zip(prompts, gaps, strict=True)]
        mask = [[1] * shared + [0] * gap + [1] * (longest - shared - gap) for gap in gaps]
        if start:
            options["cache"] = copy.deepcopy(start)
            options["cache"].batch_repeat_interleave(len(prompts))
        with autocast(model.device, self.placed.plan.frozen_dtype):
            generated = model.generate(
                torch.tensor(tokens, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                max_new_tokens=min(self.max_new_tokens, self.positions - longest),
                stopping_criteria=StoppingCriteriaList([_Watcher(on_tokens)]),
                use_cache=True,
                synced_gpus=False,  # the ranks of a sharded model are in lockstep already
                **options,
            )
        return list(map(self._until_end, generated[:, longest:].tolist()))

    def _until_end(self, tokens: Tokens) -> Tokens:
        ends: Any = self.placed.model.generation_config.eos_token_id
        return list(itertools.takewhile(lambda token: token not in ends, tokens))
