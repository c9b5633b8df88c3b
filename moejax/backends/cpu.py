"""The `cpu` backend: every sum runs in the SIMD kernels, in an order that no batch can change."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from host_ffi import Host, Mapping
from host_ffi.exchange import PoolStack
from kernels_pallas.layout import Tiling
from kernels_pallas.threads import floats, words
from moejax.errors import InputError
from moejax.models.activation import Activation
from moejax.models.backend import (
    Attended,
    Backend,
    Choices,
    ExpertPool,
    Ops,
    SingleProcessorExperts,
    Weights,
)
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.models.head import SHORTLIST, STRIDE, Marks, SplitHead
from moejax.models.shapes import Fixed, StateShape
from moejax.models.tables import Table
from moejax.resplit.formats import Layout, Packed
from moejax.resplit.records import RecordLayout


def cpu_backend(host: Host, cache_bits: int = 16) -> Backend:
    return Backend("cpu", CpuOps(host, cache_bits), CpuExperts(host))


def choose_host(threads: int | None) -> Host:
    try:
        return Host.choose(threads=threads)
    except ValueError as error:
        raise InputError(str(error)) from None


def host_devices() -> list[jax.Device]:
    try:
        return jax.local_devices(backend="cpu")
    except RuntimeError:
        raise InputError("JAX needs its CPU platform too: add cpu to JAX_PLATFORMS") from None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mapped:
    """A stack of packed matrices in the host pool.

    Programs take only its handle, as an array, so one compiled program serves every process.
    The mapping is part of the pytree's structure, and so lives as long as they do.
    """

    handle: Int[Array, " 1"]
    layout: Any = dataclasses.field(metadata={"static": True})
    mapping: Mapping = dataclasses.field(metadata={"static": True})

    @classmethod
    def open(cls, path: Path, layout: Layout | RecordLayout) -> "Mapped":
        mapping = Mapping(path, layout.tiles, layout.tile_bytes)
        return cls(jax.device_put(mapping.handle), layout, mapping)


def host_stacks(pool: ExpertPool) -> tuple[list[PoolStack | None], bool]:
    """As a `Job` has them, and whether the refinement is in records."""
    stacks = [
        each and (each.handle, each.layout.describe())
        for each in (
            pool.gate_up,
            pool.down,
            pool.gate_up_residual or pool.gate_up_high,
            pool.down_high,
        )
    ]
    if records := pool.neurons:
        parts = records.layout.residual, records.layout.columns
        return [*stacks[:2], *((records.handle, part.describe()) for part in parts)], True
    return stacks, False


def host_entry(state: StateShape, cache_bits: int = 16) -> jax.ShapeDtypeStruct:
    """Pages are words, because XLA's CPU backend would widen and copy a float16 array."""
    if isinstance(state, Fixed):
        return floats(state.shape[0], -(-state.shape[1] // 32) * 32)
    words = -(-sum(state.widths) // 16) * 16
    if cache_bits == 8 and not state.ranked:  # Each 32 values are 16 words, and have one scale.
        words = -(-sum(state.widths) // 32) * 17
    return jax.ShapeDtypeStruct((state.planes, state.rows, words), jnp.uint16)


def _ints(*values: Array | int) -> list[Array]:
    return [jnp.asarray(value, jnp.int32) for value in values]


def _operands(choices: Choices) -> list[Array]:
    *indices, actions = choices[:4]
    return [*_ints(*indices), jnp.asarray(actions, jnp.int8)]


@dataclasses.dataclass(frozen=True)
class CpuOps(Ops):
    host: Host
    cache_bits: int = 16

    is_exact = True

    def entry(self, state: StateShape) -> jax.ShapeDtypeStruct:
        return host_entry(state, self.cache_bits)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """They take no memory until they are written."""
        return self.host.call("zeros", jax.ShapeDtypeStruct(shape, dtype))

    def copy_entries(self, array: Array, sources: Array, targets: Array, count: Index) -> Array:
        moves = _ints(sources, targets, count)
        return self.host.call("copy_entries", array, array, *moves, aliases={0: 0})

    def embed(self, table: Packed, ids: Array) -> Array:
        result, format = floats(len(ids), table.layout.columns), table.layout.describe()
        return self.host.call("embed", result, table.data, *_ints(ids), format=format)

    def rms_norm(self, gains: Array, index: Index, x: Array, epsilon: float) -> tuple[Array, Array]:
        results, operands = (floats(*x.shape), floats(len(x))), (gains, *_ints(index), x)
        return self.host.call("rms_norm", results, *operands, epsilon=np.float32(epsilon))

    def linear(self, weights: Weights, index: Index, x: Array) -> Array:
        if not isinstance(weights, Packed):
            result = floats(len(x), weights.shape[1])
            return self.host.call("float_linear", result, weights, *_ints(index), x)
        heads, layout = x.reshape(len(x), -1, x.shape[-1]), weights.layout
        result, operands = floats(*heads.shape[:2], layout.rows), (weights.data, *_ints(index))
        products = self.host.call("linear", result, *operands, heads, format=layout.describe())
        return products.reshape(*x.shape[:-1], -1)

    def turn_last_neighbours(self, heads: Array, rotary: Array) -> Array:
        return self.host.call("turn_last_neighbours", heads, heads, rotary, aliases={0: 0})

    def look_up(self, table: Table, rows: Array) -> tuple[Array, None]:
        result = floats(*rows.shape, table.columns)
        return self.host.call("look_up", result, table.handle, *_ints(rows)), None

    def stream_weights(self, logits: Array, rounds: int, epsilon: float) -> Array:
        constants: Any = {"rounds": np.int32(rounds), "epsilon": np.float32(epsilon)}
        return self.host.call("stream_weights", floats(*logits.shape), logits, **constants)

    def choose_neurons(
        self, activation: Activation, factors: Array, layer: Index, experts: Array, *inputs: Array
    ) -> tuple[Array, Array]:
        marks = jax.ShapeDtypeStruct((*experts.shape, factors.shape[3]), bool)
        results, where = (marks, words(*experts.shape)), _ints(layer, experts)
        return self.host.call(
            "choose_neurons", results, factors, *where, *inputs, activation=activation.describe()
        )

    def likely_logits(
        self, head: SplitHead, offsets: Array, x: Array, marks: Marks | None = None
    ) -> Array:
        return self.host.call(
            "split_linear",
            floats(len(x), head.whole.layout.rows),
            *(head.base.data, head.rows, offsets[:, 0], x),
            jnp.zeros((len(x), head.whole.layout.rows), jnp.uint8) if marks is None else marks,
            base_format=head.base.layout.describe(),
            format=head.whole.layout.describe(),
            stride=np.int32(STRIDE),
            rank=np.int32(SHORTLIST // STRIDE),
        )

    def attend(
        self,
        state: LayerState,
        batch: Batch,
        qkv: Array,
        rotary: Array,
        scale: float,
        chosen: Array | None = None,
    ) -> Attended:
        (tokens, all_heads, head_dim), (_, kv_heads, _, planes, _, _) = qkv.shape, state.array.shape
        value_dim = head_dim - 2 * rotary.shape[2] if planes == 1 else head_dim
        heads = all_heads - planes * kv_heads
        results = floats(tokens, heads, value_dim), floats(tokens, heads)
        inputs = qkv, rotary, *_ints(jnp.zeros((tokens, 0)) if chosen is None else chosen)
        constants: Any = {"scale": np.float32(scale), "window": np.int32(state.shape.window)}
        constants |= {"sparse": chosen is not None, "bytes": self.cache_bits == 8}
        return Attended(*self._update("attend", state, batch, results, *inputs, **constants))

    def choose(
        self,
        state: LayerState,
        batch: Batch,
        keys: Array,
        queries: Array,
        weights: Array,
        count: int,
    ) -> tuple[Array, Array]:
        results = [words(len(keys), count)]
        return self._update("choose", state, batch, results, keys, queries, weights)

    def pool(
        self,
        state: LayerState,
        batch: Batch,
        values: Array,
        logits: Array,
        block: int,
        overlap: bool,
    ) -> tuple[Array, Array]:
        results = [floats(len(values), values.shape[1] // (1 + overlap))]
        return self._update(
            "pool", state, batch, results, values, logits, block=np.int32(block), overlap=overlap
        )

    def convolve(
        self, state: LayerState, batch: Batch, x: Array, taps: Array
    ) -> tuple[Array, Array]:
        return self._update("convolve", state, batch, [floats(*x.shape)], x, taps)

    def delta_rule(
        self, state: LayerState, batch: Batch, qkv: Array, decay: Array, rate: Array
    ) -> tuple[Array, Array]:
        assert isinstance(state.shape, Fixed)
        results = [floats(*rate.shape, state.shape.shape[1])]
        return self._update("delta_rule", state, batch, results, qkv, decay, rate)

    def _update(
        self,
        handler: str,
        state: LayerState,
        batch: Batch,
        results: Any,
        *inputs: Array,
        **rest: Any,
    ) -> Any:
        """Returns the results, and then the state's new array."""
        where = _ints(state.table, state.layer, batch.sequence, batch.position)
        array, *outputs = self.host.call(
            handler, (state.array, *results), state.array, *where, *inputs, aliases={0: 0}, **rest
        )
        return *outputs, array


@dataclasses.dataclass(frozen=True)
class CpuExperts(SingleProcessorExperts):
    host: Host

    open = staticmethod(Mapped.open)

    def multiply(
        self, tiling: Tiling, stack: Array, matrices: Array, x: Array, *, distinct: int
    ) -> Array:
        """As the GPU's `Kernels.multiply`, for a stack that XLA holds."""
        chosen = matrices if x.ndim == 2 else matrices.reshape(-1, 1)
        operands = stack, *_ints(chosen), x.reshape(-1, x.shape[-1])
        products = self.host.call(
            "multiply", floats(*chosen.shape, tiling.rows), *operands, format=tiling.describe()
        )
        return products.reshape(*matrices.shape, -1)

    def start(
        self, pool: ExpertPool, choices: Choices, x: Array, *, norms: bool
    ) -> tuple[Array, Array | None]:
        (tokens, per_token), layout = choices.experts.shape, pool.gate_up.layout
        gate_up, activation_norms = self.host.call(
            "base_gate_up",
            (floats(tokens, per_token, layout.rows), floats(tokens, per_token * norms)),
            *(pool.gate_up.handle, *_operands(choices), x),
            format=layout.describe(),
            activation=pool.activation.describe(),
        )
        return gate_up, activation_norms if norms else None

    def finish(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array, mixing: Array
    ) -> Array:
        (_, *stacks), by_neuron = host_stacks(pool)
        absent = pool.down.handle, np.zeros(0, np.int32)
        handles, formats = zip(*(stack or absent for stack in stacks), strict=True)
        neurons = jnp.zeros((0, 0, 0), bool) if choices.neurons is None else choices.neurons
        return self.host.call(
            "finish_experts",
            (gate_up, x),
            *(gate_up, *handles, *_operands(choices), neurons, mixing, x),
            aliases={0: 0},
            by_neuron=by_neuron,
            activation=pool.activation.describe(),
            **dict(zip(("low_format", "residual_format", "high_format"), formats, strict=True)),
        )[1]
