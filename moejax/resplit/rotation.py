"""The signed Hadamard rotation, which makes each group of weights and inputs nearly Gaussian."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

GROUP = 128

# Input i of a group is negated where bit i is set. The C++ kernels have the same bits.
_SIGNS = 0x13198A2E_03707344_243F6A88_85A308D3


@functools.cache
def _matrix() -> Float[np.ndarray, "128 128"]:
    index = np.arange(GROUP)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index[None])
    signs = np.array([(-1.0) ** (_SIGNS >> bit & 1) for bit in range(GROUP)])
    return (signs[:, None] * hadamard / np.sqrt(GROUP)).astype(np.float32)


def _times(x: Array, matrix: np.ndarray) -> Array:
    return jnp.matmul(x.reshape(-1, GROUP), matrix, precision="highest").reshape(x.shape)


def rotate(x: Float[Array, "... N"]) -> Float[Array, "... padded"]:
    """Pads the last axis with zeros to whole groups and rotates each. Dot products are kept."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % GROUP)]
    return _times(jnp.pad(x, padding), _matrix())


def unrotate(x: Float[Array, "... padded"], width: int) -> Float[Array, "... N"]:
    """The inverse of `rotate`, for a last axis that had `width` entries."""
    return _times(x, _matrix().T)[..., :width]
