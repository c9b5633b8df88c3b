"""Weights as the devices hold them. Where they are divided, each has a block of the first axis."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool, Float, UInt32

from moejax.backends.hybrid.memory import Division
from moejax.backends.hybrid.slots import DIVIDED, WHOLE, Held
from moejax.models.architecture import Architecture
from moejax.models.backend import ExpertPool
from moejax.models.shapes import Layers
from moejax.resplit.formats import Layout, Packed
from moejax.vexpert.placement import Placement


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Words:
    """A stack of packed matrices."""

    data: UInt32[Array, "N tiles words"]
    layout: Layout = dataclasses.field(metadata={"static": True})
    layers: Layers = dataclasses.field(metadata={"static": True})  # (None,) if it is not divided.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DevicePool(ExpertPool):
    """The host pool, and what the devices hold of it.

    On a mesh, the plan only steers tokens: what a device is sent and lacks, its host computes.
    """

    held: Any = None  # `Held`, once the slots are made.
    complete: bool = dataclasses.field(default=False, metadata={"static": True})  # All are held.
    plan: Placement | None = None
    first: Any = None  # `Held`: each device's slots for the plan's first group of layers.
    usually_refined: Float[Array, "L E"] | None = None  # Of an expert, for a token that takes it.
    pooled: Bool[Array, "L E"] | None = None  # The experts that a plan may copy.


def partitioning(tree: Any) -> Any:
    """The tree with a partition spec in place of each array."""

    def of(node: Any) -> Any:
        divided = isinstance(node, Held) or (isinstance(node, Words) and node.layers != (None,))
        return jax.tree.map(lambda _: DIVIDED if divided else WHOLE, node)

    return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, Words | Held))


def arrange(
    architecture: Architecture, dense: Mapping[str, Any], division: Division
) -> dict[str, Any]:
    """Describes the devices' dense weights. `place` then makes them."""
    weights = dict(dense)
    for name, packed in dense.items():
        if isinstance(packed, Packed):
            stack, words = architecture.stacks[name], np.asarray(packed.data).view(np.uint32)
            weights[name] = Words(words, packed.layout, (None,))  # type: ignore[arg-type]
            if division.devices > 1 and stack.layers != (None,):
                starts = [span.start * stack.per_layer for span in division.spans(stack.layers)]
                blocks: Any = _Blocks(words, starts, division.most(stack.layers) * stack.per_layer)
                weights[name] = Words(blocks, packed.layout, stack.layers)
    return weights


def place(tree: Any, mesh: Mesh) -> Any:
    """Puts this process's values on its devices. `device_put` would compare them with others'."""

    def make(leaf: Any, spec: jax.P) -> Array:
        source = leaf if isinstance(leaf, _Blocks) else np.asarray(leaf)
        sharding = NamedSharding(mesh, spec)
        return jax.make_array_from_callback(source.shape, sharding, source.__getitem__)

    return jax.tree.map(make, tree, partitioning(tree))


class _Blocks:
    """A stack in host memory, as blocks of equal length that begin at the given entries."""

    def __init__(self, words: np.ndarray, starts: list[int], length: int) -> None:
        self._words, self._starts, self._length = words, starts, length
        self.shape, self.dtype = (len(starts) * length, *words.shape[1:]), words.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        start = self._starts[(index[0].start or 0) // self._length]
        words = self._words[start : start + self._length]
        missing = self._length - len(words)
        return np.pad(words, [(0, missing), (0, 0), (0, 0)]) if missing else words
