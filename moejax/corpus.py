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

WINDOW, MAX_WINDOWS = 512, 4096
NO_TOKENIZER = "a model with no tokenizer.json"
# Only about this much text is tokenized for each token wanted, however long the file is.
_CHARACTERS_PER_TOKEN = 16
_LABELS = ("role", "from", "id", "type")


def read_corpus(path: Path) -> str:
    """Plain text, or JSON Lines if the name says so or the first line is a JSON object."""
    text = read_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _is_object(text):
        lines = enumerate(text.split("\n"), start=1)
        rows = (_row_text(path, number, line) for number, line in lines if line.strip())
        text = "\n\n".join(filter(None, rows))
    if not text.strip():
        raise InputError(f"{path} has no text; give plain text, or JSON Lines with a text field")
    return text


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text.lstrip().partition("\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _row_text(path: Path, number: int, line: str) -> str:
    try:
        return "\n".join(_strings(json.loads(line)))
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
