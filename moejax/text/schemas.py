"""Checks a JSON schema for what llguidance would take too long over, crash on, or let pass."""

import json
import urllib.parse
from collections.abc import Mapping
from typing import Any

from moejax.errors import InputError

MAX_CHARACTERS = 2**18
MAX_DEPTH = 64
MAX_REFERENCE_LEVELS = 8192  # The depths of every $ref, added up. It bounds llguidance's recursion.


def checked_schema(schema: Any) -> dict[str, Any]:
    """A copy of plain JSON values."""
    if schema is True:
        return {}
    if not isinstance(schema, Mapping):
        raise InputError("a JSON schema must be an object, or true")
    references = _references(schema)
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not valid JSON: {error}") from None
    if len(text) > MAX_CHARACTERS:
        raise _too_large()
    _require_an_end(plain := json.loads(text), references)
    return plain


def _references(schema: Mapping[str, Any]) -> list[str]:
    """Level by level, so that neither depth nor a cycle can exhaust the stack."""
    level: list[Any] = [schema]
    references, members, levels = [], 0, 0
    for depth in range(1, MAX_DEPTH + 1):
        if (members := members + sum(map(len, level))) > MAX_CHARACTERS:
            raise _too_large()
        named = (each.get("$ref") for each in level if isinstance(each, Mapping))
        references += (found := [each for each in named if isinstance(each, str)])
        levels += depth * len(found)
        values = (each.values() if isinstance(each, Mapping) else each for each in level)
        level = [each for own in values for each in own if isinstance(each, dict | list | tuple)]
    if level:
        raise InputError(f"the schema is too deep; the limit is {MAX_DEPTH} levels of JSON")
    if levels > MAX_REFERENCE_LEVELS:
        raise InputError(
            f"the schema has too many $ref: the levels of JSON at which they stand add up to"
            f" {levels}, and the limit is {MAX_REFERENCE_LEVELS}"
        )
    for outside in (each for each in references if not each.startswith("#")):
        raise InputError(f"a $ref must begin with #, since none is fetched: {outside[:100]!r}")
    return references


def _require_an_end(schema: dict[str, Any], references: list[str]) -> None:
    """Refuses a schema whose every value would have to contain another such value."""

    def is_endless(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        needed = list(_field(part, "allOf", list))
        if part.get("type") == "object":
            names = {name for name in _field(part, "required", list) if isinstance(name, str)}
            needed += map(_field(part, "properties", dict).get, names)
        if part.get("type") == "array" and _field(part, "minItems", int):
            needed += _field(part, "prefixItems", list)[:1] or [part.get("items")]
        choices = filter(None, (_field(part, name, list) for name in ("anyOf", "oneOf")))
        return (
            _field(part, "$ref", str) in endless
            or any(map(is_endless, needed))
            or any(all(map(is_endless, each)) for each in choices)
        )

    endless = {each: target(schema, each) for each in references}
    for _ in range(MAX_DEPTH):
        if not is_endless(schema):
            return
        if not (ending := [name for name, part in endless.items() if not is_endless(part)]):
            break
        for name in ending:
            del endless[name]
    raise InputError(
        f"the schema cannot be met: it requires $ref within $ref without end, or {MAX_DEPTH} deep"
    )


def target(schema: Any, reference: str) -> Any:
    """None for an anchor, and for a pointer to nothing, which llguidance reports."""
    anchor, *steps = urllib.parse.unquote(reference[1:]).split("/")
    for step in steps:
        if isinstance(schema, list):
            schema = {str(index): each for index, each in enumerate(schema)}
        key = step.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return None if anchor else schema


def _field(part: dict[str, Any], name: str, kind: type) -> Any:
    return value if isinstance(value := part.get(name), kind) else kind()


def _too_large() -> InputError:
    return InputError(f"the schema is too large; the limit is {MAX_CHARACTERS} characters")
