"""Prepares heads for attention in one launch: norms, the rotary turn, and the cache's entries."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float16, Int

from kernels_pallas.attention import MISFIT, PADDING, Attending, kernel_width
from kernels_pallas.threads import WARP, Launch, Memory, Runner, Thread, Value, ceil_div, words

_LARGEST_FLOAT16 = 65504
_WARPS = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorms:
    """The RMSNorm of each query head, and that of each key head."""

    gains: tuple[Float[Array, "L d"], Float[Array, "L d"]]
    index: Any
    epsilon: float = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Each token's queries, then its keys, and then its values unless pages have one plane.

    In that case the part of a key that is not turned is its value.
    """

    qkv: Float[Array, "T heads_and_kv d"]
    rotary: Float[Array, "T 2 half"]  # Cosines and sines, which turn value i with i + half.
    norms: HeadNorms | None
    layer: Int[Array, " 1"]
    page_table: Int[Array, "S P"]
    sequence: Int[Array, " T"]  # Negative for padding.
    position: Int[Array, " T"]
    scale: float = dataclasses.field(metadata={"static": True})
    window: int = dataclasses.field(metadata={"static": True})
    # Positions that share an entry. The last of them writes it.
    stride: int = dataclasses.field(default=1, metadata={"static": True})


Pages = Float16[Array, "L kv_heads pages planes page entry"]


class _Shape(NamedTuple):
    queries: int
    kv_heads: int
    apart: int  # Values at a head's start that an entry has last: a latent's rotary part.
    width: int  # The others.

    @classmethod
    def of(cls, job: Heads, pages: Any) -> "_Shape":
        (_, kv_heads, _, planes, _, _), (_, heads, width) = pages.shape, job.qkv.shape
        apart = 2 * job.rotary.shape[2] * (planes == 1)
        return cls(heads - planes * kv_heads, kv_heads, apart, width - apart)


def _attending(job: Heads, pages: Pages, queries: Array, sequence: Array) -> Attending:
    shape = _Shape.of(job, pages)
    queries = queries.reshape(len(queries), shape.kv_heads, -1, pages.shape[5])
    where = job.layer, job.page_table
    return Attending(pages, *where, queries, sequence, job.position, shape.width, job.window)


