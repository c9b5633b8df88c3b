"""Reads the files that come with a vocabulary: added tokens, named tokens and chat templates."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import tokenizers

from moejax.errors import InputError, validated
from moejax.files import read_json, read_text
from moejax.text import library
from moejax.text.tiktoken import MAX_ADDED_TOKENS, from_tiktoken, reserved_name
from moejax.text.vocabulary import Vocabulary


class _Token(pydantic.BaseModel):
    content: str
    special: bool = False
    normalized: bool | None = None
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Named(pydantic.BaseModel):
    name: str
    template: str


class _Config(pydantic.BaseModel):
    added_tokens_decoder: dict[int, _Token] | None = None
    additional_special_tokens: list[str | _Token] | None = None
    extra_special_tokens: list[str | _Token] | dict[str, str | _Token] | None = None
    chat_template: str | list[_Named] | dict[str, str] | None = None
    add_bos_token: bool | None = None


@dataclasses.dataclass(frozen=True)
class Saved:
    vocabulary: tokenizers.Tokenizer
    special_tokens: dict[str, str]  # Such as `eos_token`.
    endings: list[str]  # The files may disagree on `eos_token`.
    templates: dict[str, str]  # Such as `default` and `tool_use`.
    adds_bos: bool  # DeepSeek asks for its first token here, and not in tokenizer.json.
    response_template: dict[str, Any] | None


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_saved(folder: Path) -> Saved:
    origin = folder / "tokenizer_config.json"
    mapped = optional_json(folder / "special_tokens_map.json")
    fields = mapped | {key: each for key, each in optional_json(origin).items() if each is not None}
    if template := optional_json(folder / "chat_template.json").get("chat_template"):
        fields["chat_template"] = template
    config = validated(_Config, fields, origin)
    extra = fields.get("extra_special_tokens")
    named = _named_tokens(fields | (extra if isinstance(extra, dict) else {}))
    endings = [
        token
        for name, token in [*_named_tokens(mapped).items(), *named.items()]
        if name in ("eos_token", "eot_token")
    ]
    others = config.additional_special_tokens or []
    others += config.extra_special_tokens if isinstance(config.extra_special_tokens, list) else []
    special = [each if isinstance(each, str) else each.content for each in others]
    special += named.values()

    vocabulary = _parsed(folder, fields)
    known, listed = Vocabulary(vocabulary), config.added_tokens_decoder
    if listed is None:  # Older checkpoints list them apart.
        origin = folder / "added_tokens.json"
        listed = {
            index: _Token(content=name, special=name in special)
            for name, index in validated(dict[str, int], optional_json(origin), origin).items()
            if known.id_of(name) is None
        }
    settings = {
        "added_tokens_decoder": _added(known, listed, origin),
        # One character, such as "!" for padding, goes on being text.
        "extra_special_tokens": [each for each in special if len(each) > 1],
    }
    vocabulary = library.configured(vocabulary, settings).backend_tokenizer
    templates, adds_bos = _templates(folder, config), bool(config.add_bos_token)
    replies = given if isinstance(given := fields.get("response_template"), dict) else None
    return Saved(vocabulary, named, endings, templates, adds_bos, replies)


def _named_tokens(fields: Mapping[str, Any]) -> dict[str, str]:
    values = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_token")
    }
    return {name: token for name, token in values.items() if isinstance(token, str)}


def _parsed(folder: Path, fields: Mapping[str, Any]) -> tokenizers.Tokenizer:
    if (path := folder / "tokenizer.json").exists():
        source = read_text(path)
    else:
        source = from_tiktoken(path := folder / "tiktoken.model", fields)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises plain Exception.
        raise InputError(f"{path} cannot be read: {error}") from None


def _added(
    vocabulary: Vocabulary, listed: Mapping[int, _Token], origin: Path
) -> dict[int, tokenizers.AddedToken]:
    """New tokens are numbered in turn, so each keeps its id only if the gaps are filled too."""
    size, kept = len(vocabulary), {}
    for index, token in listed.items():
        known = vocabulary.id_of(token.content)
        if token.content and (known == index or (known is None and index >= size)):
            kept[index] = token
        else:
            warnings.warn(
                f"{origin}: {token.content!r} cannot be token {index}, since tokenizer.json says"
                " otherwise; that entry is not used",
                stacklevel=2,
            )
    if (last := max(kept, default=0)) >= size + MAX_ADDED_TOKENS:
        raise InputError(f"{origin}: token {last} is far beyond the vocabulary of {size}")
    for index in range(size, last):
        kept.setdefault(index, _Token(content=reserved_name(index), special=True))
    return {
        index: tokenizers.AddedToken(**token.model_dump(exclude_none=True))
        for index, token in kept.items()
    }


def _templates(folder: Path, config: _Config) -> dict[str, str]:
    found = config.chat_template or {}
    if isinstance(found, list):
        found = {each.name: each.template for each in found}
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    saved = {name: read_text(path) for name, path in files.items() if path.exists()}
    return ({"default": found} if isinstance(found, str) else found) | saved
