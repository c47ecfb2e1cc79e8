"""The text-generation task."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_api.recipe import Generation
from finetune_trainer.data.arrow_dataset import ArrowDataset
from finetune_trainer.data.columns import Column
from finetune_trainer.data.reader import BadValue, is_filled
from finetune_trainer.data.truncation import Truncation
from finetune_trainer.data.validation import Facts
from finetune_trainer.runtime.errors import InvalidInput
from finetune_trainer.storage.manifest import json_digest
from finetune_trainer.tasks import analysis
from finetune_trainer.tasks.batch import Row
from finetune_trainer.tasks.generative import GenerativeTask, RowScore
from finetune_trainer.tasks.task import Encoded, has_head
from finetune_trainer.tasks.text_generation import metrics
from finetune_trainer.tasks.text_generation.examples import READER, Conversation, conversation_of, turns_in
from finetune_trainer.tasks.text_generation.messages import ASSISTANT, SYSTEM, USER, tools_of
from finetune_trainer.tasks.text_generation.rows import RowBuilder
from finetune_trainer.tasks.text_generation.template import ChatTemplate, Messages, Tools, Turn

_RAISE = "Raise training.maxLength, or shorten them."
CUT = Truncation("of the rows are cut", "TextsCut", 0.05, _RAISE)
NOTHING_LEFT = Truncation("of the rows have nothing left to train after the prompt", "TextsCut", 0.1, _RAISE, True)
HAS_END_TOKEN = Truncation(
    "of the rows are left out for spelling the token that ends a turn",
    "RowsLeftOut",
    0.1,
    "Give the messages without the template's markup, which the job adds.",
    is_left_out=True,
    is_by_length=False,
)
TEXT_DROPPED = Truncation(
    "of the rows have text beside a tool call that the chat template leaves out",
    "TextDropped",
    0,
    "To have it trained, give another template in recipe.chatTemplate.",
    is_by_length=False,
)
_INPUT_ROLES = ("messages", "prompt", "text", "input", "system", "tools")
_OF_ANSWERS = ("exact_match", "rouge_l")
_LARGEST_EXPONENT = 80


@dataclass(frozen=True)
class TextGeneration(GenerativeTask[Conversation]):
    is_chat: bool
    """Whether a prompt goes through the chat template. A model that learnt plain text continues it as it is."""
    system_prompt: str | None
    roles: tuple[str, ...] = _INPUT_ROLES

    name = "text-generation"
    default_max_length = 2048
    reader = READER
    card = {"library_name": "transformers", "pipeline_tag": "text-generation"}  # noqa: RUF012

    @classmethod
    def for_data(cls, facts: Facts, tokenizer: PreTrainedTokenizerBase, max_length: int) -> Self:
        recipe, model = facts.recipe, facts.model
        assert model
        if tokenizer.eos_token_id is None:
            raise InvalidInput(f"The tokenizer of {model.name} has no end token, so the model could never stop.")
        is_chat = model.has_chat_template and "text" not in facts.first.columns
        known: list[int] = model.settings["endTokens"] or [tokenizer.eos_token_id]
        ends, untrained = [tokenizer.eos_token_id, *known], []
        if is_chat:
            template = ChatTemplate(tokenizer)
            end, *control = map(tokenizer.get_vocab().__getitem__, (template.end_token, *template.control_tokens))
            ends.insert(0, end)
            untrained = [] if end in known else sorted(set(control) - {*known, tokenizer.bos_token_id})
        (common, *others) = facts.first.system_prompts or [None]
        exported = facts.evaluated_export.get("systemPrompt")
        system_prompt = recipe.data.system_prompt or exported or (None if others else common)
        most = recipe.generation.max_new_tokens if recipe.generation else None
        return cls(tokenizer, max_length, list(dict.fromkeys(ends)), untrained, most, is_chat, system_prompt)

    def fitted_to(self, train_rows: ArrowDataset[Row]) -> Self:
        """A tool call may end with another token than an answer does."""
        ends = dict.fromkeys(self.end_tokens)
        for row in train_rows if self.is_chat else ():
            ends |= dict.fromkeys(row.input_ids[end - 1] for end in row.targets[1::2] if end < self.max_length)
        return replace(self, end_tokens=list(ends))

    @classmethod
    def missing_metrics(cls, facts: Facts) -> Mapping[str, str]:
        return {} if facts.recipe.generation else dict.fromkeys(_OF_ANSWERS, "recipe.generation")

    @classmethod
    def from_settings(cls, settings: JsonObject, tokenizer: PreTrainedTokenizerBase) -> Self:
        keys = ("maxLength", "endTokens", "untrainedTokens", "maxNewTokens", "isChat", "systemPrompt")
        return cls(tokenizer, *(settings[key] for key in keys))

    @classmethod
    def from_config(
        cls, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int, columns: Collection[str]
    ) -> Self | None:
        if not has_head(config, READER.head, "LMHeadModel"):
            return None
        is_chat, known = bool(tokenizer.chat_template), getattr(config, "eos_token_id", None)
        ends = [tokenizer.eos_token_id, *(known if isinstance(known, list) else [known])]
        ends += [tokenizer.get_vocab()[ChatTemplate(tokenizer).end_token]] if is_chat else []
        return cls(tokenizer, max_length, [end for end in ends if end is not None], [], None, is_chat, None)

    def settings(self) -> JsonObject:
        return {
            "endTokens": self.end_tokens,
            "untrainedTokens": self.untrained_tokens,
            "maxNewTokens": self.max_new_tokens,
            "isChat": self.is_chat,
            "systemPrompt": self.system_prompt,
        }

    def fingerprint(self, best_metric: str | None) -> JsonObject:
        template = self.tokenizer.chat_template if self.is_chat else None
        found: JsonObject = {"chatTemplate": json_digest(template), "systemPrompt": json_digest(self.system_prompt)}
        if "strftime_now" in str(template):  # the tokens have the day's date, and a later day's rows are as good
            found["tokens"] = None
        return found | ({"generation.maxNewTokens": self.max_new_tokens} if best_metric in _OF_ANSWERS else {})

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def _builder(self) -> RowBuilder:
        return RowBuilder(self.tokenizer, self.max_length, adds_start=not self.is_chat)

    @property
    def input_roles(self) -> tuple[str, ...]:
        return self.roles

    def input_columns(self) -> list[Column]:
        return [column if column.role != "completion" else replace(column, form="") for column in READER.columns]

    def for_inputs(self, roles: Collection[str], top_k: int | None = None) -> Self:
        given = tuple(role for role in _INPUT_ROLES if role in roles)
        return replace(super().for_inputs(roles, top_k), roles=given or _INPUT_ROLES)

    def inputs_of(self, example: Conversation) -> JsonObject:
        return {"prompt": example.prompt}

    def example_from(self, inputs: JsonObject) -> Conversation:
        if not inputs.keys() <= set(_INPUT_ROLES) or len(inputs.keys() & _INPUT_ROLES[:3]) != 1:
            raise InvalidInput("This model generates text. Give it --prompt, and perhaps --system.")
        turns = turns_in({("prompt" if role == "text" else role): value for role, value in inputs.items()})
        while turns and turns[-1]["role"] == ASSISTANT:  # as in a file that a job could train on
            turns.pop()
        tools = tools_of(inputs.get("tools"), has_padded_keys=False)
        example = conversation_of("0", "", turns, tools, has_answer=False)
        if turns:
            self._prompt_of(example)  # which raises here, where the caller knows the line
        return example

    def _parts(self, example: Conversation) -> tuple[Messages, Tools]:
        messages = json.loads(example.messages or "[]")
        if self.system_prompt and messages and messages[0]["role"] != SYSTEM:
            messages.insert(0, {"role": SYSTEM, "content": self.system_prompt})
        return messages, json.loads(example.tools or "null")

    def _plain(self, messages: Messages, tools: Tools, roles: list[str]) -> list[str]:
        """With no template, a prompt and its completion are joined as they are."""
        if tools or [message["role"] for message in messages] != roles or any("tool_calls" in x for x in messages):
            raise BadValue("the model has no chat template or was trained without, so it takes a prompt alone")
        return [message["content"] for message in messages]

    def _prompt_of(self, example: Conversation) -> str:
        messages, tools = self._parts(example)
        return (
            self._template.render(messages, tools, asks=True)
            if self.is_chat
            else self._plain(messages, tools, [USER])[0]
        )

    def prompt_tokens(self, examples: Sequence[Conversation]) -> list[list[int]]:
        return self._builder.prompts([self._prompt_of(one) if one.messages != "[]" else "" for one in examples])

    def _turns(self, example: Conversation) -> Iterator[Turn]:
        messages, tools = self._parts(example)
        if not self.is_chat:
            prompt, answer = self._plain(messages, tools, [USER, ASSISTANT])
            yield Turn(prompt, answer.removesuffix(self.tokenizer.eos_token) + self.tokenizer.eos_token)
        elif not self._template.contains_end_token(messages):
            yield from self._template.turns(messages, tools)

    def encode(self, examples: Sequence[Conversation], first_index: int) -> Encoded:
        texts, conversations = {}, {}
        for index, example in enumerate(examples, first_index):
            try:
                if example.messages is None:
                    texts[index] = example.prompt
                else:
                    conversations[index] = list(self._builder.fitting(self._turns(example)))
            except BadValue as error:
                raise InvalidInput(f"{example.place}: {str(error).rstrip('.')}.") from None
        rows, lost = self._builder.of_texts(texts), Counter[Truncation]()
        for index, turns in zip(conversations, self._builder.tokenise(list(conversations.values())), strict=True):
            rows += (own := self._builder.of_turns(index, turns))
            lost[CUT] += any(len(turn.tokens) > self.max_length for turn in turns)
            lost[TEXT_DROPPED] += any(turn.drops_text for turn in conversations[index])
            lost[NOTHING_LEFT if turns else HAS_END_TOKEN] += not own
        return Encoded(rows, lost)

    def shown_row(self, row: Row) -> str:
        return self._builder.marked(row)

    def _reference(self, example: Conversation) -> str | None:
        """The last answer as the model should write it, so that a tool call is compared in the template's form."""
        if example.messages is None:
            return None
        messages, tools = self._parts(example)
        if not self.is_chat or self._template.contains_end_token(messages):
            return str(messages[-1]["content"]).removesuffix(self.tokenizer.eos_token)
        answer = self._template.last_turn(messages, tools).answer
        ends: list[str] = self.tokenizer.convert_ids_to_tokens(list(self.end_tokens))  # type: ignore[assignment]
        return answer.removesuffix(next((end for end in ends if answer.endswith(end)), ""))

    def outcomes(self, examples: Iterable[Conversation], predictions: Sequence[Sequence[RowScore]]) -> list[JsonObject]:
        found = []
        for example, rows in zip(examples, predictions, strict=True):
            count, total = sum(row.count for row in rows), math.fsum(row.loss for row in rows)
            outcome = self.decode(example, rows) | {"label": self._reference(example)}
            right = sum(row.right for row in rows)
            found.append(outcome | {"loss": total / count if count else None, "tokens": count, "right": right})
        return found

    def metrics(self, outcomes: Sequence[JsonObject]) -> dict[str, float]:
        count = sum(one["tokens"] for one in outcomes)
        loss = math.fsum(one["loss"] * one["tokens"] for one in outcomes if one["tokens"]) / count
        return {
            "perplexity": math.exp(min(loss, _LARGEST_EXPONENT)),
            "token_accuracy": sum(one["right"] for one in outcomes) / count,
        } | self._answer_metrics((one["prediction"], one["label"]) for one in outcomes)

    def _answer_metrics(self, pairs: Iterable[tuple[str | None, str]]) -> dict[str, float]:
        each = [metrics.scores(*pair) for pair in pairs] if self.max_new_tokens else []
        return {name: statistics.fmean(one[name] for one in each) for name in _OF_ANSWERS if each}

    def analyse(self, outcomes: Sequence[JsonObject]) -> analysis.Analysis:
        def show(one: JsonObject) -> JsonObject:
            keys = ["label"] if is_filled(outcomes[0]["label"]) else []
            if self.max_new_tokens:
                keys.append("prediction")
            return {key: one[key] for key in (*keys, "loss")}

        def badness(one: JsonObject) -> float | None:
            is_right = one["prediction"] is not None and one["prediction"].strip() == one["label"].strip()
            return None if is_right else one["loss"]

        return analysis.Analysis(mistakes=analysis.worst(outcomes, badness, show))

    def baseline(self, examples: ArrowDataset[Conversation]) -> analysis.Baseline:
        size = len(self.tokenizer)
        guessing = {"loss": math.log(size), "perplexity": float(size), "token_accuracy": 1 / size}
        if not self.max_new_tokens:
            return analysis.Baseline("guessing each token", guessing)
        references = [self._reference(example) or "" for example in examples]
        ((commonest, _),) = Counter(references).most_common(1)
        return analysis.Baseline(
            "guessing each token, or always giving the commonest answer",
            guessing | self._answer_metrics((commonest, reference) for reference in references),
        )

    def unbeaten_metric(self, baseline: analysis.Baseline, metrics: Mapping[str, float], count: int) -> str | None:
        if "rouge_l" in metrics and all(metrics[name] <= baseline.metrics[name] < 100 for name in _OF_ANSWERS):
            return "rouge_l"
        return "perplexity" if metrics["perplexity"] >= 0.99 * baseline.metrics["perplexity"] else None

    def usage(self, options: str) -> str:
        system = f'{{"role": "system", "content": {self.system_prompt!r}}}, ' if self.system_prompt else ""
        asked = f'[{system}{{"role": "user", "content": prompt}}]' if self.is_chat else "prompt"
        most = self.max_new_tokens or Generation().max_new_tokens
        return f"{super().usage(options)}answer = model({asked}, max_new_tokens={most}, return_full_text=False)\n"

    def compare_with_export(
        self, folder: Path, examples: Sequence[Conversation], predictions: Sequence[Sequence[RowScore]], **options: Any
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Compares the prompts that the saved tokenizer makes. The weights have a check of their own."""
        saved = replace(self, tokenizer=AutoTokenizer.from_pretrained(folder, **options))
        for ours, theirs in zip(self.prompt_tokens(examples), saved.prompt_tokens(examples), strict=True):
            yield [1], [int(ours == theirs)]


TASK = TextGeneration
