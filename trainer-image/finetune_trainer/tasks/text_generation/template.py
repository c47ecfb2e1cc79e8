"""Finds what a chat template makes of each answer in a conversation, with no need for generation markers.

A template may rewrite earlier turns, so a position in the whole conversation says little. Each answer is therefore
rendered as the last turn, after the very prompt that inference would give the model for it.
"""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune_api.base import JsonObject
from finetune_trainer.data.reader import BadValue
from finetune_trainer.runtime.errors import InvalidInput, first_line
from finetune_trainer.tasks.text_generation.messages import ASSISTANT, TOOL, USER, is_trained

Messages = Sequence[JsonObject]
Tools = list[Any] | None
# It stands in for a text, to show where a template puts that. No template or JSON encoder changes it.
_MARK = "QZX{}XZQ"
_CHARACTERS_OF_A_GENERATION_PROMPT, _LONGEST_HEADER = 8, 64
_REASONING = ("reasoning_content", "thinking")
_ADVICE = "Choose another model, or give another template in recipe.chatTemplate"


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str
    """With its end token."""
    is_last: bool = True
    drops_text: bool = False
    """The template has left out the text beside a tool call."""


def _holds(answer: str, text: str) -> bool:
    """A template may change the white space, and write the tags around reasoning its own way."""
    parts = re.split("</?think>", "".join(text.split()))
    return all(map("".join(answer.split()).__contains__, parts))


def _common_length(*texts: str) -> int:
    return len(os.path.commonprefix(texts))  # noqa: RUF071  # these are no paths


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: PreTrainedTokenizerBase

    def render(self, messages: Messages, tools: Tools, *, asks: bool = False) -> str:
        """With `asks`, it ends with the generation prompt."""
        try:
            text = self.tokenizer.apply_chat_template(list(messages), tools, add_generation_prompt=asks, tokenize=False)
        except Exception as error:
            raise BadValue(f"the chat template rejects the conversation: {first_line(str(error))[:300]}") from None
        return str(text)

    def turns(self, messages: Messages, tools: Tools) -> Iterator[Turn]:
        """One for each answer that is trained."""
        self._check_nothing_is_dropped(messages, tools)
        for number in (number for number, message in enumerate(messages) if is_trained(message)):
            yield replace(self.last_turn(messages[: number + 1], tools), is_last=number + 1 == len(messages))

    def last_turn(self, messages: Messages, tools: Tools) -> Turn:
        *before, last = messages
        # Some data has the end token in its answers already.
        last = last | {"content": last["content"].removesuffix(self.end_token)}
        prompt, whole = self.render(before, tools, asks=True), self.render([*before, last], tools)
        start = len(prompt) if whole.startswith(prompt) else self._start_of_answer(prompt, whole, before, tools)
        answer = whole[start:].removesuffix(self._ending[1])
        if not (ends := [found.end() for found in self._control_token.finditer(answer)]):
            raise BadValue(f"the chat template gives an answer no end token. {_ADVICE}")
        has_text = _holds(answer, last["content"])
        if not (has_text or "tool_calls" in last) or not all(_holds(answer, last.get(key, "")) for key in _REASONING):
            raise BadValue(f"the chat template leaves out the answer's reasoning, or another part of it. {_ADVICE}")
        return Turn(prompt, answer[: ends[-1]], drops_text=not has_text)

    def _start_of_answer(self, prompt: str, whole: str, before: Messages, tools: Tools) -> int:
        """For a template that changes the prompt once it has an answer, as Mistral's does with a system prompt."""
        marked = self.render([*before, {"role": ASSISTANT, "content": "\ue000"}], tools)
        opening, asked = whole[: _common_length(whole, marked)].rstrip(), prompt.rstrip()
        unasked = self.render(before, tools)
        _, found, rest = opening.rpartition(prompt[_common_length(prompt, unasked) :] or _MARK)
        if found and len(rest) < _LONGEST_HEADER and self.end_token not in rest:
            return len(opening) - len(rest)
        if not opening.endswith(asked[-_CHARACTERS_OF_A_GENERATION_PROMPT:]):
            raise BadValue(
                f"the chat template asks for an answer with {prompt[-40:]!r}, but begins the answer with "
                f"{opening[-40:]!r}, so the model would be asked otherwise than it was trained. {_ADVICE}"
            )
        return len(opening) + _common_length(prompt[len(asked) :], whole[len(opening) :])

    def _check_nothing_is_dropped(self, messages: Messages, tools: Tools) -> None:
        """A template that does not know a role or tool calls leaves them out in silence."""
        parts: list[str] = []

        def mark(what: str) -> str:
            parts.append(what)
            return _MARK.format(len(parts))

        def renamed(entry: JsonObject, what: str) -> JsonObject:
            return entry | {"function": dict(entry["function"], name=mark(what))}

        def marked(message: JsonObject) -> JsonObject:
            if calls := message.get("tool_calls"):
                return message | {"tool_calls": [renamed(call, "tool calls") for call in calls]}
            what = "the results of tools" if message["role"] == TOOL else f"the {message['role']}'s message"
            return message | {"content": mark(what)}

        turns, offered = list(map(marked, messages)), tools and [renamed(tool, "the list of tools") for tool in tools]
        text = self.render(turns, offered) + self.render(turns[:-1], offered, asks=True)
        if dropped := next((what for number, what in enumerate(parts, 1) if _MARK.format(number) not in text), None):
            raise BadValue(f"the chat template leaves out {dropped}. {_ADVICE}")

    def contains_end_token(self, messages: Messages) -> bool:
        """Whether a text spells the token that ends a turn, which the model could not tell from a real one."""
        end = self.end_token
        return any(end in (one["content"].removesuffix(end) if is_trained(one) else one["content"]) for one in messages)

    @property
    def end_token(self) -> str:
        """It ends an answer, and need not be the tokenizer's `eos_token`."""
        return self._ending[0]

    @property
    def control_tokens(self) -> list[str]:
        """Those in a conversation of one turn."""
        return list(dict.fromkeys(self._control_token.findall(self._probe)))

    @cached_property
    def _probe(self) -> str:
        try:
            return self.render([{"role": USER, "content": "?"}, {"role": ASSISTANT, "content": _MARK}], None)
        except BadValue as error:
            raise InvalidInput(f"For one question and its answer, {error}. {_ADVICE}.") from None

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The end token, and what the template writes after it."""
        _, answer, after = self._probe.rpartition(_MARK)
        if not answer:
            raise InvalidInput(f"The chat template leaves out the assistant's message. {_ADVICE}, as its Jinja text.")
        if not (found := self._control_token.search(after)):
            raise InvalidInput(
                "The chat template ends an answer with none of the tokenizer's special tokens, so the model would "
                "never stop. In recipe.chatTemplate, write {{ eos_token }} after the assistant's content."
            )
        return found[0], after[found.end() :]

    @cached_property
    def _control_token(self) -> re.Pattern[str]:
        tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
