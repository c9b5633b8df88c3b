"""Grouped-query attention, over all positions or over a sliding window."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs, values_of
from kernels_pallas.heads import HeadNorms
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.mixers.indexers import Indexer, narrowed
from moejax.models.mixers.paged import attend, with_sinks
from moejax.models.rotary import Rotary
from moejax.models.shapes import UNLIMITED, Pages, Scan, StackShape, StateShape, vectors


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
    sinks: bool = False  # Each head's softmax has a further logit, which has no value.
    normed_values: bool = False  # By an RMSNorm of each head, without gains.
    keys_as_values: bool = False  # Before their norm and their turn.
    indexer: Indexer | None = None
    variant: str = ""

    @property
    def _rows(self) -> tuple[int, ...]:
        keys = self.kv_heads * self.head_dim
        return self.heads * self.head_dim * (1 + self.gated), *[keys] * (2 - self.keys_as_values)

    @property
    def _pages(self) -> str:
        return "keys_and_values" + f"_within_{self.window}" * (self.window < UNLIMITED)

    def stacks(self, width: int) -> dict[str, StackShape]:
        (queries, keys), by_head = self._rows[:2], self.norms == "head"
        norms = (self.head_dim,) * 2 if by_head else (queries, keys)
        return {
            "qkv": StackShape("dense", self._rows, width),
            **vectors(self.bias, query_bias=queries, key_bias=keys),
            **vectors(self.bias and not self.keys_as_values, value_bias=keys),
            **vectors(self.norms, query_norm=norms[0], key_norm=norms[1]),
            **vectors(self.sinks, sinks=self.heads),
            "attention_out": StackShape("dense", (width,), self.heads * self.head_dim),
            **vectors(self.out_bias, attention_out_bias=width),
            **(self.indexer.stacks(width) if self.indexer else {}),
        }

    def states(self) -> dict[str, StateShape]:
        pages = Pages(self.kv_heads, 2, (self.head_dim,), self.window)
        return {self._pages: pages, **(self.indexer.states() if self.indexer else {})}

    def scans(self) -> list[Scan]:
        both = 2 * self.head_dim
        return narrowed(Scan(self.heads * both, self.kv_heads * both, self.window), self.indexer)

    def problem(self) -> str | None:
        if self.heads % self.kv_heads:
            return f"{self.heads} heads cannot share {self.kv_heads} key-value heads"
        if self.head_dim % 2 or self.head_dim > 512:
            return f"a head's width must be even and at most 512, not {self.head_dim}"
        return self.rotary.problem() or (self.indexer.problem() if self.indexer else None)

    def prepare(self, batch: Batch) -> Float[Array, "T 2 half"]:
        return self.rotary(batch.position)

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: Array
    ) -> tuple[Float[Array, "T D"], Cache]:
        (qkv, gates), norms, chosen = self._project(layer, x), None, None
        if self.norms == "head":
            gains = layer.stack("query_norm"), layer.stack("key_norm")
            norms = HeadNorms(gains, layer.stack_index("key_norm"), layer.architecture.norm_epsilon)
        if self.indexer:
            chosen, cache = self.indexer(layer, x, x, cache, batch)
        heads, logs, cache = attend(
            layer, cache, self._pages, batch, qkv, prepared, self.scale, norms=norms, chosen=chosen
        )
        if self.sinks:
            heads = with_sinks(layer.small_weight("sinks"), (heads, logs))
        if gates is not None:
            heads = values_of(heads) * jax.nn.sigmoid(gates)
        output = layer.linear("attention_out", heads.reshape(len(x), -1))
        return layer.biased("attention_out_bias", output), cache

    def _project(self, layer: Layer, x: Inputs) -> tuple[Array, Float[Array, "T H d"] | None]:
        """The heads of queries, keys and values, and the gates."""
        qkv, tokens, gates = layer.linear("qkv", x), len(x), None
        options = self.bias, self.gated, self.normed_values, self.keys_as_values
        if any(options) or self.norms == "projection":
            parts = jnp.split(qkv, [self._rows[0], sum(self._rows[:2])], axis=1)
            queries, keys, values = map(
                layer.biased, ("query_bias", "key_bias", "value_bias"), parts
            )
            values = keys if self.keys_as_values else values
            if self.normed_values:
                values = layer.bare_norm(values.reshape(-1, self.head_dim))[0].reshape(keys.shape)
            if self.gated:
                queries, gates = jnp.split(queries.reshape(tokens, self.heads, -1), 2, axis=2)
            if self.norms == "projection":
                queries, keys = layer.norm("query_norm", queries), layer.norm("key_norm", keys)
            qkv = jnp.concatenate([queries.reshape(tokens, -1), keys, values], axis=1)
        if self.clip is not None:
            qkv = jnp.clip(qkv, -self.clip, self.clip)
        return qkv.reshape(tokens, -1, self.head_dim), gates
