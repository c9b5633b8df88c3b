"""The operations on pages in plain JAX. Every token scores every page, and masks the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moejax.models.backend import NOTHING, Attended
from moejax.models.batch import Batch
from moejax.models.cache import LayerState
from moejax.models.rotary import turn
from moejax.models.shapes import PAGE


def attend(
    state: LayerState,
    batch: Batch,
    qkv: Array,
    rotary: Array,
    scale: float,
    chosen: Array | None,
    as_stored: Callable[[Array], Array],
) -> Attended:
    _, kv_heads, _, planes, rows, head_dim = state.array.shape
    queries, entries = _split_heads(qkv, rotary, kv_heads, planes)
    pages, fits = _store(state, batch, as_stored(entries))
    numbers = _entry_numbers(state, batch)
    if chosen is None:
        age = batch.position[:, None] - numbers
        visible = (age >= 0) & (age < state.shape.window)
    else:
        most, tokens = state.table.shape[1] * rows, jnp.arange(len(qkv))[:, None]
        marks = jnp.zeros((len(qkv), most), bool)
        marks = marks.at[tokens, jnp.where(chosen < 0, most, chosen)].set(True, mode="drop")
        visible = marks[tokens, numbers]
    visible &= (numbers >= 0) & (batch.sequence >= 0)[:, None]
    sees = visible.any(axis=1, keepdims=True)

    keys, values = (pages[state.layer, :, :, i].reshape(kv_heads, -1, head_dim) for i in (0, -1))
    values = values[..., 2 * rotary.shape[2] :] if planes == 1 else values
    scores = jnp.einsum("thgd,hcd->htgc", queries * scale, keys, precision="highest")
    counted = (visible | ~sees)[None, :, None]  # An empty softmax would have no gradient.
    weights = jax.nn.softmax(scores, where=counted)
    heads = jnp.einsum("htgc,hcd->thgd", weights, values, precision="highest")
    heads = jnp.where(sees[..., None], jax.lax.collapse(heads, 1, 3), 0)
    logs = jax.nn.logsumexp(scores, axis=3, where=counted).swapaxes(0, 1).reshape(len(qkv), -1)
    heads = jnp.where((fits | (batch.sequence < 0))[:, None, None], heads, jnp.nan)
    return Attended(heads, jnp.where(sees, logs, NOTHING), pages)


def choose(
    state: LayerState, batch: Batch, keys: Array, queries: Array, weights: Array, count: int
) -> tuple[Array, Array]:
    keys, queries, weights = jax.lax.stop_gradient((keys, queries, weights))
    pages, _ = _store(state, batch, keys[:, None, None])
    (tokens, _), (page_count, _, rows, width) = keys.shape, pages.shape[2:]
    stored = pages[state.layer, 0].reshape(-1, width)
    products = jnp.einsum("thd,cd->thc", queries, stored, precision="highest")
    scores = jnp.einsum("thc,th->tc", jax.nn.relu(products), weights, precision="highest")
    own = jnp.arange(tokens)[:, None], state.table[batch.sequence]
    scores = jax.lax.collapse(scores.reshape(tokens, page_count, rows)[own], 1)

    written = jnp.where(batch.sequence < 0, 0, (batch.position + 1) // (PAGE // rows))[:, None]
    scores = jnp.where(scores == 0, 0, scores)  # Or -0 would rank lower.
    scores = jnp.where(jnp.arange(scores.shape[1])[None] < written, scores, -jnp.inf)
    best = jax.lax.optimization_barrier(jax.lax.top_k(scores, min(count, scores.shape[1]))[1])
    best = jnp.sort(best, axis=1)
    padding = [(0, 0), (0, count - best.shape[1])]
    return jnp.pad(jnp.where(best < written, best, -1), padding, constant_values=-1), pages


def _split_heads(
    qkv: Float[Array, "T heads_and_kv d"], rotary: Array, kv_heads: int, planes: int
) -> tuple[Float[Array, "T kv_heads sharing d"], Float[Array, "T kv_heads planes d"]]:
    """Applies the rotary embedding. Returns the queries, and the entries for the pages."""
    heads = qkv.shape[1] - planes * kv_heads
    turned = turn(qkv[:, : heads + kv_heads], rotary)
    entries = [turned[:, heads:], qkv[:, heads + kv_heads :]][:planes]
    return turned[:, :heads].reshape(len(qkv), kv_heads, -1, qkv.shape[2]), jnp.stack(entries, 2)


def _store(
    state: LayerState, batch: Batch, entries: Float[Array, "T kv_heads planes d"]
) -> tuple[Array, Bool[Array, " T"]]:
    """Returns the pages, and whether each token fits."""
    (page, fits), (_, _, page_count, _, rows, _) = state.entry_of(batch), state.array.shape
    row, within = jnp.divmod(batch.position % PAGE, stride := PAGE // rows)
    page = jnp.where(within == stride - 1, page, page_count)
    return state.array.at[state.layer, :, page, :, row].set(entries, mode="drop"), fits


def _entry_numbers(state: LayerState, batch: Batch) -> Int[Array, "T entries"]:
    """Where each entry of each page is in a token's sequence; negative if it is not there.

    Where a ring lists a page twice, its latest use counts.
    """
    table, (_, _, page_count, _, rows, _) = state.table[batch.sequence], state.array.shape
    columns = jnp.arange(table.shape[1])[None]
    places = jnp.full((len(table), page_count), -1)
    places = places.at[jnp.arange(len(table))[:, None], table].max(
        jnp.where(columns * PAGE <= batch.position[:, None], columns, -1)
    )
    return jax.lax.collapse(places[:, :, None] * rows + jnp.arange(rows)[None, None], 1)
