"""Grouped-query attention, over all positions or over a sliding window."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs, values_of
from kernels_pallas.heads import HeadNorms
from moejax.models.batch import Batch
from moejax.models.cache import Cache, entries_needed
from moejax.models.layer import Layer
from moejax.models.rotary import Rotary
from moejax.models.shapes import PAGE, UNLIMITED, Pages, StackShape, StateShape, vectors


@dataclasses.dataclass(frozen=True)
class GroupedQuery:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary
    bias: bool = False  # Of queries, keys and values.
    out_bias: bool = False
    norms: Literal["head", "projection"] | None = None  # What RMSNorms of queries and keys span.
    clip: float | None = None  # After the norms of projections, and before those of heads.
    window: int = UNLIMITED  # The positions that a token sees, its own included.
    gated: bool = False  # Each head's query is followed by a gate for that head's output.

    @property
    def _rows(self) -> tuple[int, int, int]:
        keys = self.kv_heads * self.head_dim
        return self.heads * self.head_dim * (1 + self.gated), keys, keys

    def stacks(self, width: int) -> dict[str, StackShape]:
        (queries, keys, _), by_head = self._rows, self.norms == "head"
        norms = (self.head_dim,) * 2 if by_head else (queries, keys)
        return {
            "qkv": StackShape("dense", self._rows, width),
            **vectors(self.bias, query_bias=queries, key_bias=keys, value_bias=keys),
            **vectors(self.norms, query_norm=norms[0], key_norm=norms[1]),
            "attention_out": StackShape("dense", (width,), self.heads * self.head_dim),
            **vectors(self.out_bias, attention_out_bias=width),
        }

    def states(self) -> dict[str, StateShape]:
        name = "keys_and_values" + f"_within_{self.window}" * (self.window < UNLIMITED)
        return {name: Pages(self.kv_heads, 2, (self.head_dim,), self.window)}

    def problem(self) -> str | None:
        if self.heads % self.kv_heads:
            return f"{self.heads} heads cannot share {self.kv_heads} key-value heads"
        if self.head_dim % 2 or self.head_dim > 512:
            return f"a head's width must be even and at most 512, not {self.head_dim}"
        return self.rotary.problem()

    def prepare(self, batch: Batch) -> Float[Array, "T 2 half"]:
        return self.rotary(batch.position)

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: Array
    ) -> tuple[Float[Array, "T D"], Cache]:
        qkv, tokens = layer.linear("qkv", x), len(x)
        if self.bias or self.norms == "projection" or self.gated:
            parts = jnp.split(qkv, [self._rows[0], sum(self._rows[:2])], axis=1)
            queries, keys, values = map(
                layer.biased, ("query_bias", "key_bias", "value_bias"), parts
            )
            if self.gated:
                queries, gates = jnp.split(queries.reshape(tokens, self.heads, -1), 2, axis=2)
            if self.norms == "projection":
                queries, keys = layer.norm("query_norm", queries), layer.norm("key_norm", keys)
            qkv = jnp.concatenate([queries.reshape(tokens, -1), keys, values], axis=1)
        if self.clip is not None:
            qkv = jnp.clip(qkv, -self.clip, self.clip)
        qkv = qkv.reshape(tokens, -1, self.head_dim)
        heads, cache = self._attend(layer, cache, batch, qkv, prepared)
        if self.gated:
            heads = values_of(heads) * jax.nn.sigmoid(gates)
        output = layer.linear("attention_out", heads.reshape(tokens, -1))
        return layer.biased("attention_out_bias", output), cache

    def _attend(
        self, layer: Layer, cache: Cache, batch: Batch, qkv: Array, rotary: Array
    ) -> tuple[Inputs, Cache]:
        [name], tokens, norms = self.states(), len(qkv), None
        state = layer.state(cache, name)
        if self.norms == "head":
            gains = layer.weights["query_norm"], layer.weights["key_norm"]
            norms = HeadNorms(gains, layer.stack_index("key_norm"), layer.architecture.norm_epsilon)

        def attend(pages: Array, inputs: tuple[Batch, Array, Array]) -> tuple[Array, Inputs]:
            own = state._replace(array=pages)
            return layer.ops.attend_normed(norms, own, *inputs, self.scale)[::-1]

        if tokens <= PAGE or entries_needed(self.window, cache.capacity) * PAGE >= cache.capacity:
            pages, heads = attend(state.array, (batch, qkv, rotary))
            return heads, cache.with_array(name, pages)
        # More tokens at once would overwrite pages of the ring that the first of them still read.
        order = jnp.lexsort((batch.position, batch.sequence))
        rows = jnp.pad(order, (0, -tokens % PAGE), constant_values=tokens).reshape(-1, PAGE)
        pages, heads = jax.lax.scan(
            attend, state.array, (batch.take(rows), qkv[rows], rotary[rows])
        )
        heads = jax.lax.collapse(values_of(heads), 0, 2)
        return heads[jnp.argsort(order)], cache.with_array(name, pages)
