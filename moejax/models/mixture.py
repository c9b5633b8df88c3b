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
from moejax.models.router import route
from moejax.umia.base import Candidates, Gate, decide
from moejax.umia.gates import Top


class Mixture(nnx.Module):
    def __init__(self, shape: RoutedExperts, weights: Mapping[str, Any], pool: ExpertPool) -> None:
        self.shape = shape
        self.router = Linear(weights["router"])
        self.router_bias = nnx.data(weights.get("router_bias"))
        if shape.shared_gate:
            self.shared_gate = Linear(weights["shared_gate"])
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
        shape, bias = self.shape, None if self.router_bias is None else self.router_bias[index]
        logits = self.router(backend, index, x)
        experts, weights, scale = route(shape.router, logits, bias, shape.per_token)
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
            weights * scale,
            regate if gate.needs_norms else None,
            functools.partial(self._shared, backend, index) if shape.shared_width else None,
            gate.least_norms(candidates) if gate.needs_norms else None,
        )
        (mixed, actions, norms), cache = backend.run_experts(self.pool, task, cache)
        return mixed, cache, Routing(experts, weights, actions, stream_norm, norms, scale[:, 0])

    def _shared(self, backend: Backend, index: Index, x: Float[Array, "T D"]) -> Array:
        output = self.shared(backend, index, x)
        if self.shape.shared_gate:
            output *= jax.nn.sigmoid(self.shared_gate(backend, index, x))
        return output
