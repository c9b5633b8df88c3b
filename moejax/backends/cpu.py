"""The `cpu` backend: every sum runs in the SIMD kernels, in an order that no batch can change."""

import dataclasses
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from host_ffi import Host, Mapping
from kernels_pallas.layout import Tiling
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import Choices, ExpertPool, Index, InTurn, Weights
from moejax.models.batch import PAGE, Batch, Cache
from moejax.resplit.formats import Layout, Packed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mapped:
    """A stack of packed matrices in the host pool.

    Programs take only its handle, as an array, so one compiled program serves every process.
    The mapping is part of the pytree's structure, and so lives as long as they do.
    """

    handle: Int[Array, " 1"]
    layout: Layout = dataclasses.field(metadata={"static": True})
    mapping: Mapping = dataclasses.field(metadata={"static": True})

    @classmethod
    def open(cls, path: Path, layout: Layout) -> "Mapped":
        mapping = Mapping(path, layout.tiles, layout.tile_bytes)
        return cls(jax.device_put(mapping.handle), layout, mapping)


def host_devices() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:
        raise InputError("JAX needs its CPU platform too: add cpu to JAX_PLATFORMS") from None


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _ints(*values: Array | int) -> list[Array]:
    return [jnp.asarray(value, jnp.int32) for value in values]


def _operands(choices: Choices) -> list[Array]:
    *indices, actions = choices
    return [*_ints(*indices), jnp.asarray(actions, jnp.int8)]


@dataclasses.dataclass(frozen=True)
class CpuBackend(InTurn):
    """Implements `Backend` for split stores."""

    host: Host
    name: ClassVar[str] = "cpu"

    def map_experts(self, path: Path, layout: Layout) -> Mapped:
        return Mapped.open(path, layout)

    def new_pages(self, architecture: Architecture, count: int) -> Array:
        # The bits of float16: XLA's CPU backend would widen and copy a float16 array.
        attention = architecture.attention
        width = -(-attention.head_dim // 16) * 16
        shape = (architecture.depth, attention.kv_heads, count, attention.planes, PAGE, width)
        return jnp.zeros(shape, jnp.uint16)

    def embed(self, table: Weights, ids: Array) -> Array:
        assert isinstance(table, Packed)
        result = _floats(len(ids), table.layout.columns)
        return self.host.call(
            "embed", result, table.data, *_ints(ids), format=table.layout.describe()
        )

    def rms_norm(self, gains: Array, index: Index, x: Array, epsilon: float) -> tuple[Array, Array]:
        results = _floats(*x.shape), _floats(len(x))
        return self.host.call(
            "rms_norm", results, gains, *_ints(index), x, epsilon=np.float32(epsilon)
        )

    def linear(self, weights: Weights, index: Index, x: Array) -> Array:
        if not isinstance(weights, Packed):
            result = _floats(len(x), weights.shape[1])
            return self.host.call("float_linear", result, weights, *_ints(index), x)
        return self.linear_by_head(weights, index, x[:, None])[:, 0]

    def linear_by_head(self, weights: Weights, layer: Index, x: Array) -> Array:
        assert isinstance(weights, Packed)
        result = _floats(*x.shape[:2], weights.layout.rows)
        return self.host.call(
            "linear", result, weights.data, *_ints(layer), x, format=weights.layout.describe()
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
        (tokens, all_heads, head_dim), (_, kv_heads, _, planes, _, _) = qkv.shape, cache.pages.shape
        value_dim = head_dim - 2 * rotary.shape[2] if planes == 1 else head_dim
        pages, heads = self.host.call(
            "attend",
            (cache.pages, _floats(tokens, all_heads - planes * kv_heads, value_dim)),
            cache.pages,
            *_ints(cache.page_table, layer),
            qkv,
            rotary,
            *_ints(batch.sequence, batch.position, cache.capacity if window is None else window),
            aliases={0: 0},
            scale=np.float32(scale),
        )
        return heads, dataclasses.replace(cache, pages=pages)

    def multiply(
        self, tiling: Tiling, stack: Array, matrices: Array, x: Array, *, distinct: int
    ) -> Array:
        """As the GPU's `Kernels.multiply`, for a CPU that is one device of a mesh."""
        chosen = matrices if x.ndim == 2 else matrices.reshape(-1, 1)
        operands = stack, *_ints(chosen), x.reshape(-1, x.shape[-1])
        products = self.host.call(
            "multiply", _floats(*chosen.shape, tiling.rows), *operands, format=tiling.describe()
        )
        return products.reshape(*matrices.shape, -1)

    def start_experts(
        self, pool: ExpertPool, choices: Choices, x: Array, *, norms: bool
    ) -> tuple[Array, Array | None]:
        tokens, per_token = choices.experts.shape
        base = pool.gate_up
        gate_up, activation_norms = self.host.call(
            "base_gate_up",
            (_floats(tokens, per_token, base.layout.rows), _floats(tokens, per_token * norms)),
            base.handle,
            *_operands(choices),
            x,
            format=base.layout.describe(),
        )
        return gate_up, activation_norms if norms else None

    def finish_experts(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array, mixing: Array
    ) -> Array:
        stacks = {"low": pool.down, "residual": pool.refinement, "high": pool.down_high}
        formats: dict[str, Any] = {
            f"{name}_format": stack.layout.describe() if stack else np.zeros(0, np.int32)
            for name, stack in stacks.items()
        }
        _, mixed = self.host.call(
            "finish_experts",
            (gate_up, x),
            gate_up,
            *[(stack or pool.down).handle for stack in stacks.values()],
            *_operands(choices),
            mixing,
            x,
            aliases={0: 0},
            replaces=pool.gate_up_high is not None,
            **formats,
        )
        return mixed
