"""Reads conversations, prompts with completions and plain texts, and has the rules of `data.validation` for them."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from finetune_api.base import JsonObject
from finetune_trainer.data.columns import Column, match, shown
from finetune_trainer.data.counts import RowCounts
from finetune_trainer.data.reader import (
    MAX_TEXT_CHARACTERS,
    BadValue,
    Parsing,
    Reader,
    UnusableRow,
    as_text,
    is_filled,
    well_formed,
)
from finetune_trainer.data.validation import Facts, Finding, Fix, Problem
from finetune_trainer.tasks.text_generation.messages import ASSISTANT, SYSTEM, USER, is_trained, messages_of, tools_of

_PROMPTS = ("prompt", "instruction", "question", "problem", "query", "input")
_COMPLETIONS = ("completion", "output", "response", "answer", "solution", "target")
_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_LABELS = ("label", "labels", "category", "intent", "summary", "translation")


@dataclass(frozen=True)
class Conversation:
    id: str
    place: str
    """Its file and line, since only tokenising shows whether the chat template takes it."""
    messages: str | None
    """As JSON. It ends with an answer to train, or for inference just before one. A plain text has none."""
    tools: str | None
    context: str
    """The texts before `prompt`."""
    prompt: str
    """What the last answer replies to, or all of a plain text."""

    schema: ClassVar[pa.Schema] = pa.schema(
        dict.fromkeys(("id", "place", "messages", "tools", "context", "prompt"), pa.string())
    )


def turns_in(values: JsonObject, from_arrow: Collection[str] = ()) -> list[JsonObject]:
    """Takes values by role. `from_arrow` names the roles whose columns have an Arrow type."""

    def turns(role: str, speaker: str) -> list[JsonObject]:
        if not is_filled(value := values.get(role)):
            return []
        if role == "messages" or isinstance(value, list) or _MESSAGES_IN_A_CELL.match(str(value)[:100]):
            return messages_of(value, role, has_padded_keys=role in from_arrow)
        return [{"role": speaker, "content": as_text(value, role)}]

    found = turns("messages", USER) or turns("prompt", USER)
    if found and "prompt" in values and is_filled(addition := as_text(values.get("input"), "input")):
        found[-1]["content"] += f"\n\n{addition}"
    if found and found[0]["role"] != SYSTEM:
        found = turns("system", SYSTEM) + found
    if not found:
        return []
    completion = turns("completion", ASSISTANT)
    if "completion" in values:  # the answers within a prompt are not its completion
        found = [turn | {"weight": 0} if turn["role"] == ASSISTANT else turn for turn in found]
    return found + completion


def conversation_of(
    name: str, place: str, turns: Sequence[JsonObject], tools: list[JsonObject] | None, *, has_answer: bool
) -> Conversation:
    messages, offered = (well_formed(json.dumps(value, ensure_ascii=False, default=str)) for value in (turns, tools))
    if len(messages) + len(offered) > MAX_TEXT_CHARACTERS:
        raise BadValue(f"the conversation has more than {MAX_TEXT_CHARACTERS:,} characters. Shorten or remove the row")
    *earlier, prompt = [well_formed(turn["content"]) for turn in (turns[:-1] if has_answer else turns)] or [""]
    return Conversation(name, place, messages, offered if tools else None, "\n".join(earlier), prompt)


def _parse(name: str, values: JsonObject, parsing: Parsing) -> Conversation:
    counts = parsing.counts
    place = f"{counts.name}, {counts.place}"
    if "text" in values:
        if not is_filled(text := as_text(values["text"], "text")):
            raise UnusableRow("with no text")
        return Conversation(name, place, None, None, "", str(text))
    from_arrow = {role for role, column in counts.columns.items() if column in counts.types}
    turns = turns_in(values, from_arrow)
    if turns and turns[0]["role"] == ASSISTANT:  # a greeting answers nothing
        turns[0]["weight"] = 0
    answers = [number for number, turn in enumerate(turns) if is_trained(turn)]
    if not turns or any(turn["role"] == USER and not turn["content"].strip() for turn in turns[: max(answers or [0])]):
        raise UnusableRow("with no prompt")
    if not answers:
        raise UnusableRow("with no answer to train")
    if not all(turns[number]["content"].strip() or "tool_calls" in turns[number] for number in answers):
        raise UnusableRow("with an empty answer")
    if len(counts.system_prompts) < 2:
        counts.system_prompts.add(turns[0]["content"] if turns[0]["role"] == SYSTEM else None)
    tools = tools_of(values.get("tools"), has_padded_keys="tools" in from_arrow)
    return conversation_of(name, place, turns[: answers[-1] + 1], tools, has_answer=True)


def rules(facts: Facts) -> Iterator[Finding]:
    recipe, has_conversations = facts.recipe, False
    for purpose, own in facts.counts.items():
        has_conversations |= "messages" in own.columns or bool(own.system_prompts - {None})
        if "prompt" in own.columns:
            yield from _about_ambiguous_columns(own, recipe.data.columns.as_written())
        if "text" not in own.columns:
            continue
        if "text" not in recipe.data.columns.as_written() and (
            answer := match((*_COMPLETIONS, *_LABELS), own.unused_columns)
        ):
            text = own.columns["text"]
            yield Problem(
                f"{own.name} has the column {shown(answer)} beside its texts, which would be learnt without it.",
                [
                    Fix("it is the answer to the text", {"columns": {"prompt": text, "completion": answer}}),
                    Fix("the model is to learn the texts alone", {"columns": {"text": text}}),
                ],
            )
        elif recipe.data.system_prompt or (recipe.generation and (purpose == "eval" or recipe.data.eval_fraction)):
            field = "data.systemPrompt" if recipe.data.system_prompt else "generation"
            yield Problem(f"{own.name} has plain texts with no prompt, so {field} has no use. Leave it out.")
    if facts.model and not facts.model.has_chat_template and (has_conversations or recipe.data.system_prompt):
        yield Problem(
            f"{facts.model.name} has no chat template, which conversations and system prompts need. "
            "Choose its instruct model, or give a template in recipe.chatTemplate."
        )


def _about_ambiguous_columns(counts: RowCounts, chosen: JsonObject) -> Iterator[Problem]:
    """An unused column may be the question itself, or the fuller answer."""
    for role, names in (("prompt", (*_PROMPTS, "history")), ("completion", _COMPLETIONS)):
        if role not in chosen and (other := match(names, counts.unused_columns)):
            found, is_history = counts.columns[role], bool(match(["history"], [other]))
            fixes = [Fix(f"{shown(name)} alone is the {role}", {"columns": {role: name}}) for name in (found, other)]
            if role == "prompt" and "input" not in counts.columns:
                fixes.insert(0, Fix("the prompt is both", {"columns": {"prompt": found, "input": other}}))
            advice = " To train on earlier turns, write the rows as messages." if is_history else ""
            yield Problem(
                f"{counts.name} has the column {shown(other)} beside {shown(found)}, which is its {role}.{advice}",
                fixes[-2:-1] if is_history else fixes,
                can_guess=not is_history,
            )


def _end_tokens(read: Callable[[str], Any]) -> JsonObject:
    """Those at which the pretrained model stops."""
    files = (read(name) for name in ("generation_config.json", "config.json"))
    given = [file.get("eos_token_id") for file in files if isinstance(file, dict)]
    tokens = [token for one in given for token in (one if isinstance(one, list) else [one]) if isinstance(token, int)]
    return {"endTokens": list(dict.fromkeys(tokens))}


READER = Reader(
    Conversation,
    (
        Column("messages", ("messages", "conversations", "conversation"), False, form="chat", is_list=True),
        Column("prompt", _PROMPTS, False, is_text=True, form="prompt", is_list=True),
        Column("completion", _COMPLETIONS, False, is_text=True, form="prompt", is_list=True),
        Column("text", ("text",), False, is_text=True, form="text"),
        Column("input", ("input", "context"), False, beside=("prompt",)),
        Column("system", ("system", "system_prompt"), False, beside=("messages", "prompt")),
        Column("tools", ("tools", "functions"), False, is_list=True, beside=("messages", "prompt")),
    ),
    _parse,
    rules,
    content=("messages", "tools", "prompt"),
    inputs=("context", "prompt"),
    split_by=("context", "prompt"),
    head="ForCausalLM",
    model_settings=_end_tokens,
)
