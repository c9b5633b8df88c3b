"""How a half of a layer reads, writes and mixes n streams."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moejax.models.sums import sum_in_turn


def stream_weights(
    logits: Float[Array, "T n*(n+2)"], rounds: int, epsilon: float
) -> Float[Array, "T n*(n+2)"]:
    """n weights to read by, n to write by, and a matrix whose rows and columns sum to about 1."""
    count = math.isqrt(logits.shape[1] + 1) - 1
    read, write, matrix = jnp.split(logits, [count, 2 * count], axis=1)
    matrix = matrix.reshape(-1, count, count)
    # A maximum's gradient is NaN if XLA computes its operand again, and rounds it otherwise.
    matrix = jnp.exp(matrix - jax.lax.stop_gradient(matrix.max(axis=2, keepdims=True)))

    def normalised(matrix: Array, axis: int) -> Array:
        return matrix / (sum_in_turn(matrix, axis) + epsilon)

    matrix = normalised(matrix / sum_in_turn(matrix, 2) + epsilon, 1)
    matrix = jax.lax.fori_loop(1, rounds, lambda _, m: normalised(normalised(m, 2), 1), matrix)
    parts = jax.nn.sigmoid(read) + epsilon, 2 * jax.nn.sigmoid(write), jax.lax.collapse(matrix, 1)
    return jnp.concatenate(parts, axis=1)
