"""What stands between the gate and up projections of a feed-forward block, and its down."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


@dataclasses.dataclass(frozen=True)
class Activation:
    """g · sigmoid(slope · g + cubic · g³) · (u + offset), with g ≤ limit and |u| ≤ limit.

    The defaults make it SwiGLU.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0

    def __call__(self, gate_up: Float[Array, "... gate_up"]) -> Float[Array, "... width"]:
        gate, slope, up = self._terms(gate_up)
        return gate * jax.nn.sigmoid(slope * gate) * up

    def slopes(self, gate_up: Float[Array, "... gate_up"]) -> tuple[Array, Array]:
        """The derivatives by gate and by up. Limits are ignored, as an error may cross them."""
        gate, slope, up = self._terms(gate_up)
        opened = jax.nn.sigmoid(slope * gate)
        steepness = 3 * slope - 2 * self.slope if self.cubic else slope
        by_gate = opened * (1 + gate * (1 - opened) * steepness)
        return by_gate * up, gate * opened

    def _terms(self, gate_up: Array) -> tuple[Array, Array | float, Array]:
        gate, up = jnp.split(gate_up, 2, axis=-1)
        if self.limit < math.inf:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        slope = self.slope + self.cubic * gate * gate if self.cubic else self.slope
        return gate, slope, up + self.offset if self.offset else up

    def describe(self) -> Float[np.ndarray, " 4"]:
        """As the host's kernels take it."""
        return np.array(dataclasses.astuple(self), np.float32)


SWIGLU = Activation()
TANH_GELU = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
