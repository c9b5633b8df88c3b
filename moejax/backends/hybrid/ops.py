"""The operations that every token takes, on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from host_ffi.exchange import Link
from kernels_pallas.activations import Inputs, Rounded, values_of
from kernels_pallas.attention import Attending
from kernels_pallas.heads import HeadNorms, Heads
from kernels_pallas.kernels import Kernels
from kernels_pallas.recurrences import Recurring
from moejax.backends import recurrence
from moejax.backends.hybrid.memory import Division, device_entry
from moejax.backends.hybrid.weights import Words
from moejax.backends.reference import ReferenceOps
from moejax.models.activation import Activation
from moejax.models.backend import Attended, Ops
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.models.router import Routed, Router
from moejax.models.shapes import Pages
from moejax.models.tables import Table, decode_rows, row_words


@dataclasses.dataclass(frozen=True)
class DeviceOps(Ops):
    """For the weights that `weights.arrange` makes, as one device sees them.

    A token id or position out of range gives NaN.
    """

    kernels: Kernels
    link: Link
    division: Division

    entry = staticmethod(device_entry)

    def own(self, state: LayerState) -> LayerState:
        return state._replace(layer=state.layer - self.division.own(state.shape.layers)[0])

    def rms_norm(self, gains: Array, index: Index, x: Array, epsilon: float) -> tuple[Array, Array]:
        """XLA fuses the norms of many rows well. That of one it may repeat in every thread."""
        if len(x) > 1:
            return ReferenceOps.rms_norm(gains, index, x, epsilon)
        rounded, norms = self.normed_inputs(gains, index, x, epsilon)
        return values_of(rounded), norms

    def embed(self, table: Words, ids: Array) -> Array:
        rows = self.kernels.rows(table.layout.tiling, table.data, ids)
        return jnp.where(((ids >= 0) & (ids < table.layout.rows))[:, None], rows, jnp.nan)

    def linear(self, weights: Any, index: Index, x: Inputs) -> Array:
        x = x if isinstance(x, Rounded) else _apart(x)
        if not isinstance(weights, Words):
            return self.kernels.multiply_floats(weights, jnp.int32(index), values_of(x))
        own = jnp.int32(index - self.division.own(weights.layers)[0])
        return self.kernels.multiply_dense(weights.layout.tiling, weights.data, own, x)

    def normed_inputs(
        self, gains: Array, index: Index, x: Array, epsilon: float
    ) -> tuple[Inputs, Array]:
        return self.kernels.normalise(gains, jnp.int32(index), _apart(x), epsilon)

    def activate(self, activation: Activation, gate_up: Array) -> Inputs:
        return self.kernels.activate(activation, gate_up)

    def route(
        self, router: Router, chosen: int, stack: Array, bias: Array | None, index: Index, x: Inputs
    ) -> Routed:
        if not self.kernels.can_route(router, chosen):
            return super().route(router, chosen, stack, bias, index, x)
        return Routed(*self.kernels.route(router, chosen, stack, bias, jnp.int32(index), x))

    def stream_weights(self, logits: Array, rounds: int, epsilon: float) -> Array:
        if self.kernels.mode == "twin":
            return super().stream_weights(logits, rounds, epsilon)
        return self.kernels.stream_weights(logits, rounds, epsilon)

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
        job = self._store(norms, state, batch, qkv, rotary, scale)
        seen = job if chosen is None else self.kernels.list_entries(job, _apart(chosen))
        heads, logs = self.kernels.attend(seen)
        return Attended(heads.reshape(len(qkv), -1, job.width), logs, job.pages)

    def choose(
        self,
        state: LayerState,
        batch: Batch,
        keys: Array,
        queries: Array,
        weights: Array,
        count: int,
    ) -> tuple[Array, Array]:
        heads = jnp.concatenate([queries, keys[:, None]], axis=1)
        job = self._store(None, state, batch, heads, jnp.zeros((len(keys), 2, 0)), 1.0)
        assert isinstance(state.shape, Pages)
        return self.kernels.choose(job, weights, state.shape.stride, count), job.pages

    def look_up(self, table: Table, rows: Array) -> tuple[Array, Array]:
        buffer, wanted = (
            jnp.zeros((rows.size, 1, row_words(table.columns)), jnp.uint32),
            rows.ravel(),
        )
        started = self.link.start_fetch(buffer, table.handle, 0, wanted, wanted)
        words, status = self.link.finish_fetch(*started)
        return decode_rows(words.reshape(*rows.shape, -1), table.columns), status

    def convolve(
        self, state: LayerState, batch: Batch, x: Array, taps: Array
    ) -> tuple[Array, Array]:
        return self._recur(recurrence.convolve, self.kernels.convolve, state, batch, (x, taps))

    def delta_rule(self, state: LayerState, batch: Batch, *arrays: Array) -> tuple[Array, Array]:
        return self._recur(recurrence.delta_rule, self.kernels.delta_rule, state, batch, arrays)

    def pool(
        self, state: LayerState, batch: Batch, values: Array, logits: Array, *options: Any
    ) -> tuple[Array, Array]:
        arrays = values, logits
        return self._recur(recurrence.pool, self.kernels.pool, state, batch, arrays, *options)

    def _recur(
        self, twin: Any, kernel: Any, state: LayerState, batch: Batch, arrays: Any, *options: Any
    ) -> tuple[Array, Array]:
        if self.kernels.mode == "twin":
            return twin(self.own(state), batch, *arrays, *options)
        job = Recurring(state.array, *self._where(state, batch))
        array, outputs = kernel(job, *map(_apart, arrays), *options)
        return outputs, array

    def _store(
        self,
        norms: HeadNorms | None,
        state: LayerState,
        batch: Batch,
        qkv: Array,
        rotary: Array,
        scale: float,
    ) -> Attending:
        assert isinstance(state.shape, Pages)
        options = scale, state.shape.window, state.shape.stride
        heads = Heads(qkv, rotary, norms, *self._where(state, batch), *options)
        return self.kernels.store_heads(heads, state.array)

    def _where(self, state: LayerState, batch: Batch) -> tuple[Array, Array, Array, Array]:
        return jnp.int32(self.own(state).layer)[None], state.table, batch.sequence, batch.position


def _apart(operand: Array) -> Array:
    """XLA would join a slice with the kernel, and leave the two out of the CUDA graph."""
    return jax.lax.optimization_barrier(operand)
