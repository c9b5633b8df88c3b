"""The whole model, as one step over a cache of many sequences."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moejax.models.architecture import Architecture, Run
from moejax.models.backend import Backend, ExpertPool
from moejax.models.batch import Batch, Cache, Routing
from moejax.models.layers import Attention, FeedForward, Linear, RmsNorm
from moejax.models.mixture import Mixture
from moejax.umia.base import Gate

State = tuple[Float[Array, "T D"], Cache]


class Decoder(nnx.Module):
    """A pytree of all weights. `weights` has the architecture's stacks, but for the experts'."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Any], pool: ExpertPool
    ) -> None:
        self.architecture = architecture
        epsilon = architecture.norm_epsilon
        self.embedding = Linear(weights["embedding"])
        self.attention_norm = RmsNorm(weights["attention_norm"], epsilon)
        self.attention = Attention(architecture.attention, weights["qkv"], weights["attention_out"])
        self.feed_forward_norm = RmsNorm(weights["feed_forward_norm"], epsilon)
        self.mixture = Mixture(architecture.experts, weights["router"], pool)
        if architecture.dense_layers:
            self.feed_forward = FeedForward(weights["dense_gate_up"], weights["dense_down"])
        self.final_norm = RmsNorm(weights["final_norm"], epsilon)
        if not architecture.tied_head:
            self.head = Linear(weights["head"])

    def __call__(
        self, backend: Backend, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Float[Array, "N D"], Cache, Routing]:
        """Runs every layer. Returns what `logits` needs, for the batch's outputs."""
        stream = backend.embed(self.embedding.weights, batch.ids)
        stream *= self.architecture.embedding_multiplier
        rotary = self.attention.rotary(batch.position)
        routings = []
        for run in self.architecture.runs:
            layer = functools.partial(self._layer, backend, batch, rotary, gate, run)
            offsets = jnp.arange(run.length, dtype=jnp.int32)
            (stream, cache), routing = jax.lax.scan(layer, (stream, cache), offsets)
            if routing is not None:
                routings.append(routing)

        outputs = stream if batch.outputs is None else stream[batch.outputs]
        lengths = cache.lengths.at[batch.sequence].max(
            batch.position + 1, mode="drop", wrap_negative_indices=False
        )
        return (
            self.final_norm(backend, 0, outputs)[0],
            dataclasses.replace(cache, lengths=lengths),
            jax.tree.map(lambda *runs: jnp.concatenate(runs), *routings),
        )

    def logits(self, backend: Backend, hidden: Float[Array, "N D"]) -> Float[Array, "N V"]:
        head = self.embedding if self.architecture.tied_head else self.head
        return head(backend, 0, hidden) / self.architecture.logits_divisor

    def _layer(
        self,
        backend: Backend,
        batch: Batch,
        rotary: Array,
        gate: Gate,
        run: Run,
        state: State,
        offset: Array,
    ) -> tuple[State, Routing | None]:
        stream, cache = state
        layer, index = run.first + offset, run.first_of_kind + offset
        x, _ = self.attention_norm(backend, layer, stream)
        update, cache = self.attention(backend, layer, x, cache, batch, rotary)
        stream += update * self.architecture.residual_multiplier

        x, stream_norm = self.feed_forward_norm(backend, layer, stream)
        if run.sparse:
            update, routing = self.mixture(backend, index, x, stream_norm, batch, gate)
        else:
            update, routing = self.feed_forward(backend, index, x), None
        return (stream + update * self.architecture.residual_multiplier, cache), routing
