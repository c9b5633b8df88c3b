"""The decoder of packed weights: from a group's words of codes to words of four levels.

A thread holds one word of each line, which has a byte for each quarter of one row's stream. It
gathers eight windows into the nibbles of a word, and looks up four at a time with `prmt`.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from kernels_pallas.layout import GROUP, TILE_ROWS, Table, Tiling
from kernels_pallas.triton import Target

_EACH_BYTE = 0x01010101
# A quarter's columns s and s + 2 use the same table, so they share a word of windows.
_STEPS = [step for step in range(GROUP // 4) if step % 4 < 2]
# The column of each byte of a group's 32 words of levels.
COLUMN_ORDER = np.array(
    [32 * quarter + step + later for step in _STEPS for quarter in range(4) for later in (0, 2)]
)


class Decoder:
    """Reads some rows of one matrix. `threads` has their shape, and differs between threads."""

    def __init__(
        self, target: Target, tiling: Tiling, ref: Any, matrix: Array, row: Array, threads: Array
    ) -> None:
        self._target, self._tiling = target, tiling
        tile, self._lane = _place(ref, row)
        self._read = lambda word: ref[matrix, tile, word]
        # The assembler cannot tell that this is zero, so it keeps a table that is added to it in a
        # register. A constant one it would move there again for every lookup.
        self._zero = ((matrix >> 30) >> (threads & 31)).astype(jnp.uint32)

    def levels(self, group: Array, half: Array | int) -> list[UInt32[Array, "..."]]:
        """Each row's 16 words of levels in one half of a group's lines."""
        tiling, planes = self._tiling, []
        first = (tiling.first_line + group * tiling.lines) * TILE_ROWS + self._lane
        for half_bits, tables in zip(tiling.half_bits, tiling.tables, strict=True):
            own = first + half * half_bits * TILE_ROWS
            lines = [self._read(own + line * TILE_ROWS) for line in range(half_bits)]
            if half_bits < 8:
                # A quarter's stream continues the one before it, and the first starts after zeros.
                before = self._read(first + ((2 - half) * half_bits - 1) * TILE_ROWS)
                lines.append(before << jnp.uint32(8 * (1 - half)))
            planes.append(list(self._plane(half_bits, tables, lines)))
            first += 2 * half_bits * TILE_ROWS
        # No byte carries: a format's levels add up to at most 255.
        return [functools.reduce(operator.add, words) for words in zip(*planes, strict=True)]

    def _plane(
        self, half_bits: int, tables: tuple[Table, Table], lines: Sequence[Array]
    ) -> Iterator[Array]:
        for step in _STEPS[: len(_STEPS) // 2]:
            early, late = ((each + 1) * half_bits // 2 - 4 for each in (step, step + 2))
            if late == early + 4:
                windows = _bits(lines, early, 8, 0)
            else:
                windows = _bits(lines, early, 4, 0) | _bits(lines, late, 4, 4)
            yield self._look_up(tables[step % 2], windows)
            yield self._look_up(tables[step % 2], windows >> 16)

    def _look_up(self, table: Table, windows: Array) -> Array:
        """The levels of the low four nibbles.

        `prmt` has eight entries, and gives an entry's sign if bit 3 of its nibble is set. Below 128
        that is zero, so the table's halves can be looked up apart and added, without any mask.
        """
        if max(table) > 127:
            doubled = self._look_up(tuple(level >> 1 for level in table), windows) << 1
            odd = tuple(level & 1 for level in table)
            return doubled + self._look_up(odd, windows) if any(odd) else doubled
        a, b, c, d = np.array(table, np.uint8).view("<u4")
        low = self._target.pick_bytes(self._zero + a, int(b), windows)
        return low + self._target.pick_bytes(self._zero + c, int(d), windows ^ np.uint32(0x8888))


def scales(ref: Any, matrix: Array, row: Array, group: Array) -> Float[Array, "..."]:
    tile, lane = _place(ref, row)
    pairs = ref[matrix, tile, group * (TILE_ROWS // 2) + (lane >> 1)]
    bits = jnp.where(lane & 1 == 0, pairs << 16, pairs & np.uint32(0xFFFF0000))
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


def _place(ref: Any, row: Array) -> tuple[Array, Array]:
    """Rows past the last tile repeat it, so that no load needs a mask."""
    tile, last = jax.lax.div(row, TILE_ROWS), ref.shape[1] - 1
    # With a minimum, Triton would not see that neighbouring rows can share a load.
    return jnp.where(tile < last, tile, last), jax.lax.rem(row, TILE_ROWS)


def _bits(lines: Sequence[Array], first: int, count: int, place: int) -> Array:
    """Moves `count` bits of each quarter's stream, from bit `first` on, to `place` in its byte."""
    line, shift = divmod(first, 8)
    here = min(count, 8 - shift)
    words = lines[line]  # The line before the first is kept last.
    moved = words >> shift - place if shift >= place else words << place - shift
    field = moved & np.uint32(((1 << here) - 1 << place) * _EACH_BYTE)
    return (
        field if here == count else field | _bits(lines, first + here, count - here, place + here)
    )


def decode(tiling: Tiling, words: UInt32[Array, "R words"], scales: Array) -> Float[Array, "R N"]:
    """The twin: the rotated weights of some rows, from what `rows_of` gives."""
    codes = jax.lax.bitcast_convert_type(words.reshape(len(words), tiling.groups, -1), jnp.uint8)
    total, start, column = jnp.float32(-tiling.zero), 0, np.arange(GROUP)
    for half_bits, tables in zip(tiling.half_bits, tiling.tables, strict=True):
        own, start = codes[:, :, start : start + 2 * half_bits], start + 2 * half_bits
        stream = own.swapaxes(2, 3).reshape(*own.shape[:2], -1).astype(jnp.int32)
        stream = jnp.pad(stream, [(0, 0), (0, 0), (1, 1)])
        byte, shift = divmod(8 + (column + 1) * half_bits // 2 - 4, 8)
        window = (stream[..., byte] | stream[..., byte + 1] << 8) >> shift[None, None] & 15
        total += jnp.array(tables, jnp.float32).ravel()[(column % 2 * 16)[None, None] + window]
    return (total * scales[..., None]).reshape(len(words), -1)


def rows_of(
    tiling: Tiling, tiles: UInt32[Array, "tiles words"], rows: Array
) -> tuple[UInt32[Array, "R words"], Float[Array, "R groups"]]:
    """The words of codes, and the scales, of some rows of a matrix."""
    tile, lane = rows[:, None] // TILE_ROWS, rows[:, None] % TILE_ROWS
    lines = tiling.first_line + np.arange(tiling.groups * tiling.lines)[None]
    pairs = tiles[tile, np.arange(tiling.groups)[None] * (TILE_ROWS // 2) + lane // 2]
    bits = (pairs >> (lane % 2 * 16).astype(jnp.uint32)) << 16
    return tiles[tile, lines * TILE_ROWS + lane], jax.lax.bitcast_convert_type(bits, jnp.float32)
