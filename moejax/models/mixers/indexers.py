"""Indexers, which choose the few earlier positions that a token attends to.

Each keeps a short key for every position, or for every block of them. A key's score is the sum over
the indexer's heads of ReLU(query · key), each head with a weight that depends on the token.
"""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import Inputs
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.rotary import Rotary, pairs_apart, turn
from moejax.models.shapes import PAGE, Fixed, Pages, Scan, StackShape, StateShape, vectors
from moejax.models.sums import sum_by_halves

Chosen = Int[Array, "T n"]  # Negative where there is none.
_WIDEST = 512


def pool(
    layer: Layer,
    cache: Cache,
    name: str,
    batch: Batch,
    values: Array,
    logits: Array,
    block: int,
    overlap: bool = False,
) -> tuple[Float[Array, "T d"], Cache]:
    """`Ops.pool` on one of a layer's states."""
    pooled, sums = layer.ops.pool(layer.state(cache, name), batch, values, logits, block, overlap)
    return pooled, layer.with_state(cache, name, sums)


class Indexer(Protocol):
    """A frozen dataclass, and a part of a mixer."""

    @property
    def most(self) -> int:
        """Positions that it may choose for a token."""

    def stacks(self, width: int) -> dict[str, StackShape]: ...

    def states(self) -> dict[str, StateShape]: ...

    def scans(self) -> list[Scan]: ...

    def problem(self) -> str | None: ...

    def __call__(
        self, layer: Layer, x: Inputs, latent: Inputs, cache: Cache, batch: Batch
    ) -> tuple[Chosen, Cache]:
        """`latent` is what the mixer makes its queries from."""


def narrowed(scan: Scan, indexer: Indexer | None) -> list[Scan]:
    """The scans of attention that sees only what its indexer chooses, if it has one."""
    if indexer is None:
        return [scan]
    return [*indexer.scans(), scan._replace(most=min(scan.most, indexer.most), keeps="places")]


