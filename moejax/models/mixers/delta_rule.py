"""The gated delta rule (Yang et al., arXiv 2412.06464), whose state does not grow."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.shapes import Fixed, Scan, StackShape, StateShape, vectors


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    """Each value head keeps a matrix S. A token makes it S' = αS + k ⊗ β(v - αSᵀk), and reads S'ᵀq.

    The decay α and the rate β depend on the token. q, k and v first pass a short convolution; then
    k gets unit length, and q the length 1 / √key_dim. Neighbouring value heads share a key head.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    sigmoid_gates: bool = False  # On the output, in place of SiLU.
    # Unless 0, α has a value for each key channel, and it and the gates pass through this rank.
    rank: int = 0
    floor: float | None = None  # Of log α, which is then this times a sigmoid.

    variant, indexer = "", None

    @property
    def _channels(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def stacks(self, width: int) -> dict[str, StackShape]:
        heads, values = self.value_heads, self._channels[2]
        decays = heads * self.key_dim if self.rank else heads
        projections = {
            "delta_in": StackShape("dense", (*self._channels, values), width),  # And output gates.
            "delta_rate_and_decay": StackShape("float", (heads, heads), width),
        }
        if self.rank:
            projections = {
                "delta_in": StackShape("dense", (*self._channels, self.rank, self.rank), width),
                "delta_rate": StackShape("float", (heads,), width),
                "delta_decay_up": StackShape("dense", (decays,), self.rank),
                "delta_gate_up": StackShape("dense", (values,), self.rank),
            }
        return projections | {
            "delta_taps": StackShape("float", (self.taps,), sum(self._channels)),
            **vectors(delta_decay_bias=decays, delta_log_scale=heads, delta_norm=self.value_dim),
            "delta_out": StackShape("dense", (width,), values),
        }

    def states(self) -> dict[str, StateShape]:
        return {
            "delta_inputs": Fixed(1, (self.taps - 1, sum(self._channels))),
            "delta_matrices": Fixed(self.value_heads, (self.key_dim, self.value_dim)),
        }

    def scans(self) -> list[Scan]:
        return []

    def problem(self) -> str | None:
        if self.value_heads % self.key_heads:
            return f"{self.value_heads} linear value heads cannot share {self.key_heads} key heads"
        return None

    def prepare(self, batch: Batch) -> None:
        return None

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: None
    ) -> tuple[Float[Array, "T D"], Cache]:
        qkv, gates = jnp.split(layer.linear("delta_in", x), [sum(self._channels)], axis=1)
        if self.rank:
            decay, gates = jnp.split(gates, 2, axis=1)
            decay, rate = layer.linear("delta_decay_up", decay), layer.linear("delta_rate", x)
            gates = layer.linear("delta_gate_up", gates)
        else:
            rate, decay = jnp.split(layer.linear("delta_rate_and_decay", x), 2, axis=1)
        decay, rate = self._decay(layer, decay), jax.nn.sigmoid(rate)

        inputs, matrices = (layer.state(cache, name) for name in self.states())
        qkv, kept = layer.ops.convolve(inputs, batch, qkv, layer.small_weight("delta_taps"))
        heads, updated = layer.ops.delta_rule(matrices, batch, qkv, decay, rate)
        cache = layer.with_state(cache, "delta_inputs", kept)
        cache = layer.with_state(cache, "delta_matrices", updated)
        gates = jax.nn.sigmoid(gates) if self.sigmoid_gates else jax.nn.silu(gates)
        heads = layer.norm("delta_norm", heads.reshape(gates.shape))
        return layer.linear("delta_out", heads * gates), cache

    def _decay(self, layer: Layer, x: Float[Array, "T N"]) -> Float[Array, "T H 1_or_key_dim"]:
        x = layer.biased("delta_decay_bias", x).reshape(len(x), self.value_heads, -1)
        scale = jnp.exp(layer.small_weight("delta_log_scale"))[None, :, None]
        if self.floor is None:
            return jnp.exp(-scale * jax.nn.softplus(x))
        return jnp.exp(self.floor * jax.nn.sigmoid(scale * x))
