"""How a model sets its reasoning and calls apart, as its template and vocabulary show."""

import dataclasses
import warnings
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import regex
from jaxtyping import Int

from moejax.errors import InputError
from moejax.text.call_formats import FORMATS, CallFormat
from moejax.text.response_template import ResponseTemplate
from moejax.text.tokenizer import Messages, Tokenizer


@dataclasses.dataclass(frozen=True)
class Thinking:
    """A reply with reasoning is `opening`, the reasoning, `closing`, `resuming` and the rest."""

    opening: str
    closing: str
    resuming: str = ""
    answer: str = ""  # What every answer begins with.
    silent: str | None = None  # The pattern of the marks that are no part of an answer.


_TAGS = Thinking("<think>", "</think>")
_CHANNELS = {
    "<|channel|>": Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        r"<\|start\|>assistant|<\|(?:end|call|return)\|>"
        r"|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w*|json)?<\|message\|>",
    ),
    "<|channel>": Thinking("<|channel>thought", "<channel|>"),
    "[THINK]": Thinking("[THINK]", "[/THINK]"),
}
_LONGEST_MARK = 64  # In tokens.
# A template may join its marks from pieces, so it is also tried on these.
_TOOLS = [{"name": "probe"}]
_ROUND: Messages = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "tool_calls": [{"name": "probe", "arguments": {"key": "value"}}]},
    {"role": "tool", "content": "!"},
]


class Dialect:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._refusal = tokenizer, None
        self.tokens = {token.content: index for index, token in tokenizer.vocabulary.added.items()}
        shown = tokenizer.template or ""
        try:
            shown += tokenizer.template_for(_TOOLS)
            shown += tokenizer.render(_ROUND if "tool_calls" in shown else _ROUND[:1], tools=_TOOLS)
        except InputError as error:
            self._refusal = str(error)
        self.calls = _format_with(shown) or _format_with(self.tokens)
        self.own = own = _own_description(tokenizer.response_template)
        tags = Thinking(*own.thought_tags) if own and own.thought_tags else _TAGS
        self.thinking = next((each for sign, each in _CHANNELS.items() if sign in shown), tags)
        opening, closing = own.thought if own else (None, None)
        self.thought_opening = _either([opening, regex.escape(self.thinking.opening)])
        self.thought_closing = _either([closing, regex.escape(self.thinking.closing)])
        self.silent = _either([self.thinking.silent, *(own.silent if own else ())])
        self.call_opening = _either(
            [self.calls.start if self.calls else None, own.call_opening if own else None]
        )

    def require_tools(self) -> None:
        if self._refusal:
            raise InputError(self._refusal)
        if not (self.calls or (self.own and self.own.call_opening)):
            raise InputError(
                "the model writes tool calls in a format that moejax does not know; describe it"
                " with a response_template in tokenizer_config.json"
            )

    def is_thinking_after(self, prompt: Int[np.ndarray, " T"], begun: str = "") -> bool | None:
        """Whether a prompt leaves reasoning open, or None if it neither opens nor closes any.

        `begun` is the content of a message that the reply is to continue.
        """
        text = begun or self.tokenizer.decode(prompt[-_LONGEST_MARK:].tolist(), special=True)
        ends = {
            max((found.end() for found in pattern.finditer(text)), default=0): is_open
            for pattern, is_open in [(self.thought_opening, True), (self.thought_closing, False)]
        }
        if (last := max(ends)) and (begun or not text[last:].strip()):
            return ends[last]
        return False if begun else None


def _own_description(given: dict[str, Any] | None) -> ResponseTemplate | None:
    """One for a later transformers must not stop every chat."""
    try:
        return None if given is None else ResponseTemplate(given)
    except InputError as error:
        warnings.warn(f"{error}; replies are read without it", stacklevel=2)
        return None


def _format_with(shown: Container[str]) -> CallFormat | None:
    fitting = (form for form in FORMATS.values() if all(sign in shown for sign in form.signs))
    return next(fitting, None)


def _either(patterns: Iterable[str | None]) -> regex.Pattern:
    return regex.compile("|".join(f"(?:{each})" for each in patterns if each) or "(?!)", regex.S)
