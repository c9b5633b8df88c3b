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
from moejax.models.architecture import Architecture
from moejax.models.backend import ExpertResult, ExpertTask, Index
from moejax.models.batch import PAGE, Batch, Cache
from moejax.models.layers import rotate_heads
from moejax.resplit.formats import Layout
from moejax.runtime.cpu import Mapped
from moejax.runtime.hybrid.experts import ExpertLayer, start_streaming
from moejax.runtime.hybrid.memory import Division, page_shape
from moejax.runtime.hybrid.weights import AXIS, DIVIDED, Words
from moejax.runtime.reference import ReferenceBackend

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
        own = index if weights.first is None else index - weights.first[0]
        matrices = jnp.full((len(x), 1), own, jnp.int32)
        layout = weights.layout.tiling
        return self.kernels.multiply(layout, weights.data, matrices, x, distinct=1)[:, 0]

    def attend(
        self, cache: Cache, layer: Index, batch: Batch, qkv: Array, rotary: Array, scale: float
    ) -> tuple[Array, Cache]:
        layers, kv_heads, page_count, _, _, width = cache.pages.shape
        tokens, _, head_dim = qkv.shape
        layer = jnp.int32(
            layer if self.mesh.size == 1 else layer - jax.lax.axis_index(AXIS) * layers
        )

        def narrowed(x: Array) -> Array:
            halves = jnp.clip(x, -_LARGEST_FLOAT16, _LARGEST_FLOAT16).astype(jnp.float16)
            return jnp.pad(halves, [(0, 0)] * 3 + [(0, width - head_dim)])

        queries, entries = rotate_heads(qkv, rotary, kv_heads)
        page, fits = cache.page_of(batch)
        # XLA would transpose the whole cache for a scatter along several axes.
        rows = cache.pages.reshape(-1, width)
        head = (layer * kv_heads + jnp.arange(kv_heads))[None, :, None]
        page, offset = page[:, None, None], batch.position[:, None, None] % PAGE
        row = ((head * page_count + page) * 2 + jnp.arange(2)[None, None]) * PAGE + offset
        row = jnp.where((page >= 0) & (page < page_count), row, len(rows))
        pages = rows.at[row].set(narrowed(entries), mode="drop").reshape(cache.pages.shape)

        table = jnp.clip(cache.page_table, 0, page_count - 1)
        sequence = jnp.where(fits, batch.sequence, -1)
        job = Attending(pages, layer, table, narrowed(queries * scale), sequence, batch.position)
        heads = self.kernels.attend(job)[..., :head_dim].reshape(tokens, -1, head_dim)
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
