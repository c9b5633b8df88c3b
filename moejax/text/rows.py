"""The rows of a user's file, one at a time: its lines, or its JSON values."""

import collections
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moejax.errors import InputError

_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.
_FILLED_LINE = re.compile(r"\S[^\n]*")
_LIKE_ROWS = re.compile(r'(?:[\[{]\s*){1,3}"')
_NAMES_SHOWN = 8


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers, and without the spaces around them."""
    number, counted = 1, 0
    for match in _FILLED_LINE.finditer(text):
        number, counted = number + text.count("\n", counted, match.start()), match.start()
        yield number, match[0].rstrip()


def is_json(path: Path, text: str) -> bool:
    """Whether its name says so, its first line is an object, or all of it is rows of JSON."""
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    start = _skip(text, 0)
    if not _LIKE_ROWS.match(text, start):
        return False
    try:
        if text[start] == "{" and _fills_line(text, start):
            return True
        collections.deque(json_rows(path, text), maxlen=0)
    except InputError as error:
        warnings.warn(f"{error}, so the file is read as plain text", stacklevel=2)
        return False
    return True


def json_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value of JSON Lines, indented or not, or each item of an array, with its first line."""
    number, counted, at = 1, 0, _skip(text, 0)
    in_array = text.startswith("[", at) and not _is_one_of_several(text, at)
    at = _skip(text, at + in_array)
    while at < len(text) or in_array:
        if in_array and text.startswith("]", at):  # Another array may follow.
            in_array = text.startswith("[", at := _skip(text, at + 1))
            at = _skip(text, at + in_array)
            continue
        number, counted = number + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
            at = _skip(text, at)
            if in_array and not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        except InputError as error:
            raise InputError(f"{path}, line {number}, {error}") from None
        except (ValueError, RecursionError) as error:
            reason = "nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"{path}, line {number}, is not JSON ({reason})") from None
        yield number, value
        at = _skip(text, at + (in_array and text.startswith(",", at)))


def warn_of_fields(path: Path, fields: Mapping[str, object], fate: str) -> None:
    if fields:
        shown = ", ".join(f"{name:.40}" for name in list(fields)[:_NAMES_SHOWN])
        more = ", ..." * (len(fields) > _NAMES_SHOWN)
        warnings.warn(f"{path}: {fate}: {shown}{more}", stacklevel=3)


def is_id(key: str) -> bool:
    return key == "id" or key.endswith("_id")


def _skip(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def _fills_line(text: str, start: int) -> bool:
    end = text.find("\n", start)
    try:
        json.loads(text[start : None if end < 0 else end])
    except (ValueError, RecursionError):
        return False
    return True


def _is_one_of_several(text: str, start: int) -> bool:
    """Whether the array here is the first row of JSON Lines."""
    end = text.find("\n", start)
    return end >= 0 and _skip(text, end) < len(text) and _fills_line(text, start)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"has the field {key!r:.40} twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
