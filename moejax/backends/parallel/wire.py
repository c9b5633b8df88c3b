"""Carries rows among a mesh's devices. A device has a block for each, and sends its first rows.

GPUs send exactly those. CPUs have no such collective, so they send in rounds of a size that even
routing fits into, until the longest run has arrived. Either can also send whole blocks.
"""

import itertools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from moejax.distributed.job import AXIS
from moejax.vexpert.cost import reach

Blocks = UInt32[Array, "N T words"]


class Traffic(NamedTuple):
    """For GPUs, the rows of each block that travel. For CPUs, those of a round, and the rounds."""

    sent: Int[Array, " N"] | None = None
    received: Int[Array, " N"] | None = None
    rows: int = 0
    rounds: Int[Array, ""] | None = None  # None if one round has whole blocks.

    @property
    def back(self) -> "Traffic":
        return self._replace(sent=self.received, received=self.sent)


def round_rows(tokens: int, per_token: int, devices: int) -> int:
    """Three deviations above the rows that one device has for another under even routing."""
    share = reach(per_token, devices)
    return min(tokens, math.ceil(tokens * share + 3 * math.sqrt(tokens * share * (1 - share))))


class Wire:
    """A layer's collectives. Each carries a word from the last, which fixes their order."""

    def __init__(self, way: Literal["ragged", "rounds", "whole"]) -> None:
        self._way, self._last = way, jnp.uint32(0)

    def announce(self, sent: Int[Array, " N"], tokens: int, per_token: int) -> Traffic:
        """Tells the other devices what they must know of the rows that this one has for them."""
        told = jnp.stack([sent, jnp.full_like(sent, self._last.view(jnp.int32))], axis=1)
        if self._way == "ragged":
            heard = jax.lax.all_to_all(told, AXIS, 0, 0)
            self._last = heard[0, 1].view(jnp.uint32)
            return Traffic(sent, heard[:, 0])
        if self._way == "whole" or (rows := round_rows(tokens, per_token, len(sent))) == tokens:
            return Traffic()
        heard = jax.lax.pmax(told.max(axis=0), AXIS)
        self._last = heard[1].view(jnp.uint32)
        return Traffic(rows=rows, rounds=-(-heard[0] // rows))

    def swap(self, traffic: Traffic, *fields: Array) -> list[Array]:
        """From arrays [N, T, n] by receiver to the same by sender. Rows not sent may be zeros."""
        parts = [*map(_words, fields), jnp.full((*fields[0].shape[:2], 1), self._last)]
        send = _ragged if self._way == "ragged" else _in_rounds
        arrived = send(traffic, jnp.concatenate(parts, axis=2))
        self._last = arrived[0, 0, -1]
        ends = list(itertools.accumulate(part.shape[2] for part in parts[:-1]))
        return list(map(_like, fields, jnp.split(arrived, ends, axis=2)))


def _ragged(traffic: Traffic, blocks: Blocks) -> Blocks:
    assert traffic.sent is not None and traffic.received is not None
    (devices, tokens, _), rows = blocks.shape, jax.lax.collapse(blocks, 0, 2)
    starts = jnp.arange(devices, dtype=jnp.int32) * tokens
    own = jnp.full(devices, starts[jax.lax.axis_index(AXIS)])
    return jax.lax.ragged_all_to_all(
        rows, jnp.zeros_like(rows), starts, traffic.sent, own, traffic.received, axis_name=AXIS
    ).reshape(blocks.shape)


def _in_rounds(traffic: Traffic, blocks: Blocks) -> Blocks:
    if traffic.rounds is None:
        return jax.lax.all_to_all(blocks, AXIS, 0, 0)

    def send(number: Array, arrived: Blocks) -> Blocks:
        first = jnp.minimum(number * traffic.rows, blocks.shape[1] - traffic.rows)
        part = jax.lax.dynamic_slice_in_dim(blocks, first, traffic.rows, axis=1)
        part = jax.lax.all_to_all(part, AXIS, 0, 0)
        return jax.lax.dynamic_update_slice_in_dim(arrived, part, first, axis=1)

    return jax.lax.fori_loop(0, traffic.rounds, send, jnp.zeros_like(blocks))


def _words(field: Array) -> Blocks:
    if field.dtype == jnp.bfloat16:
        return jnp.pad(field, [(0, 0), (0, 0), (0, field.shape[2] % 2)]).view(jnp.uint32)
    return (field if field.dtype == jnp.float32 else field.astype(jnp.int32)).view(jnp.uint32)


def _like(field: Array, words: Blocks) -> Array:
    if jnp.issubdtype(field.dtype, jnp.floating):
        return words.view(field.dtype)[..., : field.shape[2]]
    return words.view(jnp.int32).astype(field.dtype)
