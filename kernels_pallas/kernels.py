"""One entry for each kernel, which runs compiled for a GPU, interpreted, or as its twin."""

import dataclasses
from typing import get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas import attention, decoder, products
from kernels_pallas.blocks import Blocks, Mode
from kernels_pallas.layout import GROUP, Tiling, rotation
from kernels_pallas.triton import Target


@dataclasses.dataclass(frozen=True)
class Kernels:
    """No kernel checks an index: one out of range reads other memory."""

    mode: Mode
    blocks: Blocks

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(f"kernels run as {', '.join(get_args(Mode))}, not as {self.mode!r}")

    @property
    def _target(self) -> Target:
        return Target(interpret=self.mode == "interpret")

    @jax.jit(static_argnums=(0, 1), static_argnames="distinct")
    def multiply(
        self,
        tiling: Tiling,
        stack: products.Stack,
        matrices: Int[Array, "T K"],
        x: Float[Array, "T N"] | Float[Array, "T K N"],
        *,
        distinct: int,
    ) -> Float[Array, "T K M"]:
        """Each choice's input times its matrix, or zeros if that is -1.

        At most `distinct` different matrices are named.
        """
        operands = tiling, stack, matrices.ravel(), x.reshape(-1, x.shape[-1])
        if self.mode == "twin":
            flat = products.multiply_plainly(*operands, distinct)
        elif len(matrices) == 1:
            flat = products.multiply_vectors(self._target, self.blocks.vector, *operands)
        else:
            flat = products.multiply_grouped(self._target, self.blocks.grouped, *operands, distinct)
        return flat.reshape(*matrices.shape, -1)

    @jax.jit(static_argnums=0)
    def multiply_floats(
        self, stack: Float[Array, "L M N"], index: Int[Array, ""], x: Float[Array, "T N"]
    ) -> Float[Array, "T M"]:
        if self.mode == "twin":
            return jnp.matmul(x, stack[index].T, precision="highest")
        return products.multiply_floats(self._target, stack, index, x)

    @jax.jit(static_argnums=0)
    def attend(self, job: attention.Attending) -> Float[Array, "T kv_heads sharing width"]:
        if self.mode == "twin":
            return attention.attend_plainly(job)
        return attention.attend(self._target, self.blocks.attention, job)

    def rows(
        self, tiling: Tiling, stack: products.Stack, rows: Int[Array, " T"]
    ) -> Float[Array, "T N"]:
        """Some rows of the first matrix, with the rotation undone. So few need no kernel."""
        groups = decoder.decode(tiling, *decoder.rows_of(tiling, stack[0], rows)).reshape(-1, GROUP)
        plain = jnp.matmul(groups, rotation().T, precision="highest")
        return plain.reshape(len(rows), -1)[:, : tiling.columns]
