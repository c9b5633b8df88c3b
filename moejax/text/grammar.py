"""Grammars that a reply must follow, and the tokens that they allow at each point of it."""

import concurrent.futures
import json
import re
import threading
from collections.abc import Collection, Mapping
from typing import Any, Self

import llguidance
import numpy as np
from jaxtyping import Bool

from moejax.errors import InputError
from moejax.text.schemas import checked_schema
from moejax.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_DIGITS = 40  # In a row, in a number. A greedy model may never end one. 128 bits take 39.
# A small model that may write any amount of whitespace often writes nothing else.
_WHITESPACE = r" |\n[ \t]{0,32}"
SPACE = r"/[ \n]{1,4}/?"  # Before an answer. SentencePiece models begin one with a space.
_TAG = re.compile(r"<.+>")
_LISTING = re.compile(r"^at \d+\(\d+\): |\n +\d+ \| .*", re.DOTALL)  # Of a grammar, in an error.
# Its defaults bound the work of compiling, and of each mask.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_STACK_BYTES, _STARTING = 2**27, threading.Lock()


class Vocabulary:
    """A model's `size` tokens, as grammars see them. Making one is slow, so keep it.

    Special tokens and tags such as `<think>` are no part of any text: a grammar names them.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, stops: Collection[int]) -> None:
        self.size, self.stops = size, frozenset(token for token in stops if 0 <= token < size)
        if not self.stops:
            raise InputError("the model has no stop token, so a reply cannot follow a grammar")
        source = _Source(tokenizer, size, self.stops)
        self.tokens = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(source), eos_token=sorted(self.stops)
        )
        firsts = np.array([piece[:1] for piece in source.tokens])
        self.digits = [len(piece) * piece.isdigit() for piece in source.tokens]
        self.begins_with_digit = np.strings.isdigit(firsts)
        is_letter = np.strings.isalpha(firsts) & ~np.isin(firsts, [b"e", b"E"])
        self.only_in_text = is_letter | (firsts == b'"')  # None of these can follow a number.


class Grammar:
    """Compiled from llguidance's Lark text, in which `<[7]>` is the token with that id.

    Other threads run while it compiles. Any number of requests can share it.
    """

    def __init__(self, vocabulary: Vocabulary, lark: str) -> None:
        if len(lark) > MAX_GRAMMAR_CHARACTERS:
            raise InputError(
                f"the grammar has {len(lark)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}"
            )
        self.vocabulary, self.lark = vocabulary, lark
        self._start = _compile(vocabulary, lark + '\n%llguidance {"no_forcing": true}')
        self._allowed = _allowed(self._start, vocabulary, "the schema or grammar cannot be used")

    @classmethod
    def json(cls, vocabulary: Vocabulary, schema: Mapping[str, Any] | bool | None = None) -> Self:
        """A JSON value under a schema or, without one, any JSON object."""
        return cls(vocabulary, plain_lark(json_rule(schema)))

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy(), self.vocabulary, self._allowed)


class Matcher:
    """One reply's place in a grammar. `allowed` has the stop tokens if the reply may end there."""

    def __init__(
        self, parser: llguidance.LLMatcher, vocabulary: Vocabulary, allowed: Bool[np.ndarray, " V"]
    ) -> None:
        self._parser, self._vocabulary, self.allowed = parser, vocabulary, allowed
        self._digits = 0  # The reply ends with so many.

    def advance(self, token: int) -> None:
        """Raises `InputError` if the next mask takes too much work, or allows nothing."""
        vocabulary = self._vocabulary
        self._parser.consume_token(token)
        allowed = _allowed(self._parser, vocabulary, "the reply cannot follow its grammar")
        self._digits = vocabulary.digits[token] and self._digits + vocabulary.digits[token]
        if self._digits >= MAX_DIGITS and not allowed[vocabulary.only_in_text].any():
            others = allowed & ~vocabulary.begins_with_digit
            allowed = others if others.any() else allowed
        self.allowed = allowed


def json_rule(schema: Mapping[str, Any] | bool | None = None, *, strict: bool = True) -> str:
    """The body of a Lark rule for JSON under a schema or, without one, for any JSON object.

    A keyword that cannot be enforced is refused by `Grammar` if `strict`, and else left out.
    """
    plain = checked_schema({"type": "object"} if schema is None else schema)
    plain["x-guidance"] = {
        "whitespace_pattern": _WHITESPACE,
        "lenient": not strict,
        # Or a model that has begun \u00e9 would be forced on to a control character.
        "json_allow_general_unicode_escapes": True,
    }
    return f"%json {json.dumps(plain, ensure_ascii=False)}"


def plain_lark(answer_rule: str) -> str:
    """Of a reply that is not in a chat."""
    return f"start: {SPACE} answer\nanswer: {answer_rule}"


def _compile(vocabulary: Vocabulary, lark: str) -> llguidance.LLMatcher:
    """In a thread with a large stack: a chain of a thousand $ref would overflow a usual one."""
    text = llguidance.LLMatcher.grammar_from_lark(lark)
    with concurrent.futures.ThreadPoolExecutor(1) as thread, _STARTING:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiled = thread.submit(
                llguidance.LLMatcher, vocabulary.tokens, text, log_level=0, limits=_LIMITS
            )
        finally:
            threading.stack_size(usual)
    return compiled.result()


def _allowed(
    parser: llguidance.LLMatcher, vocabulary: Vocabulary, failure: str
) -> Bool[np.ndarray, " V"]:
    bits = np.frombuffer(parser.compute_bitmask(), np.uint8)
    if parser.is_error():
        cause = " ".join(_LISTING.sub("", parser.get_error()).split())
        raise InputError(f"{failure}: {cause[:300]}")
    return np.unpackbits(bits, count=vocabulary.size, bitorder="little").view(bool)


class _Source:
    """What llguidance reads of a tokenizer."""

    def __init__(self, tokenizer: Tokenizer, size: int, stops: frozenset[int]) -> None:
        self.bos_token_id, self.eos_token_id = None, min(stops)
        self.tokens: list[bytes] = []
        named = stops | {
            token
            for token, added in tokenizer.vocabulary.added.items()
            if added.special or _TAG.fullmatch(added.content)
        }
        for token in range(size):
            piece = tokenizer.token_bytes(token)
            if not piece or piece[0] == 0xFF:  # To llguidance, that byte marks a special token.
                piece = b"\xff<unused>"
            self.tokens.append(b"\xff" + piece if token in named else piece)

    def __call__(self, text: bytes) -> list[int]:
        """No grammar forces a choice of tokens, so none encodes text."""
        return []
