"""The signed Hadamard rotation, which makes each group of weights and inputs nearly Gaussian."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

GROUP = 128

# Input i of a group is negated where bit i is set. The C++ kernels have the same bits.
_SIGNS = 0x13198A2E_03707344_243F6A88_85A308D3

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)


@functools.cache
def _matrix() -> Float[np.ndarray, "128 128"]:
    index = np.arange(GROUP)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index[None])
    signs = np.array([(-1.0) ** (_SIGNS >> bit & 1) for bit in range(GROUP)])
    return (signs[:, None] * hadamard / np.sqrt(GROUP)).astype(np.float32)


def _times(x: ArrayT, matrix: np.ndarray) -> ArrayT:
    groups = x.reshape(-1, GROUP)
    if isinstance(groups, np.ndarray):
        return (groups @ matrix).reshape(x.shape)
    return jnp.matmul(groups, matrix, precision="highest").reshape(x.shape)


def rotate(x: ArrayT) -> ArrayT:
    """Pads the last axis with zeros to whole groups and rotates each. Dot products are kept."""
    if missing := -x.shape[-1] % GROUP:
        x = x.__array_namespace__().pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    return _times(x, _matrix())


def unrotate(x: ArrayT, width: int) -> ArrayT:
    """The inverse of `rotate`, for a last axis that had `width` entries."""
    return _times(x, _matrix().T)[..., :width]
