"""The signed Hadamard rotation, which makes each group of weights and inputs nearly Gaussian."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernels_pallas.layout import GROUP, rotation


def _times(x: Array, matrix: np.ndarray) -> Array:
    return jnp.matmul(x.reshape(-1, GROUP), matrix, precision="highest").reshape(x.shape)


def rotate(x: Float[Array, "... N"]) -> Float[Array, "... padded"]:
    """Pads the last axis with zeros to whole groups and rotates each. Dot products are kept."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % GROUP)]
    return _times(jnp.pad(x, padding), rotation())


def unrotate(x: Float[Array, "... padded"], width: int) -> Float[Array, "... N"]:
    """The inverse of `rotate`, for a last axis that had `width` entries."""
    return _times(x, rotation().T)[..., :width]
