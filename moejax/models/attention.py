"""Grouped-query and latent attention. Both end in the one `Backend.attend`."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.models.architecture import GroupedQuery, Latent
from moejax.models.backend import Backend, Index
from moejax.models.batch import Batch, Cache
from moejax.models.layers import Linear, RmsNorm
from moejax.models.rotary import turn

_LATENT_EPSILON = 1e-6  # DeepSeek's latent norms do not take the model's.


def split_heads(
    qkv: Float[Array, "T heads_and_kv d"], rotary: Float[Array, "T 2 half"], cache: Cache
) -> tuple[Float[Array, "T kv_heads sharing d"], Float[Array, "T kv_heads planes d"]]:
    """Applies the rotary embedding. Returns the queries, and the entries for the cache."""
    kv_heads, planes = cache.pages.shape[1], cache.pages.shape[3]
    heads = qkv.shape[1] - planes * kv_heads
    turned = turn(qkv[:, : heads + kv_heads], rotary)
    entries = [turned[:, heads:], qkv[:, heads + kv_heads :]][:planes]
    return turned[:, :heads].reshape(len(qkv), kv_heads, -1, qkv.shape[2]), jnp.stack(entries, 2)


class _Attention(nnx.Module):
    def __init__(self, shape: GroupedQuery | Latent, weights: Mapping[str, Any]) -> None:
        self.shape: Any = shape
        self.out = Linear(weights["attention_out"])
        self.biases = nnx.data(
            {name: weights[name] for name in shape.BIASES if name in weights},
        )

    def rotary(self, positions: Int[Array, " T"]) -> Float[Array, "T 2 half"]:
        """Cosines and sines, which all layers share."""
        return self.shape.rotary(positions)

    def _biased(self, name: str, layer: Index, x: Float[Array, "T N"]) -> Float[Array, "T N"]:
        return x + self.biases[name][layer][None] if name in self.biases else x

    def _project(self, backend: Backend, layer: Index, heads: Float[Array, "T H d"]) -> Array:
        projected = self.out(backend, layer, heads.reshape(len(heads), -1))
        return self._biased("attention_out_bias", layer, projected)


class GroupedAttention(_Attention):
    def __init__(self, shape: GroupedQuery, weights: Mapping[str, Any], epsilon: float) -> None:
        super().__init__(shape, weights)
        self.qkv = Linear(weights["qkv"])
        if shape.norms:
            self.query_norm = RmsNorm(weights["query_norm"], epsilon)
            self.key_norm = RmsNorm(weights["key_norm"], epsilon)

    def __call__(
        self,
        backend: Backend,
        layer: Index,
        x: Float[Array, "T D"],
        cache: Cache,
        batch: Batch,
        rotary: Float[Array, "T 2 half"],
    ) -> tuple[Float[Array, "T D"], Cache]:
        shape, qkv = self.shape, self.qkv(backend, layer, x)
        if shape.bias or shape.norms:
            ends = [n * shape.head_dim for n in (shape.heads, shape.heads + shape.kv_heads)]
            named = zip(shape.BIASES, jnp.split(qkv, ends, axis=1), strict=False)
            parts = [self._biased(name, layer, part) for name, part in named]
            for i, norm in enumerate([self.query_norm, self.key_norm] if shape.norms else []):
                rows = parts[i].reshape(-1, norm.gains.shape[1])  # Heads, or whole projections.
                parts[i] = norm(backend, layer, rows)[0].reshape(len(x), -1)
            qkv = jnp.concatenate(parts, axis=1)
        if shape.clip is not None:
            qkv = jnp.clip(qkv, -shape.clip, shape.clip)
        window = jnp.array(shape.windows, jnp.int32)[layer] if shape.windows else None
        qkv = qkv.reshape(len(x), -1, shape.head_dim)
        heads, cache = backend.attend(cache, layer, batch, qkv, rotary, shape.scale, window)
        return self._project(backend, layer, heads), cache


class LatentAttention(_Attention):
    """DeepSeek-V2's attention (arXiv 2405.04434, §2.1), computed wholly in the latent space.

    Each head's key matrix is applied to its query, and its value matrix after the softmax. All
    heads then attend to the same entries, which are the rotary key followed by the latent.
    """

    def __init__(self, shape: Latent, weights: Mapping[str, Any]) -> None:
        super().__init__(shape, weights)
        self.down = Linear(weights["latents" if shape.query_rank else "query_and_latent"])
        self.latent_norm = RmsNorm(weights["latent_norm"], _LATENT_EPSILON)
        self.key_up, self.value_up = Linear(weights["key_up"]), Linear(weights["value_up"])
        if shape.query_rank:
            self.query_norm = RmsNorm(weights["query_latent_norm"], _LATENT_EPSILON)
            self.query_up = Linear(weights["query_up"])

    def __call__(
        self,
        backend: Backend,
        layer: Index,
        x: Float[Array, "T D"],
        cache: Cache,
        batch: Batch,
        rotary: Float[Array, "T 2 half"],
    ) -> tuple[Float[Array, "T D"], Cache]:
        shape, down = self.shape, self.down(backend, layer, x)
        queries, entry = jnp.split(down, [down.shape[1] - shape.head_dim], axis=1)
        if shape.query_rank:
            queries = self._biased("query_latent_bias", layer, queries)
            queries = self.query_up(backend, layer, self.query_norm(backend, layer, queries)[0])
        plain, turning = jnp.split(queries.reshape(len(x), shape.heads, -1), [shape.key_dim], 2)
        latent, key = jnp.split(self._biased("latent_bias", layer, entry), [shape.rank], axis=1)

        turning = jnp.concatenate([turning, key[:, None]], axis=1)
        if shape.interleaved:
            turning = jnp.concatenate([turning[..., 0::2], turning[..., 1::2]], axis=2)
        absorbed = backend.linear_by_head(self.key_up.weights, layer, plain)
        latent, _ = self.latent_norm(backend, layer, latent)
        qkv = jnp.concatenate([turning, jnp.concatenate([absorbed, latent[:, None]], 1)], axis=2)
        mixed, cache = backend.attend(cache, layer, batch, qkv, rotary, shape.scale)
        heads = backend.linear_by_head(self.value_up.weights, layer, mixed)
        return self._project(backend, layer, heads), cache
