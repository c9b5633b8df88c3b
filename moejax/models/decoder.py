"""The whole model, as one step over a cache of many sequences."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moejax.models.architecture import Architecture, Run
from moejax.models.backend import Backend, ExpertPool, Index
from moejax.models.batch import Batch, Cache, Routing
from moejax.models.layers import Attention, FeedForward, Linear, RmsNorm
from moejax.models.mixture import Mixture
from moejax.umia.base import Gate

State = tuple[Float[Array, "T D"], Cache]  # The residual stream, and the cache.
RunLayer = Callable[[Run, State, Array], tuple[State, Routing | None]]  # At an offset in the run.
Schedule = Callable[[RunLayer, list[Run], State], tuple[State, Routing]]


def scan_runs(layer: RunLayer, runs: list[Run], state: State) -> tuple[State, Routing]:
    """Every layer in turn, on one device."""
    routings = []
    for run in runs:
        offsets = jnp.arange(run.length, dtype=jnp.int32)
        state, routing = jax.lax.scan(functools.partial(layer, run), state, offsets)
        if routing is not None:
            routings.append(routing)
    return state, jax.tree.map(lambda *each: jnp.concatenate(each), *routings)


class Step(NamedTuple):
    """What all layers of one step share."""

    batch: Batch
    rotary: Float[Array, "T 2 half_dim"]
    gate: Gate


class Layers(nnx.Module):
    """Any number of layers, of either kind, each run by its index."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Any], pool: ExpertPool
    ) -> None:
        self.multiplier, epsilon = architecture.residual_multiplier, architecture.norm_epsilon
        self.attention_norm = RmsNorm(weights["attention_norm"], epsilon)
        self.attention = Attention(architecture.attention, weights["qkv"], weights["attention_out"])
        self.feed_forward_norm = RmsNorm(weights["feed_forward_norm"], epsilon)
        if "router" in weights:
            self.mixture = Mixture(architecture.experts, weights, pool)
        if "dense_gate_up" in weights:
            self.feed_forward = FeedForward(weights["dense_gate_up"], weights["dense_down"])

    def __call__(
        self,
        backend: Backend,
        step: Step,
        state: State,
        layer: Index,
        index_of_kind: Index,
        *,
        sparse: bool,
    ) -> tuple[State, Routing | None]:
        stream, cache = state
        x, _ = self.attention_norm(backend, layer, stream)
        update, cache = self.attention(backend, layer, x, cache, step.batch, step.rotary)
        stream += update * self.multiplier

        x, norm = self.feed_forward_norm(backend, layer, stream)
        if sparse:
            update, cache, routing = self.mixture(
                backend, index_of_kind, x, norm, step.batch, step.gate, cache
            )
        else:
            update, routing = self.feed_forward(backend, index_of_kind, x), None
        return (stream + update * self.multiplier, cache), routing


class Decoder(nnx.Module):
    """A pytree of all weights. `weights` has the architecture's stacks, but for the experts'."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Any], pool: ExpertPool
    ) -> None:
        self.architecture = architecture
        self.embedding = Linear(weights["embedding"])
        self.layers = Layers(architecture, weights, pool)
        self.final_norm = RmsNorm(weights["final_norm"], architecture.norm_epsilon)
        if not architecture.tied_head:
            self.head = Linear(weights["head"])

    def __call__(
        self,
        backend: Backend,
        cache: Cache,
        batch: Batch,
        gate: Gate,
        schedule: Schedule = scan_runs,
    ) -> tuple[Float[Array, "N D"], Cache, Routing]:
        """Runs every layer. Returns what `logits` needs, for the batch's outputs."""
        stream = backend.embed(self.embedding.weights, batch.ids)
        stream *= self.architecture.embedding_multiplier
        step = Step(batch, self.layers.attention.rotary(batch.position), gate)

        def layer(run: Run, state: State, offset: Array) -> tuple[State, Routing | None]:
            indices = run.first + offset, run.first_of_kind + offset
            return self.layers(backend, step, state, *indices, sparse=run.sparse)

        mixture = self.layers.mixture
        cache = backend.begin_step(mixture.pool, mixture.location, cache, len(stream))
        (stream, cache), routing = schedule(layer, self.architecture.runs, (stream, cache))
        outputs = stream if batch.outputs is None else stream[batch.outputs]
        lengths = cache.lengths.at[batch.sequence].max(
            batch.position + 1, mode="drop", wrap_negative_indices=False
        )
        cache = dataclasses.replace(cache, lengths=lengths, staging=None)
        return self.final_norm(backend, 0, outputs)[0], cache, routing

    def logits(self, backend: Backend, hidden: Float[Array, "N D"]) -> Float[Array, "N V"]:
        head = self.embedding if self.architecture.tied_head else self.head
        return head(backend, 0, hidden) / self.architecture.logits_divisor
