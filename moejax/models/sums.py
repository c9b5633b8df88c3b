"""Sums that are spelled out, because XLA orders a reduction by the shape of the whole batch."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def sum_by_halves(x: Float[Array, "*R N"]) -> Float[Array, "*R 1"]:
    missing = (1 << (x.shape[-1] - 1).bit_length()) - x.shape[-1]
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
    while x.shape[-1] > 1:
        x = jnp.add(*jnp.split(x, 2, axis=-1))
    return x


def sum_in_turn(x: Array, axis: int) -> Array:
    """Over a short axis, which stays with a length of one."""
    first, *rest = jnp.split(x, x.shape[axis], axis)
    return sum(rest, first)


def plain_product(a: Array, b: Array) -> Array:
    """a · b, which rounds alike whether or not XLA fuses it with a sum: its terms are exact."""
    high_a, high_b = (jax.lax.reduce_precision(x, 8, 11) for x in (a, b))
    return high_a * high_b + (high_a * (b - high_b) + (a - high_a) * high_b)
