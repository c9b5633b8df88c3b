"""`reference` with a factor on each packed row, and with products on the host's kernels.

A factor's gradient needs no gradient of the weights, so a backward pass costs one product for each
forward one. The host has no kernel for a transposed matrix, so those products stay in plain JAX.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from host_ffi import Host
from moejax.backends.cpu import CpuExperts, CpuOps
from moejax.backends.reference import ReferenceExperts, ReferenceOps, by_expert, times_transpose
from moejax.models.backend import Backend, Choices, ExpertPool, Weights
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.resplit.formats import Packed
from moejax.umia.base import REFINE


class Scaled(NamedTuple):
    """An expert's stack has its tiles as 32-bit words, which is how the host takes them."""

    packed: Packed
    factors: Float[Array, "N rows"]


def tuning_backend(host: Host) -> Backend:
    """Its cache has a single layer, and it takes records apart, as `distill_loss` gives them."""
    return Backend("reference", ops := _Ops(host=host), TuningExperts(ops, host))


def _on_one_layer(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, state: LayerState, batch: Batch, *inputs: Any) -> Any:
        return kernel(state._replace(layer=0), batch, *inputs)

    return method


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Ops(ReferenceOps):
    host: Host

    attend = _on_one_layer(ReferenceOps().attend)
    convolve = _on_one_layer(ReferenceOps.convolve)
    delta_rule = _on_one_layer(ReferenceOps.delta_rule)
    choose = _on_one_layer(ReferenceOps().choose)
    pool = _on_one_layer(ReferenceOps.pool)

    def linear(self, weights: Weights, index: Index, x: Array) -> Array:
        if isinstance(weights, Scaled):
            products = self.linear(weights.packed, index, x)
            return products * weights.factors.reshape(-1, *products.shape[1:])[index][None]
        if not isinstance(weights, Packed):
            return super().linear(weights, index, x)
        return _linear_map(CpuOps(self.host).linear, _dense_transposed, (weights, index), x)


@dataclasses.dataclass(frozen=True)
class TuningExperts(ReferenceExperts):
    host: Host

    def product(self, weights: Scaled, choices: Choices, wanted: Array, x: Array) -> Array:
        shared = x.shape[1] == 1  # All of a token's experts take the same input.

        def transposed(*arguments: Any) -> Array:
            return _transposed(*arguments).sum(axis=1, keepdims=True)

        backward, constants = (
            transposed if shared else _transposed,
            (weights.packed, choices, wanted),
        )
        return _linear_map(self._direct, backward, constants, x) * weights.factors[_places(choices)]

    def residual(self, pool: ExpertPool, choices: Choices, x: Array) -> Array:
        return self.product(pool.gate_up_residual, choices, choices.actions == REFINE, x)

    def sum_columns(
        self, pool: ExpertPool, choices: Choices, activations: Array, chosen: Array
    ) -> Array:
        constants = pool.neurons.packed, choices, choices.actions == REFINE
        activations *= pool.neurons.factors[_places(choices)]
        return _linear_map(_transposed, self._direct, constants, activations)

    def _direct(self, stack: Packed, choices: Choices, wanted: Array, x: Array) -> Array:
        matrices, x = jnp.where(wanted, _places(choices), -1), x[:, 0] if x.shape[1] == 1 else x
        multiply = CpuExperts(self.host).multiply
        products = multiply(stack.layout.tiling, stack.data, matrices, x, distinct=0)
        return jnp.where(wanted[..., None], products, 0)


def _dense_transposed(stack: Packed, index: Index, y: Float[Array, "T *H M"]) -> Array:
    if y.ndim == 2:
        return times_transpose(stack.layout, stack.data[index], y)
    indices = index * y.shape[1] + jnp.arange(y.shape[1])
    return jax.vmap(_dense_transposed, (None, 0, 1), 1)(stack, indices, y)


def _transposed(stack: Packed, choices: Choices, wanted: Bool[Array, "T K"], y: Array) -> Array:
    def multiply(index: Array, y: Array) -> Array:
        tiles = jax.lax.bitcast_convert_type(stack.data[index], jnp.uint8)
        return times_transpose(stack.layout, tiles.reshape(len(tiles), -1), y)

    return by_expert(multiply, choices, wanted, y)


def _places(choices: Choices) -> Array:
    return choices.location[choices.layer][choices.experts]


def _linear_map(
    forward: Callable[..., Array], backward: Callable[..., Array], constants: tuple, x: Array
) -> Array:
    """`forward(*constants, x)`, whose transpose is `backward`. No decoded weights are kept."""
    function = jax.custom_vjp(lambda constants, x: forward(*constants, x))
    function.defvjp(
        lambda constants, x: (forward(*constants, x), constants),
        lambda constants, y: (None, backward(*constants, y)),
    )
    return function(constants, x)
