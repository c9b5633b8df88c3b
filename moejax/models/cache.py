"""The state of many sequences, which a step reads and extends."""

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from moejax.errors import InputError
from moejax.models.batch import Batch, Index
from moejax.models.shapes import FIXED, PAGE, UNLIMITED, StateShape

if TYPE_CHECKING:
    from moejax.models.architecture import Architecture
    from moejax.models.backend import Ops

# A cache's statuses for a user's mistakes are multiples of 100. Those of the host's jobs are less.
STATE_IS_GONE, OVERWRITTEN, BAD_SOURCE, BAD_LENGTH = 100, 200, 300, 400
_USE_FORK = (
    "Indexing a cache's rows copies no state, so repeat sequences with model.fork, and go back in"
    " one with model.truncate"
)
MISTAKES = {
    STATE_IS_GONE: "a step needed state that the cache no longer has: this model's tokens must"
    " follow in order from each sequence's length, or begin again at position 0",
    OVERWRITTEN: "a step wrote where sequences share an entry of the cache, so they overwrite each"
    f" other. {_USE_FORK}",
    BAD_SOURCE: "fork was given a source that is not a sequence of the cache",
    BAD_LENGTH: "truncate was given a length that a sequence cannot be cut to: one that is"
    " negative, longer than the sequence, behind its sliding window, or within fixed-size state",
}


