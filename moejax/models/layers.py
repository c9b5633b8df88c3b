"""The modules that every token passes through. Each holds its weights for all layers, stacked."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.models.architecture import GroupedQuery
from moejax.models.backend import Backend, Index, Weights
from moejax.models.batch import Batch, Cache


def swiglu(gate_up: Float[Array, "... gate_up"]) -> Float[Array, "... width"]:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return jax.nn.silu(gate) * up


def rotate_heads(
    qkv: Float[Array, "T heads_and_kv d"], rotary: Float[Array, "T 2 half"], kv_heads: int
) -> tuple[Float[Array, "T kv_heads sharing d"], Float[Array, "T kv_heads 2 d"]]:
    """Applies the rotary embedding. Returns the queries, and the keys beside their values."""
    low, high = jnp.split(qkv[:, :-kv_heads], 2, axis=-1)
    cosines, sines = rotary[:, :1], rotary[:, 1:]
    turned = jnp.concatenate([low * cosines - high * sines, high * cosines + low * sines], axis=-1)
    queries = turned[:, :-kv_heads].reshape(len(qkv), kv_heads, -1, qkv.shape[2])
    return queries, jnp.stack([turned[:, -kv_heads:], qkv[:, -kv_heads:]], axis=2)


class Linear(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.weights = nnx.data(weights)

    def __call__(self, backend: Backend, index: Index, x: Float[Array, "T N"]) -> Array:
        return backend.linear(self.weights, index, x)


class RmsNorm(nnx.Module):
    def __init__(self, gains: Float[Array, "L D"], epsilon: float) -> None:
        self.gains = nnx.data(gains)
        self.epsilon = epsilon

    def __call__(
        self, backend: Backend, index: Index, x: Float[Array, "T D"]
    ) -> tuple[Float[Array, "T D"], Float[Array, " T"]]:
        """Returns the normalised input, and the norm it had."""
        return backend.rms_norm(self.gains, index, x, self.epsilon)


class Attention(nnx.Module):
    """Grouped-query attention with rotary embeddings."""

    def __init__(self, shape: GroupedQuery, qkv: Weights, out: Weights) -> None:
        self.shape = shape
        self.qkv = Linear(qkv)
        self.out = Linear(out)

    def rotary(self, positions: Int[Array, " T"]) -> Float[Array, "T 2 half_dim"]:
        """Cosines and sines, which all layers share."""
        exponents = np.arange(0, self.shape.head_dim, 2, dtype=np.float32) / self.shape.head_dim
        frequencies = 1 / np.float32(self.shape.rope_theta) ** exponents
        angles = positions[:, None].astype(jnp.float32) * frequencies[None]
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def __call__(
        self,
        backend: Backend,
        layer: Index,
        x: Float[Array, "T D"],
        cache: Cache,
        batch: Batch,
        rotary: Float[Array, "T 2 half_dim"],
    ) -> tuple[Float[Array, "T D"], Cache]:
        qkv = self.qkv(backend, layer, x).reshape(len(x), -1, self.shape.head_dim)
        heads, cache = backend.attend(cache, layer, batch, qkv, rotary, self.shape.scale)
        return self.out(backend, layer, heads.reshape(len(x), -1)), cache


class FeedForward(nnx.Module):
    """The single SwiGLU of a dense layer."""

    def __init__(self, gate_up: Weights, down: Weights) -> None:
        self.gate_up = Linear(gate_up)
        self.down = Linear(down)

    def __call__(self, backend: Backend, index: Index, x: Float[Array, "T D"]) -> Array:
        return self.down(backend, index, swiglu(self.gate_up(backend, index, x)))
