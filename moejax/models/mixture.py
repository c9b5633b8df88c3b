"""The sparse block: route, gate, and run the experts."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.models.architecture import RoutedExperts
from moejax.models.backend import Backend, Choices, ExpertPool, ExpertTask, Index
from moejax.models.batch import Batch, Cache, Routing
from moejax.models.layers import FeedForward, Linear
from moejax.umia.base import Candidates, Gate, decide
from moejax.umia.gates import Top


def softmax_top_k(
    logits: Float[Array, "T E"], k: int
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    """Each token's k best experts, best first, and the softmax of their logits."""
    # Without barriers XLA merges the slices below into top-k, and then sorts whole rows. One
    # around both results aborts its compiler when there are several devices.
    best, experts = map(jax.lax.optimization_barrier, jax.lax.top_k(logits, k))
    weights = jnp.exp(best - best[:, :1])
    # Spelled out, because XLA orders a reduction by the shape of the whole batch.
    total = sum((weights[:, i : i + 1] for i in range(1, k)), weights[:, :1])
    return experts, weights / total


class Mixture(nnx.Module):
    def __init__(self, shape: RoutedExperts, weights: Mapping[str, Any], pool: ExpertPool) -> None:
        self.shape = shape
        self.router = Linear(weights["router"])
        if shape.shared_width:
            self.shared = FeedForward(weights["shared_gate_up"], weights["shared_down"])
        self.pool = nnx.data(pool)
        count = len(weights["router"]) * shape.count
        self.location = nnx.data(jnp.arange(count, dtype=jnp.int32).reshape(-1, shape.count))

    def __call__(
        self,
        backend: Backend,
        index: Index,
        x: Float[Array, "T D"],
        stream_norm: Float[Array, " T"],
        batch: Batch,
        gate: Gate,
        cache: Cache,
    ) -> tuple[Float[Array, "T D"], Cache, Routing]:
        experts, weights = softmax_top_k(self.router(backend, index, x), self.shape.per_token)
        candidates = Candidates(
            weights,
            experts,
            jnp.asarray(index),
            batch.phase,
            batch.position,
            batch.sequence,
            stream_norm,
            layers=len(self.location),
        )

        def regate(norms: Float[Array, "T K"]) -> Int[Array, "T K"]:
            return decide(gate, candidates.replace(activation_norms=norms))

        actions = decide(Top(0) if gate.needs_norms else gate, candidates)
        task = ExpertTask(
            Choices(self.location, index, experts, actions),
            x,
            weights,
            regate if gate.needs_norms else None,
            functools.partial(self.shared, backend, index) if self.shape.shared_width else None,
            gate.least_norms(candidates) if gate.needs_norms else None,
        )
        (mixed, actions, norms), cache = backend.run_experts(self.pool, task, cache)
        return mixed, cache, Routing(experts, weights, actions, stream_norm, norms)
