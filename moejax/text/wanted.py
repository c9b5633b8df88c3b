"""What a request wants of its reply's form: the tools to offer, calls of them, or JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from moejax.errors import InputError, OptionError, blaming
from moejax.text.grammar import json_rule
from moejax.text.tools import ToolLike, named_tools


@dataclasses.dataclass(frozen=True)
class Wanted:
    tools: list[dict[str, Any]]  # For the template, in OpenAI's shape.
    callable: list[dict[str, Any]]  # The functions of those that may be called.
    must_call: bool
    parallel: bool
    answer_rule: str | None  # In Lark, for an answer in JSON.

    @classmethod
    def of(
        cls,
        tools: Sequence[ToolLike] | None,
        tool_choice: str | Mapping[str, Any] | None,
        parallel_tool_calls: bool | None,
        response_format: Mapping[str, Any] | None,
    ) -> Self:
        with blaming("response_format"):
            answer_rule = _answer_rule(response_format)
        with blaming("tools"):
            named = named_tools([] if tools is None else tools)
        if tool_choice == "none":  # A model that sees tools would write calls all the same.
            named = {}
        functions = {name: _with_parameters(tool["function"]) for name, tool in named.items()}
        must_call = tool_choice not in (None, "auto", "none")
        if must_call and not named:
            raise OptionError("tool_choice asks for a call, but there are no tools", "tool_choice")
        if must_call and tool_choice != "required":
            if not isinstance(name := _chosen_name(tool_choice), str) or name not in named:
                raise OptionError(
                    'tool_choice must be "none", "auto", "required" or one of the tools, not'
                    f" {name or tool_choice!r:.100}",
                    "tool_choice",
                )
            functions, parallel_tool_calls = {name: functions[name]}, False
        parallel = parallel_tool_calls in (None, True)
        # A deferred tool is described in a message, so the prompt's start stays in the cache.
        listed = [tool for tool in named.values() if not tool.get("defer_loading")]
        return cls(listed, [*functions.values()], must_call, parallel, answer_rule)


def _with_parameters(function: Mapping[str, Any]) -> dict[str, Any]:
    return {**function, "parameters": function.get("parameters") or {"properties": {}}}


def _chosen_name(choice: Any) -> Any:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    return function.get("name") if isinstance(function, Mapping) else function


def _answer_rule(given: Any) -> str | None:
    kind = given.get("type") if isinstance(given, Mapping) else given
    if given is None or kind == "text":
        return None
    if not isinstance(given, Mapping) or kind not in ("json_object", "json_schema"):
        raise InputError('response_format needs a "type" of text, json_object or json_schema')
    described = given.get("json_schema") or given
    schema = described.get("schema") if isinstance(described, Mapping) else None
    if schema is None and (kind == "json_schema" or described is not given):
        raise InputError('response_format needs {"json_schema": {"schema": ...}}')
    return json_rule(schema, strict=described.get("strict") is not False)
