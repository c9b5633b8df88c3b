"""The paper's factors on a threshold. A larger factor refines fewer experts."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from moejax.umia.base import DECODE, Candidates, Parameters, measured


class Spatial(Parameters):
    """β_l ∝ KL_l ^ −exponent, with mean 1. KL_l is the harm of not refining layer l alone."""

    exponent: ArrayLike = 1.0
    layer_kl: Float[ArrayLike, " L"] | None = None  # By default, as calibration measures it.

    def __call__(self, candidates: Candidates) -> Float[Array, ""]:
        beta = measured(self.layer_kl, "Spatial") ** -jnp.asarray(self.exponent, jnp.float32)
        return candidates.at_layer(beta / beta.mean())


class Temporal(Parameters):
    """γ, which is 1 in prefill and `alpha` in decode."""

    alpha: ArrayLike = 1.2

    def __call__(self, candidates: Candidates) -> Float[Array, " T"]:
        return jnp.where(candidates.phase == DECODE, self.alpha, 1.0)
