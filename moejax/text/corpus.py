"""Users' text for evaluation and calibration: reading it, and cutting it into windows of tokens."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from moejax.errors import InputError
from moejax.files import read_text

WINDOW, MAX_WINDOWS, MAX_PROMPTS = 512, 4096, 1_000_000
NO_TOKENIZER = "a model with no tokenizer.json"
# Only about this much text is tokenized for each token wanted, however long the file is.
_CHARACTERS_PER_TOKEN = 16
_LABELS = ("role", "from", "id", "type")


def read_corpus(path: Path) -> str:
    """Plain text, or JSON Lines if the name says so or the first line is a JSON object."""
    text = read_text(path)
    if _is_json_lines(path, text):
        rows = (
            _row(path, number, line, lambda row: "\n".join(_strings(row)))
            for number, line in _lines(text)
        )
        text = "\n\n".join(filter(None, rows))
    if not text.strip():
        raise InputError(f"{path} has no text; give plain text, or JSON Lines with a text field")
    return text


def read_prompts(path: Path) -> list[Any]:
    """One to a line. In JSON Lines: a string, `prompt`, `text`, `messages`, or the first turn."""
    lines = list(_lines(text := read_text(path)))
    if not 0 < len(lines) <= MAX_PROMPTS:
        raise InputError(f"{path} has {len(lines)} prompts; give from 1 to {MAX_PROMPTS:,}")
    if not _is_json_lines(path, text):
        return [line.strip() for _, line in lines]
    prompts = [_row(path, number, line, _prompt) for number, line in lines]
    if None in prompts:
        raise InputError(
            f"{path}, line {lines[prompts.index(None)][0]}, has no prompt, text, messages or turns"
        )
    return prompts


def _prompt(row: Any) -> Any:
    if not isinstance(row, dict):
        return row if row and isinstance(row, str) else None
    fields = {key.lower(): value for key, value in row.items()}
    if isinstance(messages := fields.get("messages"), list) and messages:
        return messages if all(isinstance(each, dict) for each in messages) else None
    found = fields.get("prompt") or fields.get("text") or fields.get("turns")
    first = found[0] if isinstance(found, list) and found else found
    return first if first and isinstance(first, str) else None


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip())


def _is_json_lines(path: Path, text: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _row(path: Path, number: int, line: str, read: Callable[[Any], Any]) -> Any:
    try:
        return read(json.loads(line))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}, line {number}, is not JSON ({getattr(error, 'msg', 'nested too deeply')});"
            " JSON Lines has one whole value on each line"
        ) from None


def _strings(value: Any) -> Iterator[str]:
    """A row's `text` field or, without one, all its strings but labels and ids."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        fields = {key.lower(): item for key, item in value.items()}
        for key in ["text"] if "text" in fields else fields:
            if key not in _LABELS and not key.endswith("_id"):
                yield from _strings(fields[key])


def parse_token_ids(text: str, *, required_by: str) -> list[int]:
    """Whole numbers between commas or spaces, with or without brackets."""
    words = text.strip().strip("[]").replace(",", " ").split()
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise InputError(f"{required_by} takes token ids, such as 1,2,3, not {word[:40]!r}")
    return [int(word) for word in words]


def cut_windows(
    text: str | Sequence[int] | ArrayLike,
    encode: Callable[[str], Sequence[int]] | None,
    count: int,
    size: int,
    *,
    spread: bool = False,
) -> Int[np.ndarray, "windows size"]:
    """Up to `count` windows of `size` tokens: the first ones, or ones `spread` over the text.

    Without `encode`, text is read as token ids.
    """
    if not 1 <= count <= MAX_WINDOWS or size < 4:
        raise InputError(f"choose from 1 to {MAX_WINDOWS} windows, of at least 4 tokens")
    if not isinstance(text, str):
        ids = np.asarray(text)
    elif encode is None:
        ids = np.asarray(parse_token_ids(text, required_by=NO_TOKENIZER))
    else:
        reach = size * _CHARACTERS_PER_TOKEN
        excerpt, stride = text[: count * reach], len(text) // count
        if spread and stride > reach:
            excerpt = "".join(
                text[i * stride : i * stride + reach - 1] + "\n" for i in range(count)
            )
        ids = np.asarray(encode(excerpt))
        if len(ids) < count * size and len(excerpt) < len(text):
            ids = np.asarray(encode(text))
    available = len(ids) // size
    if not available:
        raise InputError(
            f"the text is too short: it has {len(ids)} tokens, and at least {size} are needed"
            f" (about {size * 3 // 4} words)"
        )
    windows = ids[: available * size].reshape(available, size)
    if spread and available > count:
        return windows[np.arange(count) * available // count]
    return windows[:count]
