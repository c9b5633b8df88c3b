"""What changes a sequence's logits before a token is drawn: a bias, penalties and a grammar."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moejax.models.head import BANNED, MOVED, RAISED

PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}  # When off.
_SEEN = 8  # A mark on the tokens of the prompt and the reply.


class Steering(NamedTuple):
    """For each token of the vocabulary. One sequence's are in host memory, with None for zeros."""

    marks: Any
    bias: Any
    counts: Any  # In the reply.


DTYPES = Steering(np.uint8, np.float32, np.int32)
UNSTEERED = Steering(None, None, None)


def steered(
    logits: Float[Array, " V"], settings: dict[str, Array], steering: Steering
) -> Float[Array, " V"]:
    """Where all is zero or off, no bit changes."""
    marks, bias, counts = steering
    presence, frequency, repetition = (settings[name] for name in PENALTIES)
    logits += bias
    repeated = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(marks & _SEEN > 0, repeated, logits)
    logits -= jnp.where(counts > 0, presence + frequency * counts, 0)
    return jnp.where(marks & BANNED > 0, -jnp.inf, logits)


def after_drawing(
    steering: Steering, tokens: Int[Array, " S"], settings: dict[str, Any]
) -> Steering:
    """`Tally.add`, within a program."""
    marks, bias, counts = steering
    at = jnp.arange(len(tokens)), tokens
    marked = marks[at] | _mark_of_reply(settings)
    marks = marks.at[at].set(marked, unique_indices=True)
    return Steering(marks, bias, counts.at[at].add(1, unique_indices=True))


def _mark_of_reply(settings: Mapping[str, Any]) -> Any:
    """None of its bits is set if every penalty is off."""
    moved, raised = np.False_, np.False_
    for name, off in PENALTIES.items():
        moved, raised = moved | (settings[name] != off), raised | (settings[name] < off)
    return (moved * (MOVED | _SEEN) + raised * RAISED).astype(np.uint8)


class Tally:
    """One sequence's `Steering`, kept up with its reply."""

    def __init__(
        self,
        settings: Mapping[str, np.ndarray],
        bias: Mapping[int, float] | None,
        prompt: Int[np.ndarray, " T"],
        vocabulary: int,
    ) -> None:
        self._mark = _mark_of_reply(settings)
        self.is_needed = bool(bias or self._mark)
        has_counts = settings["presence_penalty"] or settings["frequency_penalty"]
        needs = zip((self.is_needed, bias, has_counts), DTYPES, strict=True)
        self._own = own = Steering(*(np.zeros(vocabulary, t) if n else None for n, t in needs))
        if (repetition := settings["repetition_penalty"]) != 1:
            own.marks[prompt] = MOVED | _SEEN | (RAISED if repetition < 1 else 0)
        if bias:
            own.bias[list(bias)] = list(bias.values())
            own.marks[own.bias < 0] |= MOVED
            own.marks[own.bias > 0] |= RAISED

    def add(self, token: int) -> None:
        if self._mark:
            self._own.marks[token] |= self._mark
        if self._own.counts is not None:
            self._own.counts[token] += 1

    def steering(self, allowed: Bool[np.ndarray, " V"] | None) -> Steering:
        if allowed is None:
            return self._own
        banned = ~allowed * np.uint8(BANNED)
        return self._own._replace(marks=banned | self._own.marks if self.is_needed else banned)
