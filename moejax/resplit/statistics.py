"""What rounding needs to know about a matrix's inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from host_ffi import FEEDBACK_BLOCK, Host
from kernels_pallas.threads import floats
from moejax.resplit.rotation import GROUP, rotate

_WIDEST_SPAN = 4096


class Inputs(NamedTuple):
    """Both are for the rotated, padded inputs."""

    moments: Float[Array, "N N"]  # H = E[x xᵀ], up to a factor.
    feedback: Float[Array, "blocks N 16"]


def column_spans(columns: int) -> list[slice]:
    """A wide dense matrix is rounded in these parts, so that its moments stay small."""
    parts = -(-columns // _WIDEST_SPAN)
    step = -(-columns // (parts * GROUP)) * GROUP
    return [slice(start, min(start + step, columns)) for start in range(0, columns, step)]


def coarse_product(
    host: Host, a: Float[Array, "M K"], b: Float[Array, "N K"]
) -> Float[Array, "M N"]:
    """a bᵀ from integer products, with a noise of 2%. It is several times as fast as float32."""
    return host.call("coarse_product", floats(len(a), len(b)), a, b)


def outer_sums(
    host: Host, shares: Float[Array, " T"], *pairs: tuple[Float[Array, "T M"], Float[Array, "T N"]]
) -> list[Float[Array, "M N"]]:
    """Σ share · a bᵀ over tokens. These are the exact moments of rounded inputs, so their noise
    cannot make them indefinite.
    """
    roots = jnp.sqrt(shares)[:, None]
    return [coarse_product(host, (a * roots).T, (b * roots).T) for a, b in pairs]


def ridge(moments: Float[Array, "N N"], share: Array | float) -> Float[Array, "N N"]:
    """What to add to moments, as if that share of the inputs were white noise.

    Text other than the sample has inputs in directions that the sample lacks, and rounding must
    not hide its errors there. The median ignores the few channels with massive activations.
    """
    diagonal = jnp.diag(moments)
    typical = jnp.maximum(jnp.median(diagonal), 1e-4 * diagonal.max())
    return jnp.where(typical > 0, share * typical, 1.0) * jnp.eye(len(moments))


@jax.jit
def describe_inputs(moments: Float[Array, "N N"]) -> Inputs:
    """Factors H = (I + A) D (I + A)ᵀ, with D block diagonal and A above it (block LDLQ).

    Rounding column j toward w_j + Σ_i (w_i − q_i) A_ij then leaves only D to weigh its error.
    """
    floor = jnp.diag(moments).min()
    padding = (0, -len(moments) % GROUP)
    diagonal = jnp.pad(jnp.zeros(len(moments)), padding, constant_values=floor)
    rotated = rotate(rotate(jnp.pad(moments, padding) + jnp.diag(diagonal)).T)
    upper = jnp.linalg.cholesky(rotated[::-1, ::-1])[::-1, ::-1]
    size, blocks = len(rotated), jnp.arange(len(rotated) // FEEDBACK_BLOCK)
    columns = upper.reshape(size, -1, FEEDBACK_BLOCK)
    on_diagonal = columns.reshape(-1, FEEDBACK_BLOCK, *columns.shape[1:])[blocks, :, blocks]
    unit = jnp.einsum("ibj,bjk->bik", columns, _invert_upper(on_diagonal), precision="highest")
    return Inputs(rotated, unit)


def _invert_upper(blocks: Float[Array, "B n n"]) -> Float[Array, "B n n"]:
    """By back substitution, and not by LAPACK.

    On a batch, jaxlib's LAPACK calls block one of XLA's threads until others have done the work. So
    as many calls at once as there are cores would wait for each other for ever.
    """
    size = blocks.shape[1]

    def solve_row(step: Array, inverse: Array) -> Array:
        row = size - 1 - step
        known = jnp.sum(blocks[:, row, :, None] * inverse, axis=1)
        solved = (jnp.eye(size)[row][None] - known) / blocks[:, row, row, None]
        return inverse.at[:, row].set(solved)

    return jax.lax.fori_loop(0, size, solve_row, jnp.zeros_like(blocks))
