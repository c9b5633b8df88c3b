"""The operations that every token takes, on the device."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from kernels_pallas.attention import Attending
from kernels_pallas.kernels import Kernels
from moejax.backends import recurrence
from moejax.backends.hybrid.memory import Division, device_entry, kernel_width
from moejax.backends.hybrid.weights import Words
from moejax.backends.reference import ReferenceOps, split_heads
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.models.shapes import PAGE, UNLIMITED

_LARGEST_FLOAT16 = 65504


@dataclasses.dataclass(frozen=True)
class DeviceOps:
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

    def linear(self, weights: Any, index: Index, x: Array) -> Array:
        if not isinstance(weights, Words):
            return self.kernels.multiply_floats(weights, jnp.int32(index), x)
        rows = x.reshape(len(x), -1, x.shape[-1])
        heads, own = rows.shape[1], index - self.division.own(weights.layers)[0]
        matrices = jnp.broadcast_to(
            own * heads + jnp.arange(heads, dtype=jnp.int32), rows.shape[:2]
        )
        tiling = weights.layout.tiling
        products = self.kernels.multiply(tiling, weights.data, matrices, rows, distinct=heads)
        return products.reshape(*x.shape[:-1], -1)

    def attend(
        self, state: LayerState, batch: Batch, qkv: Array, rotary: Array, scale: float
    ) -> tuple[Array, Array]:
        _, kv_heads, page_count, planes, _, width = state.array.shape
        turned = 2 * rotary.shape[2] if planes == 1 else 0  # A latent's rotary part lies apart.
        layer, window = jnp.int32(self._own(state).layer), state.shape.window

        def narrowed(x: Array) -> list[Array]:
            halves = jnp.clip(x, -_LARGEST_FLOAT16, _LARGEST_FLOAT16).astype(jnp.float16)
            return [
                jnp.pad(part, [(0, 0)] * 3 + [(0, kernel_width(part.shape[3]) - part.shape[3])])
                for part in (halves[..., turned:], halves[..., :turned])
                if part.size
            ]

        queries, entries = split_heads(qkv, rotary, kv_heads, planes)
        entries = jnp.concatenate(narrowed(entries), axis=3)
        page, fits = state.entry_of(batch)
        # XLA would transpose the whole cache for a scatter along several axes.
        rows = state.array.reshape(-1, width)
        head = (layer * kv_heads + jnp.arange(kv_heads))[None, :, None]
        page, offset = page[:, None, None], batch.position[:, None, None] % PAGE
        row = ((head * page_count + page) * planes + jnp.arange(planes)[None, None]) * PAGE + offset
        row = jnp.where((page >= 0) & (page < page_count), row, len(rows))
        pages = rows.at[row].set(entries, mode="drop").reshape(state.array.shape)

        table = jnp.clip(state.table, 0, page_count - 1)
        sequence = jnp.where(fits, batch.sequence, -1)
        earliest = jnp.maximum(batch.position + 1 - window, 0) if window < UNLIMITED else None
        queries, *apart = narrowed(queries * scale)
        job = Attending(pages, layer, table, queries, sequence, batch.position, earliest, *apart)
        heads = jax.lax.collapse(self.kernels.attend(job)[..., : qkv.shape[2] - turned], 1, 3)
        return jnp.where((fits | (batch.sequence < 0))[:, None, None], heads, jnp.nan), pages

    def convolve(self, state: LayerState, *operands: Any) -> tuple[Array, Array]:
        return recurrence.convolve(self._own(state), *operands)

    def delta_rule(self, state: LayerState, *operands: Any) -> tuple[Array, Array]:
        return recurrence.delta_rule(self._own(state), *operands)

    def _own(self, state: LayerState) -> LayerState:
        return state._replace(layer=state.layer - self.division.own(state.shape.layers)[0])
