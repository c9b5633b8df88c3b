"""The modules that every token passes through. Each holds its weights for all layers, stacked."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from moejax.models.backend import Backend, Index, Weights


def swiglu(gate_up: Float[Array, "... gate_up"]) -> Float[Array, "... width"]:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return jax.nn.silu(gate) * up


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


class FeedForward(nnx.Module):
    """The single SwiGLU of a dense layer, or a shared expert."""

    def __init__(self, gate_up: Weights, down: Weights) -> None:
        self.gate_up = Linear(gate_up)
        self.down = Linear(down)

    def __call__(self, backend: Backend, index: Index, x: Float[Array, "T D"]) -> Array:
        return self.down(backend, index, swiglu(self.gate_up(backend, index, x)))
