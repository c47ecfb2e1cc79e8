"""Reads a conversation as OpenAI and ShareGPT write it, into the messages that a chat template takes."""

import json
from typing import Any

from finetune_api.base import JsonObject
from finetune_trainer.data.cells import parse_cell
from finetune_trainer.data.columns import shown
from finetune_trainer.data.reader import BadValue, as_text, is_filled

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
MAX_MESSAGES, MAX_NESTING = 1000, 32
_ROLES = {
    **dict.fromkeys((SYSTEM, "developer"), SYSTEM),
    **dict.fromkeys((USER, "human"), USER),
    **dict.fromkeys((ASSISTANT, "gpt", "chatgpt", "bot", "model", "function_call"), ASSISTANT),
    **dict.fromkeys((TOOL, "function", "observation", "function_response", "ipython"), TOOL),
}
# Templates read these beside the content.
_TEXT_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")
_KNOWN_KEYS = ("role", "from", "weight", *_TEXT_KEYS)


def messages_of(value: Any, column: str, *, has_padded_keys: bool) -> list[JsonObject]:
    """Arrow gives each object the keys of all others, as nulls. `has_padded_keys` says that the value is from there."""
    turns = _structured(value, column)
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise BadValue(f"the {column} should be a list of objects with a role and a content, but is {_start(turns)}")
    if len(turns) > MAX_MESSAGES:
        raise BadValue(f"the conversation has more than {MAX_MESSAGES:,} messages. Shorten or remove the row")
    # JSON that was written from Arrow still has them, which shows in a user's turn with a null for tool calls.
    if has_padded_keys or any(turn.get("role") == USER and turn.get("tool_calls", 0) is None for turn in turns):
        turns = _as_before_arrow(turns)
    return list(map(_message, turns))


def tools_of(value: Any, *, has_padded_keys: bool) -> list[JsonObject] | None:
    if not is_filled(value) or not (tools := _structured(value, "tools")):
        return None
    tools = [_structured(tool, "tools") for tool in tools] if isinstance(tools, list) else tools
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadValue(f"the tools should be a list of objects, but are {_start(tools)}")
    tools = _as_before_arrow(tools) if has_padded_keys else tools
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def is_trained(message: JsonObject) -> bool:
    return bool(message["role"] == ASSISTANT and message.get("weight", 1))


def _message(turn: JsonObject) -> JsonObject:
    speaker = turn.get("role") or turn.get("from")
    if not isinstance(speaker, str):
        raise BadValue(f"a message has no role: {_start(turn)}")
    if (role := _ROLES.get(speaker := speaker.strip().lower())) is None:
        raise BadValue(f"the role {shown(speaker)} is none of {SYSTEM}, {USER}, {ASSISTANT} and {TOOL}")
    content = turn.get("content") if turn.get("content") is not None else turn.get("value")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":  # ShareGPT's turn for one
        content, calls = None, content
    if content is None and not calls and (others := [k for k, x in turn.items() if x and k not in _KNOWN_KEYS]):
        raise BadValue(f"a message has no content, but has {shown(str(others[0]))}")
    message: JsonObject = {"role": role, "content": _content(content, role)}
    message |= {key: text for key in _TEXT_KEYS if (text := as_text(turn.get(key), key))}
    if calls:
        calls = _structured(calls, "tool call")
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    if (weight := turn.get("weight")) not in (None, 0, 1):
        raise BadValue(f"a message has the weight {_start(weight)}, and only 0 and 1 are possible")
    return message | ({"weight": 0} if weight == 0 else {})


def _content(value: Any, role: str) -> str:
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
    if is_parts and all(part["type"] == "text" for part in value):
        return "".join(as_text(part.get("text"), "content") or "" for part in value)
    if role == TOOL and isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if is_parts:
        other = next(part["type"] for part in value if part["type"] != "text")
        raise BadValue(f"a message has a part of the type {shown(str(other))}, and only text can be trained")
    return as_text(value, "content") or ""


def _tool_call(call: Any) -> JsonObject:
    """OpenAI writes the arguments as a JSON string, which a template would encode a second time."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadValue(f"a tool call has no name: {_start(call)}")
    arguments = _structured(function.get("arguments") or {}, "arguments of a tool call")
    if not isinstance(arguments, dict):
        raise BadValue(f"the arguments of a tool call should be an object, but are {_start(arguments)}")
    identity = {"id": str(call["id"])} if call.get("id") is not None else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _structured(value: Any, what: str) -> Any:
    if isinstance(value, str | bytes):
        try:
            value = parse_cell(as_text(value, what) or "")
        except ValueError:
            raise BadValue(f"the {what} should be JSON, but is {_start(value)}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, list | dict))
        if not (level := [item for container in containers for item in container]):
            return value
    raise BadValue(f"the {what} is nested more than {MAX_NESTING} levels deep")


def _as_before_arrow(value: Any) -> Any:
    """Arrow also makes a float of an integer, if another row has a float under its key."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _as_before_arrow(item) for key, item in value.items() if item is not None}
    return list(map(_as_before_arrow, value)) if isinstance(value, list) else value


def _start(value: Any) -> str:
    return shown(json.dumps(value, ensure_ascii=False, default=str))
