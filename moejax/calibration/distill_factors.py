"""What distilling tunes, which is a factor on each norm's gain and on each packed row's scales."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jaxtyping import Float, UInt8

from moejax.models.decoder import Decoder
from moejax.resplit.formats import TILE_ROWS, Layout, Packed
from moejax.resplit.records import RecordLayout, make_records, split_records

# By stack, terms that add up to the logarithms of its factors, [layers, matrices, parts, rows].
Terms = dict[str, dict[str, Any]]
Factors = Mapping[str, Float[Any, "N rows"]]

# The axes along which each term is shared. One that many rows share learns from less text.
_SHARED = {"row": (), "matrix": (3,), "layer": (1, 3)}


def no_change(student: Decoder) -> Terms:
    """The embedding, the head, routers and biases stay as they are."""
    stacks, shapes = student.architecture.stacks, {}
    for name, stack in stacks.items():
        if name.endswith("_norm") or (stack.kind == "dense" and name not in ("embedding", "head")):
            shapes[name] = len(stack.layers), stack.per_layer, 1, stack.shape[0]
    for name, stack in student.pool.stacks.items():
        if name != "gate_up_residual":
            parts = 1 + name.startswith("gate_up")
            shapes[name] = *student.location.shape, parts, stack.layout.rows // parts
    return {
        name: {
            term: np.zeros([1 if n in shared else size for n, size in enumerate(shape)], np.float32)
            for term, shared in _SHARED.items()
        }
        for name, shape in shapes.items()
    }


def factors_of(terms: Terms) -> Factors:
    """A residual has its base's factors, since it must still cancel the base's rounding."""
    factors = {}
    for name, own in terms.items():
        logarithms: Any = sum(own.values())
        factors[name] = jnp.exp(logarithms).reshape(math.prod(logarithms.shape[:2]), -1)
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
