"""DeepSeek-V4's attention: a short window, and one pooled entry for each block of the past."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.mixers.indexers import Chosen, Selection, pool
from moejax.models.mixers.paged import attend, with_sinks
from moejax.models.rotary import Rotary
from moejax.models.shapes import (
    PAGE,
    UNLIMITED,
    Fixed,
    Pages,
    Scan,
    StackShape,
    StateShape,
    vectors,
)

Turns = tuple[Float[Array, "T 2 half"], Float[Array, "T 2 half"]]  # The token's, and its block's.


@dataclasses.dataclass(frozen=True)
class Compressed:
    """One vector is both key and value for all heads, so the result is turned back afterwards.

    A block's entry is a softmax over its tokens' projections, for each channel. With a `selection`,
    a token sees only the entries that it chooses, and each pools the block before its own too.
    """

    heads: int
    head_dim: int
    query_rank: int
    groups: int  # Of heads. Each has an output projection of its own, to `group_rank` values.
    group_rank: int
    window: int
    rotary: Rotary
    block: int = 0  # Positions for each entry, unless there is only the window.
    selection: Selection | None = None
    variant: str = ""

    indexer = None  # It chooses entries, and not positions.

    def stacks(self, width: int) -> dict[str, StackShape]:
        size, rank, wide = self.head_dim, self.query_rank, self.heads * self.head_dim
        stacks = {
            "latents": StackShape("dense", (rank, size), width),
            **vectors(query_latent_norm=rank, latent_norm=size, sinks=self.heads),
            "query_up": StackShape("dense", (wide,), rank),
            "group_out": StackShape("dense", (self.group_rank,), wide // self.groups, self.groups),
            "attention_out": StackShape("dense", (width,), self.groups * self.group_rank),
        }
        if selection := self.selection:
            stacks |= self._pooling_stacks("index", selection.head_dim, width) | {
                "index_queries": StackShape("dense", (selection.heads * selection.head_dim,), rank),
                "index_weights": StackShape("float", (selection.heads,), width),
            }
        return stacks | (self._pooling_stacks("entry", size, width) if self.block else {})

    def states(self) -> dict[str, StateShape]:
        states: dict[str, StateShape] = {"latents": Pages(1, 1, (self.head_dim,), self.window)}
        if self.block:
            states["entries"] = Pages(1, 1, (self.head_dim,), stride=self.block)
            states["entry_sums"] = Fixed(1, (3, self._pooled_blocks * self.head_dim))
        return states | (self.selection.states(self._pooled_blocks) if self.selection else {})

    def scans(self) -> list[Scan]:
        window = Scan(2 * self.heads * self.head_dim, self.head_dim, self.window)
        entries = window._replace(most=UNLIMITED, stride=self.block, keeps="places")
        if self.selection:
            return [*self.selection.scans(), window, entries._replace(most=self.selection.count)]
        return [window, entries] if self.block else [window]

    def problem(self) -> str | None:
        if self.heads * self.head_dim % self.groups:
            return f"{self.heads} heads of {self.head_dim} cannot form o_groups = {self.groups}"
        if self.block == 1 or (self.block and PAGE % self.block):
            return f"a compression rate must be above 1 and divide {PAGE}, not {self.block}"
        own = self.selection.problem(self.rotary) if self.selection else None
        return self.rotary.problem() or own

    def prepare(self, batch: Batch) -> Turns:
        first = batch.position - batch.position % (self.block or 1)
        return self.rotary(batch.position), self.rotary(first)

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: Turns
    ) -> tuple[Float[Array, "T D"], Cache]:
        tokens, turn = len(x), prepared[0]
        latent, own = jnp.split(layer.linear("latents", x), [self.query_rank], axis=1)
        latent, _ = layer.normed_inputs("query_latent_norm", latent)
        queries, _ = layer.bare_norm(layer.linear("query_up", latent).reshape(-1, self.head_dim))
        queries = layer.ops.turn_last_neighbours(queries.reshape(tokens, self.heads, -1), turn)
        own = layer.ops.turn_last_neighbours(layer.norm("latent_norm", own)[:, None], turn)

        seen: list[tuple[str, Array, Chosen | None]] = [("latents", own, None)]
        if self.block:
            entry, cache = self._pool(layer, "entry", x, cache, batch, prepared)
            chosen, cache = self._choose(layer, x, latent, cache, batch, prepared)
            seen.append(("entries", entry, chosen))
        parts, scale = [], self.head_dim**-0.5
        for name, key, choice in seen:
            qkv = jnp.concatenate([queries, key], axis=1)
            heads, logs, cache = attend(
                layer, cache, name, batch, qkv, turn[..., :0], scale, chosen=choice
            )
            parts.append((heads, logs))

        heads = with_sinks(layer.small_weight("sinks"), *parts)
        heads = layer.ops.turn_last_neighbours(heads, turn * jnp.array([[[1.0], [-1.0]]]))
        grouped = layer.linear("group_out", heads.reshape(tokens, self.groups, -1))
        return layer.linear("attention_out", grouped.reshape(tokens, -1)), cache

    @property
    def _pooled_blocks(self) -> int:
        return 2 if self.selection else 1

    def _pooling_stacks(self, name: str, size: int, width: int) -> dict[str, StackShape]:
        wide = self._pooled_blocks * size
        return {
            f"{name}_values_and_logits": StackShape("dense", (wide, wide), width),
            f"{name}_places": StackShape("float", (self.block,), wide),
            **vectors(**{f"{name}_norm": size}),
        }

    def _pool(
        self, layer: Layer, name: str, x: Inputs, cache: Cache, batch: Batch, turns: Turns
    ) -> tuple[Float[Array, "T 1 d"], Cache]:
        values, logits = jnp.split(layer.linear(f"{name}_values_and_logits", x), 2, axis=1)
        logits += layer.small_weight(f"{name}_places")[batch.position % self.block]
        state, overlap = f"{name}_sums", self.selection is not None
        pooled, cache = pool(layer, cache, state, batch, values, logits, self.block, overlap)
        entry = layer.norm(f"{name}_norm", pooled)[:, None]
        return layer.ops.turn_last_neighbours(entry, turns[1]), cache

    def _choose(
        self, layer: Layer, x: Inputs, latent: Inputs, cache: Cache, batch: Batch, turns: Turns
    ) -> tuple[Chosen, Cache]:
        if not (selection := self.selection):
            entries = jnp.arange(cache.capacity // self.block)[None]
            ended = (batch.position[:, None] + 1) // self.block
            return jnp.where(entries < ended, entries, -1), cache
        key, cache = self._pool(layer, "index", x, cache, batch, turns)
        queries = layer.linear("index_queries", latent).reshape(len(x), selection.heads, -1)
        queries = layer.ops.turn_last_neighbours(queries, turns[0])
        weights = layer.linear("index_weights", x)
        return selection.blocks(layer, cache, batch, key[:, 0], queries, weights)
