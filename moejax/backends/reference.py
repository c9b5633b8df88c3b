"""The `reference` backend: plain, differentiable JAX in float32, and every other's twin."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moejax.backends import paging, recurrence
from moejax.models.backend import (
    Attended,
    Backend,
    Choices,
    ExpertPool,
    Ops,
    SingleProcessorExperts,
    Weights,
)
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.models.shapes import Fixed, StateShape
from moejax.models.tables import Table
from moejax.resplit.formats import TILE_ROWS, Layout, Packed, decode, scales_of
from moejax.resplit.records import split_records
from moejax.resplit.rotation import GROUP, rotate, unrotate
from moejax.umia.base import REFINE, SKIP

_RUN, _COLUMN_BLOCK = 512, 128  # As in host_ffi/csrc/neurons.cc.
_MOST_TILES = 128  # That `times_transpose` decodes at once.


class ReferenceBackend(Backend):
    """Runs split stores, and unquantized checkpoints too.

    With `emulate_rounding` it rounds activations to int8 and pages to float16, as `cpu` does;
    gradients pass straight through. A token id or position out of range gives NaN.
    """

    def __init__(self, emulate_rounding: bool = False) -> None:
        super().__init__("reference", ops := ReferenceOps(emulate_rounding), ReferenceExperts(ops))


@dataclasses.dataclass(frozen=True)
class ReferenceOps(Ops):
    emulate_rounding: bool = False

    convolve = staticmethod(recurrence.convolve)
    delta_rule = staticmethod(recurrence.delta_rule)
    pool = staticmethod(recurrence.pool)

    @staticmethod
    def entry(state: StateShape) -> jax.ShapeDtypeStruct:
        if isinstance(state, Fixed):
            return jax.ShapeDtypeStruct(state.shape, jnp.float32)
        return jax.ShapeDtypeStruct((state.planes, state.rows, sum(state.widths)), jnp.float32)

    def embed(self, table: Weights, ids: Array) -> Array:
        if isinstance(table, Packed):
            count, tiles = table.layout.rows, table.data[0, ids // TILE_ROWS]
            rows = decode(table.layout, tiles)[jnp.arange(len(ids)) * TILE_ROWS + ids % TILE_ROWS]
            rows = unrotate(rows, table.layout.columns)
        else:
            count, rows = table.shape[1], _widen(table[0, ids])
        return jnp.where(((ids >= 0) & (ids < count))[:, None], rows, jnp.nan)

    @staticmethod
    def rms_norm(gains: Array, index: Index, x: Array, epsilon: float) -> tuple[Array, Array]:
        squares = jnp.sum(x * x, axis=-1, keepdims=True)
        normalised = x * jax.lax.rsqrt(squares / x.shape[-1] + epsilon)
        return normalised * gains[index][None], jnp.sqrt(jax.lax.stop_gradient(squares[:, 0]))

    def linear(self, weights: Weights, index: Index, x: Array) -> Array:
        if x.ndim == 3:
            indices = index * x.shape[1] + jnp.arange(x.shape[1])
            return jax.vmap(self.linear, (None, 0, 1), 1)(weights, indices, x)
        if isinstance(weights, Packed):
            matrix = decode(weights.layout, weights.data[index])[: weights.layout.rows]
            x = _through(rotate(x), _round_to_int8) if self.emulate_rounding else rotate(x)
        else:
            matrix = _widen(weights[index])
        return jnp.einsum("tn,mn->tm", x, matrix, precision="highest")

    def attend(
        self,
        state: LayerState,
        batch: Batch,
        qkv: Array,
        rotary: Array,
        scale: float,
        chosen: Array | None = None,
    ) -> Attended:
        return paging.attend(state, batch, qkv, rotary, scale, chosen, self._as_stored)

    def choose(
        self,
        state: LayerState,
        batch: Batch,
        keys: Array,
        queries: Array,
        weights: Array,
        count: int,
    ) -> tuple[Array, Array]:
        return paging.choose(state, batch, self._as_stored(keys), queries, weights, count)

    def look_up(self, table: Table, rows: Array) -> tuple[Array, None]:
        found = jax.ShapeDtypeStruct((rows.size, table.columns), jnp.float32)
        values = jax.pure_callback(lambda own: table.read(np.asarray(own)), found, rows.ravel())
        return values.reshape(*rows.shape, -1), None

    def _as_stored(self, entries: Array) -> Array:
        return _through(entries, _round_to_float16) if self.emulate_rounding else entries


@dataclasses.dataclass(frozen=True)
class ReferenceExperts(SingleProcessorExperts):
    ops: ReferenceOps

    def open(self, path: Path, layout: Any) -> Packed:
        data = np.memmap(path, np.uint8, "r").reshape(-1, layout.tiles, layout.tile_bytes)
        return Packed(jax.device_put(data), layout)

    def start(
        self, pool: ExpertPool, choices: Choices, x: Array, *, norms: bool
    ) -> tuple[Array, Array | None]:
        gate_up = self.product(pool.gate_up, choices, choices.actions != SKIP, x[:, None])
        return gate_up, jnp.linalg.norm(pool.activation(gate_up), axis=-1) if norms else None

    def finish(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array, mixing: Array
    ) -> Array:
        used, refined = choices.actions != SKIP, choices.actions == REFINE
        if pool.refinement is None:
            outputs = self.product(pool.down, choices, used, pool.activation(gate_up))
        elif pool.neurons:
            outputs = self._by_neuron(pool, choices, x, gate_up)
        else:
            gate_up += self.product(pool.refinement, choices, refined, x[:, None])
            outputs = self.product(pool.down, choices, used & ~refined, pool.activation(gate_up))
            outputs += self.product(pool.down_high, choices, refined, pool.activation(gate_up))
        return jnp.sum(outputs * mixing[..., None], axis=1)

    def product(self, weights: Weights, choices: Choices, wanted: Array, x: Array) -> Array:
        return by_expert(functools.partial(self.ops.linear, weights), choices, wanted, x)

    def residual(self, pool: ExpertPool, choices: Choices, x: Array) -> Float[Array, "T K gate_up"]:
        """The product with the residual in the refined experts' records."""
        layout = pool.neurons.layout

        def multiply(index: Array, x: Array) -> Array:
            tiles, _ = split_records(layout, pool.neurons.data[index])
            return self.ops.linear(Packed(tiles[None], layout.residual), 0, x)

        return by_expert(multiply, choices, choices.actions == REFINE, x)

    def sum_columns(
        self, pool: ExpertPool, choices: Choices, activations: Array, chosen: Bool[Array, "T K I"]
    ) -> Float[Array, "T K D"]:
        """The product with high down in those records. Neurons not chosen come as zeros."""
        layout = pool.neurons.layout

        def multiply(index: Array, activations: Array, chosen: Array) -> Array:
            _, tiles = split_records(layout, pool.neurons.data[index])
            if not self.ops.emulate_rounding:
                return times_transpose(layout.columns, tiles, activations)
            columns = decode(layout.columns, tiles)[: layout.tiles].reshape(layout.tiles, -1, GROUP)
            scales = scales_of(layout.columns, tiles).reshape(-1, columns.shape[1])
            rounding = functools.partial(_round_by_blocks, scales[: layout.tiles], chosen)
            factors = _through(activations[..., None], rounding)
            sums = jnp.einsum("tig,igd->tgd", factors, columns, precision="highest")
            return unrotate(sums.reshape(len(sums), -1), layout.columns.columns)

        return by_expert(multiply, choices, choices.actions == REFINE, activations, chosen)

    def _by_neuron(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array
    ) -> Float[Array, "T K D"]:
        rough, refined = pool.activation(gate_up), choices.actions == REFINE
        chosen = refined[..., None] & (True if choices.neurons is None else choices.neurons)
        chosen = jnp.broadcast_to(chosen, rough.shape)
        fine = pool.activation(gate_up + self.residual(pool, choices, x[:, None]))
        partly_rough = (choices.actions != SKIP) & ~chosen.all(2)
        outputs = self.product(pool.down, choices, partly_rough, jnp.where(chosen, 0, rough))
        return outputs + self.sum_columns(pool, choices, jnp.where(chosen, fine, 0), chosen)


