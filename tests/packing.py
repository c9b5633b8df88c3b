"""Packed weights for kernel tests."""

import functools

import jax
import numpy as np

from moejax.resplit.codebooks import codebooks
from moejax.resplit.formats import Layout, Packed, decode
from moejax.resplit.rotation import unrotate
from moejax.resplit.synthetic import random_matrices


def random_stack(count, rows, columns, name="2", part=0, seed=0):
    """Any bytes are valid codes, so these reach windows that the encoder seldom writes."""
    codebook = codebooks()[name]
    layout = Layout(rows, columns, codebook.formats[part])
    gain = (codebook.residual_step or 0.3) if part else 1
    return Packed(random_matrices(layout, count, seed, gain), layout)


@functools.partial(jax.jit, static_argnums=0)
def _unpack(layout, tiles):
    return unrotate(decode(layout, tiles), layout.columns)[: layout.rows]


def unpack(layout, tiles):
    return np.asarray(_unpack(layout, tiles))
