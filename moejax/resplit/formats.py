"""The packed weight format and its plain decoder. docs/formats.md describes the bytes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8, UInt32

from kernels_pallas.layout import TILE_ROWS, Tiling
from moejax.resplit.rotation import GROUP

_LINE = 64
_RUN = 8  # The windows of so many columns fit in 32 bits.


@dataclasses.dataclass(frozen=True)
class Plane:
    """A bit stream with `half_bits / 2` bits for each weight.

    A weight's level is `tables[column % 2][window]`, where the window is the last four bits of the
    stream up to and including its own. Windows overlap, which makes the stream a trellis code.
    """

    half_bits: int
    tables: tuple[tuple[int, ...], tuple[int, ...]]

    @property
    def group_bytes(self) -> int:
        """Bytes for one group of one tile."""
        return self.half_bits * TILE_ROWS * GROUP // 16


@dataclasses.dataclass(frozen=True)
class Format:
    """A rotated weight is its group's scale times the sum of its planes' levels, less `zero`."""

    planes: tuple[Plane, ...]
    zero: int


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape and format of a packed matrix, which maps `columns` inputs to `rows` outputs."""

    rows: int
    columns: int
    format: Format

    @property
    def tiles(self) -> int:
        return -(-self.rows // TILE_ROWS)

    @property
    def groups(self) -> int:
        return -(-self.columns // GROUP)

    @property
    def scale_bytes(self) -> int:
        """Bytes at the head of a tile that hold its scales, padded to whole cache lines."""
        return -(-self.groups * TILE_ROWS * 2 // _LINE) * _LINE

    @property
    def tile_bytes(self) -> int:
        return self.scale_bytes + self.groups * sum(p.group_bytes for p in self.format.planes)

    @property
    def nbytes(self) -> int:
        return self.tiles * self.tile_bytes

    @property
    def tiling(self) -> Tiling:
        """The form in which kernels take a layout."""
        half_bits, tables = zip(*((p.half_bits, p.tables) for p in self.format.planes), strict=True)
        return Tiling(self.rows, self.columns, half_bits, tables, self.format.zero)

    def describe(self) -> Int[np.ndarray, " 69"]:
        return self.tiling.describe()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A stack of packed matrices in an array."""

    data: UInt8[Any, "N tiles tile_bytes"]  # On a device, or NumPy's before it is placed.
    layout: Layout = dataclasses.field(metadata={"static": True})


def assemble(
    layout: Layout, codes: Sequence[np.ndarray], scales: Float[np.ndarray, "tiles groups 16"]
) -> UInt8[np.ndarray, "tiles tile_bytes"]:
    """Lays out each plane's codes, [tiles, groups, bytes], and their bfloat16 scales as tiles."""
    tiles = np.zeros((len(scales), layout.tile_bytes), np.uint8)
    header = scales.reshape(len(scales), -1).view(np.uint8)
    tiles[:, : header.shape[1]] = header
    tiles[:, layout.scale_bytes :] = np.concatenate(codes, axis=-1).reshape(len(scales), -1)
    return tiles


def join_columns(
    layout: Layout, parts: Sequence[tuple[Layout, np.ndarray]]
) -> UInt8[np.ndarray, "tiles tile_bytes"]:
    """The tiles of matrices that stand side by side. All but the last are whole groups wide."""
    scales = [tiles[:, : part.groups * TILE_ROWS * 2] for part, tiles in parts]
    codes = [tiles[:, part.scale_bytes :] for part, tiles in parts]
    return assemble(layout, codes, np.concatenate(scales, axis=1))


def windows(codes: UInt8[Array, "tiles groups bytes"]) -> UInt8[Array, "tiles 16 groups 128"]:
    """Each weight's window into one plane."""
    by_column = (_windows(codes) & 15).astype(jnp.uint8)
    return by_column.reshape(-1, GROUP, len(codes), TILE_ROWS).transpose(2, 3, 0, 1)


def _windows(codes: UInt8[Array, "tiles groups bytes"]) -> UInt32[Array, "groups runs 8 rows"]:
    """The same, in the low four bits. With the rows last, each step works on whole vectors."""
    tiles, groups, size = codes.shape
    count, along_runs = size // _LINE, np.s_[None, :, None]
    # Line n holds byte n of each quarter of each row's stream. A stream starts after zeros.
    lines = codes.reshape(tiles, groups, count, TILE_ROWS, 4)
    lines = jax.lax.bitcast_convert_type(lines, jnp.uint32).transpose(1, 2, 0, 3)
    lines = jax.lax.optimization_barrier(lines.reshape(groups, count, -1))
    first_bits = (np.arange(1, GROUP + 1) * count // 4 - 4).reshape(-1, _RUN)
    starts, runs = first_bits[:, 0], jnp.uint32(0)
    for n in range(np.max((first_bits[:, -1] + 3) // 8 - starts // 8) + 1):
        quarter, line = np.divmod(starts // 8 + n, count)
        mask, place = 255 * ((quarter >= 0) & (quarter < 4)), 8 * n - starts % 8
        down, mask, place = np.array([quarter % 4 * 8, mask, abs(place)], np.uint32)
        byte = lines[:, line] >> down[along_runs] & mask[along_runs]
        runs |= byte << place[along_runs] if n else byte >> place[along_runs]
    shifts = (first_bits[0] - starts[0]).astype(np.uint32)[None, None, :, None]
    return jax.lax.optimization_barrier(runs)[:, :, None] >> shifts


def _levels(plane: Plane, windows: UInt32[Array, "groups runs 8 rows"]) -> Array:
    """A table is four words of four levels. XLA vectorises choosing a word, but not a gather."""
    tables = np.array(plane.tables * (_RUN // 2), np.uint8).view(np.uint32)
    words = tables.T[:, None, None, :, None]
    low, high = (jnp.where(windows & 4, words[n + 1], words[n]) for n in (0, 2))
    return (jnp.where(windows & 8, high, low) >> (windows & 3) * 8 & 255).astype(jnp.int32)


def scales_of(
    layout: Layout, tiles: UInt8[Array, "tiles tile_bytes"]
) -> Float[Array, "tiles 16 groups"]:
    header = tiles[:, : layout.groups * TILE_ROWS * 2].reshape(len(tiles), -1, TILE_ROWS, 2)
    return jax.lax.bitcast_convert_type(header, jnp.bfloat16).astype(jnp.float32).swapaxes(1, 2)


def with_scales(tiles: Array, scales: Float[Array, "tiles 16 groups"]) -> Array:
    header = jax.lax.bitcast_convert_type(scales.swapaxes(1, 2).astype(jnp.bfloat16), jnp.uint8)
    return jax.lax.dynamic_update_slice(tiles, header.reshape(len(tiles), -1), (0, 0))


@jax.jit(static_argnums=0)
def decode(layout: Layout, tiles: UInt8[Array, "tiles tile_bytes"]) -> Float[Array, "R N"]:
    """The rotated weights that some tiles hold, padding included."""
    count, groups = len(tiles), layout.groups
    codes = tiles[:, layout.scale_bytes :].reshape(count, groups, -1)
    levels, start = jnp.int32(-layout.format.zero), 0
    for plane in layout.format.planes:
        levels += _levels(plane, _windows(codes[..., start : start + plane.group_bytes]))
        start += plane.group_bytes
    # Without the barriers XLA fuses the transposes into the loop over weights, and it is scalar.
    scales = jax.lax.optimization_barrier(scales_of(layout, tiles).reshape(-1, groups).T)
    weights = jax.lax.optimization_barrier(levels.astype(jnp.float32) * scales[:, None, None])
    return weights.reshape(groups * GROUP, -1).T
