"""What the APIs share."""

import abc
import dataclasses
import json
import time
import uuid
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from moejax.serving.choices import Choice
from moejax.serving.errors import ApiError
from moejax.serving.schema import Json
from moejax.text.tools import ToolCall


class Writer(abc.ABC):
    """Writes one response: `whole`, or as the server-sent events that the other methods return."""

    prefix: ClassVar[str]  # Of a response's id.

    def __init__(self, body: Any, choices: list[Choice], name: str) -> None:
        self._body, self.choices = body, choices
        self._id, self._created = new_id(self.prefix), int(time.time())
        self._name = body.model or name

    @abc.abstractmethod
    def whole(self) -> Json: ...

    @abc.abstractmethod
    def opening(self) -> str: ...

    @abc.abstractmethod
    def growth(self, choice: Choice) -> str: ...

    @abc.abstractmethod
    def keep_alive(self) -> str: ...

    @abc.abstractmethod
    def closing(self) -> str: ...

    @abc.abstractmethod
    def failure(self, error: ApiError) -> str: ...


@dataclasses.dataclass
class Block:
    kind: Literal["reasoning", "answer", "call"]
    call: ToolCall | None
    id: str = dataclasses.field(default_factory=lambda: new_id(""))
    texts: list[str] = dataclasses.field(default_factory=list)  # Of a call, its arguments.

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockWriter(Writer):
    """For an API whose one choice is a list of blocks, each of which opens, grows and closes."""

    def __init__(self, body: Any, choices: list[Choice], name: str) -> None:
        super().__init__(body, choices, name)
        [self._choice] = choices
        self._blocks: list[Block] = []

    def whole(self) -> Json:
        self.growth(self._choice)
        return self._response()

    def growth(self, choice: Choice) -> str:
        events, blocks = [], self._blocks
        for reasoning, answer, call in choice.take().pieces:
            kind: Any = "call" if call else "reasoning" if reasoning else "answer"
            if call or not blocks or blocks[-1].kind != kind:
                events.append(self._closed(blocks[-1], is_last=False) if blocks else "")
                blocks.append(Block(kind, call))
                events.append(self._opened(blocks[-1]))
            blocks[-1].texts.append(arguments_of(call) if call else reasoning or answer)
            events.append(self._grew(blocks[-1], blocks[-1].texts[-1]))
        if choice.finish_reason and blocks:
            events.append(self._closed(blocks[-1], is_last=True))
        return "".join(events)

    @abc.abstractmethod
    def _response(self) -> Json: ...

    @abc.abstractmethod
    def _opened(self, block: Block) -> str: ...

    @abc.abstractmethod
    def _grew(self, block: Block, text: str) -> str: ...

    @abc.abstractmethod
    def _closed(self, block: Block, *, is_last: bool) -> str: ...


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def event(data: Json) -> str:
    """It is named after its type, if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


def function_tool(**fields: Any) -> Json:
    given = {name: value for name, value in fields.items() if value not in (None, False)}
    return {"type": "function", "function": given}


def calling(id: str, name: str, arguments: str | Json) -> Json:
    call = {"id": id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def joined(messages: Iterable[Json]) -> list[Json]:
    """Makes one message of neighbours with the same role, other than the results of calls.

    Many templates refuse or drop a system message after the start, so that becomes the user's.
    """
    turns: list[tuple[str, list[Json]]] = []
    for message in messages:
        role = message["role"]
        if role in ("system", "developer"):
            role = "user" if turns and turns[-1][0] != "system" else "system"
        if role == "tool" or not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].append(message)

    def turn(role: str, parts: list[Json]) -> Json:
        texts = filter(None, (part.get("content") for part in parts))
        return parts[0] | {
            "role": role,
            "content": ("" if role == "assistant" else "\n\n").join(texts),
            "reasoning_content": "".join(part.get("reasoning_content", "") for part in parts),
            "tool_calls": [call for part in parts for call in part.get("tool_calls", ())],
        }

    return [turn(*each) for each in turns]
