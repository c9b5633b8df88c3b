"""Users' text for evaluation and calibration: reading it, and cutting it into windows of tokens."""

import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int

from moejax.errors import InputError
from moejax.files import read_text
from moejax.text.rows import is_id, is_json, json_rows, warn_of_fields

WINDOW, MAX_WINDOWS = 512, 4096
NO_TOKENIZER = "a model with no tokenizer.json"
# At first, only about this much text is tokenized for each token wanted, however long the file is.
_CHARACTERS_PER_TOKEN = 16
_LABELS = ("role", "from", "type")
_WORD = re.compile(r"(-?[0-9]{1,18})(?![^\s,])|[^\s,]+")


def read_corpus(path: Path) -> str:
    """Plain text as it is, or the texts of rows of JSON with blank lines between them."""
    text = read_text(path)
    if is_json(path, text):
        text = _joined_rows(path, text)
    if not text or text.isspace():
        raise InputError(f"{path} has no text; give plain text, or JSON Lines with a text field")
    return text


def _joined_rows(path: Path, text: str) -> str:
    joined, skipped, first_skipped = io.StringIO(), 0, 0
    fields, unread = dict[str, None](), dict[str, None]()
    for number, row in json_rows(path, text):
        try:
            found = list(_strings(row, "", unread))
        except RecursionError:
            raise InputError(f"{path}, line {number}, is nested too deeply") from None
        if len(keys := dict.fromkeys(key for key, _ in found)) > 1:
            fields |= keys
        if not found:
            skipped, first_skipped = skipped + 1, first_skipped or number
        elif own := "\n".join(string for _, string in found):
            joined.write("\n\n" * bool(joined.tell()) + own)
    warn_of_fields(path, fields, "where a row has no text field, these are joined")
    warn_of_fields(path, unread, "only the field text is read, and not these")
    if skipped and joined.tell():
        message = f"{path}: {skipped:,} of the rows have no text, the first on line {first_skipped}"
        warnings.warn(message, stacklevel=3)
    return joined.getvalue()


def _strings(value: Any, name: str, unread: dict[str, None]) -> Iterator[tuple[str, str]]:
    """A row's `text` field or, without one, all its strings but labels and ids, with their keys."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, name, unread)
    elif isinstance(value, dict):
        fields = [(key.strip().lower(), item) for key, item in value.items()]
        has_text = any(key == "text" for key, _ in fields)
        for key, item in fields:
            if key in _LABELS or is_id(key):
                continue
            if key == "text" or not has_text:
                yield from _strings(item, key, unread)
            elif item and isinstance(item, str | list):
                unread[key] = None


def parse_token_ids(text: str, *, required_by: str) -> list[int]:
    """Whole numbers between commas or spaces, with or without brackets."""
    return list(_token_ids(text, required_by))


def _token_ids(text: str, required_by: str) -> Iterator[int]:
    for word in _WORD.finditer(text.strip().strip("[]")):
        if not word[1]:
            raise InputError(f"{required_by} takes token ids, such as 1,2,3, not {word[0][:40]!r}")
        yield int(word[1])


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
        wanted = itertools.islice(_token_ids(text, NO_TOKENIZER), None if spread else count * size)
        ids = np.fromiter(wanted, np.int64)
    else:
        ids = np.asarray(_enough_tokens(text, encode, count, size, spread))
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


def _enough_tokens(
    text: str, encode: Callable[[str], Sequence[int]], count: int, size: int, spread: bool
) -> Sequence[int]:
    reach, stride = size * _CHARACTERS_PER_TOKEN, len(text) // count
    while True:
        excerpt = text[: count * reach]
        if spread and stride > reach:
            excerpt = "".join(
                text[i * stride : i * stride + reach - 1] + "\n" for i in range(count)
            )
        ids = encode(excerpt)
        if len(ids) >= count * size or len(excerpt) == len(text):
            return ids
        reach *= 2