def store_plainly(job: Heads, pages: Pages) -> Attending:
    """The twin."""
    shape, half, (count, planes, size) = (
        _Shape.of(job, pages),
        job.rotary.shape[2],
        pages.shape[2:5],
    )
    *turning, values = jnp.split(job.qkv, [shape.queries, shape.queries + shape.kv_heads], axis=1)
    for n, x in enumerate(turning):
        if norms := job.norms:
            x *= jax.lax.rsqrt(jnp.mean(x * x, axis=2, keepdims=True) + norms.epsilon)
            x *= norms.gains[n][norms.index][None, None]
        (low, high, rest), (cos, sin) = (
            jnp.split(x, [half, 2 * half], 2),
            jnp.split(job.rotary, 2, 1),
        )
        turning[n] = jnp.concatenate([low * cos - high * sin, high * cos + low * sin, rest], 2)

    def narrowed(x: Array) -> Array:
        x = jnp.clip(x, -_LARGEST_FLOAT16, _LARGEST_FLOAT16).astype(jnp.float16)
        entries = jnp.zeros((*x.shape[:2], pages.shape[5]), x.dtype)
        order = np.r_[kernel_width(shape.width) + np.arange(shape.apart), : shape.width]
        return entries.at[..., order].set(x)

    column, row = divmod(job.position // job.stride, size)
    sequences, columns = job.page_table.shape
    fits = (job.position >= 0) & (column < columns) & (job.sequence < sequences)
    sequence = jnp.where(job.sequence < 0, PADDING, jnp.where(fits, job.sequence, MISFIT))
    page = job.page_table[sequence, column]
    writes = (sequence >= 0) & (page >= 0) & (job.position % job.stride == job.stride - 1)
    page = jnp.where(writes, page, count)
    entries = jnp.stack([narrowed(x) for x in (turning[1], values)[:planes]], axis=2)
    pages = pages.at[job.layer[0], :, page, :, row].set(entries, mode="drop")
    return _attending(job, pages, narrowed(turning[0] * job.scale), sequence)


def store(run: Runner, job: Heads, pages: Pages) -> Attending:
    shape, (tokens, heads, _) = _Shape.of(job, pages), job.qkv.shape
    queries = jax.ShapeDtypeStruct((tokens, shape.queries, pages.shape[5]), jnp.float16)
    grid, kernel = (ceil_div(heads, _WARPS), tokens), functools.partial(_kernel, shape)
    launch = Launch("store_heads", kernel, grid, _WARPS, [queries, words(tokens)])
    norms = job.norms and dataclasses.replace(job.norms, index=jnp.int32(job.norms.index)[None])
    rotary: Any = job.rotary if job.rotary.size else None  # An empty array has no address.
    operands = dataclasses.replace(job, norms=norms, rotary=rotary)
    return _attending(job, *run(launch, operands, updated=[pages]))


def _kernel(shape: _Shape, thread: Thread, job: Any, *memories: Memory) -> None:
    """A warp takes a head of a token. Spare warps repeat the last."""
    (pages, queries, checked), (program, token), xp = memories, thread.program, thread.xp
    head = xp.minimum(program * _WARPS + thread.warp, job.qkv.shape[1] - 1)
    is_query, is_value = head < shape.queries, head >= shape.queries + shape.kv_heads
    plane, kv_head = thread.divide(xp.maximum(head - shape.queries, 0), shape.kv_heads)
    sequence, position = job.sequence[token], job.position[token]
    entry, within = thread.divide(xp.maximum(position, 0), job.stride)
    column, row = thread.divide(entry, pages.shape[4])
    (sequences, columns), live = job.page_table.shape, sequence >= 0
    fits = live & (position >= 0) & (column < columns) & (sequence < sequences)
    verdict = xp.where(fits, sequence, xp.where(live, MISFIT, PADDING))
    checked.store((token,), [verdict], (program == 0) & (thread.index == 0))
    page = job.page_table[xp.where(fits, sequence, 0), xp.where(fits, column, 0)]
    is_stored = fits & (head >= shape.queries) & (page >= 0) & (page < pages.shape[2])
    is_stored &= within == job.stride - 1
    normed = _normed(thread, job, token, head, is_query)

    def turn(source: Value) -> Value:
        half = job.rotary.shape[2]
        turns, is_high = source < 2 * half, source >= half
        pair = xp.where(turns, xp.where(is_high, source - half, source), 0)
        own, other = normed(source), normed(xp.where(is_high, pair, pair + half))
        cosine, sine = job.rotary[token, 0, pair], job.rotary[token, 1, pair]
        return xp.where(turns, own * cosine + xp.where(is_high, other, -other) * sine, own)

    def value(place: Value) -> Value:
        """At a place in the entry."""
        beyond = place - kernel_width(shape.width)
        exists = (place < shape.width) | (beyond >= 0) & (beyond < shape.apart)
        source = xp.where(exists, xp.where(beyond < 0, place + shape.apart, beyond), 0)
        turned = normed(source) if job.rotary is None else turn(source)
        made = xp.where(is_query, turned * job.scale, turned)
        made = xp.where(is_value, job.qkv[token, head, source], made)
        return xp.where(
            exists, xp.maximum(xp.minimum(made, _LARGEST_FLOAT16), -_LARGEST_FLOAT16), 0
        )

    def write(word: Value, _: None) -> None:
        pair = [thread.halves(value(2 * word), value(2 * word + 1))]
        queries.store((token, head, word), pair, is_query)
        pages.store((job.layer[0], kv_head, page, plane, row, word), pair, is_stored)

    thread.loop(thread.lane, pages.shape[5], write, None, WARP)


def _normed(thread: Thread, job: Any, token: Value, head: Value, is_query: Value) -> Any:
    """A function from a column of the head to its value."""
    xp, width, norms = thread.xp, job.qkv.shape[2], job.norms
    if norms is None:
        return lambda column: job.qkv[token, head, column]
    columns = [first + thread.lane for first in range(0, width, WARP)]
    own = [xp.where(c < width, job.qkv[token, head, xp.minimum(c, width - 1)], 0) for c in columns]
    squares = thread.combined(xp.add, sum(value * value for value in own))
    inverse, index = 1 / xp.sqrt(squares / width + norms.epsilon), norms.index[0]
    return lambda column: (
        job.qkv[token, head, column]
        * inverse
        * xp.where(is_query, *(gains[index, column] for gains in norms.gains))
    )
