"""The tools that a model is offered, and its calls of them."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from moejax.errors import InputError
from moejax.text import library
from moejax.text.schemas import target

NAME = r"[\w./:-]{1,128}"
MAX_TOOLS = 1024
Schema = Mapping[str, Any]
ToolLike = Mapping[str, Any] | Callable[..., Any]
_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As some templates spell them.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""  # A `tool` message answers the call by this, as its `tool_call_id`.


def named_tools(tools: Sequence[ToolLike]) -> dict[str, dict[str, Any]]:
    """Each tool in OpenAI's shape, by its name."""
    if not isinstance(tools, list | tuple):
        raise InputError("tools must be a list")
    if len(tools) > MAX_TOOLS:
        raise InputError(f"there may be {MAX_TOOLS} tools at most, not {len(tools)}")
    named: dict[str, dict[str, Any]] = {}
    for index, given in enumerate(tools):
        tool = _described(given) if inspect.isroutine(given) else given
        if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
            raise InputError(f'tool {index} is not of the type "function"')
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or not re.fullmatch(NAME, name):
            raise InputError(f"tool {index} needs a name of up to 128 letters, digits and _-./:")
        if name in named:
            raise InputError(f"two tools are named {name}")
        if "input_schema" in function and "parameters" not in function:
            raise InputError(f'{name} has its schema in "input_schema"; name that "parameters"')
        parameters = function.get("parameters") or {}
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise InputError(f"the parameters of {name} must be the JSON schema of an object")
        named[name] = {**tool} if "function" in tool else {"type": "function", "function": tool}
    return named


def _described(function: Any) -> dict[str, Any]:
    utils = library.transformers().utils.chat_template_utils
    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise InputError(f"{function.__name__} cannot be a tool: {error}") from None


def resolved(schema: Any, root: Schema) -> Schema:
    """A schema with its references within `root` followed, as far as they lead anywhere."""
    seen = set()
    while isinstance(schema, Mapping) and isinstance(path := schema.get("$ref"), str):
        if path in seen or not isinstance(found := target(root, path), Mapping):
            break
        seen.add(path)
        schema = {**found, **{key: value for key, value in schema.items() if key != "$ref"}}
    return schema if isinstance(schema, Mapping) else {}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """A schema's branches through `anyOf` and `oneOf`, each with what its parents say."""
    found: list[Schema] = []
    seen = set()
    waiting: list[tuple[Any, Schema]] = [(schema, {})]
    while waiting:
        given, inherited = waiting.pop()
        if id(given) in seen:
            continue
        seen.add(id(given))
        merged = {**inherited, **resolved(given, root)}
        branches = merged.pop("anyOf", None) or merged.pop("oneOf", None)
        if not branches and isinstance(only := merged.get("allOf"), list) and len(only) == 1:
            branches = merged.pop("allOf")
        if isinstance(branches, list):
            waiting += [(branch, merged) for branch in reversed(branches)]
        else:
            found.append(merged)
    return found


def listed_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def types_of(schema: Schema) -> set[str]:
    """The JSON types that one of the `alternatives` allows."""
    if (values := listed_values(schema)) is not None:
        return {_JSON_TYPES.get(type(value), "object") for value in values}
    named = schema.get("type", [*_JSON_TYPES.values()])
    types = set(map(str, named)) if isinstance(named, list) else {str(named)}
    return types | {"null"} if schema.get("nullable") else types


def typed(text: str, key: str, parameters: Schema) -> Any:
    """An argument that was written without quotes, as the type that its schema gives it."""
    properties = resolved(parameters, parameters).get("properties")
    schema = properties.get(key) if isinstance(properties, Mapping) else None
    branches = alternatives(schema, parameters)
    types = set().union(*map(types_of, branches))
    if types <= {"string"} or any(text in (listed_values(each) or ()) for each in branches):
        return text
    try:
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        require_plain_json(value)
    except (ValueError, RecursionError):
        return text
    kind = _JSON_TYPES[type(value)]
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return value if fits or "string" not in types else text


def require_plain_json(value: Any) -> None:
    """Raises ValueError for what Python reads but no client could: NaN, or half a character."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