@dataclasses.dataclass(frozen=True)
class Selection:
    """Chooses the best `count` of the whole blocks of `block` positions."""

    heads: int
    head_dim: int
    count: int
    block: int = 1

    @property
    def most(self) -> int:
        return (self.count + 1) * self.block - 1

    def states(self, pooled_blocks: int = 1) -> dict[str, StateShape]:
        sums = {"index_sums": Fixed(1, (3, pooled_blocks * self.head_dim))}
        keys = Pages(1, 1, (self.head_dim,), stride=self.block, ranked=True)
        return {"index_keys": keys, **(sums if self.block > 1 else {})}

    def scans(self) -> list[Scan]:
        return [Scan(self.heads * self.head_dim, self.head_dim, stride=self.block, keeps="scores")]

    def problem(self, rotary: Rotary) -> str | None:
        if PAGE % self.block:
            return f"an indexer's block of {self.block} positions must divide {PAGE}"
        if not rotary.width <= self.head_dim <= _WIDEST:
            return (
                f"an indexer's heads must be {rotary.width} to {_WIDEST} wide, not {self.head_dim}"
            )
        return None

    def blocks(
        self, layer: Layer, cache: Cache, batch: Batch, *operands: Array
    ) -> tuple[Chosen, Cache]:
        state = layer.state(cache, "index_keys")
        keys, queries, weights = operands
        chosen, pages = layer.ops.choose(state, batch, keys, queries, weights, self.count)
        return chosen, layer.with_state(cache, "index_keys", pages)

    def positions(
        self, layer: Layer, cache: Cache, batch: Batch, *operands: Array
    ) -> tuple[Chosen, Cache]:
        """Those of the chosen blocks, and those of the block that is still open."""
        chosen, cache = self.blocks(layer, cache, batch, *operands)
        if self.block > 1:
            end = batch.position[:, None] + 1
            firsts = jnp.concatenate([chosen, end // self.block], axis=1) * self.block
            chosen = jax.lax.collapse(firsts[..., None] + jnp.arange(self.block)[None, None], 1)
            chosen = jnp.where(chosen < end, chosen, -1)[:, :-1]
        return chosen, cache.replace(chosen=None if cache.chosen is None else chosen)


@dataclasses.dataclass(frozen=True)
class _OwnChoice:
    """An indexer that makes its selection itself."""

    selection: Selection
    rotary: Rotary

    @property
    def most(self) -> int:
        return self.selection.most

    def states(self) -> dict[str, StateShape]:
        return self.selection.states()

    def scans(self) -> list[Scan]:
        return self.selection.scans()

    def problem(self) -> str | None:
        return self.selection.problem(self.rotary)


@dataclasses.dataclass(frozen=True)
class LatentIndexer(_OwnChoice):
    """DeepSeek-V3.2's and GLM's. A block's key is a softmax over its keys, for each channel."""

    query_rank: int
    interleaved: bool

    def stacks(self, width: int) -> dict[str, StackShape]:
        heads, size, _, block = dataclasses.astuple(self.selection)
        return {
            "index_queries": StackShape("dense", (heads * size,), self.query_rank),
            "index_key": StackShape("dense", (size,), width),
            **vectors(index_key_norm=size, index_key_bias=size),
            "index_weights": StackShape("float", (heads,), width),
            **({"index_logits": StackShape("dense", (size,), width)} if block > 1 else {}),
            **({"index_places": StackShape("float", (block,), size)} if block > 1 else {}),
        }

    def __call__(
        self, layer: Layer, x: Inputs, latent: Inputs, cache: Cache, batch: Batch
    ) -> tuple[Chosen, Cache]:
        selection, key = self.selection, layer.linear("index_key", x)
        key -= sum_by_halves(key) / selection.head_dim
        key = layer.biased("index_key_bias", layer.norm("index_key_norm", key, 1e-6))
        queries = layer.linear("index_queries", latent).reshape(len(x), selection.heads, -1)
        if width := self.rotary.width:
            heads = jnp.concatenate([key[:, None], queries], axis=1)
            heads = pairs_apart(heads, width) if self.interleaved else heads
            heads = turn(heads, self.rotary(batch.position))
            key, queries = heads[:, 0], heads[:, 1:]
        if selection.block > 1:
            places = layer.small_weight("index_places")[batch.position % selection.block]
            logits = layer.linear("index_logits", x) + places
            key, cache = pool(layer, cache, "index_sums", batch, key, logits, selection.block)
        weights = layer.linear("index_weights", x)
        return selection.positions(layer, cache, batch, key, queries, weights)


@dataclasses.dataclass(frozen=True)
class MeanIndexer(_OwnChoice):
    """Qwen's. A block's key is the mean of its keys, turned to its first position."""

    def stacks(self, width: int) -> dict[str, StackShape]:
        heads, size = self.selection.heads, self.selection.head_dim
        return {
            "index_queries_and_key": StackShape("dense", (heads * size, size), width),
            **vectors(index_query_norm=size, index_key_norm=size),
        }

    def __call__(
        self, layer: Layer, x: Inputs, latent: Inputs, cache: Cache, batch: Batch
    ) -> tuple[Chosen, Cache]:
        selection = self.selection
        heads = layer.linear("index_queries_and_key", x).reshape(len(x), -1, selection.head_dim)
        queries, key = layer.norm("index_query_norm", heads[:, :-1]), heads[:, -1]
        if selection.block > 1:
            equal = jnp.zeros_like(key)
            key, cache = pool(layer, cache, "index_sums", batch, key, equal, selection.block)
        first = batch.position - batch.position % selection.block
        key = turn(layer.norm("index_key_norm", key)[:, None], self.rotary(first))[:, 0]
        queries = turn(queries, self.rotary(batch.position))
        return selection.positions(layer, cache, batch, key, queries, jnp.ones(queries.shape[:2]))


@dataclasses.dataclass(frozen=True)
class EarlierChoice:
    """Takes what the last indexer before it chose."""

    most: int

    def stacks(self, width: int) -> dict[str, StackShape]:
        return {}

    def states(self) -> dict[str, StateShape]:
        return {}

    def scans(self) -> list[Scan]:
        return []

    def problem(self) -> None:
        return None

    def __call__(
        self, layer: Layer, x: Inputs, latent: Inputs, cache: Cache, batch: Batch
    ) -> tuple[Chosen, Cache]:
        assert cache.chosen is not None
        return cache.chosen, cache