def entries_needed(window: int, positions: int, step: int = PAGE) -> int:
    """For one sequence of so many positions, which takes up to `step` tokens at a time."""
    if window == FIXED:
        return 1
    return min(-(-positions // PAGE), -(-(window - 1 + step) // PAGE) + 1)


def own_table(window: int, sequences: int, capacity: int) -> Int[np.ndarray, "S P"]:
    """Gives each sequence entries of its own. A window's pages form a ring."""
    count, width = entries_needed(window, capacity), 1 if window == FIXED else capacity // PAGE
    return np.add.outer(np.arange(sequences) * count, np.arange(width) % count).astype(np.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """What forks and cuts leave behind that the tables do not show, for each seat."""

    peaks: Int[Array, " seats"]  # Its length before it was cut, up to which a ring was overwritten.
    common: Int[Array, "seats seats"]  # The first positions, at least, in which two are alike.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Each of the architecture's states for S sequences, in entries: pages, or fixed-size values.

    States with the same window share a table, which has each sequence's entries in order.
    """

    arrays: dict[str, Array]  # [layers, heads, entries, ...]; the backend chooses the rest.
    tables: dict[int, Int[Array, "S P"]]
    lengths: Int[Array, " S"]
    status: Int[Array, ""]  # Not zero once a step has failed; `Model.check` says why.
    capacity: int = dataclasses.field(metadata={"static": True})  # Positions for each sequence.
    # Only within a step, and if some layer reuses them: the positions that the last indexer chose.
    chosen: Int[Array, "T n"] | None = None
    # Only in a user's cache, and if forks cannot share all full pages: in rings, or across devices.
    history: History | None = None

    @property
    def seats(self) -> Int[Array, " S"]:
        """A seat is the room for one sequence. It is known by its last entry, which none shares."""
        window = max(self.tables)
        return self.tables[window][:, -1] // entries_needed(window, self.capacity)

    @property
    def peaks(self) -> Int[Array, " S"]:
        """The longest that each sequence has been since it was empty."""
        if self.history is None:
            return self.lengths
        return jnp.maximum(self.lengths, self.history.peaks[self.seats])

    def replace(self, **changes: object) -> "Cache":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def with_status(self, status: Int[Array, ""] | None) -> "Cache":
        """The first failure stays."""
        if status is None:
            return self
        return self.replace(status=jnp.where(self.status, self.status, status))

    def require_own_entries(self) -> None:
        """Raises if a sequence's next tokens go to an entry that another has, or have gone there.

        Sequences may share the full pages of a prefix, unless a ring will come round to them.
        """
        lengths = np.asarray(self.lengths)
        for held in self.tables.values():
            table = np.asarray(held)
            owners = np.broadcast_to(np.arange(len(table))[:, None], table.shape)
            full = np.minimum(lengths // PAGE, table.shape[1] - 1)
            written = np.arange(table.shape[1])[None] >= full[:, None]
            writer = np.full(table.max() + 1, -1)
            writer[table[written]] = owners[written]
            if (clash := (writer[table] >= 0) & (writer[table] != owners)).any():
                pair = sorted([int(owners[clash][0]), int(writer[table][clash][0])])
                raise InputError(
                    f"sequences {pair[0]} and {pair[1]} share an entry of the cache, and overwrite"
                    f" each other. {_USE_FORK}"
                )

    def shortest_lengths(self) -> Int[Array, " S"]:
        """The least that each sequence can be cut to, other than nothing."""
        shortest = self.lengths * (FIXED in self.tables)
        for window in self.tables.keys() - {FIXED, UNLIMITED}:
            oldest = self.peaks - PAGE * entries_needed(window, self.capacity)
            shortest = jnp.maximum(shortest, jnp.where(oldest > 0, oldest + window - 1, 0))
        return shortest

    def admitting(self, batch: Batch) -> "Cache":
        """Before a user's step: with a status if it writes to a shared entry, or behind a cut."""
        cache, live, rows = self, batch.sequence >= 0, jnp.arange(len(self.lengths))
        for table in self.tables.values() if len(rows) > 1 else ():
            entries = table[:, jnp.clip(batch.position // PAGE, 0, table.shape[1] - 1)]
            same = entries == entries[batch.sequence, jnp.arange(len(live))][None]
            cache = cache.with_status(OVERWRITTEN * jnp.any(live & (same.sum(axis=0) > 1)))
        if self.history is None:
            return cache
        seats = self.seats[batch.sequence]
        first = jnp.full_like(self.history.peaks, UNLIMITED)
        first = first.at[seats].min(jnp.where(live, batch.position, UNLIMITED))
        peaks = self.history.peaks * (first > 0)
        for window in self.tables.keys() - {FIXED, UNLIMITED}:
            lost = live & self._has_left(window, peaks[seats], batch.position)
            cache = cache.with_status(STATE_IS_GONE * lost.any())
        common = jnp.minimum(self.history.common, jnp.minimum(first[:, None], first[None]))
        return cache.replace(history=History(peaks, common))

    def partition_specs(self, spec: jax.P) -> "Cache":
        """Partition specs for a cache whose arrays are divided so, and whose rest is everywhere."""
        rest = dict.fromkeys(["tables", "lengths", "status", "history"], jax.P())
        return self.replace(arrays=spec, **rest)

    def advanced_by(self, batch: Batch) -> "Cache":
        """With the batch's tokens counted, and a status if they need state that is not kept."""
        lengths, status = self.lengths, self.status
        if forgetful := self.tables.keys() - {UNLIMITED}:
            own = batch.sequence[:, None] == jnp.arange(len(lengths))[None]
            lengths = jnp.where(jnp.any(own & (batch.position == 0)[:, None], axis=0), 0, lengths)
            known = lengths[batch.sequence]
            for window in sorted(forgetful):
                if window == FIXED:
                    lost = batch.position != known + jnp.sum(own * own.cumsum(axis=0), axis=1) - 1
                else:
                    lost = self._has_left(window, known, batch.position)
                status = jnp.maximum(status, STATE_IS_GONE * jnp.any(lost & own.any(axis=1)))
        lengths = lengths.at[batch.sequence].max(
            batch.position + 1, mode="drop", wrap_negative_indices=False
        )
        return self.replace(lengths=lengths, status=status)

    def _has_left(self, window: int, length: Array, position: Array) -> Array:
        """Whether a ring that has come to this length lacks what a token there would read."""
        oldest = length - PAGE * entries_needed(window, self.capacity)
        return jnp.maximum(position + 1 - window, 0) < oldest


def empty_cache(
    architecture: "Architecture", ops: "Ops", length: int, gate_state: str | None = None
) -> Cache:
    """For one sequence that runs in a single step, inside a program. It names a gate's array."""
    pages, arrays = -(-length // PAGE), {}
    states = architecture.states | {n: architecture.state(n) for n in [gate_state] if n}
    windows = sorted({state.window for state in states.values()})
    tables = {w: jnp.arange(1 if w == FIXED else pages)[None] for w in windows}
    for name, state in states.items():
        entry, count = ops.entry(state), tables[state.window].size
        arrays[name] = jnp.zeros((len(state.layers), state.heads, count, *entry.shape), entry.dtype)
    return Cache(arrays, tables, jnp.zeros(1, jnp.int32), jnp.int32(0), pages * PAGE)


class LayerState(NamedTuple):
    """Where a kernel finds one state of one layer."""

    shape: StateShape
    array: Array
    table: Int[Array, "S P"]
    layer: Index  # Its place in the array.

    def entry_of(self, batch: Batch) -> tuple[Int[Array, " T"], Bool[Array, " T"]]:
        """Each token's entry, and whether it fits. Padding and misfits get one past the last."""
        column = batch.position // PAGE * (self.shape.window != FIXED)
        fits = (batch.position >= 0) & (column < self.table.shape[1])
        fits &= batch.sequence < len(self.table)
        entry = self.table[batch.sequence, column]
        return jnp.where((batch.sequence >= 0) & fits, entry, self.array.shape[2]), fits
