"""A step over a whole mesh. Every process gives the same batch, and gets the same results.

Each collective depends on the one before: on CPUs they are matched only by their order, so none may
be free to overtake another.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from moejax.backends.hybrid.weights import WHOLE
from moejax.backends.parallel.backend import ParallelBackend
from moejax.backends.parallel.weights import partitioning
from moejax.distributed.job import AXIS
from moejax.models.architecture import Run
from moejax.models.backend import Backend
from moejax.models.batch import Batch, Cache, Routing
from moejax.models.decoder import Decoder, RunLayer, State
from moejax.umia.base import Gate

CACHE: Any = Cache(jax.P(None, None, AXIS), WHOLE, WHOLE, WHOLE)  # type: ignore[arg-type]


class Report(NamedTuple):
    loads: Int[Array, "N L"]
    copy_status: Int[Array, " N"]
    status: Int[Array, " N"]


def forward(
    backend: ParallelBackend,
    mesh: Mesh,
    params: Decoder,
    cache: Cache,
    batch: Batch,
    gate: Gate,
    most: int | None = None,
) -> tuple[Float[Array, "N D"], Cache, Routing, Report]:
    """A token runs on the device that has its sequence's pages. Each device has `most`, at most."""
    if most is None:
        most = -(-len(cache.lengths) // mesh.size) if batch.one_each else len(batch.ids)
    return jax.shard_map(
        functools.partial(_on_device, backend, most),
        mesh=mesh,
        in_specs=(partitioning(params), CACHE, WHOLE, WHOLE),
        out_specs=(WHOLE, CACHE, WHOLE, WHOLE),
        check_vma=False,
    )(params, cache, batch, gate)


def _on_device(
    backend: ParallelBackend, most: int, params: Decoder, cache: Cache, batch: Batch, gate: Gate
) -> tuple[Array, Cache, Routing, Report]:
    me, pages, tokens = jax.lax.axis_index(AXIS), cache.pages.shape[2], len(batch.ids)
    mine = (batch.sequence >= 0) & (cache.page_table[batch.sequence, 0] // pages == me)
    [rows] = jnp.nonzero(mine, size=most, fill_value=tokens)

    def picked(field: Array, fill: int = 0) -> Array:
        return field.at[rows].get(mode="fill", fill_value=fill)

    own = Batch(
        picked(batch.ids), picked(batch.sequence, -1), picked(batch.position), picked(batch.phase)
    )
    local = dataclasses.replace(cache, page_table=cache.page_table % pages)

    slots = []

    def schedule(layer: RunLayer, runs: list[Run], state: State) -> tuple[State, Routing]:
        state, routing = backend.by_groups(params.layers.mixture.pool, layer, runs, state)
        slots.append(state[1].staging)
        return state, routing

    hidden, local, routing = params(cast(Backend, backend), local, own, gate, schedule)

    def in_order(values: Array, axis: int) -> Array:
        whole = jnp.zeros((tokens, *jnp.moveaxis(values, axis, 0).shape[1:]), values.dtype)
        return jnp.moveaxis(whole.at[rows].set(jnp.moveaxis(values, axis, 0), mode="drop"), 0, axis)

    hidden = in_order(hidden, 0) if batch.outputs is None else in_order(hidden, 0)[batch.outputs]
    routing = jax.tree.map(lambda each: in_order(each, 1), routing)
    lengths = jnp.where(cache.page_table[:, 0] // pages == me, local.lengths, 0)
    report = jax.tree.map(
        lambda own: jnp.zeros((jax.lax.axis_size(AXIS), *own.shape), own.dtype).at[me].set(own),
        Report(slots[0].loads, slots[0].copy_status, local.status),
    )
    hidden, routing, lengths, report = _merged((hidden, routing, lengths, report))
    cache = dataclasses.replace(
        cache, pages=local.pages, lengths=lengths, status=report.status.max()
    )
    return hidden, cache, routing, report


def _merged(tree: Any) -> Any:
    """Joins arrays of which each entry is zero on all devices but one, in a single collective."""
    leaves, structure = jax.tree.flatten(tree)
    words = [
        leaf.view(jnp.int32) if leaf.dtype == jnp.float32 else leaf.astype(jnp.int32)
        for leaf in leaves
    ]
    flat, unflatten = ravel_pytree(words)
    merged = zip(unflatten(jax.lax.psum(flat, AXIS)), leaves, strict=True)
    return jax.tree.unflatten(
        structure,
        [
            bits.view(jnp.float32) if leaf.dtype == jnp.float32 else bits.astype(leaf.dtype)
            for bits, leaf in merged
        ],
    )


def by_rows(mesh: Mesh, function: Callable[..., Array], params: Decoder, *arrays: Array) -> Array:
    """`function(params, *arrays)`, with each device taking a share of the arrays' rows."""
    count = len(arrays[0])
    padded = [
        jnp.pad(each, [(0, -count % mesh.size)] + [(0, 0)] * (each.ndim - 1)) for each in arrays
    ]
    return jax.shard_map(
        lambda *own: jax.lax.all_gather(function(*own), AXIS, tiled=True),
        mesh=mesh,
        in_specs=(partitioning(params), *[jax.P(AXIS)] * len(arrays)),
        out_specs=WHOLE,
        check_vma=False,
    )(params, *padded)[:count]
