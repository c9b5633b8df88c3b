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

STATE_IS_GONE = 100  # A cache's status, beside those of the host's jobs.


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

    def replace(self, **changes: object) -> "Cache":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def with_status(self, status: Int[Array, ""] | None) -> "Cache":
        """The first failure stays."""
        if status is None:
            return self
        return self.replace(status=jnp.where(self.status, self.status, status))

    def require_own_entries(self) -> None:
        """Raises if a sequence's next tokens go to an entry that another has, or have gone there.

        Sequences may share the full pages of a prefix, as long as the pages after those differ.
        """
        lengths = np.asarray(self.lengths)
        for window, held in self.tables.items():
            table = np.asarray(held)
            owners = np.broadcast_to(np.arange(len(table))[:, None], table.shape)
            full = np.minimum(lengths // PAGE, table.shape[1] - 1) * (window == UNLIMITED)
            written = np.arange(table.shape[1])[None] >= full[:, None]
            writer = np.full(table.max() + 1, -1)
            writer[table[written]] = owners[written]
            if (clash := (writer[table] >= 0) & (writer[table] != owners)).any():
                pair = sorted([int(owners[clash][0]), int(writer[table][clash][0])])
                raise InputError(
                    f"sequences {pair[0]} and {pair[1]} share an entry of the cache, and overwrite"
                    " each other. Reordering a cache's rows copies no state, so it must not repeat"
                    " one; prefill each copy into a sequence of its own"
                )

    def partition_specs(self, spec: jax.P) -> "Cache":
        """Partition specs for a cache whose arrays are divided so, and whose rest is everywhere."""
        return self.replace(arrays=spec, tables=jax.P(), lengths=jax.P(), status=jax.P())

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
                    oldest = known - PAGE * entries_needed(window, self.capacity)
                    lost = jnp.maximum(batch.position + 1 - window, 0) < oldest
                status = jnp.maximum(status, STATE_IS_GONE * jnp.any(lost & own.any(axis=1)))
        lengths = lengths.at[batch.sequence].max(
            batch.position + 1, mode="drop", wrap_negative_indices=False
        )
        return self.replace(lengths=lengths, status=status)


def empty_cache(architecture: "Architecture", ops: "Ops", length: int) -> Cache:
    """For one sequence that runs in a single step, inside a program."""
    pages, arrays = -(-length // PAGE), {}
    tables = {w: jnp.arange(1 if w == FIXED else pages)[None] for w in architecture.windows}
    for name, state in architecture.states.items():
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
