"""The built-in gates."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moejax.umia.base import BASE, REFINE, Candidates, Gate, as_pytree

Modulator = Callable[[Candidates], Array]


class Top(Gate):
    """Refines each token's `count` heaviest experts; the others get the action `rest`."""

    count: ArrayLike
    rest: ArrayLike = BASE

    def __call__(self, candidates: Candidates) -> Int[Array, "T K"]:
        rank = jnp.arange(candidates.experts.shape[1])[None]
        actions = jnp.where(rank < self.count, REFINE, self.rest)
        return jnp.broadcast_to(actions, candidates.experts.shape)


class Threshold(Gate):
    """UMIA's rule (RapidMoE, Equation 4): refines expert e when g_e ≥ level · Π modulators.

    A modulator maps `Candidates` to a factor: a scalar, [T] or [T, K].
    """

    modulators: tuple[Modulator, ...]
    level: ArrayLike

    def __init__(self, *modulators: Modulator, level: ArrayLike = 0.125) -> None:
        vars(self).update(modulators=tuple(map(as_pytree, modulators)), level=level)

    def thresholds(self, candidates: Candidates) -> Float[Array, "T K"]:
        product = jnp.full(candidates.weights.shape, self.level, jnp.float32)
        for modulator in self.modulators:
            factor = jnp.asarray(modulator(candidates))
            product *= factor[:, None] if factor.ndim == 1 else factor
        return product

    def __call__(self, candidates: Candidates) -> Bool[Array, "T K"]:
        return candidates.weights >= self.thresholds(candidates)
