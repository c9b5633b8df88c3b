"""How each family writes tool calls. One description gives both the reader and the grammar."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import regex

from moejax.text.tools import NAME, Schema, ToolCall, require_plain_json, typed

_PLACES = {
    "NAME": f"(?P<name>{NAME})",
    "KEY": r'(?P<key>[^<>"\n]+)',
    "QUOTED": "(?P<quoted>true|false)",
}


def loose(literal: str) -> str:
    """A pattern for a mark, whatever the white space between its tags."""
    words = map(regex.escape, regex.sub("(?<=>)|(?=<)", " ", literal).split())
    return regex.sub("|".join(_PLACES), lambda place: _PLACES[place[0]], r"\s*".join(words))


@functools.cache
def _after_space(literal: str) -> regex.Pattern:
    return regex.compile(r"\s*" + loose(literal) if literal.strip() else "")


class _Cursor:
    """Its methods raise ValueError where the text is not as expected."""

    def __init__(self, text: str, at: int) -> None:
        self.text, self.at = text, at

    def accept(self, mark: str | regex.Pattern) -> regex.Match | None:
        pattern = _after_space(mark) if isinstance(mark, str) else mark
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, mark: str | regex.Pattern) -> regex.Match:
        if not (found := self.accept(mark)):
            raise ValueError(f"expected {mark}")
        return found

    def json(self) -> Any:
        self.expect(_SPACE)
        value, self.at = json.JSONDecoder().raw_decode(self.text, self.at)
        return value

    def until(self, mark: str) -> str:
        start, end = self.at, self.text.index(mark, self.at)
        self.at = end + len(mark)
        return self.text[start:end]


@dataclasses.dataclass(frozen=True)
class Tagged:
    """Each argument has tags of its own. A string is bare, and any other value is JSON."""

    before: str
    after: str
    gap: str = "\n"

    @property
    def never_in_value(self) -> tuple[str, str]:
        """A value that holds the next argument's tag has lost its own end."""
        return self.after.strip(), self.before.partition("KEY")[0]

    def read(self, cursor: _Cursor, parameters: Schema) -> dict[str, Any]:
        arguments, (closing, opening) = {}, self.never_in_value
        while found := cursor.accept(self.before):
            key, text = found["key"].strip(), cursor.until(closing)
            if opening in text:
                raise ValueError("an argument is not closed")
            if self.before.endswith("\n"):
                text = text.removeprefix("\n").removesuffix("\n")
            if (quoted := found.groupdict().get("quoted")) is None:
                arguments[key] = typed(text, key, parameters)
            else:
                arguments[key] = text if quoted == "true" else json.loads(text)
        return arguments


@dataclasses.dataclass(frozen=True)
class Braced:
    """The arguments are like a JSON object, but keys are bare and a token quotes strings."""

    quote: str

    def read(self, cursor: _Cursor, parameters: Schema) -> Any:
        quote = regex.escape(self.quote)
        strings = rf'{quote}(?P<string>.*?){quote}|"(?:[^"\\]|\\.)*+"'
        written = cursor.expect(regex.compile(rf'(?s)(?>{strings}|[^<"]++)*+'))[0]

        def as_json(found: regex.Match) -> str:
            if (text := found["key"] or found["string"]) is not None:
                return json.dumps(text)
            return "null" if found[0] == "None" else found[0]  # Its first template wrote that.

        keys = r'(?<=[{,])\s*+(?P<key>[^{}\[\],:<"]++)(?=:)'
        return json.loads(regex.sub(f"(?s){strings}|{keys}|None", as_json, written))


_SPACE = regex.compile(r"\s*")
_OBJECT = '{"name": "NAME", "arguments": '


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """A block is `opening`, calls and `closing`, and a call is `head`, arguments and `tail`."""

    signs: tuple[str, ...]  # A template of this format shows all of these.
    opening: str
    head: str
    tail: str
    closing: str
    arguments: Tagged | Braced | None = None  # None for JSON.
    between_calls: str | None = None  # None if a block holds one call.
    between_blocks: str | None = None  # None if a reply holds one block.
    other_opening: str | None = None  # A model may write this in place of `opening`.
    # What is read as `opening` and as `head`, where models write them in more than one way.
    opening_pattern: str | None = None
    head_pattern: str | None = None

    @property
    def openings(self) -> list[str]:
        return [self.opening, *filter(None, [self.other_opening])]

    @property
    def start(self) -> str:
        """The pattern of a block's beginning."""
        return f"(?:{self._opening.pattern}){self._call_start.pattern}"

    def read(
        self, text: str, start: int, tools: Mapping[str, Schema], *, is_whole: bool
    ) -> tuple[list[ToolCall], int] | None:
        """The calls of the block at `start` and its end, if it is whole and calls only `tools`.

        More text never changes a result, so a stream can ask until it gets one. Once the reply
        `is_whole`, a faulty block gives the calls before its fault, and where the faulty one began.
        """
        cursor, calls, sound = _Cursor(text, start), [], None
        try:
            cursor.expect(_SPACE)
            cursor.expect(self._opening)
            while True:
                calls.append(self._call(cursor, tools))
                if cursor.accept(self.closing):
                    return calls, cursor.at
                if self.between_calls is None:
                    return None
                cursor.expect(self.between_calls)
                if is_whole and self._call_start.match(text, cursor.at):
                    sound = len(calls), cursor.at
        except (ValueError, RecursionError):
            return sound and (calls[: sound[0]], sound[1])

    def _call(self, cursor: _Cursor, tools: Mapping[str, Schema]) -> ToolCall:
        if self.head == _OBJECT:
            return checked_call(cursor.json(), tools)
        cursor.expect(_SPACE)
        name = cursor.expect(self._head)["name"]
        arguments = (
            self.arguments.read(cursor, tools.get(name, {})) if self.arguments else cursor.json()
        )
        cursor.expect(self.tail)
        return checked_call({"name": name, "arguments": arguments}, tools)

    @functools.cached_property
    def _opening(self) -> regex.Pattern:
        return regex.compile(self.opening_pattern or "|".join(map(loose, self.openings)))

    @functools.cached_property
    def _call_start(self) -> regex.Pattern:
        return regex.compile(r"\s*\{" if self.head == _OBJECT else rf"\s*(?:{self._head.pattern})")

    @functools.cached_property
    def _head(self) -> regex.Pattern:
        return regex.compile(self.head_pattern or loose(self.head))


