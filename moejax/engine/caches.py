"""Makes, enlarges and copies within the arrays of a model's caches, on whichever devices."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from moejax.backends.cpu import CpuOps
from moejax.backends.hybrid.memory import (
    MOST_CACHE_TOKENS,
    Division,
    MemoryPlan,
    cache_bytes,
    peak_bytes,
    planned_entries,
)
from moejax.backends.hybrid.slots import DIVIDED, WHOLE
from moejax.backends.hybrid.weights import place
from moejax.backends.parallel.program import ENTRIES
from moejax.distributed.job import AXIS
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import Ops
from moejax.models.batch import CHUNKS
from moejax.models.cache import Cache, entries_needed, own_table
from moejax.models.decoder import Decoder
from moejax.models.shapes import FIXED, PAGE
from moejax.sizes import size

Arrays = dict[str, Array]
SEQUENCES, HOST_CACHE_TOKENS = 16, 16384  # The usual number, and the least default.


def host_cache_tokens(params: Decoder, memory: float) -> int:
    """The default on `cpu`, where a cache takes memory only as it fills.

    It may come to half of what the weights leave, or to an eighth of the memory if that is more.
    """
    architecture, stacks = params.architecture, params.pool.stacks.values()
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    weights += params.location.size * sum(each.layout.nbytes for each in stacks)
    room, whole = max((memory - weights) / 2, memory / 8), Division(architecture.depth, 1)
    for tokens in range(MOST_CACHE_TOKENS, HOST_CACHE_TOKENS, -8192):
        entries = planned_entries(architecture, tokens, SEQUENCES, CHUNKS[-1])
        pages = {window: count * (window != FIXED) for window, count in entries.items()}
        if cache_bytes(architecture, whole, pages, CpuOps.entry) <= room:
            return tokens
    return HOST_CACHE_TOKENS


class CacheAllocator:
    """With a `plan`, a mesh's devices divide the layers. Without one, they divide the entries.

    Each device's share of the entries is a partition, which has all the state of some sequences.
    """

    def __init__(
        self,
        architecture: Architecture,
        ops: Ops,
        mesh: Mesh | None = None,
        plan: MemoryPlan | None = None,
    ) -> None:
        self._architecture, self._ops, self._mesh, self._plan = architecture, ops, mesh, plan
        self._spec = DIVIDED if plan else ENTRIES
        self.partitions = mesh.size if mesh and not plan else 1

        def own(indices: Array) -> Array:
            return indices[jax.lax.axis_index(AXIS) if self.partitions > 1 else 0]

        def read(array: Array, at: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, own(at), 1, axis=2)

        def write(array: Array, entries: Array, at: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(array, entries, own(at), axis=2)

        def zeros(shape: tuple[int, ...], dtype: Any) -> Array:
            """The shape is that of one device's part."""
            make = functools.partial(ops.zeros, shape, dtype)
            if mesh is None or mesh.size == 1:
                return make()
            return jax.shard_map(
                make, mesh=mesh, in_specs=(), out_specs=self._spec, check_vma=False
            )()

        sharding = mesh and NamedSharding(mesh, self._spec)
        self._zeros = jax.jit(zeros, static_argnums=(0, 1), out_shardings=sharding)
        # In a single program, XLA would copy a whole array to move one entry.
        self._read = jax.jit(self._on_each_device(read, 1))
        self._write = jax.jit(self._on_each_device(write, 2), donate_argnums=0)

    def new(self, sequences: int, capacity: int) -> Cache:
        """A cache in which sequences share nothing. Sequence s is in partition s mod N."""
        if sequences < 1 or capacity < 1:
            raise InputError("a cache needs at least one sequence and one position")
        capacity, each = -(-capacity // PAGE) * PAGE, -(-sequences // self.partitions)
        row, partition = np.divmod(np.arange(sequences, dtype=np.int32), self.partitions)
        entries = {w: each * entries_needed(w, capacity) for w in self._architecture.windows}
        tables = {
            window: own_table(window, each, capacity)[row] + count * partition[:, None]
            for window, count in entries.items()
        }
        arrays = self.allocate(entries, sequences * capacity)
        rest: Any = tables, np.zeros(sequences, np.int32), np.int32(0)
        rest = place(rest, self._mesh) if self._mesh else jax.device_put(rest)
        return Cache(arrays, rest[0], rest[1], rest[2], capacity)

    def allocate(
        self, entries: Mapping[int, int], tokens: int, old: Arrays | None = None
    ) -> Arrays:
        """So many entries of each window in each partition, which begin with those of `old`."""
        architecture, plan, arrays = self._architecture, self._plan, {}
        division = plan.division if plan else Division(architecture.depth, 1)
        room = plan.cache_bytes + plan.spare_bytes if plan else math.inf
        if (needed := (peak_bytes if old else cache_bytes)(architecture, division, entries)) > room:
            raise InputError(
                f"a cache of {tokens} tokens needs {size(needed)} of the device budget, which has"
                f" {size(room)} for it; raise the cache tokens, the sequences or the budget"
            )
        for name, state in architecture.states.items():
            entry, count = self._ops.entry(state), entries[state.window]
            if old and old[name].shape[2] == count * self.partitions:
                arrays[name] = old[name]
                continue
            shape = division.most(state.layers), state.heads, count, *entry.shape
            arrays[name] = self._zeros(shape, entry.dtype)
            if old:
                arrays[name] = self._write(arrays[name], old[name], self._at(0, 0))
        return jax.block_until_ready(arrays)

    def copy(self, arrays: Arrays, partition: int, window: int, source: int, target: int) -> None:
        """Copies an entry in each array of that window, in place."""
        at = functools.partial(self._at, partition)
        for name, state in self._architecture.states.items():
            if state.window == window:
                entry = self._read(arrays[name], at(source))
                arrays[name] = self._write(arrays[name], entry, at(target))

    def place_rows(self, array: np.ndarray) -> Any:
        """Each partition's device gets an equal share of the rows."""
        if self._mesh is None:
            return array  # A program takes it sooner than `device_put` would.
        sharding = NamedSharding(self._mesh, jax.P(AXIS) if self.partitions > 1 else WHOLE)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def _at(self, partition: int, entry: int) -> np.ndarray:
        return np.where(np.arange(self.partitions) == partition, entry, 0).astype(np.int32)

    def _on_each_device(self, function: Callable[..., Array], arrays: int) -> Any:
        if self._mesh is None or self._mesh.size == 1:
            return function
        specs = *[self._spec] * arrays, WHOLE
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=specs, out_specs=self._spec, check_vma=False
        )
