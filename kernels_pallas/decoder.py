"""The decoder of packed weights: from a group's words of codes to words of four levels.

A thread holds one word of each line, which has a byte for each quarter of one row's stream. It
gathers eight windows into the nibbles of a word, and looks up four at a time with `prmt`.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from kernels_pallas.layout import GROUP, TILE_ROWS, Table, Tiling
from kernels_pallas.threads import Memory, Place, Thread, Value, as_word

Stack = UInt32[Array, "N tiles words"]
WORDS = GROUP // 4  # Of a group's levels, or of its inputs as int8.
_EACH_BYTE = 0x01010101
# A quarter's columns s and s + 2 use the same table, so they share a word of windows.
_STEPS = [step for step in range(GROUP // 4) if step % 4 < 2]
# The column of each byte of a group's words of levels.
COLUMN_ORDER = np.array(
    [32 * quarter + step + later for step in _STEPS for quarter in range(4) for later in (0, 2)]
)


def first_column(word: Value) -> Value:
    """`COLUMN_ORDER` of a word's first byte. The others are 2, 32 and 34 columns on."""
    return 64 * (word & 1) + (word >> 1 & 1) + (word & ~3)


class Decoder:
    """Reads one matrix of a stack. Rows past its last tile repeat that, so no load needs a mask."""

    def __init__(self, thread: Thread, tiling: Tiling, stack: Memory, matrix: Value) -> None:
        self._thread, self._tiling, self._stack, self._matrix = thread, tiling, stack, matrix
        self._in_register = functools.cache(thread.in_register)
        for tables in tiling.tables:  # Here, because a loop would make them in every pass.
            for part, _ in itertools.chain(*map(_below_128, tables)):
                self._table_words(part)

    def scales(self, row: Value, count: int, group: Value) -> list[Value]:
        """Of an even number of rows, from one that is a multiple of it."""
        pairs = self._stack.load(self._place(row, group * (TILE_ROWS // 2), 1), count // 2)
        halves = [half for pair in pairs for half in (pair << 16, pair & -(2**16))]
        return [self._thread.reinterpret(half, np.float32) for half in halves]

    def levels(self, row: Value, count: int, group: Value) -> list[Iterator[list[Value]]]:
        """For each of some rows its `WORDS` words, each as terms whose bytes add up to levels."""
        place = self._place(row, self._first_word(group), 0)
        lines = [self._stack.load(place, count, n * TILE_ROWS) for n in range(self._tiling.lines)]
        return [self._row(own) for own in zip(*lines, strict=True)]

    def prefetch(self, row: Value, group: Value) -> None:
        """The 16 threads that have a tile's rows each ask for two lines."""
        xp, tiling = self._thread.xp, self._tiling
        line = xp.minimum(2 * (row & TILE_ROWS - 1), tiling.lines - 1)
        first = self._first_word(xp.minimum(group, tiling.groups - 1))
        self._stack.prefetch(self._place(row, first + line * TILE_ROWS, 0))

    def _first_word(self, group: Value) -> Value:
        return (self._tiling.first_line + group * self._tiling.lines) * TILE_ROWS

    def _place(self, row: Value, word: Value, halving: int) -> Place:
        tile, lane = self._thread.divide(row, TILE_ROWS)
        tile = self._thread.xp.minimum(tile, self._stack.shape[1] - 1)
        return self._matrix, tile, word + (lane >> halving)

    def _row(self, lines: Sequence[Value]) -> Iterator[list[Value]]:
        planes = []
        for half_bits, tables in zip(self._tiling.half_bits, self._tiling.tables, strict=True):
            own, lines = lines[: 2 * half_bits], lines[2 * half_bits :]
            # A quarter's stream continues the one before it, and the first starts after zeros.
            planes.append(self._plane(half_bits, tables, [*own, own[-1] << 8]))
        for terms in zip(*planes, strict=True):
            yield [term for plane in terms for term in plane]

    def _plane(
        self, half_bits: int, tables: tuple[Table, Table], lines: Sequence[Value]
    ) -> Iterator[list[Value]]:
        for step in _STEPS:
            early, late = ((each + 1) * half_bits // 2 - 4 for each in (step, step + 2))
            if late == early + 4:
                windows = _bits(lines, early, 8, 0)
            else:
                windows = _bits(lines, early, 4, 0) | _bits(lines, late, 4, 4)
            flipped = windows ^ as_word(0x88888888)
            yield self._look_up(tables[step % 2], windows, flipped)
            yield self._look_up(tables[step % 2], windows >> 16, flipped >> 16)

    def _look_up(self, table: Table, windows: Value, flipped: Value) -> list[Value]:
        """Terms of the levels of the low four nibbles.

        `prmt` has eight entries, and gives an entry's sign if bit 3 of its nibble is set. Below 128
        that is zero, so the table's halves can be looked up apart, without any mask.
        """
        terms, pick = [], self._thread.pick_bytes
        for part, shift in _below_128(table):
            a, b, c, d = self._table_words(part)
            low, high = pick(a, b, windows), pick(c, d, flipped)
            terms += [(low + high) << shift] if shift else [low, high]
        return terms

    def _table_words(self, table: Table) -> list[Value]:
        """`prmt` takes only its second word as a constant."""
        a, b, c, d = np.array(table, np.uint8).view("<i4").tolist()
        return [self._in_register(a), b, self._in_register(c), d]


def _below_128(table: Table) -> list[tuple[Table, int]]:
    """Tables that add up to this one, once each is shifted left by its number."""
    if max(table) < 128:
        return [(table, 0)]
    odd = tuple(level & 1 for level in table)
    return [(tuple(level >> 1 for level in table), 1)] + [(odd, 0)] * any(odd)


def _bits(lines: Sequence[Value], first: int, count: int, place: int) -> Value:
    """Moves `count` bits of each quarter's stream, from bit `first` on, to `place` in its byte."""
    line, shift = divmod(first, 8)
    here = min(count, 8 - shift)
    words = lines[line]  # The line before the first is kept last.
    moved = words >> shift - place if shift >= place else words << place - shift
    field = moved & as_word(((1 << here) - 1 << place) * _EACH_BYTE)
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
