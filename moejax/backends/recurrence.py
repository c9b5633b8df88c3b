"""The operations on fixed-size state in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moejax.models.backend import NOTHING
from moejax.models.batch import Batch
from moejax.models.cache import LayerState


def convolve(state: LayerState, batch: Batch, x: Array, taps: Array) -> tuple[Array, Array]:
    def advance(earlier: Array, x: Array) -> tuple[Array, Array]:
        inputs = jnp.concatenate([earlier[0], x[None]])
        return inputs[None, 1:], jnp.sum(inputs * taps, axis=0)

    outputs, array = _token_by_token(advance, state, batch, x)
    return jax.nn.silu(outputs), array


def delta_rule(
    state: LayerState, batch: Batch, qkv: Array, decay: Array, rate: Array
) -> tuple[Array, Array]:
    (tokens, heads), (key_dim, value_dim) = rate.shape, state.array.shape[3:]
    pairs, values = jnp.split(qkv, [qkv.shape[1] - heads * value_dim], axis=1)
    pairs = pairs.reshape(tokens, 2, -1, key_dim)
    pairs *= jax.lax.rsqrt(jnp.sum(pairs * pairs, axis=3, keepdims=True) + 1e-6)
    pairs = jnp.repeat(pairs, heads // pairs.shape[2], axis=2)[..., None]

    def advance(matrices: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        (query, key), value, decay, rate = token
        matrices *= decay[..., None]
        change = (value - jnp.sum(matrices * key, axis=1)) * rate[:, None]
        matrices += key * change[:, None]
        return matrices, jnp.sum(matrices * query, axis=1) * key_dim**-0.5

    inputs = pairs, values.reshape(tokens, heads, value_dim), decay, rate
    return _token_by_token(advance, state, batch, inputs)


def pool(
    state: LayerState, batch: Batch, values: Array, logits: Array, block: int, overlap: bool
) -> tuple[Array, Array]:
    half = values.shape[1] // 2 * overlap
    empty = jnp.zeros((3, values.shape[1])).at[0].set(NOTHING)

    def advance(sums: Array, token: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        value, logit, position = token
        handed = jnp.concatenate([empty[:, half:], sums[0, :, :half]], axis=1)
        begun = jnp.where(position == 0, empty, handed)
        peak, total, mixed = jnp.where(position % block == 0, begun, sums[0])
        highest = jax.lax.stop_gradient(jnp.maximum(peak, logit))
        kept, added = jnp.exp(peak - highest), jnp.exp(logit - highest)
        total, mixed = total * kept + added, mixed * kept + value * added
        return jnp.stack([highest, total, mixed])[None], (mixed / total)[half:]

    return _token_by_token(advance, state, batch, (values, logits, batch.position))


def _token_by_token(
    advance: Callable[[Array, Any], tuple[Array, Array]],
    state: LayerState,
    batch: Batch,
    inputs: Any,
) -> tuple[Array, Array]:
    """Gives `advance` each token's inputs, and the state of its sequence with heads first."""
    entries, _ = state.entry_of(batch)
    _, heads, count, *shape = state.array.shape

    def visit(array: Array, token: tuple[Array, Array, Any]) -> tuple[Array, Array]:
        entry, position, own = token
        corner = [jnp.int32(n) for n in (state.layer, 0, entry, 0, 0)]
        old = jax.lax.dynamic_slice(array, corner, (1, heads, 1, *shape))
        new, output = advance(jnp.where(position == 0, 0, old[0, :, 0]), own)
        new = jnp.where(entry < count, new[None, :, None], old)
        return jax.lax.dynamic_update_slice(array, new, corner), output

    array, outputs = jax.lax.scan(visit, state.array, (entries, batch.position, inputs))
    return jax.vmap(jnp.where)(
        entries < count, outputs, jnp.where(batch.sequence < 0, 0, jnp.nan)
    ), array
