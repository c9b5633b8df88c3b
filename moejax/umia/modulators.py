"""The paper's factors on a threshold. A larger factor refines fewer experts."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from moejax.umia.base import DECODE, Candidates, Parameters


class Spatial(Parameters):
    """β, one factor for each layer that has experts."""

    beta: ArrayLike

    def __call__(self, candidates: Candidates) -> Float[Array, ""]:
        return jnp.asarray(self.beta)[candidates.layer]


class Temporal(Parameters):
    """γ, which is 1 in prefill and `alpha` in decode."""

    alpha: ArrayLike

    def __call__(self, candidates: Candidates) -> Float[Array, " T"]:
        return jnp.where(candidates.phase == DECODE, self.alpha, 1.0)
