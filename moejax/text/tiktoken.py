"""Kimi's vocabulary, which is published as tiktoken ranks and a Python file that is never run."""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_text

_MAX_TOKEN_BYTES, MAX_ADDED_TOKENS = 1024, 65536

# Kimi cuts text as o200k does, but that a run of Han characters is a piece of its own.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)

# Byte-level vocabularies spell the bytes that do not print as the characters from 256 up.
_UNPRINTED = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_UNPRINTED)}
BYTES = {chr(_SPELLING.get(byte, byte)): byte for byte in range(256)}


class _Added(pydantic.BaseModel):
    content: str = pydantic.Field(min_length=1)
    special: bool = True


class _Settings(pydantic.BaseModel):
    added_tokens_decoder: dict[int, _Added]


def reserved_name(index: int) -> str:
    return f"<|reserved_token_{index}|>"


def from_tiktoken(path: Path, settings: Mapping[str, Any]) -> str:
    """A tokenizer.json that gives the ids that tiktoken would. `settings` name the added tokens.

    transformers' converter needs the tiktoken package, and cuts text by another model's pattern.
    """
    ranks = _read_ranks(path)
    # tiktoken joins whichever neighbours make the token of the lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    origin = path.with_name("tokenizer_config.json")
    named = validated(_Settings, settings, origin).added_tokens_decoder
    if not all(0 <= index - len(ranks) < MAX_ADDED_TOKENS for index in named):
        raise InputError(f"{origin}: added tokens must follow the {len(ranks)} of {path.name}")
    # The library numbers added tokens in turn, so the gaps between them need names too.
    added: dict[str, dict[str, Any]] = {}
    exact = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    for index in range(len(ranks), max(named, default=0) + 1):
        token = named.get(index) or _Added(content=reserved_name(index))
        if token.content in added or token.content in ranks:
            raise InputError(f"{origin}: the token {token.content} has two ids")
        added[token.content] = {"id": index} | token.model_dump() | exact
    split = {"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated"}
    bytewise = {"type": "ByteLevel"}
    steps = [
        split | {"invert": False},
        bytewise | dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False),
    ]
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": list(added.values()),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[1],
            "model": {"type": "BPE", "vocab": ranks, "merges": merges, "ignore_merges": True},
        }
    )


def _read_ranks(path: Path) -> dict[str, int]:
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                encoded, rank = line.split()
                token = base64.b64decode(encoded, validate=True)
                ranks[token.decode("latin-1").translate(_SPELLING)] = int(rank)
            except ValueError:
                raise InputError(f"{path}, line {number}: expected base64 and a rank") from None
            if len(token) > _MAX_TOKEN_BYTES:
                raise InputError(f"{path}, line {number}: a token is over {_MAX_TOKEN_BYTES} bytes")
    whole = BYTES.keys() <= ranks.keys()
    if not whole or sorted(ranks.values()) != list(range(len(ranks))):
        raise InputError(f"{path} must have a token for each byte, and ranks that count from 0")
    return ranks
