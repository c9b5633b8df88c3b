"""Rotates inputs and rounds them to int8, with a scale for each token and group, as hosts do."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from kernels_pallas.decoder import COLUMN_ORDER
from kernels_pallas.layout import GROUP, hadamard, rotation
from kernels_pallas.triton import Target, below, both, indices, load, store

_BLOCK = 16  # Groups for one program.
ROUNDER = np.float32(1.5 * 2**23)  # Adding it leaves the nearest integer in a float's low bits.


class Activations(NamedTuple):
    """One entry for each token and group, by token. Codes are in the decoder's `COLUMN_ORDER`."""

    codes: Int[Array, "TG 128"] | Int[Array, "TG 32"]  # int8, or four to an int32.
    scales: Float[Array, " TG"]
    sums: Int[Array, " TG"]


def rounded(x: Float[Array, "T N"]) -> Float[Array, "T padded"]:
    """The twin: what the codes and scales stand for, in the inputs' own order."""
    groups = jnp.pad(x, [(0, 0), (0, -x.shape[1] % GROUP)]).reshape(-1, GROUP)
    rotated = jnp.matmul(groups, rotation(), precision="highest")
    step = jnp.max(jnp.abs(rotated), axis=1, keepdims=True) / 127
    return (jnp.round(rotated / jnp.where(step > 0, step, 1)) * step).reshape(len(x), -1)


def quantize(target: Target, x: Float[Array, "T N"], *, words: bool) -> Activations:
    count = len(x) * pl.cdiv(x.shape[1], GROUP)
    codes = ((count, GROUP // 4), jnp.int32) if words else ((count, GROUP), jnp.int8)
    shapes = codes, ((count,), jnp.float32), ((count,), jnp.int32)
    results = [jax.ShapeDtypeStruct(*each) for each in shapes]
    kernel = functools.partial(_kernel, words)
    call = target.launch(kernel, "quantize", results, (pl.cdiv(count, _BLOCK),), warps=4)
    return Activations(*call(x, jnp.asarray(hadamard()[:, COLUMN_ORDER], jnp.bfloat16)))


def _kernel(
    words: bool, x_ref: Any, rotation_ref: Any, codes_ref: Any, scales_ref: Any, sums_ref: Any
) -> None:
    width, count, first = x_ref.shape[1], len(scales_ref), pl.program_id(0) * _BLOCK
    groups, shape = pl.cdiv(width, GROUP), (_BLOCK, GROUP)
    entry = first + indices(shape, 0)
    column = jax.lax.rem(entry, groups) * GROUP + indices(shape, 1)
    inside = both(below(entry, count, _BLOCK), below(column, width, GROUP))
    rest = load(x_ref.at[jax.lax.div(entry, groups), column], inside)
    # Three bfloat16 parts hold a float32 exactly, and tensor cores multiply those.
    signs, rotated = rotation_ref[...], jnp.zeros(shape)
    for _ in range(3):
        part = rest.astype(jnp.bfloat16)
        rotated += jnp.dot(part, signs, preferred_element_type=jnp.float32)
        rest -= part.astype(jnp.float32)

    peak = jnp.max(jnp.abs(rotated), axis=1)
    inverse = jnp.where(peak > 1e-30, 127 / peak, 0)
    shifted = jax.lax.bitcast_convert_type(rotated * inverse[:, None] + ROUNDER, jnp.int32)
    codes = shifted - ROUNDER.view(np.int32)
    entry = first + indices((_BLOCK,), 0)
    inside = below(entry, count, _BLOCK)
    store(scales_ref.at[entry], peak * (GROUP**-0.5 / 127), inside)
    store(sums_ref.at[entry], jnp.sum(codes, axis=1), inside)
    if words:
        fours = (codes & 0xFF).reshape(_BLOCK, GROUP // 4, 4)
        codes = jnp.sum(fours << 8 * indices(fours.shape, 2), axis=2)
    entry = first + indices(codes.shape, 0)
    view = codes_ref.at[entry, indices(codes.shape, 1)]
    store(view, codes.astype(codes_ref.dtype), below(entry, count, _BLOCK))
