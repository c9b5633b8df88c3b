"""Text to tokens and back, with the model's chat template and stop tokens."""

import functools
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from moejax.errors import InputError
from moejax.files import read_json, read_text
from moejax.text.template import render_chat
from moejax.text.tiktoken import BYTES, from_tiktoken

Messages = Sequence[Mapping[str, str]]
# Some vocabularies do not flag their role markers as special: DeepSeek's <｜User｜> is one.
_MARKER = re.compile(r"<[|｜].+[|｜]>")


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tiktoken.model"))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        settings = _optional_json(folder / "tokenizer_config.json")
        if (folder / "tokenizer.json").exists():
            self._source = read_text(folder / "tokenizer.json")
        else:
            self._source = from_tiktoken(folder / "tiktoken.model", settings).to_str()
        try:
            self._tokenizer = self._parse()
        except Exception as error:  # The library raises plain Exception.
            raise InputError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
        self._controls = {
            token.content: token_id
            for token_id, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special or _MARKER.fullmatch(token.content)
        }
        # Special tokens are saved as strings or as objects, in either file.
        self.special_tokens: dict[str, str] = {}
        self.stop_tokens: set[int] = set()
        for file in (_optional_json(folder / "special_tokens_map.json"), settings):
            for name, value in file.items():
                token = value.get("content") if isinstance(value, dict) else value
                if name.endswith("_token") and isinstance(token, str):
                    self.special_tokens[name] = token
                    token_id = self._tokenizer.token_to_id(token)
                    if name in ("eos_token", "eot_token") and token_id is not None:
                        self.stop_tokens.add(token_id)
        self.template = _find_template(folder, settings)
        self.stop_tokens |= self._end_of_turn()
        # DeepSeek asks for its first token here, and not in tokenizer.json.
        first = self.special_tokens.get("bos_token") if settings.get("add_bos_token") else None
        self._first = self._tokenizer.token_to_id(first) if first else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the text is not valid Unicode; pass it as UTF-8") from None
        # Unlike `encode`, this lets other threads run.
        [encoded] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids = encoded.ids
        if add_special_tokens and self._first is not None and ids[:1] != [self._first]:
            return [self._first, *ids]
        return ids

    def encode_chat(self, messages: Messages) -> list[int]:
        """The prompt for the assistant's next turn.

        A special token's name inside a message stays text: it cannot end a turn or forge a role.
        """
        names = map(re.escape, self._controls)
        special, marker = re.compile("|".join(names) or "(?!)"), uuid.uuid4().hex

        def mask(value: Any) -> Any:
            if not isinstance(value, str):
                return value
            return special.sub(lambda match: marker + match[0].encode().hex() + marker, value)

        masked = []
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise InputError("each message needs a role and a content, both text")
            masked.append({key: mask(value) for key, value in message.items()})
        ids = []
        pieces = self.render(masked).split(marker)
        for index, piece in enumerate(pieces):
            if index % 2:
                name = bytes.fromhex(piece).decode()
                ids += self._literal.encode(name, add_special_tokens=False).ids
            else:
                ids += self.encode(piece, add_special_tokens=False)
        return ids

    def render(self, messages: Messages, *, opens_reply: bool = True) -> str:
        if self.template is None:
            raise InputError("the model has no chat template; give it plain text to continue")
        return render_chat(self.template, messages, self.special_tokens, opens_reply=opens_reply)

    def control_token(self, name: str) -> int | None:
        """The id of a special token or a role marker."""
        return self._controls.get(name)

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """With `special`, special tokens are spelled out."""
        return self._tokenizer.decode(list(ids), skip_special_tokens=not special)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        piece, once = self._tokenizer.id_to_token(token) or "", self.decode([token], special=True)
        if "\ufffd" in once and (byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece)):
            return bytes.fromhex(byte[1])
        if "\ufffd" in once and all(letter in BYTES for letter in piece):
            return bytes(BYTES[letter] for letter in piece)
        return self.decode([token, token], special=True)[len(once) :].encode()

    def decoder(self, prompt: Sequence[int] = (), *, special: bool = False) -> Callable[[int], str]:
        """A function from each next token to its text, holding back unfinished characters.

        With a `prompt`, the text continues it: some vocabularies drop a first word's space.
        """
        tail = list(prompt[-1:])
        whole = "\ufffd" not in self.decode(tail)
        stream = DecodeStream(ids=tail if whole else [], skip_special_tokens=not special)
        return lambda token: stream.step(self._tokenizer, token) or ""

    def _end_of_turn(self) -> set[int]:
        """The control token that the template puts after a reply. Kimi's is not its `eos_token`."""
        reply, question = uuid.uuid4().hex, {"role": "user", "content": "?"}
        messages = [question, {"role": "assistant", "content": reply}, question]
        try:
            rendered = self.render(messages)
        except InputError:  # Plain text needs no template, and a chat will report it.
            return set()
        after = self.encode(rendered.partition(reply)[2].lstrip(), add_special_tokens=False)
        return set(after[:1]) & set(self._controls.values())

    def _parse(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._source)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A twin that spells special tokens out."""
        tokenizer = self._parse()
        tokenizer.add_special_tokens(list(self._controls))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _find_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    found = _optional_json(folder / "chat_template.json").get("chat_template")
    found = found or settings.get("chat_template")
    if isinstance(found, list):
        return next((each["template"] for each in found if each["name"] == "default"), None)
    return found


def stop_tokens(folder: Path, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Every token that the config, the generation config or the tokenizer says ends a reply."""
    stops = set(tokenizer.stop_tokens) if tokenizer else set()
    for name in ("config.json", "generation_config.json"):
        config = _optional_json(folder / name)
        for settings in (config, config.get("text_config")):
            named = settings.get("eos_token_id") if isinstance(settings, dict) else None
            ids = named if isinstance(named, list) else [] if named is None else [named]
            if not all(isinstance(token, int) for token in ids):
                raise InputError(
                    f"{folder / name}: eos_token_id must be a token id or a list of them"
                )
            stops.update(ids)
    return frozenset(stops)
