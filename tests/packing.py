"""Packed weights for kernel tests."""

import functools

import jax
import ml_dtypes
import numpy as np

from moejax.resplit.codebooks import codebooks
from moejax.resplit.formats import Layout, Packed, assemble, decode
from moejax.resplit.rotation import unrotate


def random_stack(count, rows, columns, name="2", part=0, seed=0):
    """Any bytes are valid codes, so these reach windows that the encoder seldom writes."""
    generator, codebook = np.random.default_rng(seed), codebooks()[name]
    layout = Layout(rows, columns, codebook.formats[part])
    shape = (count * layout.tiles, layout.groups)
    codes = [
        generator.integers(256, size=(*shape, plane.group_bytes), dtype=np.uint8)
        for plane in layout.format.planes
    ]
    unit = (codebook.residual_step if part else 1) / codebook.reach * 3 / np.sqrt(columns)
    scales = (generator.uniform(0.5, 1.5, (*shape, 16)) * unit).astype(ml_dtypes.bfloat16)
    return Packed(assemble(layout, codes, scales).reshape(count, layout.tiles, -1), layout)


@functools.partial(jax.jit, static_argnums=0)
def _unpack(layout, tiles):
    return unrotate(decode(layout, tiles), layout.columns)[: layout.rows]


def unpack(layout, tiles):
    return np.asarray(_unpack(layout, tiles))
