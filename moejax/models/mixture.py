"""The sparse block: route, gate, and run the experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.models.architecture import RoutedExperts
from moejax.models.backend import Backend, Choices, ExpertPool, Index
from moejax.models.batch import Batch, Routing
from moejax.models.layers import Linear
from moejax.umia.base import Candidates, Gate, decide
from moejax.umia.gates import Top


def softmax_top_k(
    logits: Float[Array, "T E"], k: int
) -> tuple[Int[Array, "T K"], Float[Array, "T K"]]:
    """Each token's k best experts, best first, and the softmax of their logits."""
    # Without the barrier XLA merges the slices below into top-k, and then sorts whole rows.
    best, experts = jax.lax.optimization_barrier(jax.lax.top_k(logits, k))
    weights = jnp.exp(best - best[:, :1])
    # Spelled out, because XLA orders a reduction by the shape of the whole batch.
    total = sum((weights[:, i : i + 1] for i in range(1, k)), weights[:, :1])
    return experts, weights / total


class Mixture(nnx.Module):
    def __init__(
        self, shape: RoutedExperts, router: Float[Array, "L E D"], pool: ExpertPool
    ) -> None:
        self.shape = shape
        self.router = Linear(router)
        self.pool = nnx.data(pool)
        count = len(router) * shape.count
        self.location = nnx.data(jnp.arange(count, dtype=jnp.int32).reshape(-1, shape.count))

    def __call__(
        self,
        backend: Backend,
        index: Index,
        x: Float[Array, "T D"],
        stream_norm: Float[Array, " T"],
        batch: Batch,
        gate: Gate,
    ) -> tuple[Float[Array, "T D"], Routing]:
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
        first_gate = Top(0) if gate.needs_norms else gate
        choices = Choices(self.location, index, experts, decide(first_gate, candidates))
        gate_up, norms = backend.start_experts(self.pool, choices, x, norms=gate.needs_norms)
        if gate.needs_norms:
            actions = decide(gate, candidates.replace(activation_norms=norms))
            choices = choices._replace(actions=actions)
        mixed = backend.finish_experts(self.pool, choices, x, gate_up, weights)
        return mixed, Routing(experts, weights, choices.actions, stream_norm, norms)
