"""The whole model, as one step over a cache of many sequences."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moejax.models.architecture import Architecture, Latent, Run
from moejax.models.attention import GroupedAttention, LatentAttention
from moejax.models.backend import Backend, ExpertPool, Index
from moejax.models.batch import Batch, Cache, Routing
from moejax.models.layers import FeedForward, Linear, RmsNorm
from moejax.models.mixture import Mixture
from moejax.umia.base import Gate

State = tuple[Float[Array, "T D"], Cache]  # The residual stream, and the cache.
RunLayer = Callable[[Run, State, Array], tuple[State, Routing | None]]  # At an offset in the run.
Schedule = Callable[[RunLayer, list[Run], State], tuple[State, Routing]]


def scan_runs(layer: RunLayer, runs: list[Run], state: State) -> tuple[State, Routing]:
    """Every layer in turn, on one device. Where the two kinds alternate, an outer scan repeats."""

    def scan_pair(pair: tuple[Run, ...], state: State, repeat: Index) -> tuple[State, Any]:
        period, routing = sum(run.length for run in pair), None
        for run in pair:
            later = run._replace(
                first=cast(int, run.first + repeat * period),
                first_of_kind=cast(int, run.first_of_kind + repeat * run.length),
            )
            offsets = jnp.arange(run.length, dtype=jnp.int32)
            state, found = jax.lax.scan(functools.partial(layer, later), state, offsets)
            routing = routing or found
        return state, routing

    routings, pairs = [], [tuple(runs[n : n + 2]) for n in range(0, len(runs), 2)]
    for _, alike in itertools.groupby(pairs, lambda pair: [run.length for run in pair]):
        first, *others = alike
        if others:
            repeats = jnp.arange(1 + len(others), dtype=jnp.int32)
            state, routing = jax.lax.scan(functools.partial(scan_pair, first), state, repeats)
            routing = jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), routing)
        else:
            state, routing = scan_pair(first, state, 0)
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
        shape = architecture.attention
        self.attention = (
            LatentAttention(shape, weights)
            if isinstance(shape, Latent)
            else GroupedAttention(shape, weights, epsilon)
        )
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