def checked_call(call: Any, tools: Mapping[str, Schema]) -> ToolCall:
    """Of an object with a name and arguments. Raises ValueError unless it calls one of `tools`."""
    name = call.get("name") if isinstance(call, dict) else None
    if not isinstance(name, str) or name not in tools:
        raise ValueError("no such tool")
    if "arguments" not in call and set(call) - {"name", "id", "type", "parameters"}:
        raise ValueError("the arguments are misplaced")
    arguments = call.get("arguments", call.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    require_plain_json(arguments)
    return ToolCall(name, arguments)


def _dsml(block: str, space: str = "") -> CallFormat:
    """DeepSeek's from V3.2 on. The versions differ in their tags' names."""
    mark = f"｜DSML｜{space}"
    return CallFormat(
        (f"<{mark}{block}>",),
        f"<{mark}{block}>\n",
        f'<{mark}invoke name="NAME">\n',
        f"</{mark}invoke>\n",
        f"</{mark}{block}>",
        Tagged(f'<{mark}parameter name="KEY" string="QUOTED">', f"</{mark}parameter>"),
        between_calls="",
    )


def _glm(sign: str, gap: str) -> CallFormat:
    return CallFormat(
        (sign,),
        "<tool_call>",
        f"NAME{gap}",
        "",
        "</tool_call>",
        Tagged(f"<arg_key>KEY</arg_key>{gap}<arg_value>", "</arg_value>", gap),
        between_blocks=gap,
    )


_RECIPIENT = rf"\s*to=functions\.(?P<name>{NAME})\s*"
_CHANNEL = r"<\|channel\|>(?:commentary|analysis)"

# The first whose signs a template shows is its format.
FORMATS = {
    "harmony": CallFormat(
        ("<|channel|>", "<|call|>"),
        "<|channel|>commentary to=",
        "functions.NAME <|constrain|>json<|message|>",
        "",
        "",
        opening_pattern=r"(?:<\|start\|>assistant)?",
        head_pattern=rf"(?:{_RECIPIENT}{_CHANNEL}|{_CHANNEL}{_RECIPIENT})"
        r"\s*(?:<\|constrain\|>)?\s*\w*\s*<\|message\|>",
    ),
    "gemma4": CallFormat(
        ("<|tool_call>",),
        "<|tool_call>",
        "call:NAME",
        "",
        "<tool_call|>",
        Braced('<|"|>'),
        between_blocks="",
    ),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", " "),
    "deepseek_v3": CallFormat(
        ("<｜tool▁calls▁begin｜>", "```json"),
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        "\n```<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
        between_calls="\n",
    ),
    "deepseek_v31": CallFormat(
        ("<｜tool▁calls▁begin｜>",),
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
        between_calls="",
    ),
    "kimi": CallFormat(
        ("<|tool_calls_section_begin|>",),
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
        between_calls="",
        head_pattern=rf"<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>{NAME}):\d+"
        r"\s*<\|tool_call_argument_begin\|>",
    ),
    "minimax": CallFormat(
        ("<minimax:tool_call>",),
        "<minimax:tool_call>\n",
        '<invoke name="NAME">\n',
        "</invoke>\n",
        "</minimax:tool_call>",
        Tagged('<parameter name="KEY">', "</parameter>"),
        between_calls="",
    ),
    "glm45": _glm("</arg_key>\n", "\n"),
    "glm47": _glm("<arg_key>", ""),
    "qwen_xml": CallFormat(
        ("<tool_call>", "<function="),
        "<tool_call>\n",
        "<function=NAME>\n",
        "</function>\n",
        "</tool_call>",
        Tagged("<parameter=KEY>\n", "\n</parameter>"),
        between_blocks="\n",
    ),
    "granite": CallFormat(
        ("<|tool_call|>",),
        "<|tool_call|>[",
        _OBJECT,
        "}",
        "]",
        between_calls=", ",
        other_opening="<tool_call>[",  # Granite 3.1 spells this out.
    ),
    "qwen_json": CallFormat(
        ("<tool_call>",), "<tool_call>\n", _OBJECT, "}", "\n</tool_call>", between_blocks="\n"
    ),
    "mistral": CallFormat(
        ("[TOOL_CALLS]", "[ARGS]"), "[TOOL_CALLS]", "NAME[ARGS]", "", "", between_blocks=""
    ),
    "mixtral": CallFormat(
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS] [",
        _OBJECT,
        "}",
        "]",
        between_calls=", ",
    ),
}
