"""The experts that this process's devices hold. A budget and a mesh's plan both fill them here."""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int

from host_ffi.exchange import MAX_DEADLINE, Buffer, Link
from moejax.distributed.job import AXIS
from moejax.resplit.formats import Layout

DIVIDED, WHOLE = jax.P(AXIS), jax.P()
_BATCH_BYTES = 2**29  # Copied at a time, so that a refill does not push the rest out of memory.


def empty_buffer(layout: Layout, count: int, device: jax.Device | None = None) -> Buffer:
    """Its scales are NaN, so that reading a place that was never filled cannot go unnoticed."""
    shape = count, layout.tiles, layout.tile_bytes // 4
    # `jnp.full` makes it on the default device and then moves it, whichever one it is given.
    with jax.default_device(device) if device else contextlib.nullcontext():
        return jnp.full(shape, 0xFFFFFFFF, jnp.uint32, device=device)


@jax.tree_util.register_pytree_node_class
class Held:
    """Each device's buffer for each stack and, as "slot", each expert's place [L, E] there or -1.

    A refill consumes the arrays. So this pytree has none, and fetches them when it is flattened.
    """

    def __init__(self, arrays: Callable[[], dict[str, Any]]) -> None:
        self.arrays = arrays

    def tree_flatten(self) -> tuple[list[Any], None]:
        return [self.arrays()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Any]) -> "Held":
        return cls(lambda: children[0])


class Slots:
    """No other process takes part in a refill, so a failure cannot leave them waiting.

    `stacks` are the pool's stacks that a slot has, and `shape` is [layers, experts]. If they are
    `exclusive`, nothing reads a held expert from those stacks, so a pool that is paged frees it.
    """

    def __init__(
        self,
        link: Link,
        stacks: Mapping[str, Any],
        mesh: Mesh,
        count: int,
        shape: tuple[int, ...],
        *,
        exclusive: bool = False,
    ) -> None:
        self.contents = np.full((mesh.size, count), -1, np.int32)  # As layer · E + expert.
        self.held = Held(self._lend)
        self._sharding, self._shape = NamedSharding(mesh, DIVIDED), shape
        self._handles = {name: each.mapping.handle for name, each in stacks.items() if count}
        self._releasing = [each.mapping for each in stacks.values() if exclusive]
        self._batch = max(1, _BATCH_BYTES // sum(each.layout.nbytes for each in stacks.values()))
        self._own = {i: d for i, d in enumerate(mesh.devices.flat) if d in mesh.local_devices}
        self._arrays = {
            index: {
                name: empty_buffer(stacks[name].layout, count, device) for name in self._handles
            }
            for index, device in self._own.items()
        }
        for index in self._own:
            self._update_table(index)
        self._fill = jax.jit(functools.partial(fill, link), donate_argnums=0)
        self._lock = threading.Lock()
        self._lent: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def refill(self, wanted: Int[np.ndarray, "devices slots"]) -> int:
        """Returns the status of a copy that failed. Slots that were not filled count as empty.

        Nothing moves while the arrays themselves are kept, as by a call that is about to start.
        """
        with self._lock:
            own = () if self._lent else self._own
            return max((self._refill(index, wanted[index]) for index in own), default=0)

    def _refill(self, index: int, wanted: Int[np.ndarray, " slots"]) -> int:
        contents, arrays, status = self.contents[index], self._arrays[index], 0
        if not len(changed := np.flatnonzero(wanted != contents)):
            return 0
        contents[changed] = -1  # Also if this is interrupted.
        self._update_table(index)
        changed = changed[np.argsort(wanted[changed])]  # In the files' order.
        for slots in np.split(changed, range(self._batch, len(changed), self._batch)):
            matrices = np.full_like(contents, -1)
            matrices[slots] = wanted[slots]
            buffers = {name: arrays[name] for name in self._handles}
            arrays.update((filled := self._fill(buffers, self._handles, matrices))[0])
            if status := int(filled[1]):
                break
            contents[slots] = wanted[slots]
            self._release(matrices)
        self._update_table(index)
        self._release(self.contents)  # Reading one matrix brings some of its neighbours back.
        return status

    def _release(self, matrices: Int[np.ndarray, "..."]) -> None:
        for mapping in self._releasing:
            mapping.release(matrices[matrices >= 0])

    def _update_table(self, index: int) -> None:
        table, [used] = np.full(self._shape, -1, np.int32), np.nonzero(self.contents[index] >= 0)
        table.flat[self.contents[index, used]] = used
        self._arrays[index]["slot"] = jax.device_put(table, self._own[index])

    def _lend(self) -> dict[str, Array]:
        def joined(name: str) -> Array:
            blocks = [arrays[name] for arrays in self._arrays.values()]
            shape = len(blocks[0]) * len(self.contents), *blocks[0].shape[1:]
            array = jax.make_array_from_single_device_arrays(shape, self._sharding, blocks)
            return self._lent.setdefault(name, array)

        with self._lock:
            return {name: joined(name) for name in ("slot", *self._handles)}


def fill(
    link: Link,
    buffers: dict[str, Buffer],
    handles: dict[str, Array],
    matrices: Int[Array, " slots"],
) -> tuple[dict[str, Buffer], Int[Array, ""]]:
    """Copies each matrix of the pool, unless it is -1, to its slot. Also returns the status."""
    link = dataclasses.replace(link, deadline=MAX_DEADLINE)  # It may read a whole pool from disk.
    filled, worst = {}, jnp.int32(0)
    for name, buffer in buffers.items():
        started = link.start_fetch(buffer, handles[name], 0, matrices, matrices)
        filled[name], status = link.finish_fetch(*started)
        worst = jnp.maximum(worst, status)
    return filled, worst
