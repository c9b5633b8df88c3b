"""Causal attention over a paged float16 cache, of which it reads only what is visible."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float16, Int

from kernels_pallas.blocks import AttentionBlock
from kernels_pallas.triton import Target, indices, load, store, times_transposed

_FEW_TOKENS = 16  # Up to this many are probably of different sequences, and get a program each.
_NONE = 2**31 - 1
_LOWEST = -1e30


class Attending(NamedTuple):
    """Widths of queries are powers of two, and at least 16.

    A page has a plane of keys and one of values. For latent attention it has one plane, whose
    entries are a value followed by a rotary part, and the two together are the key.
    """

    pages: Float16[Array, "L kv_heads pages planes page entry"]
    layer: Int[Array, ""]
    page_table: Int[Array, "S P"]
    queries: Float16[Array, "T kv_heads sharing width"]  # Already scaled.
    sequence: Int[Array, " T"]  # Negative for padding, which yields zeros.
    position: Int[Array, " T"]
    earliest: Int[Array, " T"] | None = None  # The first position that each token sees.
    rotary_queries: Float16[Array, "T kv_heads sharing rotary"] | None = None  # If latent.


def attend_plainly(job: Attending) -> Float[Array, "T kv_heads sharing width"]:
    """The twin. Every token scores every position of every sequence, and masks the rest."""
    entries = job.pages[job.layer][:, job.page_table].astype(jnp.float32)
    keys, values = (
        entries[:, :, :, i].reshape(len(entries), -1, entries.shape[-1]) for i in (0, -1)
    )
    queries, values = job.queries, values[..., : job.queries.shape[-1]]
    if job.rotary_queries is not None:
        queries = jnp.concatenate([queries, job.rotary_queries], axis=-1)
    sequence, position = divmod(jnp.arange(keys.shape[1]), keys.shape[1] // len(job.page_table))
    visible = (sequence[None] == job.sequence[:, None]) & (position[None] <= job.position[:, None])
    if job.earliest is not None:
        visible &= position[None] >= job.earliest[:, None]
    values = jnp.where(visible.any(axis=0)[None, :, None], values, 0)
    scores = jnp.einsum("thgd,hcd->thgc", queries.astype(jnp.float32), keys, precision="highest")
    weights = jax.nn.softmax(scores, where=visible[:, None, None])
    return jnp.einsum("thgc,hcd->thgd", weights, values, precision="highest")


def attend(
    target: Target, block: AttentionBlock, job: Attending
) -> Float[Array, "T kv_heads sharing width"]:
    tokens, kv_heads, sharing, width = job.queries.shape
    # Wide heads get smaller blocks, so that they fit in registers.
    rows, positions = (
        max(16, n * 128 // max(128, width)) for n in (block.queries, block.positions)
    )
    if tokens <= _FEW_TOKENS:
        rows = min(rows, max(16, pl.next_power_of_2(sharing)))
    taken = min(rows, sharing) if tokens <= _FEW_TOKENS else rows
    blocks = pl.cdiv(tokens * sharing, taken)
    steps = job.page_table.shape[1] * job.pages.shape[4] // positions
    parts = max(1, min(block.programs // (blocks * kv_heads), steps))
    shapes = [(parts, *job.queries.shape)] + 2 * [(parts, tokens, kv_heads, sharing)]
    results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    kernel = functools.partial(_kernel, rows, taken, positions)
    grid = blocks, kv_heads, parts
    call = target.launch(kernel, "attend", results, grid, block.warps, block.stages)
    values, maxima, totals = call(job._replace(layer=job.layer[None]))
    weights = jnp.exp(maxima - maxima.max(axis=0, keepdims=True))
    total = jnp.maximum(jnp.sum(weights * totals, axis=0), 1e-30)
    return jnp.sum(weights[..., None] * values, axis=0) / total[..., None]


def _kernel(rows: int, taken: int, positions: int, refs: Any, *output_refs: Any) -> None:
    """Takes `taken` queries of one key-value head, through every n-th block of positions."""
    (tokens, _, sharing, width), page_size = refs.queries.shape, refs.pages.shape[4]
    head, part, parts = pl.program_id(1), pl.program_id(2), len(output_refs[0])

    def own(shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
        """Each row's token and query head, and whether it has any."""
        query = pl.program_id(0) * taken + indices(shape, 0)
        live = (indices(shape, 0) < taken) & (query < tokens * sharing)
        token = jnp.where(live, jax.lax.div(query, sharing), tokens)
        return token, jax.lax.rem(query, sharing), live

    def own_queries(ref: Any) -> Array:
        token, member, live = own(shape := (rows, ref.shape[3]))
        return load(ref.at[token, head, member, indices(shape, 1)], live)

    latent, sliding = refs.rotary_queries is not None, refs.earliest is not None
    queries = own_queries(refs.queries)
    rotary_queries = own_queries(refs.rotary_queries) if latent else queries
    token, _, live = own((rows,))
    sequence, position = (
        load(refs.sequence.at[token], live, -1),
        load(refs.position.at[token], live),
    )
    earliest = load(refs.earliest.at[token], live) if sliding else position

    def add_sequence(state: tuple[Array, Any]) -> tuple[Array, Any]:
        current, sums = state
        last = jnp.where(sequence == current, position, -1)
        begin = jnp.min(jnp.where(sequence == current, earliest, _NONE)) if sliding else 0
        end = jnp.max(last) + 1

        def add_positions(step: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, ...]:
            values, maximum, total = sums
            start = (step * parts + part) * positions
            page = refs.page_table[current, jax.lax.div(start, page_size)]

            def read(plane: int, first: int, count: int) -> Array:
                offset, column = (indices((positions, count), axis) for axis in (0, 1))
                row = jax.lax.rem(start, page_size) + offset
                view = refs.pages.at[refs.layer[0], head, page, plane, row, first + column]
                return load(view, start + offset < end)

            keys = read(0, 0, width)
            entries = keys if latent else read(1, 0, width)
            scores = times_transposed(queries, keys, jnp.float32)
            if latent:
                rotary_keys = read(0, width, rotary_queries.shape[1])
                scores += times_transposed(rotary_queries, rotary_keys, jnp.float32)
            visible = start + indices(scores.shape, 1) <= last[:, None]
            if sliding:
                visible &= start + indices(scores.shape, 1) >= earliest[:, None]
            scores = jnp.where(visible, scores, -jnp.inf)
            raised = jnp.maximum(maximum, jnp.max(scores, axis=1))
            weights, kept = jnp.exp(scores - raised[:, None]), jnp.exp(maximum - raised)
            added = jnp.dot(
                weights.astype(jnp.float16), entries, preferred_element_type=jnp.float32
            )
            return values * kept[:, None] + added, raised, total * kept + jnp.sum(weights, axis=1)

        steps = jax.lax.div(pl.cdiv(end, positions) + parts - 1 - part, parts)
        skipped = jax.lax.div(begin, positions * parts) if sliding else 0
        return after(current), jax.lax.fori_loop(skipped, steps, add_positions, sums)

    def after(done: Array | int) -> Array:
        return jnp.min(jnp.where(sequence > done, sequence, _NONE))

    empty = jnp.zeros((rows, width)), jnp.full(rows, _LOWEST, jnp.float32), jnp.zeros(rows)
    _, sums = jax.lax.while_loop(lambda state: state[0] < _NONE, add_sequence, (after(-1), empty))
    for ref, result in zip(output_refs, sums, strict=True):
        token, member, live = own(result.shape)
        columns = [indices(result.shape, 1)] if result.ndim == 2 else []
        store(ref.at[part, token, head, member, *columns], result, live)
