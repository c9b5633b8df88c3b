"""DeepSeek-V2's attention (arXiv 2405.04434, §2.1), computed wholly in the latent space."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.mixers.indexers import Indexer, narrowed
from moejax.models.mixers.paged import attend
from moejax.models.rotary import Rotary, pairs_apart
from moejax.models.shapes import Pages, Scan, StackShape, StateShape, vectors


@dataclasses.dataclass(frozen=True)
class Latent:
    """Keys and values come from one latent of `rank` values, and one rotary key for all heads.

    Each head's key matrix is applied to its query, and its value matrix after the softmax. All
    heads then attend to the same entries, which are the rotary key followed by the latent.
    """

    heads: int
    rank: int
    query_rank: int | None
    key_dim: int  # Besides the rotary part.
    value_dim: int
    scale: float
    rotary: Rotary
    interleaved: bool = True  # Whether the rotary pairs are neighbours.
    bias: bool = False
    epsilon: float = 1e-6  # Of the latents' norms.
    indexer: Indexer | None = None

    variant = ""

    def stacks(self, width: int) -> dict[str, StackShape]:
        queries = self.heads * (self.key_dim + self.rotary.width)
        entry = self.rotary.width + self.rank
        projections = {"query_and_latent": StackShape("dense", (queries, entry), width)}
        if rank := self.query_rank:
            projections = {
                "latents": StackShape("dense", (rank, entry), width),
                **vectors(self.bias, query_latent_bias=rank),
                **vectors(query_latent_norm=rank),
                "query_up": StackShape("dense", (queries,), rank),
            }
        return projections | {
            **vectors(self.bias, latent_bias=entry),
            **vectors(latent_norm=self.rank),
            "key_up": StackShape("dense", (self.rank,), self.key_dim, self.heads),
            "value_up": StackShape("dense", (self.value_dim,), self.rank, self.heads),
            "attention_out": StackShape("dense", (width,), self.heads * self.value_dim),
            **vectors(self.bias, attention_out_bias=width),
            **(self.indexer.stacks(width) if self.indexer else {}),
        }

    def states(self) -> dict[str, StateShape]:
        pages = Pages(1, 1, tuple(filter(None, (self.rank, self.rotary.width))))
        return {"latents": pages, **(self.indexer.states() if self.indexer else {})}

    def scans(self) -> list[Scan]:
        width = self.rank + self.rotary.width
        return narrowed(Scan(self.heads * (width + self.rank), width), self.indexer)

    def problem(self) -> str | None:
        rotary = self.rotary.problem() if self.rotary.width else None
        return rotary or (self.indexer.problem() if self.indexer else None)

    def prepare(self, batch: Batch) -> Float[Array, "T 2 half"]:
        return self.rotary(batch.position)

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: Array
    ) -> tuple[Float[Array, "T D"], Cache]:
        down = layer.linear("latents" if self.query_rank else "query_and_latent", x)
        queries, entry = jnp.split(down, [down.shape[1] - self.rank - self.rotary.width], axis=1)
        source, chosen = x, None
        if self.query_rank:
            queries = layer.biased("query_latent_bias", queries)
            source, _ = layer.normed_inputs("query_latent_norm", queries, self.epsilon)
            queries = layer.linear("query_up", source)
        if self.indexer:
            chosen, cache = self.indexer(layer, x, source, cache, batch)
        plain, turning = jnp.split(queries.reshape(len(x), self.heads, -1), [self.key_dim], 2)
        latent, key = jnp.split(layer.biased("latent_bias", entry), [self.rank], axis=1)

        turning = jnp.concatenate([turning, key[:, None]], axis=1)
        turning = pairs_apart(turning, self.rotary.width) if self.interleaved else turning
        latent = layer.norm("latent_norm", latent, self.epsilon)
        absorbed = jnp.concatenate([layer.linear("key_up", plain), latent[:, None]], axis=1)
        qkv = jnp.concatenate([turning, absorbed], axis=2)
        mixed, _, cache = attend(
            layer, cache, "latents", batch, qkv, prepared, self.scale, chosen=chosen
        )
        output = layer.linear("attention_out", layer.linear("value_up", mixed).reshape(len(x), -1))
        return layer.biased("attention_out_bias", output), cache
