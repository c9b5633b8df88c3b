"""Makes, enlarges and copies within the arrays of a model's caches, on whichever devices."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Int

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
from moejax.backends.parallel.program import ENTRIES, merged
from moejax.distributed.job import AXIS
from moejax.engine.gate_keys import needs_of_kind
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.asking import state_name
from moejax.models.backend import Ops
from moejax.models.batch import CHUNKS
from moejax.models.cache import Cache, History, entries_needed, own_table
from moejax.models.decoder import Decoder
from moejax.models.shapes import FIXED, PAGE
from moejax.sizes import size
from moejax.umia.base import Gate

Arrays = dict[str, Array]
SEQUENCES, HOST_CACHE_TOKENS = 16, 16384  # The usual number, and the least default.


class Moves(NamedTuple):
    """Entries to copy, numbered across all partitions. No target is another move's source."""

    sources: Int[Array, " M"]
    targets: Int[Array, " M"]

    def picked(self, mask: Bool[Array, " M"]) -> tuple["Moves", Int[Array, ""]]:
        """With those of the mask first, and their number."""
        [order] = jnp.nonzero(mask, size=len(mask))
        return Moves(self.sources[order], self.targets[order]), mask.sum()


def host_cache_tokens(params: Decoder, ops: Ops, memory: float) -> int:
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
        if cache_bytes(architecture, whole, pages, ops.entry) <= room:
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

        def begin_with(array: Array, old: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(array, old, 0, axis=2)

        def copy(array: Array, partition: Array, moves: Moves) -> Array:
            return ops.copy_entries(array, *moves, jnp.int32(partition == self._own_partition()))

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
        spec = self._spec
        self._begin_with = jax.jit(self._on_each_device(begin_with, spec, spec), donate_argnums=0)
        self._copy = jax.jit(
            self._on_each_device(copy, (spec, WHOLE, WHOLE), spec), donate_argnums=0
        )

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
        seats, history = each * self.partitions, None
        has_rings = any(entries[window] < each * tables[window].shape[1] for window in tables)
        if has_rings or self.partitions > 1:
            zeros: Any = [np.zeros([seats] * n, np.int32) for n in (1, 2)]
            history = History(*zeros)
        rest: Any = tables, np.zeros(sequences, np.int32), np.int32(0), history
        rest = place(rest, self._mesh) if self._mesh else jax.device_put(rest)
        return Cache(arrays, rest[0], rest[1], rest[2], capacity, history=rest[3])

    def seats(self, cache: Cache) -> int:
        """How many sequences a cache from `new` has room for."""
        name, state = next(iter(self._architecture.states.items()))
        return cache.arrays[name].shape[2] // entries_needed(state.window, cache.capacity)

    def with_seats(self, cache: Cache, sequences: int) -> Cache:
        """The same sequences, in larger arrays if these have no room for so many."""
        old, new = self.seats(cache) // self.partitions, -(-sequences // self.partitions)
        if new <= old:
            return cache
        sizes = {window: entries_needed(window, cache.capacity) for window in cache.tables}
        entries = {window: new * size for window, size in sizes.items()}
        tables = {
            window: table + table // (old * sizes[window]) * (new - old) * sizes[window]
            for window, table in cache.tables.items()
        }

        def widened(each: Array) -> Array:
            apart = each.reshape([self.partitions, old] * each.ndim)
            padded = jnp.pad(apart, [(0, 0), (0, new - old)] * each.ndim)
            return padded.reshape([self.partitions * new] * each.ndim)

        arrays = self.allocate(entries, sequences * cache.capacity, cache.arrays)
        return cache.replace(
            arrays=arrays, tables=tables, history=jax.tree.map(widened, cache.history)
        )

    def with_room_for(self, cache: Cache, gate: Gate) -> Cache:
        """A user's cache, with an entry in each sequence for the gate's state, if it has any."""
        if (name := self.name_for(gate)) is None or name in cache.arrays:
            return cache
        table = cache.tables.get(FIXED, cache.seats[:, None])
        array = self.zeros(name, self.seats(cache) // self.partitions)
        return cache.replace(
            arrays=cache.arrays | {name: array}, tables=cache.tables | {FIXED: table}
        )

    def name_for(self, gate: Gate) -> str | None:
        """Of the array that has the gate's state, if it has any."""
        return state_name(needs_of_kind(gate, self._architecture)) if gate.has_state else None

    def zeros(self, name: str, count: int) -> Array:
        """An array with so many entries in each partition."""
        state = self._architecture.state(name)
        layers = self._plan.division.most(state.layers) if self._plan else len(state.layers)
        entry = self._ops.entry(state)
        return self._zeros((layers, state.heads, count, *entry.shape), entry.dtype)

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
        for name in old or architecture.states:
            count = entries[architecture.state(name).window]
            if old and old[name].shape[2] == count * self.partitions:
                arrays[name] = old[name]
                continue
            arrays[name] = self.zeros(name, count)
            if old:
                arrays[name] = self._begin_with(arrays[name], old[name])
        return jax.block_until_ready(arrays)

    def copy(self, arrays: Arrays, partition: int, window: int, source: int, target: int) -> None:
        """Copies an entry in each array of that window, in place."""
        moves = Moves(*np.array([[source], [target]], np.int32))
        for name in arrays:
            if self._window(name) == window:
                arrays[name] = self._copy(arrays[name], np.int32(partition), moves)

    def moved(
        self, arrays: Arrays, moves: dict[int, Moves], lengths: Array
    ) -> tuple[Arrays, Array]:
        """In a program: makes each window's moves in place, but for those that go nowhere.

        `lengths` pass through, so that the collectives of a later step wait for these.
        """

        def move(arrays: Arrays, lengths: Array, moves: dict[int, Moves]) -> tuple[Arrays, Array]:
            for window, (sources, targets) in moves.items():
                own = {name: each for name, each in arrays.items() if self._window(name) == window}
                share = next(iter(own.values())).shape[2]
                me, origins, homes = self._own_partition(), sources // share, targets // share
                is_near = (sources != targets) & (origins == me) & (homes == me)
                near, count = Moves(sources % share, targets % share).picked(is_near)
                own = {
                    name: self._ops.copy_entries(each, *near, count) for name, each in own.items()
                }
                if self.partitions > 1:
                    far, count = Moves(sources, targets).picked(origins != homes)
                    own, lengths = _send(own, far, count, lengths)
                arrays = arrays | own
            return arrays, lengths

        specs = self._spec, WHOLE
        return self._on_each_device(move, (*specs, WHOLE), specs)(arrays, lengths, moves)

    def place_rows(self, array: np.ndarray) -> Any:
        """Each partition's device gets an equal share of the rows."""
        if self._mesh is None:
            return array  # A program takes it sooner than `device_put` would.
        sharding = NamedSharding(self._mesh, jax.P(AXIS) if self.partitions > 1 else WHOLE)
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def _window(self, name: str) -> int:
        return self._architecture.state(name).window

    def _own_partition(self) -> Array | int:
        return jax.lax.axis_index(AXIS) if self.partitions > 1 else 0

    def _on_each_device(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        if self._mesh is None or self._mesh.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )


def _send(arrays: Arrays, moves: Moves, count: Array, lengths: Array) -> tuple[Arrays, Array]:
    """Copies between partitions, with one collective for each move."""
    me, share = jax.lax.axis_index(AXIS), next(iter(arrays.values())).shape[2]

    def send(n: Array, carry: tuple[Arrays, Array]) -> tuple[Arrays, Array]:
        (origin, source), (home, target) = (divmod(each[n], share) for each in moves)
        at = jnp.where(me == origin, source, target)
        held = {k: jax.lax.dynamic_slice_in_dim(each, at, 1, 2) for k, each in carry[0].items()}
        words, lengths = merged(
            jax.tree.map(lambda each: each.view(jnp.int32) * (me == origin), (held, carry[1]))
        )
        new = jax.tree.map(
            lambda w, own: jnp.where(me == home, w.view(own.dtype), own), words, held
        )
        write = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=at, axis=2)
        return jax.tree.map(write, carry[0], new), lengths

    return jax.lax.fori_loop(0, count, send, (arrays, lengths))
