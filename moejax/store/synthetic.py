"""Models with random weights at any shape, for checks and benchmarks."""

import dataclasses
import itertools
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from moejax.models.architecture import Architecture, GroupedQuery, RoutedExperts
from moejax.models.backend import EXPERT_STACKS, ExpertPool, Experts
from moejax.models.rotary import Rotary
from moejax.models.shapes import without_variant
from moejax.models.tables import encode_rows
from moejax.resplit.formats import TILE_ROWS, Layout, Packed
from moejax.resplit.records import RecordLayout, make_records
from moejax.resplit.synthetic import random_matrices
from moejax.store.contents import Stored, derived

_DISTINCT = 3  # Further experts repeat these; their copies are still different memory.
_RESIDUAL = 0.3  # Its size beside the base's.
# What a mixer averages over the context is alike for all tokens. It would send them to few experts.
MIXER_GAIN = 0.1
_GAIN_SPREAD = 0.1  # At most. A lone gain near 0 would erase a stream.
_PIECE_ROWS, _TABLE_ROWS = 64 * TILE_ROWS, 2**16


def plain_architecture(width: int, experts: RoutedExperts, depth: int) -> Architecture:
    """The given experts, with as little around them as a model can have."""
    attention = GroupedQuery(heads=2, kv_heads=1, head_dim=64, scale=0.125, rotary=Rotary(64, 1e4))
    return Architecture(256, width, 1024, (attention,) * depth, experts, 1e-6, tied_head=True)


def random_dense(architecture: Architecture, layouts: Mapping[str, Layout]) -> dict[str, Any]:
    """As `SplitStore.read_dense` gives them."""
    weights: dict[str, Any] = {}
    for seed, (name, stack) in enumerate(architecture.stacks.items()):
        if stack.kind == "dense":
            weights[name] = Packed(random_matrices(layouts[name], stack.count, seed), layouts[name])
        elif stack.is_plain:
            weights[name] = _plain(Stored(stack, None), seed)
    if factors := derived(architecture, layouts).get("error_factors"):
        weights["error_factors"] = _error_factors(factors, architecture.width)
    return weights


def random_entries(
    name: str, stored: Stored, architecture: Architecture
) -> Iterator[tuple[int, int, np.ndarray]]:
    """A whole stack, as pieces with their entry's index and first row."""
    seed, layout, indices = zlib.crc32(name.encode()), stored.layout, range(stored.stack.count)
    if name == "error_factors":
        yield from zip(indices, itertools.repeat(0), _error_factors(stored, architecture.width))
    elif stored.is_table:
        (rows, columns), noise = stored.stack.shape, np.random.default_rng(seed).standard_normal
        repeated = encode_rows(noise((min(rows, _TABLE_ROWS), columns)))
        yield from ((0, row, repeated[: rows - row]) for row in range(0, rows, _TABLE_ROWS))
    elif layout is None:
        # A router's bias would send most tokens to the same few experts.
        values = _plain(stored, seed) * (not name.endswith("bias"))
        if name == "gate_up_bias":  # So would the part that an offset adds to all outputs alike.
            values[:, architecture.experts.width :] = -architecture.activation.offset
        yield from zip(indices, itertools.repeat(0), values)
    elif stored.is_expert:
        yield from zip(indices, itertools.repeat(0), _experts_of(name, layout, seed))
    else:
        assert isinstance(layout, Layout)
        gain = MIXER_GAIN if without_variant(name) in ("attention_out", "delta_out") else 1
        for index, row in itertools.product(indices, range(0, layout.rows, _PIECE_ROWS)):
            piece = dataclasses.replace(layout, rows=min(_PIECE_ROWS, layout.rows - row))
            yield index, row, random_matrices(piece, 1, seed + index * layout.rows + row, gain)[0]


def write_experts(folder: Path, layouts: Mapping[str, Layout], count: int) -> None:
    for seed, (name, layout) in enumerate(_experts(layouts).items()):
        with (folder / name).open("wb") as file:
            for matrix in itertools.islice(_experts_of(name, layout, seed), count):
                matrix.tofile(file)
            os.fsync(file.fileno())  # Or writing back would disturb a benchmark.


def map_experts(folder: Path, layouts: Mapping[str, Layout], experts: Experts) -> ExpertPool:
    stacks = _experts(layouts).items()
    return ExpertPool(**{name: experts.open(folder / name, each) for name, each in stacks})


def _plain(stored: Stored, seed: int) -> np.ndarray:
    if below := stored.stack.below:  # Those of a row differ, as a token's experts must.
        generator, below = np.random.default_rng(seed), min(below, 2**32)
        firsts = generator.integers(below, size=(*stored.shape[:-1], 1))
        steps = generator.integers(max(below // stored.shape[-1], 1), size=stored.shape) + 1
        return ((firsts + steps.cumsum(axis=-1)) % below).astype(np.uint32)
    noise = np.random.default_rng(seed).standard_normal(stored.shape)
    spread = stored.stack.columns**-0.5
    values = noise * spread if stored.stack.parts else 1 + noise * min(spread, _GAIN_SPREAD)
    return values.astype(np.float32)


def _error_factors(stored: Stored, width: int) -> np.ndarray:
    """As the random matrices would have them on average."""
    column = width / stored.stack.columns  # Its squared norm.
    factors = np.array([[_RESIDUAL**2 / width], [_RESIDUAL**2 / width], [_RESIDUAL**2]]) * column
    return np.broadcast_to(factors.astype(ml_dtypes.bfloat16).view(np.uint16), stored.shape).copy()


def _experts_of(name: str, layout: Layout | RecordLayout, seed: int) -> Iterator[np.ndarray]:
    if isinstance(layout, Layout):
        gain = _RESIDUAL if "residual" in name else 1
        return itertools.cycle(random_matrices(layout, _DISTINCT, seed, gain))
    gain = math.sqrt(layout.columns.columns / layout.columns.rows)
    residuals = random_matrices(layout.residual, _DISTINCT, seed, _RESIDUAL)
    columns = random_matrices(layout.columns, _DISTINCT, seed + 1, gain)
    return itertools.cycle(
        make_records(layout, *each) for each in zip(residuals, columns, strict=True)
    )


def _experts(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    return {name: each for name, each in layouts.items() if name in EXPERT_STACKS}
