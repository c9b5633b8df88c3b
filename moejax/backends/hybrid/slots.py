"""The experts that this process's devices hold. A budget and a mesh's plan both fill them here."""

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


def empty_buffer(layout: Layout, count: int, device: jax.Device | None = None) -> Buffer:
    """Its scales are NaN, so that reading a place that was never filled cannot go unnoticed."""
    shape = count, layout.tiles, layout.tile_bytes // 4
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

    `stacks` are the pool's stacks that a slot has, and `shape` is [layers, experts].
    """

    def __init__(
        self, link: Link, stacks: Mapping[str, Any], mesh: Mesh, count: int, shape: tuple[int, ...]
    ) -> None:
        self.contents = np.full((mesh.size, count), -1, np.int32)  # As layer · E + expert.
        self.held = Held(self._lend)
        self._sharding, self._shape = NamedSharding(mesh, DIVIDED), shape
        self._handles = {name: each.mapping.handle for name, each in stacks.items() if count}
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
        """Returns the status of a copy that failed, whose slots then count as empty.

        Nothing moves while the arrays themselves are kept, as by a call that is about to start.
        """
        worst = 0
        with self._lock:
            for index in () if self._lent else self._own:
                changed, arrays = wanted[index] != self.contents[index], self._arrays[index]
                if not changed.any():
                    continue
                self.contents[index, changed] = -1  # Also if this is interrupted.
                self._update_table(index)
                buffers = {name: arrays[name] for name in self._handles}
                matrices = np.where(changed, wanted[index], -1).astype(np.int32)
                arrays.update((filled := self._fill(buffers, self._handles, matrices))[0])
                if not (status := int(filled[1])):
                    self.contents[index] = wanted[index]
                    self._update_table(index)
                worst = max(worst, status)
        return worst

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
