"""A step over a whole mesh. Every process gives the same batch, and gets the same results.

Each collective depends on the one before: on CPUs they are matched only by their order, so none may
be free to overtake another.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from moejax.backends.hybrid.slots import WHOLE
from moejax.backends.hybrid.weights import partitioning
from moejax.distributed.job import AXIS
from moejax.models.batch import Batch, Routing
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder, Flow
from moejax.umia.base import Gate

ENTRIES = jax.P(None, None, AXIS)  # How a cache's arrays are divided.


class Report(NamedTuple):
    loads: Int[Array, "N L"]
    copy_status: Int[Array, " N"]
    status: Int[Array, " N"]


def forward(
    backend: Any,
    mesh: Mesh,
    params: Decoder,
    cache: Cache,
    batch: Batch,
    gate: Gate,
) -> tuple[Float[Array, "N D"], Cache, Routing, Report]:
    """A token runs on the device that has its sequence's state."""
    # After a fork to fewer sequences, all those that are left may be on one device.
    spread = max(len(batch.ids), len(cache.history.peaks) if cache.history else 0)
    most = -(-spread // mesh.size) if batch.evenly_divided else len(batch.ids)
    specs = cache.partition_specs(ENTRIES)
    return jax.shard_map(
        functools.partial(_on_device, backend, most),
        mesh=mesh,
        in_specs=(partitioning(params), specs, WHOLE, WHOLE),
        out_specs=(WHOLE, specs, WHOLE, WHOLE),
        check_vma=False,
    )(params, cache, batch, gate)


def _on_device(
    backend: Any, most: int, params: Decoder, cache: Cache, batch: Batch, gate: Gate
) -> tuple[Array, Cache, Routing, Report]:
    me, tokens, link = jax.lax.axis_index(AXIS), len(batch.ids), backend.experts.link
    batch = dataclasses.replace(batch, ids=link.mark_step(batch.ids, begins=True))
    counts = {params.architecture.state(n).window: x.shape[2] for n, x in cache.arrays.items()}
    is_mine = cache.tables[min(counts)][:, 0] // counts[min(counts)] == me
    mine = (batch.sequence >= 0) & is_mine[batch.sequence]
    [rows] = jnp.nonzero(mine, size=most, fill_value=tokens)
    local = cache.replace(tables={w: table % counts[w] for w, table in cache.tables.items()})
    flows: list[Flow] = []

    def walk(*arguments: Any) -> Flow:
        flows.append(backend.experts.by_groups(params.pool, *arguments))
        return flows[0]

    hidden, local, routing = params(backend, local, batch.take(rows), gate, walk)

    def in_order(values: Array, axis: int) -> Array:
        whole = jnp.zeros((tokens, *jnp.moveaxis(values, axis, 0).shape[1:]), values.dtype)
        return jnp.moveaxis(whole.at[rows].set(jnp.moveaxis(values, axis, 0), mode="drop"), 0, axis)

    hidden = in_order(hidden, 0) if batch.outputs is None else in_order(hidden, 0)[batch.outputs]
    routing = jax.tree.map(lambda each: in_order(each, 1), routing)
    lengths = jnp.where(is_mine, local.lengths, 0)
    report = jax.tree.map(
        lambda own: jnp.zeros((jax.lax.axis_size(AXIS), *own.shape), own.dtype).at[me].set(own),
        Report(flows[0].staging.loads, flows[0].staging.copy_status, local.status),
    )
    end = functools.partial(link.mark_step, begins=False)  # Whichever of these is then used.
    hidden, routing, lengths, report = merged((hidden, routing, lengths, report), end)
    cache = cache.replace(arrays=local.arrays, lengths=lengths, status=report.status.max())
    return jnp.where(cache.status == 0, hidden, jnp.nan), cache, routing, report


def merged(tree: Any, then: Callable[[Array], Array] = lambda words: words) -> Any:
    """Joins arrays of which each entry is zero on all devices but one, in a single collective.

    All of them pass through `then`, as one array.
    """
    leaves, structure = jax.tree.flatten(tree)
    words = [
        leaf.view(jnp.int32) if leaf.dtype == jnp.float32 else leaf.astype(jnp.int32)
        for leaf in leaves
    ]
    flat, unflatten = ravel_pytree(words)
    merged = zip(unflatten(then(jax.lax.psum(flat, AXIS))), leaves, strict=True)
    return jax.tree.unflatten(
        structure,
        [
            bits.view(jnp.float32) if leaf.dtype == jnp.float32 else bits.astype(leaf.dtype)
            for bits, leaf in merged
        ],
    )


def by_rows(mesh: Mesh, function: Callable[..., Array], params: Decoder, *arrays: Any) -> Array:
    """`function(params, *arrays)`, with each device taking a share of the arrays' rows."""
    count = len(arrays[0])
    padded = jax.tree.map(
        lambda each: jnp.pad(each, [(0, -count % mesh.size)] + [(0, 0)] * (each.ndim - 1)), arrays
    )
    return jax.shard_map(
        lambda *own: jax.lax.all_gather(function(*own), AXIS, tiled=True),
        mesh=mesh,
        in_specs=(partitioning(params), *[jax.P(AXIS)] * len(arrays)),
        out_specs=WHOLE,
        check_vma=False,
    )(params, *padded)[:count]
