"""Forks and truncates the sequences of a user's cache, inside a program.

Each column of a table has an entry for every seat, and sequences take entries only within it. So
there is always one for each. A step never finds a new entry: those that a sequence may yet write
are made its own here, and it shares the others.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from moejax.engine.caches import CacheAllocator, Moves
from moejax.errors import InputError
from moejax.models.cache import BAD_LENGTH, BAD_SOURCE, Cache, History, entries_needed
from moejax.models.shapes import FIXED, PAGE, UNLIMITED

Rows = Int[Array, " S"]


class Forks:
    """Mistakes raise at once where their values are known, and otherwise set the status."""

    def __init__(self, caches: CacheAllocator) -> None:
        self._caches, self._rearrange = caches, jax.jit(self._rearranged)

    def fork(self, cache: Cache, sources: Any) -> Cache:
        sources, count = _whole_numbers("sources", sources), len(cache.lengths)
        wrong = (sources < 0) | (sources >= count)
        if not _is_traced(wrong) and wrong.any():
            raise InputError(
                f"source {sources[wrong][0]} is not a sequence of the cache, whose sequences run"
                f" from 0 to {count - 1}"
            )
        sources = sources.clip(0, count - 1).astype(np.int32)
        return self._rearrange(cache, sources, None, np.int32(BAD_SOURCE) * wrong.any())

    def truncate(self, cache: Cache, lengths: Any) -> Cache:
        lengths, count = _whole_numbers("lengths", lengths), len(cache.lengths)
        if len(lengths) != count:
            raise InputError(
                f"give one length for each of the cache's {count} sequences, not {len(lengths)}"
            )
        cut, shortest = lengths.clip(-1, UNLIMITED).astype(np.int32), cache.shortest_lengths()
        wrong = (cut != 0) & ((cut < shortest) | (cut > cache.lengths))
        if not _is_traced(wrong) and wrong.any():
            row = int(wrong.argmax())
            raise InputError(
                f"sequence {row} has {cache.lengths[row]} tokens, and cannot be cut to"
                f" {lengths[row]}{_reason(cache, row, int(cut[row]), int(shortest[row]))}"
            )
        cut = jnp.where(wrong, cache.lengths, cut)
        rows = np.arange(count, dtype=np.int32)
        return self._rearrange(cache, rows, cut, np.int32(BAD_LENGTH) * wrong.any())

    def _rearranged(self, cache: Cache, sources: Rows, cut: Rows | None, status: Array) -> Cache:
        cache = self._caches.with_seats(cache, len(sources))
        seats, partitions = self._caches.seats(cache), self._caches.partitions
        lengths = cache.lengths[sources] if cut is None else cut
        heirs, donors = _seating(cache.seats, sources, seats)
        homes, tables, moves = heirs // (seats // partitions), {}, {}
        for window, table in cache.tables.items():
            size, columns = entries_needed(window, cache.capacity), table.shape[1]
            slots = jnp.arange(size)[None]
            last_use = slots + (columns - 1 - slots) // size * size
            writable = last_use >= jnp.minimum(lengths // PAGE, columns - 1)[:, None]
            wanted, share = table[sources, :size], seats // partitions * size
            if cache.history and window != FIXED:
                alike = _already_held(cache, sources, donors, lengths, size)
                alike &= writable | (wanted // share != homes[:, None])
                wanted = jnp.where(alike, table[donors, :size], wanted)
            given = _allot(wanted, writable, homes, seats, partitions)
            is_filled = (slots * PAGE < lengths[:, None]) | (window == FIXED)
            moves[window] = Moves(wanted.ravel(), jnp.where(is_filled, given, wanted).ravel())
            tables[window] = given[:, np.arange(columns) % size]
        arrays, lengths = self._caches.moved(cache.arrays, moves, lengths)
        new = cache.replace(arrays=arrays, tables=tables, lengths=lengths).with_status(status)
        return new.replace(history=cache.history and _inherited(cache, sources, new))


def _seating(held: Rows, sources: Rows, seats: int) -> tuple[Rows, Rows]:
    """Each new sequence's seat, and the old sequence that had it, or else its source.

    A source's first child stays in its seat. The others take those of sequences that end.
    """
    rows, parents = jnp.arange(len(sources)), held[sources]
    firsts = jnp.full(seats, len(rows)).at[parents].min(rows)
    holders = jnp.full(seats, -1).at[held].max(jnp.arange(len(held)))
    vacant = jnp.argsort(jnp.where(firsts < len(rows), 2, holders < 0))
    stays = firsts[parents] == rows
    heirs = jnp.where(stays, parents, vacant[jnp.cumsum(~stays) - 1])
    return heirs, jnp.where(holders[heirs] < 0, sources, holders[heirs])


def _already_held(
    cache: Cache, sources: Rows, donors: Rows, lengths: Rows, size: int
) -> Bool[Array, "S size"]:
    """Where the donor's entry has the same full page as the source's."""
    assert cache.history
    slots, seats = jnp.arange(size)[None], cache.seats
    page = slots + jnp.maximum((lengths[:, None] - 1) // PAGE - slots, 0) // size * size
    common = cache.history.common[seats[sources], seats[donors]][:, None]
    return (common >= (page + 1) * PAGE) & (cache.peaks[donors][:, None] <= (page + size) * PAGE)


def _allot(
    wanted: Int[Array, "S size"],
    writable: Bool[Array, "S size"],
    homes: Rows,
    seats: int,
    partitions: int,
) -> Int[Array, "S size"]:
    """The wanted entries, or free ones where those are on another device or must not be shared.

    Those who only read an entry keep it. If there are none, its first writer does.
    """
    (count, size), each = wanted.shape, seats // partitions
    rows, slots, home = jnp.arange(count)[:, None], jnp.arange(size)[None], homes[:, None]
    is_near = wanted // (each * size) == home
    claims = jnp.where(is_near, jnp.where(writable, rows, -1), count)
    keepers = jnp.full(seats * size, count).at[wanted].min(claims)
    keeps = is_near & (~writable | (keepers[wanted] == rows))
    free = jnp.argsort(keepers.reshape(partitions, each, size) < count, axis=1)
    turns = jnp.cumsum(~keeps[None] & (home[None] == jnp.arange(partitions)[:, None, None]), axis=1)
    seat = home * each + free[home, turns[home, rows, slots] - 1, slots]
    return jnp.where(keeps, wanted, seat * size + slots)


def _inherited(old: Cache, sources: Rows, new: Cache) -> History:
    assert old.history
    parents, seats, lengths = old.seats[sources], new.seats, new.lengths
    common = old.history.common[parents[:, None], parents[None]]
    common = jnp.where(parents[:, None] == parents[None], UNLIMITED, common)
    common = jnp.minimum(common, jnp.minimum(lengths[:, None], lengths[None]))
    return History(
        jnp.zeros_like(old.history.peaks).at[seats].set(old.peaks[sources] * (lengths > 0)),
        jnp.zeros_like(old.history.common).at[seats[:, None], seats[None]].set(common),
    )


def _reason(cache: Cache, row: int, length: int, shortest: int) -> str:
    if not 0 <= length <= cache.lengths[row]:
        return ""
    if FIXED in cache.tables:
        return (
            ": this model or its gate keeps fixed-size state, which can only be emptied. To come"
            " back to a position, fork a spare sequence there"
        )
    return f": its sliding window has left the tokens before, so the least is {shortest}, or 0"


def _is_traced(values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _whole_numbers(name: str, values: Any) -> Any:
    """As an array, which is NumPy's if they are known."""
    problem = f"{name} must be one flat list of whole numbers, one for each sequence"
    try:
        array = jnp.asarray(values) if _is_traced(values) else np.asarray(values)
    except (TypeError, ValueError):
        raise InputError(problem) from None
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise InputError(f"{problem}, not {array.dtype} of shape {array.shape}")
    return array.astype(np.int32 if _is_traced(array) else np.int64)
