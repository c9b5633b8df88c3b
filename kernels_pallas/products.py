"""Packed matrices times int8 inputs: what the kernels for it share, and their twin.

Groups are summed exactly, and then in float32.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas import decoder
from kernels_pallas.activations import Rounded, stood_for
from kernels_pallas.layout import Tiling


class Product(NamedTuple):
    """Each of C choices names a matrix, or is negative and gives zeros.

    The inputs have one row for each choice, or one for each run of C / R consecutive choices.
    """

    tiling: Tiling
    stack: decoder.Stack
    matrices: Int[Array | np.ndarray, " C"]  # If in NumPy: 0 to `distinct`, again and again.
    x: Rounded
    distinct: int  # At most so many different matrices are named.
    layer: Int[Array, " 1"] | None  # The names count from matrix `layer · distinct`.

    @property
    def sharing(self) -> int:
        return len(self.matrices) // len(self.x.codes)


def first_matrix(layer: Any, distinct: int) -> Any:
    return 0 if layer is None else layer[0] * distinct


def multiply_plainly(job: Product) -> Float[Array, "C M"]:
    """The twin. It unpacks each chosen matrix, and multiplies every input by it."""
    tiling, matrices = job.tiling, jnp.asarray(job.matrices)
    x = jnp.repeat(stood_for(job.x), job.sharing, axis=0)
    chosen = jnp.unique(matrices, size=min(job.distinct + 1, len(matrices)), fill_value=-1)

    def add(index: Array, products: Array) -> Array:
        matrix = job.stack[first_matrix(job.layer, job.distinct) + chosen[index]]
        rows = decoder.rows_of(tiling, matrix, jnp.arange(tiling.rows))
        product = jnp.matmul(x, decoder.decode(tiling, *rows).T, precision="highest")
        return jnp.where((matrices == chosen[index])[:, None], product, products)

    first = jnp.int32(chosen[0] < 0)
    zeros = jnp.zeros((len(matrices), tiling.rows))
    return jax.lax.fori_loop(first, first + jnp.sum(chosen >= 0), add, zeros)
