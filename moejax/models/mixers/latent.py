"""DeepSeek-V2's attention (arXiv 2405.04434, §2.1), computed wholly in the latent space."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.rotary import Rotary
from moejax.models.shapes import Pages, StackShape, StateShape, vectors

_EPSILON = 1e-6  # DeepSeek's latent norms do not take the model's.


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
        }

    def states(self) -> dict[str, StateShape]:
        return {"latents": Pages(1, 1, (self.rank, self.rotary.width))}

    def problem(self) -> str | None:
        return self.rotary.problem()

    def prepare(self, batch: Batch) -> Float[Array, "T 2 half"]:
        return self.rotary(batch.position)

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: Array
    ) -> tuple[Float[Array, "T D"], Cache]:
        down = layer.linear("latents" if self.query_rank else "query_and_latent", x)
        queries, entry = jnp.split(down, [down.shape[1] - self.rank - self.rotary.width], axis=1)
        if self.query_rank:
            queries = layer.biased("query_latent_bias", queries)
            queries = layer.linear(
                "query_up", layer.normed_inputs("query_latent_norm", queries, _EPSILON)[0]
            )
        plain, turning = jnp.split(queries.reshape(len(x), self.heads, -1), [self.key_dim], 2)
        latent, key = jnp.split(layer.biased("latent_bias", entry), [self.rank], axis=1)

        turning = jnp.concatenate([turning, key[:, None]], axis=1)
        if self.interleaved:
            turning = jnp.concatenate([turning[..., 0::2], turning[..., 1::2]], axis=2)
        latent = layer.norm("latent_norm", latent, _EPSILON)
        absorbed = jnp.concatenate([layer.linear("key_up", plain), latent[:, None]], axis=1)
        qkv, state = jnp.concatenate([turning, absorbed], axis=2), layer.state(cache, "latents")
        mixed, pages = layer.ops.attend(state, batch, qkv, prepared, self.scale)
        output = layer.linear("attention_out", layer.linear("value_up", mixed).reshape(len(x), -1))
        return layer.biased("attention_out_bias", output), cache.with_array("latents", pages)
