"""All that is particular to Pallas's Triton backend, and two PTX instructions with their twins."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Int32, UInt32


def load(view: Any, mask: Array | None, other: float = 0) -> Array:
    """Reads `ref.at[...]` only where the mask is set."""
    return triton.load(view, mask=mask, other=None if mask is None else other)


def store(view: Any, values: Array, mask: Array | None) -> None:
    triton.store(view, values, mask=mask)


def indices(shape: tuple[int, ...], axis: int) -> Int32[Array, "..."]:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def times_transposed(left: Array, right: Array, dtype: Any) -> Array:
    precision = "highest" if left.dtype == jnp.float32 else None
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), precision, dtype)


def below(index: Array, limit: int, block: int) -> Array | None:
    """The mask of a last, partial block; none if whole blocks fill the limit."""
    return index < limit if limit % block else None


def both(first: Array | None, second: Array | None) -> Array | None:
    return first if second is None else second if first is None else first & second


@dataclasses.dataclass(frozen=True)
class Target:
    """A GPU, or with `interpret` any device, on which the instructions are emulated."""

    interpret: bool

    def launch(
        self,
        kernel: Callable[..., None],
        name: str,
        results: Any,
        grid: tuple[int, ...],
        warps: int,
        stages: int = 1,
    ) -> Callable[..., Any]:
        """Every program of the grid sees the whole of each operand."""
        return pl.pallas_call(
            kernel,
            results,
            grid=grid,
            name=name,
            interpret=self.interpret,
            compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        )

    def pick_bytes(self, low: Array, high: int, selectors: Array) -> UInt32[Array, "..."]:
        """`prmt`: byte i is the one of eight that nibble i selects, or its sign if bit 3 is set."""
        if self.interpret:
            return _emulated(functools.partial(_prmt, high), jnp.uint32, low, selectors)
        picked = _ptx(f"prmt.b32 $0, $1, {high}, $2;", low, selectors)
        return jax.lax.bitcast_convert_type(picked, jnp.uint32)

    def add_dot(self, total: Array, unsigned: Array, signed: Array) -> Int32[Array, "..."]:
        """`dp4a`: adds the four products of one word's unsigned bytes and another's signed ones."""
        if self.interpret:
            return _emulated(_dp4a, jnp.int32, unsigned, signed, total)
        return _ptx("dp4a.u32.s32 $0, $1, $2, $3;", unsigned, signed, total)


def _emulated(instruction: Callable[..., np.ndarray], dtype: Any, *operands: Array) -> Array:
    """In NumPy, because XLA takes many seconds to compile hundreds of them written in JAX."""

    def run(*arrays: Array) -> np.ndarray:
        return instruction(*(np.array(each, order="C")[..., None] for each in arrays))[..., 0]

    return jax.pure_callback(run, jax.ShapeDtypeStruct(operands[0].shape, dtype), *operands)


def _prmt(high: int, low: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    entries = np.concatenate([low, np.full_like(low, high)], axis=-1).view(np.int8)
    nibbles = selectors >> np.arange(0, 16, 4, dtype=np.uint32)
    picked = np.take_along_axis(entries, nibbles & 7, axis=-1)
    return np.where(nibbles & 8, picked >> 7, picked).view(np.uint32)


def _dp4a(unsigned: np.ndarray, signed: np.ndarray, total: np.ndarray) -> np.ndarray:
    products = unsigned.view(np.uint8).astype(np.int32) * signed.view(np.int8)
    return total + products.sum(axis=-1, keepdims=True, dtype=np.int32)


def _ptx(instruction: str, *operands: Array) -> Int32[Array, "..."]:
    [result] = triton.elementwise_inline_asm(
        instruction,
        args=operands,
        constraints="=r" + ",r" * len(operands),
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(operands[0].shape, jnp.int32)],
    )
    return result
