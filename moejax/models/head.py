"""The split head: a rough base scores the whole vocabulary, and the likeliest rows are redone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt8

LEAST_VOCABULARY = 8192  # A smaller head is not split.
STRIDE = 16  # The cut is found among every so many rough logits, so nothing large is sorted.
SHORTLIST = 2048  # About this many rows pass it.
# Marks on tokens whose logits will be changed. The cut is found among those that have none.
MOVED, RAISED, BANNED = 1, 2, 4  # A raised token's row is always redone, and a banned one's never.
Marks = UInt8[Array, "N V"]


class SplitHead(NamedTuple):
    whole: Any
    rows: Any  # The same weights, stored so that one row can be read alone.
    base: Any  # Of the rows less their mean, which softmax does not see.


def likeliest(rough: Float[Array, "N V"], marks: Marks | None = None) -> Bool[Array, "N V"]:
    marks = jnp.zeros(rough.shape, jnp.uint8) if marks is None else marks
    samples = jnp.where(marks == 0, rough, -jnp.inf)[:, ::STRIDE]
    cut = jnp.min(jax.lax.top_k(samples, SHORTLIST // STRIDE)[0], axis=1)[:, None]
    return ((rough >= cut) | (marks & RAISED > 0)) & (marks & BANNED == 0)
