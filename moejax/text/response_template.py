"""A checkpoint's own description of its replies, which transformers reads."""

import itertools
from collections.abc import Mapping
from typing import Any

from moejax.errors import InputError
from moejax.text.call_formats import checked_call
from moejax.text.tools import Schema, ToolCall

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CLOSINGS_TRIED = 8  # An argument may hold the mark that closes a call.


class ResponseTemplate:
    """Its attributes are the patterns of a reply's marks, or None where it has no such mark."""

    def __init__(self, given: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            template = load_response_template(given)
        except (ValueError, TypeError) as error:
            raise InputError(f"tokenizer_config.json: response_template: {error}") from None

        thought = next((template.fields[key] for key in _REASONING if key in template.fields), None)
        self._calls = template.fields.get("tool_calls")
        self.call_opening, _ = _patterns(self._calls)
        self.thought = _patterns(thought) if all(_patterns(thought)) else (None, None)
        self.thought_tags: tuple[str, str] | None = None  # If they are plain text.
        if thought and thought.open_literals and thought.close_literals:
            self.thought_tags = thought.open_literals[0], thought.close_literals[0]
        opening, closing = _patterns(template.fields.get("content"))
        self.silent = [opening, closing, opening and template.start_anchor_re.pattern]
        fields = {"tool_calls": given["fields"].get("tool_calls")}
        self._calls_alone = given | {"fields": fields, "defaults": {}}

    def read(
        self, text: str, start: int, tools: Mapping[str, Schema], ending: str | None
    ) -> tuple[list[ToolCall], int] | None:
        """As `CallFormat.read`, but only of a whole reply, since any of its marks might grow.

        `ending` is the stop token, which may be what closes a call, or None if there was none.
        """
        from transformers.utils.chat_parsing import parse_response

        calls, whole = self._calls, text + (ending or "")
        if not (calls and calls.open_re and (opened := calls.open_re.match(text, start))):
            return None
        ends = [len(text)] * (ending is not None)
        if calls.close_re:
            closings = itertools.islice(
                calls.close_re.finditer(whole, opened.end()), _CLOSINGS_TRIED
            )
            ends = [each.end() for each in closings if each.start() < len(text) or ends]
        offered: Any = [{"name": name, "parameters": schema} for name, schema in tools.items()]
        for end in ends:
            try:
                parsed = parse_response(
                    whole[start:end], self._calls_alone, prefix="", tools=offered
                )
                found = [checked_call(each, tools) for each in _flattened(parsed["tool_calls"])]
            except (ValueError, KeyError, RecursionError):
                continue
            if found and end > start:
                return found, min(end, len(text))
        return None


def _patterns(field: Any) -> tuple[str | None, str | None]:
    opening, closing = (field.open_re, field.close_re) if field else (None, None)
    return opening and opening.pattern, closing and closing.pattern


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [call for each in value for call in _flattened(each)]
    return [value.get("function", value) if isinstance(value, dict) else value]
