"""Weights as the devices hold them. With several, each has a block of the first axis."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Int, UInt32

from host_ffi.exchange import MAX_DEADLINE, Link
from moejax.backends.hybrid.memory import MemoryPlan, held_stacks
from moejax.models.architecture import Architecture
from moejax.models.backend import ExpertPool
from moejax.models.decoder import Decoder
from moejax.resplit.formats import Layout, Packed

AXIS = "stage"
DIVIDED, WHOLE = jax.P(AXIS), jax.P()


def words_shape(layout: Layout, count: int) -> tuple[int, int, int]:
    return count, layout.tiles, layout.tile_bytes // 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Words:
    """A stack of packed matrices."""

    data: UInt32[Array, "N tiles words"]
    first: Int[Array, " devices"] | None  # The layer at which each block starts, if it is divided.
    layout: Layout = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class HybridPool(ExpertPool):
    """The host pool, and the devices' view of it."""

    held: dict[str, UInt32[Array, "slots tiles words"]]  # Empty if the devices hold no expert.
    slot: Int[Array, "L E"]  # An expert's index in its device's `held`, or -1.
    span: Int[Array, "devices 2"]  # Each device's first layer with experts, and the end of them.
    complete: bool = dataclasses.field(metadata={"static": True})  # No slot is -1.

    @property
    def stacks(self) -> dict[str, Any]:
        """The host's, by name."""
        names = (field.name for field in dataclasses.fields(ExpertPool))
        return {name: stack for name in names if (stack := getattr(self, name))}


def partitioning(tree: Any) -> Any:
    """The tree with a partition spec in place of each array."""

    def of(node: Any) -> Any:
        divided = isinstance(node, Words) and node.first is not None
        specs = jax.tree.map(lambda _: DIVIDED if divided else WHOLE, node)
        if isinstance(node, HybridPool):
            return dataclasses.replace(specs, held=dict.fromkeys(node.held, DIVIDED), span=DIVIDED)
        return specs

    return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, Words | HybridPool))


def arrange(
    architecture: Architecture, dense: Mapping[str, Any], pool: ExpertPool, plan: MemoryPlan
) -> Decoder:
    """Describes the devices' arrays, with their slots empty. `place` then makes them."""
    stacks, weights = architecture.stacks, dict(dense)
    for name, stack in dense.items():
        if isinstance(stack, Packed):
            divided = stacks[name].layers != (None,)
            starts = [span.start for span in plan.division.spans(stacks[name])] if divided else [0]
            entries = [start * stacks[name].per_layer for start in starts]
            blocks: Any = _Blocks(stack, entries, plan.division.most(stacks[name]))
            first = jnp.array(starts, jnp.int32) if divided else None
            weights[name] = Words(blocks, first, stack.layout)
    total = plan.slots * plan.division.devices
    held = {
        name: jax.ShapeDtypeStruct(words_shape(getattr(pool, name).layout, total), jnp.uint32)
        for name in (held_stacks(vars(pool)) if total else ())
    }
    spans = plan.division.spans(stacks["gate_up"])
    view: dict[str, Any] = {
        "held": held,
        "slot": np.full(
            (len(architecture.sparse_layers), architecture.experts.count), -1, np.int32
        ),
        "span": np.array([(span.start, span.stop) for span in spans], np.int32),
    }
    hybrid = HybridPool(**vars(pool), **view, complete=plan.share == 1)
    return Decoder(architecture, weights, hybrid)


def place(arranged: Decoder, mesh: Mesh) -> Decoder:
    def make(leaf: Any, spec: jax.P) -> Array:
        sharding = NamedSharding(mesh, spec)
        if isinstance(leaf, _Blocks):
            return jax.make_array_from_callback(leaf.shape, sharding, leaf.block)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jnp.zeros(leaf.shape, leaf.dtype, device=sharding)
        return jax.device_put(leaf, sharding)

    return jax.tree.map(make, arranged, partitioning(arranged))


def fill(
    link: Link, held: dict[str, Array], handles: dict[str, Array], matrices: Int[Array, " slots"]
) -> tuple[dict[str, Array], list[Int[Array, " 1"]]]:
    """Copies each matrix of the pool, unless it is -1, to its slot. Also returns the statuses."""
    link = dataclasses.replace(link, deadline=MAX_DEADLINE)  # It may read a whole pool from disk.
    filled, statuses = {}, []
    for name, buffer in held.items():
        started = link.start_fetch(buffer, handles[name], 0, matrices, matrices)
        filled[name], status = link.finish_fetch(*started)
        statuses.append(status[None])
    return filled, statuses


class Loan:
    """Hands out one shallow copy of the weights at a time, and knows whether anyone keeps it."""

    def __init__(self) -> None:
        self._lent: Callable[[], Decoder | None] = lambda: None

    @property
    def is_out(self) -> bool:
        return self._lent() is not None

    def of(self, params: Decoder) -> Decoder:
        if (lent := self._lent()) is None:
            self._lent = weakref.ref(lent := jax.tree.map(lambda leaf: leaf, params))
        return lent


class _Blocks:
    """A stack in host memory, as blocks of equal length that begin at the given entries."""

    dtype = np.dtype(np.uint32)

    def __init__(self, stack: Packed, starts: list[int], length: int) -> None:
        self._stack, self._starts, self._length = stack, starts, length
        self.shape = words_shape(stack.layout, len(starts) * length)

    def block(self, index: Any) -> np.ndarray:
        start = self._starts[(index[0].start or 0) // self._length]
        words = np.asarray(self._stack.data)[start : start + self._length].view(np.uint32)
        missing = self._length - len(words)
        return np.pad(words, [(0, missing), (0, 0), (0, 0)]) if missing else words
