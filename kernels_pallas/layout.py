"""What the kernels need to know of packed weights. docs/formats.md describes the bytes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Float

GROUP = 128  # Columns that share a rotation and a scale.
TILE_ROWS = 16  # A line of a tile has one 32-bit word for each.

# Input i of a group is negated where bit i is set. The C++ kernels have the same bits.
_SIGNS = 0x13198A2E_03707344_243F6A88_85A308D3

Table = tuple[int, ...]


@functools.cache
def hadamard() -> Float[np.ndarray, "128 128"]:
    """The rotation of a group of inputs, times √128, so that every entry is ±1."""
    index = np.arange(GROUP)
    signs = np.array([_SIGNS >> bit & 1 for bit in range(GROUP)])
    return (-1.0) ** (np.bitwise_count(index[:, None] & index[None]) + signs[:, None])


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A packed matrix, as an array [tiles, words] of uint32."""

    rows: int
    columns: int
    half_bits: tuple[int, ...]  # Of each plane.
    tables: tuple[tuple[Table, Table], ...]  # [plane][column % 2][window]
    zero: int

    @classmethod
    def described_by(cls, description: Sequence[int] | np.ndarray) -> Self:
        """Reads the form that the host's kernels take too."""
        rows, columns, first, second, zero, *levels = map(int, description)
        even, odd, *rest = (tuple(levels[start : start + 16]) for start in range(0, 64, 16))
        planes = 2 if second else 1
        tables = ((even, odd), (rest[0], rest[1]))[:planes]
        return cls(rows, columns, (first, second)[:planes], tables, zero)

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