def times_transpose(layout: Layout, tiles: Array, y: Float[Array, "T M"]) -> Float[Array, "T N"]:
    """The sum of a packed matrix's rows, weighted by `y`."""

    def add(sums: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
        return sums + jnp.matmul(part[1], decode(layout, part[0]), precision="highest"), None

    parts = -(-len(tiles) // _MOST_TILES)
    tiles = jnp.pad(tiles, [(0, -len(tiles) % parts), (0, 0)]).reshape(parts, -1, tiles.shape[1])
    y = jnp.pad(y, [(0, 0), (0, parts * tiles.shape[1] * TILE_ROWS - layout.rows)])
    y, sums = (
        y.reshape(len(y), parts, -1).swapaxes(0, 1),
        jnp.zeros((len(y), layout.groups * GROUP)),
    )
    sums, _ = jax.lax.scan(add, sums, (tiles, y), unroll=parts == 1)
    return unrotate(sums, layout.columns)


def by_expert(
    function: Callable[..., Array], choices: Choices, wanted: Bool[Array, "T K"], *inputs: Array
) -> Float[Array, "T K M"]:
    """`function(expert's location, *inputs)` of each wanted choice. The others give zeros."""
    locations = choices.location[choices.layer]
    members, owners, places = _blocks(choices.experts, wanted, len(locations))
    rows = [x.reshape(-1, x.shape[-1]) for x in inputs]
    sharing = choices.experts.size // len(rows[0])

    def multiply(block: tuple[Array, Array]) -> Array:
        return function(locations[block[1]], *(each[block[0] // sharing] for each in rows))

    @jax.checkpoint  # Or a gradient would keep every block's matrix, decoded.
    def multiply_if_used(block: tuple[Array, Array]) -> Array:
        shape = jax.eval_shape(multiply, block)
        return jax.lax.cond(
            block[1] < len(locations), multiply, lambda _: jnp.zeros_like(shape), block
        )

    products = jax.lax.map(multiply_if_used, (members, owners))
    return jnp.where(wanted[..., None], products.reshape(members.size, -1)[places], 0)


def _blocks(
    experts: Int[Array, "T K"], wanted: Bool[Array, "T K"], count: int
) -> tuple[Int[Array, "B size"], Int[Array, " B"], Int[Array, "T K"]]:
    """Sorts the wanted choices into equal blocks that each have one expert.

    Returns each block's choices, its expert (`count` if it is unused), and each choice's place.
    """
    size = min(128, -(-experts.size // count))
    blocks = min(experts.size, experts.size // size + count)
    chosen = (experts.reshape(-1, 1) == jnp.arange(count)[None]) & wanted.reshape(-1, 1)
    ranks = jnp.cumsum(chosen, axis=0)
    needed = -(-ranks[-1] // size)
    ends = jnp.cumsum(needed)
    places = jnp.sum(chosen * (((ends - needed) * size)[None] + ranks - 1), axis=1)
    places = jnp.where(wanted.ravel(), places, blocks * size)
    members = jnp.zeros(blocks * size, int).at[places].set(jnp.arange(experts.size), mode="drop")
    owners = jnp.searchsorted(ends, jnp.arange(blocks), side="right", method="compare_all")
    return members.reshape(blocks, size), owners, places.reshape(experts.shape)


def _widen(weights: Array) -> Array:
    if weights.dtype != jnp.uint16:
        return weights
    return jax.lax.bitcast_convert_type(weights.astype(jnp.uint32) << 16, jnp.float32)


def _through(x: Array, rounding: Callable[[Array], Array]) -> Array:
    fixed = jax.lax.stop_gradient(x)
    return rounding(fixed) + (x - fixed)


def _round_to_int8(x: Array) -> Array:
    groups = x.reshape(-1, GROUP)
    step = jnp.max(jnp.abs(groups), axis=1, keepdims=True) / 127
    return (jnp.round(groups / jnp.where(step > 0, step, 1)) * step).reshape(x.shape)


def _round_by_blocks(
    scales: Float[Array, "I G"], chosen: Bool[Array, "T I"], activations: Float[Array, "T I 1"]
) -> Float[Array, "T I G"]:
    """The host rounds each activation times its column's scales, with a step for each block."""
    runs = jnp.pad(chosen, [(0, 0), (0, -len(scales) % _RUN)]).reshape(len(chosen), -1, _RUN)
    firsts = jnp.arange(runs.shape[1])[None, :, None] * _RUN
    blocks = (firsts + jnp.cumsum(runs, axis=2) - runs) // _COLUMN_BLOCK
    blocks, products = blocks.reshape(len(chosen), -1)[:, : len(scales)], activations * scales[None]

    def peaks(sizes: Array, blocks: Array) -> Array:
        return jax.ops.segment_max(sizes, blocks, runs[0].size // _COLUMN_BLOCK)[blocks]

    step = jax.vmap(peaks)(jnp.abs(products), blocks) / 127
    rounded = jnp.round(products / jnp.where(step > 0, step, 1)) * step
    return rounded / jnp.where(scales != 0, scales, 1)[None]


def _round_to_float16(x: Array) -> Array:
    return jnp.clip(x, -65504, 65504).astype(jnp.float16).astype(jnp.float32)
