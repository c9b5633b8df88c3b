"""The operations that every token takes, on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kernels_pallas.activations import Inputs, values_of
from kernels_pallas.heads import HeadNorms, Heads
from kernels_pallas.kernels import Kernels
from moejax.backends import recurrence
from moejax.backends.hybrid.memory import Division, device_entry
from moejax.backends.hybrid.weights import Words
from moejax.backends.reference import ReferenceOps
from moejax.models.activation import Activation
from moejax.models.backend import Attended, Ops
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.models.router import Routed, Router


@dataclasses.dataclass(frozen=True)
class DeviceOps(Ops):
    """For the weights that `weights.arrange` makes, as one device sees them.

    A token id or position out of range gives NaN.
    """

    kernels: Kernels
    division: Division

    entry = staticmethod(device_entry)
    rms_norm = staticmethod(ReferenceOps.rms_norm)  # XLA fuses it.

    def embed(self, table: Words, ids: Array) -> Array:
        rows = self.kernels.rows(table.layout.tiling, table.data, ids)
        return jnp.where(((ids >= 0) & (ids < table.layout.rows))[:, None], rows, jnp.nan)

    def linear(self, weights: Any, index: Index, x: Inputs) -> Array:
        if not isinstance(weights, Words):
            return self.kernels.multiply_floats(weights, jnp.int32(index), values_of(x))
        own = jnp.int32(index - self.division.own(weights.layers)[0])
        return self.kernels.multiply_dense(weights.layout.tiling, weights.data, own, x)

    def normed_inputs(
        self, gains: Array, index: Index, x: Array, epsilon: float
    ) -> tuple[Inputs, Array]:
        # XLA would join a slice with the kernel, and leave the two out of the CUDA graph.
        x = jax.lax.optimization_barrier(x)
        return self.kernels.normalise(gains, jnp.int32(index), x, epsilon)

    def activate(self, activation: Activation, gate_up: Array) -> Inputs:
        return self.kernels.activate(activation, gate_up)

    def route(
        self, router: Router, chosen: int, stack: Array, bias: Array | None, index: Index, x: Inputs
    ) -> Routed:
        if not self.kernels.can_route(router, chosen):
            return super().route(router, chosen, stack, bias, index, x)
        return Routed(*self.kernels.route(router, chosen, stack, bias, jnp.int32(index), x))

    def attend(self, *operands: Any) -> Attended:
        return self.attend_normed(None, *operands)

    def attend_normed(
        self,
        norms: HeadNorms | None,
        state: LayerState,
        batch: Batch,
        qkv: Array,
        rotary: Array,
        scale: float,
        chosen: Array | None = None,
    ) -> Attended:
        layer = jnp.int32(self._own(state).layer)[None]
        where = layer, state.table, batch.sequence, batch.position
        heads = Heads(qkv, rotary, norms, *where, scale, state.shape.window)
        job = self.kernels.store_heads(heads, state.array)
        mixed = self.kernels.attend(job).reshape(len(qkv), -1, job.width)
        return Attended(mixed, jnp.full(mixed.shape[:2], jnp.nan), job.pages)

    def convolve(self, state: LayerState, *operands: Any) -> tuple[Array, Array]:
        return recurrence.convolve(self._own(state), *operands)

    def delta_rule(self, state: LayerState, *operands: Any) -> tuple[Array, Array]:
        return recurrence.delta_rule(self._own(state), *operands)

    def _own(self, state: LayerState) -> LayerState:
        return state._replace(layer=state.layer - self.division.own(state.shape.layers)[0])
