"""What each device holds: all dense weights, its own experts, and the plan."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Bool

from host_ffi.exchange import Buffer
from moejax.backends.hybrid.weights import WHOLE, HybridPool, words_shape
from moejax.distributed.job import AXIS
from moejax.resplit.formats import Layout
from moejax.vexpert.placement import Placement

DIVIDED = jax.P(AXIS)
BASE_STACKS = ("gate_up", "down")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ParallelPool(HybridPool):
    """`held` has a device's resident experts, and `slot` says which those really are.

    The plan only steers tokens. Whatever a device is sent and does not have, its host computes.
    """

    plan: Placement
    pooled: Bool[Array, "L E"]


def partitioning(params: Any) -> Any:
    """The tree with a partition spec in place of each array."""

    def of(node: Any) -> Any:
        specs = jax.tree.map(lambda _: WHOLE, node)
        if isinstance(node, ParallelPool):
            return dataclasses.replace(specs, held=dict.fromkeys(node.held, DIVIDED), slot=DIVIDED)
        return specs

    return jax.tree.map(of, params, is_leaf=lambda node: isinstance(node, ParallelPool))


def empty_buffer(layout: Layout, count: int, device: jax.Device | None = None) -> Buffer:
    """Its scales are NaN, so that reading a place that was never filled cannot go unnoticed."""
    return jnp.full(words_shape(layout, count), 0xFFFFFFFF, jnp.uint32, device=device)


def everywhere(tree: Any, mesh: Mesh) -> Any:
    """Puts this process's values on its devices. `device_put` would compare them with others'."""

    def put(leaf: Any) -> Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(
            array.shape, NamedSharding(mesh, WHOLE), lambda _: array
        )

    return jax.tree.map(put, tree)


def joined(blocks: list[Array], mesh: Mesh) -> Array:
    """One array of every device's block, from those of this process's devices."""
    shape = (len(blocks[0]) * mesh.size, *blocks[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, DIVIDED), blocks)
