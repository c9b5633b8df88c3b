"""Puts the tool calls of earlier turns, and their results, into the shape that a template takes."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, Self

from moejax.errors import InputError
from moejax.text.messages import REASONING, Fields


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_tool(function: Fields) -> Fields:
    return {"type": "function", "function": function}


def sample_round(*arguments: Any, key: str = "call0000", **fields: Any) -> list[Fields]:
    """A call for each of `arguments`, and the results, to try a template on."""
    calls = [
        {"id": f"{key}{index}"} | as_tool({"name": "CALLED", "arguments": each})
        for index, each in enumerate(arguments)
    ]
    results = [{"role": "tool", "content": "RESULT", "tool_call_id": call["id"]} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


@dataclasses.dataclass(frozen=True)
class CallShape:
    no_content: str | None  # What stands beside calls that come without words.
    takes_mapping: bool  # Of arguments.
    takes_text: bool
    takes_several: bool  # Calls in one message.
    takes_content: bool  # Beside calls.
    takes_both: bool  # Content and reasoning, beside calls.
    takes_any_id: bool  # Mistral's want nine letters or digits.
    shows_name: bool  # Kimi's shows only the id, which has the name in it.

    @classmethod
    def of(cls, tried: Callable[[list[Fields]], str]) -> Self | None:
        """None if the template drops calls. `tried` renders a round, or gives "" if it fails."""
        mapping = {"key": "VALUE"}
        for content in ("", None):
            mapped, texts = (
                tried(sample_round(each, content=content)) for each in (mapping, to_json(mapping))
            )
            takes_mapping = "VALUE" in mapped and repr(mapping) not in mapped
            if takes_mapping or "VALUE" in texts:
                break
        else:
            return None
        one, other = (
            each if takes_mapping else to_json(each) for each in (mapping, {"key": "OTHER"})
        )
        beside = tried(sample_round(one, content="REMARK"))
        thinking = dict.fromkeys(REASONING, "THOUGHT")
        return cls(
            no_content=content,
            takes_mapping=takes_mapping,
            takes_text=not takes_mapping or texts == mapped,
            takes_several="OTHER" in tried(sample_round(one, other, content=content)),
            takes_content="VALUE" in beside and "REMARK" in beside,
            takes_both=bool(tried(sample_round(one, content="REMARK", **thinking))),
            takes_any_id=bool(tried(sample_round(one, content=content, key="call_of_any_size"))),
            shows_name="CALLED" in (mapped if takes_mapping else texts),
        )

    def arrange(self, chat: list[Fields]) -> Iterator[Fields]:
        numbers, starts = itertools.count(), [i for i, m in enumerate(chat) if m["role"] != "tool"]
        for start, end in itertools.pairwise(sorted({0, *starts, len(chat)})):
            if "tool_calls" in chat[start]:
                yield from self._round(chat[start], chat[start + 1 : end], numbers)
            else:
                yield from chat[start:end]

    def _round(
        self, message: Fields, results: list[Fields], numbers: Iterator[int]
    ) -> Iterator[Fields]:
        calls = [self._call(call, next(numbers)) for call in message["tool_calls"]]
        places = {call["id"]: place for place, call in enumerate(message["tool_calls"])}
        answers: list[list[Fields]] = [[] for _ in calls]
        for result in results:
            place = places.get(str(result.get("tool_call_id")))
            renamed = {} if place is None else {"tool_call_id": calls[place]["id"]}
            answers[-1 if place is None else place].append(result | renamed)

        content, thought = message["content"], message.get("thinking")
        if content and not self.takes_content:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
            message, content = {"role": "assistant"}, ""
        elif content and thought and not self.takes_both:
            message, content = message | dict.fromkeys(REASONING, f"{thought}\n\n{content}"), ""
        step = len(calls) if self.takes_several else 1
        for start in range(0, len(calls), step):
            together = slice(start, start + step)
            yield message | {"content": content or self.no_content, "tool_calls": calls[together]}
            yield from itertools.chain(*answers[together])
            message, content = {"role": "assistant"}, ""

    def _call(self, call: Fields, number: int) -> Fields:
        key, name, arguments = call["id"], call["name"], call["arguments"]
        if self.takes_text and (call["text"] is not None or not self.takes_mapping):
            arguments = call["text"] or to_json(arguments)  # The model's own spacing is kept.
        elif arguments is None:
            raise InputError(f"the arguments of a call to {name!r:.80} are not a JSON object")
        if not self.shows_name and name not in key:
            key = f"functions.{name}:{number}"
        elif not self.takes_any_id and not (len(key) == 9 and key.isalnum()):
            key = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:9]
        return {"id": key} | as_tool({"name": name, "arguments": arguments})


def written_out(message: Fields, list_mark: str | None) -> Fields:
    """For a template that drops calls: the message with them in its content, as a model writes it.

    Granite writes a list after its `list_mark`. Others get the commonest form.
    """
    if "tool_calls" not in message:
        return message
    calls = [
        f'{{"name": {to_json(call["name"])}, "arguments": '
        f"{call['text'] or to_json(call['arguments'])}}}"
        for call in message["tool_calls"]
    ]
    if list_mark:
        content = f"{message['content']}{list_mark}[{', '.join(calls)}]"
    else:
        tagged = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
        content = "\n".join(filter(None, [message["content"], *tagged]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {
        "content": content
    }
