"""From a router's logits to each token's experts and their weights.

Sums are spelled out, because XLA orders a reduction by the shape of the whole batch.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Router:
    """Scores experts by a softmax or, with a bias on the choice, by sigmoids."""

    sigmoid: bool = False
    renormalise: bool = True  # So that the chosen experts' scores sum to 1,
    scale: float = 1.0  # before this multiplies them.
    groups: int = 1  # Of consecutive experts. A token chooses only within its best `kept_groups`.
    kept_groups: int = 1


class Routed(NamedTuple):
    experts: Int[Array, "T K"]
    weights: Float[Array, "T K"]  # Largest first, summing to 1.
    scale: Float[Array, "T 1"]  # Experts are mixed by the product of this and the weights.


def route(
    router: Router, logits: Float[Array, "T E"], bias: Float[Array, " E"] | None, k: int
) -> Routed:
    """A sigmoid router's bias steers the choice, never the weights."""
    scores = logits if bias is None else jax.nn.sigmoid(logits) + bias[None]
    if router.kept_groups < router.groups:
        scores = _within_best_groups(router, scores)
    best, experts = _top_k(scores, k)
    if router.sigmoid:  # In logarithms: every chosen sigmoid may underflow to zero.
        best, order = _top_k(jax.nn.log_sigmoid(jnp.take_along_axis(logits, experts, axis=1)), k)
        experts = jnp.take_along_axis(experts, order, axis=1)
    weights = jnp.exp(best - best[:, :1])
    total = sum((weights[:, i : i + 1] for i in range(1, k)), weights[:, :1])
    if router.renormalise:
        share = jnp.ones_like(total)
    elif router.sigmoid:
        share = total * jnp.exp(best[:, :1])
    else:
        share = total / _sum_by_halves(jnp.exp(logits - best[:, :1]))
    return Routed(experts, weights / total, share * router.scale)


def _top_k(scores: Float[Array, "T N"], k: int) -> tuple[Float[Array, "T K"], Int[Array, "T K"]]:
    # Without barriers XLA merges later slices into top-k, and then sorts whole rows. One around
    # both results aborts its compiler when there are several devices.
    best, indices = map(jax.lax.optimization_barrier, jax.lax.top_k(scores, k))
    return best, indices


def _within_best_groups(router: Router, scores: Float[Array, "T E"]) -> Float[Array, "T E"]:
    """A group counts as its best expert or, with sigmoids, as the sum of its best two."""
    groups = scores.reshape(len(scores), router.groups, -1)
    merit = groups.max(axis=2)
    if router.sigmoid:
        first = groups.argmax(axis=2, keepdims=True) == jnp.arange(groups.shape[2])[None, None]
        merit += jnp.where(first, -jnp.inf, groups).max(axis=2)
    _, best = _top_k(merit, router.kept_groups)
    kept = jnp.any(best[:, None] == jnp.arange(router.groups)[None, :, None], 2, keepdims=True)
    return jnp.where(kept, groups, -jnp.inf).reshape(scores.shape)


def _sum_by_halves(x: Float[Array, "T N"]) -> Float[Array, "T 1"]:
    x = jnp.pad(x, [(0, 0), (0, (1 << (x.shape[1] - 1).bit_length()) - x.shape[1])])
    while x.shape[1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=1))
    return x
