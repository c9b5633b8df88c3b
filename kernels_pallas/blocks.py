"""How much of a job one program of each kernel takes.

A kernel uses the nearest sizes that it can: at least four warps, and no more than registers hold.
"""

import dataclasses
from typing import Literal

Mode = Literal["pallas", "interpret", "twin"]  # Here, so that settings need not import Pallas.


@dataclasses.dataclass(frozen=True)
class _Block:
    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            least, most = _LIMITS[name]
            if not least <= size <= most:
                raise ValueError(f"{name} must be from {least} to {most}")
            if size & (size - 1) and name != "programs":
                raise ValueError(f"{name} must be a power of two")


_LIMITS = {
    "rows": (16, 256),
    "groups": (1, 64),
    "tokens": (16, 128),
    "queries": (16, 128),
    "positions": (16, 128),
    "programs": (1, 4096),
    "warps": (1, 16),
    "stages": (1, 4),
}


@dataclasses.dataclass(frozen=True)
class VectorBlock(_Block):
    rows: int
    groups: int  # Threads divide these as well as the rows, so that one matrix fills a GPU.
    warps: int


@dataclasses.dataclass(frozen=True)
class GroupedBlock(_Block):
    tokens: int  # At most.
    programs: int  # Columns are cut into parts until the grid has about this many.
    warps: int  # Each has 32 rows.
    stages: int  # Above 1, the L2 cache is filled so many groups, less one, ahead.


@dataclasses.dataclass(frozen=True)
class AttentionBlock(_Block):
    queries: int  # In prefill: tokens times the heads that share a key.
    positions: int
    programs: int  # Sequences are cut into parts until the grid has about this many.
    warps: int
    stages: int  # As for products, in steps of `positions`.


@dataclasses.dataclass(frozen=True)
class Blocks:
    vector: VectorBlock
    grouped: GroupedBlock
    attention: AttentionBlock
