"""Runs a backend's attention over one of a layer's paged states."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import Inputs, values_of
from kernels_pallas.heads import HeadNorms
from moejax.models.batch import Batch
from moejax.models.cache import Cache, entries_needed
from moejax.models.layer import Layer
from moejax.models.shapes import PAGE


def attend(
    layer: Layer,
    cache: Cache,
    name: str,
    batch: Batch,
    qkv: Float[Array, "T heads_and_kv d"],
    rotary: Float[Array, "T 2 half"],
    scale: float,
    *,
    norms: HeadNorms | None = None,
    chosen: Int[Array, "T n"] | None = None,
) -> tuple[Inputs, Float[Array, "T H"], Cache]:
    """As `Ops.attend`, for a step of any length."""
    state, tokens = layer.state(cache, name), len(qkv)

    def run(pages: Array, inputs: tuple[Batch, Array, Array]) -> tuple[Array, tuple[Inputs, Array]]:
        own = state._replace(array=pages)
        heads, logs, pages = layer.ops.attend_normed(norms, own, *inputs, scale, chosen)
        return pages, (heads, logs)

    ring = entries_needed(state.shape.window, cache.capacity) * PAGE
    if tokens <= PAGE or ring >= cache.capacity:
        pages, (heads, logs) = run(state.array, (batch, qkv, rotary))
        return heads, logs, layer.with_state(cache, name, pages)
    # More tokens at once would overwrite pages of the ring that the first of them still read.
    order = jnp.lexsort((batch.position, batch.sequence))
    rows = jnp.pad(order, (0, -tokens % PAGE), constant_values=tokens).reshape(-1, PAGE)
    pages, results = jax.lax.scan(run, state.array, (batch.take(rows), qkv[rows], rotary[rows]))
    heads, logs = (jax.lax.collapse(values_of(each), 0, 2)[jnp.argsort(order)] for each in results)
    return heads, logs, layer.with_state(cache, name, pages)


def with_sinks(
    sinks: Float[Array, " H"], *parts: tuple[Inputs, Float[Array, "T H"]]
) -> Float[Array, "T H d"]:
    """Joins attentions into one softmax, which also has a logit for each head with no value."""
    logs = [sinks[None], *(each for _, each in parts)]
    peak = jax.lax.stop_gradient(jnp.stack(jnp.broadcast_arrays(*logs)).max(axis=0))
    sink, *weights = (jnp.exp(each - peak)[..., None] for each in logs)
    total = sum(weights, sink)
    first, *rest = (values_of(p[0]) * (w / total) for p, w in zip(parts, weights, strict=True))
    return sum(rest, first)
