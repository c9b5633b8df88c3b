"""From a router's logits to each token's experts and their weights."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from moejax.models.sums import sum_by_halves, sum_in_turn

_TINY_SOFTPLUS = -20.0  # Below this, softplus(x) is eˣ in float32.


@dataclasses.dataclass(frozen=True)
class Router:
    """Scores experts by a softmax or, with a bias on the choice, each by itself."""

    sigmoid: bool = False
    renormalise: bool = True  # So that the chosen experts' scores sum to 1,
    scale: float = 1.0  # before this multiplies them.
    groups: int = 1  # Of consecutive experts. A token chooses only within its best `kept_groups`.
    kept_groups: int = 1
    root_softplus: bool = False  # A score is √softplus(logit).
    logit_bias: bool = False  # A softmax's bias is part of the logits, so it changes weights too.

    @property
    def steered(self) -> bool:
        """Whether a bias on the scores changes the choice, and not the weights."""
        return self.sigmoid or self.root_softplus


class Routed(NamedTuple):
    experts: Int[Array, "T K"]
    weights: Float[Array, "T K"]  # Largest first, summing to 1.
    scale: Float[Array, "T 1"]  # Experts are mixed by the product of this and the weights.


def route(
    router: Router, logits: Float[Array, "T E"], bias: Float[Array, " E"] | None, k: int
) -> Routed:
    scores = logits
    if router.steered:
        scores = jax.nn.sigmoid(logits) if router.sigmoid else jnp.sqrt(jax.nn.softplus(logits))
    if bias is not None:
        scores += bias[None]
    eligible = _within_best_groups(router, scores) if router.kept_groups < router.groups else scores
    best, experts = _top_k(eligible, k)
    if router.steered:
        return weigh(router, logits, experts)
    return _by_softmax(router, scores, best, experts)


def weigh(router: Router, logits: Float[Array, "T E"], experts: Int[Array, "T K"]) -> Routed:
    """Once experts are chosen, in any order. In logarithms, since every score may underflow."""
    own = jnp.take_along_axis(logits, experts, axis=1)
    if not router.steered:
        best, order = _top_k(own, experts.shape[1])
        return _by_softmax(router, logits, best, jnp.take_along_axis(experts, order, axis=1))
    if router.sigmoid:
        logs = jax.nn.log_sigmoid(own)
    else:
        softplus = jax.nn.softplus(jnp.maximum(own, _TINY_SOFTPLUS))
        logs = jnp.where(own < _TINY_SOFTPLUS, own, jnp.log(softplus)) / 2
    best, order = _top_k(logs, experts.shape[1])
    weights, total = _relative(best)
    share = jnp.ones_like(total) if router.renormalise else total * jnp.exp(best[:, :1])
    return Routed(jnp.take_along_axis(experts, order, axis=1), weights, share * router.scale)


def _by_softmax(router: Router, logits: Array, best: Array, experts: Array) -> Routed:
    weights, total = _relative(best)
    share = jnp.ones_like(total)
    if not router.renormalise:
        share = total / sum_by_halves(jnp.exp(logits - best[:, :1]))
    return Routed(experts, weights, share * router.scale)


def _relative(logs: Float[Array, "T K"]) -> tuple[Float[Array, "T K"], Float[Array, "T 1"]]:
    """Weights that sum to 1, and what they summed to when the first was 1."""
    weights = jnp.exp(logs - logs[:, :1])
    total = sum_in_turn(weights, 1)
    return weights / total, total


def _top_k(scores: Float[Array, "T N"], k: int) -> tuple[Float[Array, "T K"], Int[Array, "T K"]]:
    # Without barriers XLA merges later slices into top-k, and then sorts whole rows. One around
    # both results aborts its compiler when there are several devices.
    best, indices = map(jax.lax.optimization_barrier, jax.lax.top_k(scores, k))
    return best, indices


def _within_best_groups(router: Router, scores: Float[Array, "T E"]) -> Float[Array, "T E"]:
    """A group counts as its best expert or, if steered, as the sum of its best two."""
    groups = scores.reshape(len(scores), router.groups, -1)
    merit = groups.max(axis=2)
    if router.steered:
        first = groups.argmax(axis=2, keepdims=True) == jnp.arange(groups.shape[2])[None, None]
        merit += jnp.where(first, -jnp.inf, groups).max(axis=2)
    _, best = _top_k(merit, router.kept_groups)
    kept = jnp.any(best[:, None] == jnp.arange(router.groups)[None, :, None], 2, keepdims=True)
    return jnp.where(kept, groups, -jnp.inf).reshape(scores.shape)
