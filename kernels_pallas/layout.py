"""What the kernels need to know of packed weights. docs/formats.md describes the bytes."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

GROUP = 128  # Columns that share a rotation and a scale.
TILE_ROWS = 16  # A line of a tile has one 32-bit word for each.

# Input i of a group is negated where bit i is set. The C++ kernels have the same bits.
SIGNS = 0x13198A2E_03707344_243F6A88_85A308D3

Table = tuple[int, ...]


@functools.cache
def rotation() -> Float[np.ndarray, "128 128"]:
    """Of a group of inputs: the signs, and then a Walsh-Hadamard transform."""
    index = np.arange(GROUP)
    signs = np.array([SIGNS >> bit & 1 for bit in range(GROUP)])
    entries = (-1.0) ** (np.bitwise_count(index[:, None] & index[None]) + signs[:, None])
    return (entries / np.sqrt(GROUP)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A packed matrix, as an array [tiles, words] of uint32."""

    rows: int
    columns: int
    half_bits: tuple[int, ...]  # Of each plane.
    tables: tuple[tuple[Table, Table], ...]  # [plane][column % 2][window]
    zero: int

    def describe(self) -> np.ndarray:
        """The form in which the host's kernels take it."""
        half_bits, tables = np.zeros(2), np.zeros((2, 2, 16))
        half_bits[: len(self.tables)], tables[: len(self.tables)] = self.half_bits, self.tables
        return np.array([self.rows, self.columns, *half_bits, self.zero, *tables.flat], np.int32)

    @property
    def groups(self) -> int:
        return -(-self.columns // GROUP)

    @property
    def lines(self) -> int:
        """Lines of codes in one group."""
        return 2 * sum(self.half_bits)

    @property
    def first_line(self) -> int:
        """Of codes; a line before it holds the scales of two groups."""
        return -(-self.groups // 2)
