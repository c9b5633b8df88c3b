"""The operations that every token takes, on the device. experts.py has the rest."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array

from host_ffi.exchange import Link
from kernels_pallas.attention import Attending
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import Mapped
from moejax.backends.hybrid.experts import ExpertLayer, start_streaming
from moejax.backends.hybrid.memory import Division, kernel_width, page_shape
from moejax.backends.hybrid.weights import AXIS, DIVIDED, Words
from moejax.backends.reference import ReferenceBackend
from moejax.models.architecture import Architecture
from moejax.models.attention import split_heads
from moejax.models.backend import ExpertResult, ExpertTask, Index
from moejax.models.batch import PAGE, Batch, Cache
from moejax.resplit.formats import Layout

_LARGEST_FLOAT16 = 65504


@dataclasses.dataclass(frozen=True)
class HybridBackend:
    """Implements `Backend` for the weights that `weights.place` makes, as one device sees them.

    A token id or position out of range gives NaN.
    """

    kernels: Kernels
    link: Link
    mesh: Mesh
    long_prompt: int = 0  # A step of more tokens streams its weights, unless this is 0.
    fetch_misses: bool = False
    name: ClassVar[str] = "hybrid"

    def map_experts(self, path: Path, layout: Layout) -> Mapped:
        return Mapped.open(path, layout)

    def new_pages(self, architecture: Architecture, count: int) -> Array:
        layers = Division(architecture.depth, self.mesh.size).layers * self.mesh.size
        shape = (layers, architecture.attention.kv_heads, count, *page_shape(architecture))
        return jnp.zeros(shape, jnp.float16, device=NamedSharding(self.mesh, DIVIDED))

    def embed(self, table: Any, ids: Array) -> Array:
        rows = self.kernels.rows(table.layout.tiling, table.data, ids)
        return jnp.where(((ids >= 0) & (ids < table.layout.rows))[:, None], rows, jnp.nan)

    def rms_norm(self, gains: Array, index: Index, x: Array, epsilon: float) -> tuple[Array, Array]:
        return ReferenceBackend().rms_norm(gains, index, x, epsilon)  # XLA fuses it.

    def linear(self, weights: Any, index: Index, x: Array) -> Array:
        if not isinstance(weights, Words):
            return self.kernels.multiply_floats(weights, jnp.int32(index), x)
        return self.linear_by_head(weights, index, x[:, None])[:, 0]

    def linear_by_head(self, weights: Any, layer: Index, x: Array) -> Array:
        own, heads = layer if weights.first is None else layer - weights.first[0], x.shape[1]
        matrices = jnp.broadcast_to(own * heads + jnp.arange(heads, dtype=jnp.int32), x.shape[:2])
        return self.kernels.multiply(
            weights.layout.tiling, weights.data, matrices, x, distinct=heads
        )

    def attend(
        self,
        cache: Cache,
        layer: Index,
        batch: Batch,
        qkv: Array,
        rotary: Array,
        scale: float,
        window: Index | None = None,
    ) -> tuple[Array, Cache]:
        layers, kv_heads, page_count, planes, _, width = cache.pages.shape
        turned = 2 * rotary.shape[2] if planes == 1 else 0  # A latent's rotary part lies apart.
        layer = jnp.int32(
            layer if self.mesh.size == 1 else layer - jax.lax.axis_index(AXIS) * layers
        )

        def narrowed(x: Array) -> list[Array]:
            halves = jnp.clip(x, -_LARGEST_FLOAT16, _LARGEST_FLOAT16).astype(jnp.float16)
            return [
                jnp.pad(part, [(0, 0)] * 3 + [(0, kernel_width(part.shape[3]) - part.shape[3])])
                for part in (halves[..., turned:], halves[..., :turned])
                if part.size
            ]

        queries, entries = split_heads(qkv, rotary, cache)
        entries = jnp.concatenate(narrowed(entries), axis=3)
        page, fits = cache.page_of(batch)
        # XLA would transpose the whole cache for a scatter along several axes.
        rows = cache.pages.reshape(-1, width)
        head = (layer * kv_heads + jnp.arange(kv_heads))[None, :, None]
        page, offset = page[:, None, None], batch.position[:, None, None] % PAGE
        row = ((head * page_count + page) * planes + jnp.arange(planes)[None, None]) * PAGE + offset
        row = jnp.where((page >= 0) & (page < page_count), row, len(rows))
        pages = rows.at[row].set(entries, mode="drop").reshape(cache.pages.shape)

        table = jnp.clip(cache.page_table, 0, page_count - 1)
        sequence = jnp.where(fits, batch.sequence, -1)
        earliest = None if window is None else jnp.maximum(batch.position + 1 - window, 0)
        queries, *apart = narrowed(queries * scale)
        job = Attending(pages, layer, table, queries, sequence, batch.position, earliest, *apart)
        heads = jax.lax.collapse(self.kernels.attend(job)[..., : qkv.shape[2] - turned], 1, 3)
        heads = jnp.where((fits | (batch.sequence < 0))[:, None, None], heads, jnp.nan)
        return heads, dataclasses.replace(cache, pages=pages)

    def begin_step(self, pool: Any, location: Array, cache: Cache, tokens: int) -> Cache:
        if not 0 < self.long_prompt < tokens:
            return cache
        return dataclasses.replace(cache, staging=start_streaming(self.link, pool, location))

    def run_experts(self, pool: Any, task: ExpertTask, cache: Cache) -> tuple[ExpertResult, Cache]:
        layer = ExpertLayer(self.kernels, self.link, pool, task.choices, self.fetch_misses)
        if cache.staging is not None:
            staging, x = layer.stream(cache.staging, task.x)
            cache, task = dataclasses.replace(cache, staging=staging), task._replace(x=x)
        result = layer.run(task)
        status = jnp.where(cache.status == 0, layer.status, cache.status)
        mixed = jnp.where(status == 0, result.mixed, jnp.nan)
        return result._replace(mixed=mixed), dataclasses.replace(cache, status=status)
