"""The split head: a rough base scores the whole vocabulary, and the likeliest rows are redone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

LEAST_VOCABULARY = 8192  # A smaller head is not split.
STRIDE = 16  # The cut is found among every so many rough logits, so nothing large is sorted.
SHORTLIST = 2048  # About this many rows pass it.


class SplitHead(NamedTuple):
    whole: Any
    rows: Any  # The same weights, stored so that one row can be read alone.
    base: Any  # Of the rows less their mean, which softmax does not see.


def likeliest(rough: Float[Array, "N V"]) -> Bool[Array, "N V"]:
    return (
        rough >= jnp.min(jax.lax.top_k(rough[:, ::STRIDE], SHORTLIST // STRIDE)[0], axis=1)[:, None]
    )
