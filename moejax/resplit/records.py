"""Packed rows that can be read one at a time, and neurons' records. docs/formats.md has the bytes.

These only move bytes about, so each takes NumPy's arrays or JAX's.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from moejax.resplit.formats import TILE_ROWS, Layout, decode
from moejax.resplit.rotation import unrotate

_LINE, _SLAB_GROUPS = 64, 4


@dataclasses.dataclass(frozen=True)
class RecordLayout:
    """One expert's host data, as a record for each neuron. To the pool, a record is a tile."""

    residual: Layout  # Of gate and then up.
    columns: Layout  # Of high down's transpose.

    @property
    def tiles(self) -> int:
        return self.columns.rows

    @property
    def slabs(self) -> int:
        return -(-self.columns.groups // _SLAB_GROUPS)

    @property
    def columns_offset(self) -> int:
        return _whole_lines(2 * row_bytes(self.residual) + 2 * _SLAB_GROUPS * self.slabs)

    @property
    def tile_bytes(self) -> int:
        return self.columns_offset + self.slabs * _LINE * -(-self.columns.tiling.lines // 4)

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_bytes


def row_bytes(layout: Layout) -> int:
    return 4 * (layout.groups * layout.tiling.lines + -(-layout.groups // 2))


def by_row_shape(layout: Layout) -> tuple[int, int]:
    return layout.rows, _whole_lines(row_bytes(layout))


def by_row(layout: Layout, tiles: UInt8[np.ndarray, "tiles tile_bytes"]) -> np.ndarray:
    """A matrix as rows that each fill whole lines."""
    codes, scales = _rows(layout, tiles)
    return _joined([codes, scales], by_row_shape(layout)[1])


def make_records(
    layout: RecordLayout, residual: np.ndarray, columns: np.ndarray
) -> UInt8[np.ndarray, "I record_bytes"]:
    """From the tiles of both matrices."""
    count, shape = layout.tiles, layout.columns
    gate, up = np.split(_joined(_rows(layout.residual, residual), row_bytes(layout.residual)), 2)
    codes, scales = _rows(shape, columns)
    codes = codes.reshape(count, shape.groups, -1, 4)
    codes = np.pad(codes, [(0, 0), *((0, -size % 4) for size in codes.shape[1:3]), (0, 0)])
    slabs = codes.reshape(count, layout.slabs, _SLAB_GROUPS, -1, 4, 4).transpose(0, 1, 3, 5, 4, 2)
    head = _joined([gate, up, scales], layout.columns_offset)
    return np.concatenate([head, slabs.reshape(count, -1)], axis=1)


def split_records(layout: RecordLayout, records: UInt8[Any, "I record_bytes"]) -> tuple[Any, Any]:
    """The inverse of `make_records`."""
    xp, count, size = records.__array_namespace__(), layout.tiles, row_bytes(layout.residual)
    rows = xp.concat([records[:, :size], records[:, size : 2 * size]])
    first_scale = 4 * layout.residual.groups * layout.residual.tiling.lines
    residual = _tiles(layout.residual, rows[:, :first_scale], rows[:, first_scale:])
    slabs = records[:, layout.columns_offset :].reshape(count, layout.slabs, -1, 4, 4, _SLAB_GROUPS)
    codes = slabs.transpose(0, 1, 5, 2, 4, 3).reshape(count, layout.slabs * _SLAB_GROUPS, -1, 4)
    codes = codes[:, : layout.columns.groups, : layout.columns.tiling.lines].reshape(count, -1)
    return residual, _tiles(layout.columns, codes, records[:, 2 * size :])


@jax.jit(static_argnums=(0, 1))
def error_factors(
    layout: RecordLayout, low: Layout, residual: Array, low_tiles: Array, down: Float[Array, "D I"]
) -> Float[Array, "3 I"]:
    """What `neuron_errors` needs to know of each neuron's weights."""
    rows = decode(layout.residual, residual)[: layout.residual.rows]
    variances = jnp.sum(rows**2, axis=1).reshape(2, -1) / layout.residual.columns
    lost = down - unrotate(decode(low, low_tiles), low.columns)[: low.rows]
    return jnp.concatenate(
        [variances * jnp.sum(down**2, axis=0)[None], jnp.sum(lost**2, axis=0)[None]]
    )


def _rows(layout: Layout, tiles: np.ndarray) -> list[np.ndarray]:
    """Each row's codes, and its scales."""
    codes = tiles[:, layout.scale_bytes :].view(np.uint32)
    scales = tiles[:, : 2 * TILE_ROWS * layout.groups].view(np.uint16)
    turned = (each.reshape(len(tiles), -1, TILE_ROWS).swapaxes(1, 2) for each in (codes, scales))
    return [
        np.ascontiguousarray(each).reshape(-1, each.shape[2])[: layout.rows].view(np.uint8)
        for each in turned
    ]


def _tiles(layout: Layout, codes: Any, scales: Any) -> Any:
    xp = codes.__array_namespace__()

    def turned(rows: Any, size: int) -> Any:
        rows = xp.pad(rows, [(0, -len(rows) % TILE_ROWS), (0, 0)])
        return (
            rows.reshape(layout.tiles, TILE_ROWS, -1, size).swapaxes(1, 2).reshape(layout.tiles, -1)
        )

    header = turned(scales[:, : 2 * layout.groups], 2)
    header = xp.pad(header, [(0, 0), (0, layout.scale_bytes - header.shape[1])])
    return xp.concat([header, turned(codes, 4)], axis=1)


def _joined(parts: list[np.ndarray], size: int) -> np.ndarray:
    padding = np.zeros((len(parts[0]), size - sum(part.shape[1] for part in parts)), np.uint8)
    return np.concatenate([*parts, padding], axis=1)


def _whole_lines(size: int) -> int:
    return -(-size // _LINE) * _LINE
