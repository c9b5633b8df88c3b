"""Plain text to token ids in bounded memory, and token ids to text as they come."""

import codecs
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tokenizers

from moejax.errors import InputError, TooLongError
from moejax.text.tiktoken import BYTES

# The library needs over 100 bytes for a character, so a long text is encoded in windows.
_WINDOW, _OVERLAP, _OVERLAPS_TRIED = 2**16, 2**11, 256


class Hidden(str):
    """The empty text of a special token that a reply leaves out."""

    name: str


class Vocabulary:
    """The only user of the tokenizers library's encoder, whose interface changed in version 1."""

    def __init__(self, parts: Any) -> None:
        self._parts = parts
        if hasattr(parts, "compile"):
            parts.truncation = parts.padding = None
            self._coder = parts.compile()
            self._encode_batch = self._coder.encode_batch
            self.added: dict[int, tokenizers.AddedToken] = self._coder.added_tokens
        else:
            parts.no_truncation()
            parts.no_padding()
            self._coder, self._encode_batch = parts, parts.encode_batch_fast
            self.added = parts.get_added_tokens_decoder()
        self._bytes: dict[int, bytes] = {}
        self._given: dict[int, tuple[int, ...]] = {}  # The ids that stand for one of the coder's.

    def __len__(self) -> int:
        return self._coder.get_vocab_size()

    def id_of(self, name: str) -> int | None:
        return self._coder.token_to_id(name)

    def renamed(self, names: Mapping[str, str]) -> "Vocabulary":
        """A twin in which added tokens go by new `names`, and their old ones are plain text."""
        twin = tokenizers.Tokenizer(self._parts.model)  # The model is shared.
        for step in ("normalizer", "piece_normalizer", "pre_tokenizer"):
            if (component := getattr(self._parts, step, None)) is not None:
                setattr(twin, step, component)
        tokens = dict(self.added)
        for index, token in self.added.items():
            if token.content in names:  # It is found wherever it stands, so it is never spelled.
                flags = {"lstrip": token.lstrip, "rstrip": token.rstrip, "normalized": False}
                tokens[index] = tokenizers.AddedToken(names[token.content], **flags)
        twin.add_tokens(list(tokens.values()))
        renamed = Vocabulary(twin)
        unknown = renamed._encode("\U0010fffd")  # <unk>, unless the model falls back on bytes.
        for name in names:
            # The model may have the old name as a piece of its own, and find it in plain text.
            if (piece := renamed.id_of(name)) is not None and piece not in unknown:
                renamed._given[piece] = self._letters(name)
        for index, token in tokens.items():
            renamed._given[renamed._coder.token_to_id(token.content)] = (index,)
        return renamed

    def first_tokens(self) -> list[int]:
        """What tokenizer.json puts before every text."""
        [whole], bare = self._encode_batch(["a"]), self._encode("a")
        return whole.ids[: whole.ids.index(bare[0])] if bare else []

    def encode(self, text: str, limit: int | None = None, name: str = "the prompt") -> list[int]:
        """Raises `TooLongError` soon after `limit` tokens, without reading the rest.

        Neighbouring windows overlap, and are joined in the middle of a stretch on which their
        tokens agree. Where there is none, the window grows.
        """
        ids: list[int] = []
        given = dict(self._given)

        def keep(tokens: list[int]) -> None:
            for token in tokens:  # Equal ids become one object, of a fifth of the memory.
                ids.extend(given.setdefault(token, (token,)))

        start, end, taken, overlap = 0, _WINDOW, 0, _OVERLAP
        window = self._encode(text[:end])
        while end < len(text):
            if limit is not None and len(ids) + len(window) - taken > limit + _OVERLAP:
                raise TooLongError(f"{name} has more tokens than the model's context of {limit}")
            overlap, shared = self._overlap(text, end, window, overlap)
            following = self._encode(text[end - overlap : end + _WINDOW]) if shared else []
            middle, most = len(shared) // 2, len(shared) * 3 // 4
            if shared and following[:most] == shared[:most]:
                keep(window[taken : middle - len(shared)])
                start, end, taken, window = end - overlap, end + _WINDOW, middle, following
            else:
                end += end - start
                window = self._encode(text[start:end])
        keep(window[taken:])
        check_length(len(ids), limit)
        return ids

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        if token not in self._bytes:
            piece, once = self._coder.id_to_token(token) or "", self._spell([token])
            if "\ufffd" in once and (byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece)):
                self._bytes[token] = bytes.fromhex(byte[1])
            elif "\ufffd" in once and all(letter in BYTES for letter in piece):
                self._bytes[token] = bytes(BYTES[letter] for letter in piece)
            else:
                self._bytes[token] = self._spell([token, token])[len(once) :].encode()
        return self._bytes[token]

    def opening_bytes(self, token: int) -> bytes:
        """What a token adds at the start of a text, where some vocabularies drop its space."""
        alone = self._spell([token])
        return self.token_bytes(token) if "\ufffd" in alone else alone.encode()

    def _overlap(
        self, text: str, end: int, window: list[int], likely: int
    ) -> tuple[int, list[int]]:
        """A number of characters before `end`, and their tokens, which end as the window's do.

        In a run of digits or of one letter, few numbers do. In a unigram model, a token can
        depend on text that is far to its right.
        """
        if not isinstance(self._parts.model, tokenizers.models.BPE):
            return likely, []
        for size in (likely, *range(_OVERLAP, _OVERLAP + _OVERLAPS_TRIED)):
            if len(shared := self._encode(text[end - size : end])) < 4:
                break
            last = len(shared) * 3 // 4
            if window[-last:] == shared[-last:]:
                return size, shared
        return likely, []

    def _letters(self, text: str) -> tuple[int, ...]:
        """A token for each character that has one, and for each byte of the others."""
        ids = []
        for letter in text:
            if (token := self.id_of(letter)) is not None:
                ids.append(token)
            else:
                ids += [self._coder.token_to_id(f"<0x{byte:02X}>") for byte in letter.encode()]
        return tuple(token for token in ids if token is not None)

    def _encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("the text is not valid Unicode; pass it as UTF-8") from None
        # Unlike `encode`, a batch lets other threads run.
        return self._encode_batch([text], add_special_tokens=False)[0].ids

    def _spell(self, ids: list[int]) -> str:
        return self._coder.decode(ids, skip_special_tokens=False)


def check_length(tokens: int, limit: int | None) -> None:
    if limit is not None and tokens > limit:
        raise TooLongError(
            f"the prompt has {tokens} tokens, more than the model's context of {limit}"
        )


class Decoder:
    """A function from each next token to its text, which holds back an unfinished character.

    Bytes that make no character become U+FFFD, and the text around them is kept.
    """

    def __init__(
        self, vocabulary: Vocabulary, hidden: Collection[int], prompt: Sequence[int]
    ) -> None:
        self._vocabulary, self._hidden = vocabulary, hidden
        self._has_begun = any(token not in hidden for token in prompt)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self, token: int) -> str:
        if token in self._hidden:
            nothing = Hidden()
            nothing.name = self._vocabulary.added[token].content
            return nothing
        if self._has_begun:
            return self._utf8.decode(self._vocabulary.token_bytes(token))
        self._has_begun = True
        return self._utf8.decode(self._vocabulary.opening_bytes(token))

    def finish(self) -> str:
        """U+FFFD, if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)
