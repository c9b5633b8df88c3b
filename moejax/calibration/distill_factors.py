"""What distilling tunes, which is a factor on each norm's gain and on each packed row's scales."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Float, UInt8

from moejax.models.decoder import Decoder
from moejax.models.shapes import without_variant
from moejax.resplit.formats import TILE_ROWS, Layout, Packed
from moejax.resplit.records import RecordLayout, make_records, split_records

Factors = Mapping[str, Float[Any, "N rows"]]  # By stack.


def no_change(student: Decoder) -> Factors:
    """Logarithms of the factors. The vocabulary, routers, indexers and biases have none."""
    shapes = {
        name: (stack.count, stack.shape[0])
        for name, stack in student.architecture.stacks.items()
        if without_variant(name).endswith("_norm") or stack.kind == "dense"
        if name not in ("embedding", "head") and not name.startswith("index_")
    }
    for name, stack in student.pool.stacks.items():
        if name != "gate_up_residual":
            shapes[name] = student.location.size, stack.layout.rows
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def factors_of(logarithms: Factors) -> Factors:
    """A residual has its base's factors, since it must still cancel the base's rounding."""
    factors = {name: jnp.exp(each) for name, each in logarithms.items()}
    return factors | {"gate_up_residual": factors["gate_up"]}


def revised_dense(weights: Mapping[str, Any], factors: Factors) -> dict[str, np.ndarray]:
    """The dense arrays that change, as a store holds them."""
    return {
        name: _scaled(stack.layout, np.asarray(stack.data), factors[name])
        if isinstance(stack, Packed)
        else np.asarray(stack) * factors[name]
        for name, stack in weights.items()
        if name in factors
    }


def revised_expert(
    layouts: Mapping[str, Any], factors: Factors, stack: str, index: int, entry: np.ndarray
) -> UInt8[np.ndarray, "tiles tile_bytes"]:
    layout = layouts[stack]
    if not isinstance(layout, RecordLayout):
        return _scaled(layout, entry, factors[stack][index])
    residual, columns = split_records(layout, entry)
    return make_records(
        layout,
        _scaled(layout.residual, residual, factors["gate_up_residual"][index]),
        _scaled(layout.columns, columns, factors[stack][index]),
    )


def _scaled(
    layout: Layout, tiles: UInt8[np.ndarray, "... bytes"], factors: np.ndarray
) -> np.ndarray:
    by_row = np.ones((factors.size // layout.rows, layout.tiles * TILE_ROWS), np.float32)
    by_row[:, : layout.rows] = factors
    tiles = np.array(tiles, order="C")
    scales = tiles[..., : 2 * TILE_ROWS * layout.groups].view(ml_dtypes.bfloat16)
    by_scale = np.tile(by_row.reshape(*tiles.shape[:-1], TILE_ROWS), layout.groups)
    scales[:] = scales.astype(np.float32) * by_scale
    return tiles
