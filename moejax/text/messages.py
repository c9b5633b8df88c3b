"""Checks messages and tools, in OpenAI's shape or transformers', and gives them one shape."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moejax.errors import InputError

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]
Fields = dict[str, Any]

MAX_MESSAGES, MAX_DEPTH, MAX_VALUES = 10_000, 100, 200_000
REASONING = ("reasoning_content", "thinking", "reasoning")  # Templates read one or another.
_KNOWN_FIELDS = {"role", "content", "tool_calls", *REASONING}
_TEXT_PARTS = ("text", "input_text", "output_text")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant")


class Copier:
    """Copies JSON values within the limits, which hold for all of its copies together."""

    def __init__(self, change: Callable[[str], str] = str.__str__) -> None:
        self._change, self._values = change, 0

    def __call__(self, value: Any, depth: int = 0) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise InputError(f"messages, tools and options may be nested {MAX_DEPTH} deep at most")
        if self._values > MAX_VALUES:
            raise InputError(f"messages, tools and options may hold {MAX_VALUES:,} values at most")
        if isinstance(value, str):
            return self._change(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, list | tuple):
            return [self(item, depth + 1) for item in value]
        if hasattr(value, "model_dump"):  # A reply from a client, handed back as it came.
            value = value.model_dump()
        if not isinstance(value, Mapping):
            raise InputError(f"a message can hold what JSON can, not {type(value).__name__}")
        return {
            self._change(key) if isinstance(key, str) else key: self(item, depth + 1)
            for key, item in value.items()
        }


def checked_messages(messages: Messages, copy: Copier) -> list[Fields]:
    """Each has a `role` and a `content` of text. Each call has an id, and its result names it.

    A call's `arguments` are a mapping if they can be read, and its `text` is how they were given.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise InputError("give the messages as a list")
    if len(messages) > MAX_MESSAGES:
        raise InputError(f"a chat may have {MAX_MESSAGES:,} messages at most")
    placed, calls, turn = [], 0, -1
    places: dict[str, int] = {}
    for index, given in enumerate(messages):
        try:
            message = _message(copy(_with_plain_labels(given)), copy)
        except InputError as error:
            raise InputError(f"message {index}: {error}") from None
        if message["role"] != "tool":
            made = message.get("tool_calls", [])
            for call in made:
                call["id"], calls = call["id"] or f"call{calls:05}", calls + 1
            turn, place, places = index, -1, {call["id"]: at for at, call in enumerate(made)}
        elif places:
            message.setdefault("tool_call_id", made[min(index - turn, len(made)) - 1]["id"])
            place = places.get(str(message["tool_call_id"]), len(made))
        else:
            place = 0
        placed.append(((turn, place), message))
    # Most templates show no ids, so results must come in the order of their calls.
    return [message for _, message in sorted(placed, key=lambda each: each[0])]


def checked_tools(tools: Tools | None, copy: Copier) -> list[Fields]:
    if not isinstance(given := copy(tools or []), list):
        raise InputError("give the tools as a list")
    for index, tool in enumerate(given):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"tool {index} needs a function with a name")
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in given
    ]


def usual_role(role: str) -> str:
    """For one in any case, or as ShareGPT names it. Other roles are kept as they are."""
    return _ROLES.get(role.strip().lower(), role)


def _with_plain_labels(given: Any) -> Any:
    """A field of the user's own, such as a time or a UUID, becomes what a template would print."""
    if not isinstance(given, Mapping):
        return given
    plain = str | int | float | list | tuple | Mapping | None
    return {
        key: value if key in _KNOWN_FIELDS or isinstance(value, plain) else str(value)
        for key, value in given.items()
    }


def _message(given: Any, copy: Copier) -> Fields:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError("each message needs a role and a content, both text")
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = role = usual_role(message["role"])
    content = message.get("content")
    thoughts = [message.pop(key, "") for key in REASONING]
    calls = message.pop("tool_calls", None)
    if isinstance(content, list) and (role != "tool" or all(map(_is_part, content))):
        thoughts.append(
            "".join(_part(part, ("thinking",)) for part in filter(_is_thought, content))
        )
        content = "".join(_part(part, _TEXT_PARTS) for part in content if not _is_thought(part))
    elif content is None and role in ("assistant", "tool"):
        content = "" if "content" in given or calls or any(thoughts) else None
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if not isinstance(content, str):
        raise InputError("each message needs a role and a content, both text")
    if not all(isinstance(each, str) for each in thoughts):
        raise InputError("reasoning must be text")
    message["content"] = content
    if any(thoughts):
        message |= dict.fromkeys(REASONING, next(filter(None, thoughts)))
    if calls:
        if role != "assistant" or not isinstance(calls, list):
            raise InputError("tool_calls is a list, and only an assistant has it")
        message["tool_calls"] = [_call(call, copy) for call in calls]
    return message


def _is_part(value: Any) -> bool:
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "input_audio", "file")
    return isinstance(value, dict) and value.get("type") in kinds


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _part(part: Any, kinds: Sequence[str]) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind not in kinds:
        raise InputError(f"the model reads only text, not a part of type {kind!r:.40}")
    if not isinstance(text := part.get("text", part.get("thinking")), str):
        raise InputError("a part needs its text")
    return text


def _call(call: Any, copy: Copier) -> Fields:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError("each tool call needs a function with a name")
    arguments, text = function.get("arguments") or {}, None
    if isinstance(arguments, str):
        try:
            text, arguments = arguments, json.loads(arguments)
        except (ValueError, RecursionError):
            text, arguments = arguments, None
        arguments = copy(arguments) if isinstance(arguments, dict) else None
    elif not isinstance(arguments, dict):
        raise InputError("a tool call's arguments are a JSON object, or the text of one")
    named = {"id": str(call.get("id") or ""), "name": function["name"]}
    return named | {"arguments": arguments, "text": text}
