"""One layer's share of the stacked weights and states, by their names."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.backend import Ops, Weights
from moejax.models.batch import Index
from moejax.models.cache import Cache, LayerState
from moejax.models.shapes import Layers, of_variant

if TYPE_CHECKING:
    from moejax.models.architecture import Architecture


class Layer(NamedTuple):
    """`number` is traced inside a scan. The weights outside the layers are at number 0."""

    architecture: "Architecture"
    ops: Ops
    weights: Mapping[str, Weights]
    number: Index = 0
    variant: str = ""  # Of the mixer that it is given to.

    def index_in(self, layers: Layers) -> Index:
        """This layer's place in a list that has it."""
        first, last = layers[0] or 0, layers[-1] or 0
        if last - first == len(layers) - 1:
            return self.number - first if first else self.number
        # XLA would make a look-up in a table a copy, which ends a CUDA graph.
        return jnp.sum(np.array(layers, np.int32) < self.number, dtype=jnp.int32)

    def stack(self, name: str) -> Weights:
        """Every layer's entries."""
        return self.weights[of_variant(name, self.variant)]

    def stack_index(self, stack: str) -> Index:
        return self.index_in(self.architecture.stacks[of_variant(stack, self.variant)].layers)

    def small_weight(self, stack: str) -> Array:
        """A small weight, such as a bias."""
        return self.stack(stack)[self.stack_index(stack)]

    def linear(self, stack: str, x: Inputs) -> Float[Array, "T *H M"]:
        return self.ops.linear(self.stack(stack), self.stack_index(stack), x)

    def biased(self, stack: str, x: Float[Array, "T N"]) -> Float[Array, "T N"]:
        """Adds a bias, if the model has it."""
        has_it = of_variant(stack, self.variant) in self.weights
        return x + self.small_weight(stack)[None] if has_it else x

    def norm(self, stack: str, x: Array, epsilon: float | None = None) -> Array:
        """RMSNorm of each run of values as long as the gains."""
        gains, epsilon = self.stack(stack), epsilon or self.architecture.norm_epsilon
        rows, _ = self.ops.rms_norm(
            gains, self.stack_index(stack), x.reshape(-1, gains.shape[1]), epsilon
        )
        return rows.reshape(x.shape)

    def bare_norm(self, x: Float[Array, "R N"]) -> tuple[Float[Array, "R N"], Float[Array, " R"]]:
        """RMSNorm without gains. Also returns the norms that the rows had."""
        return self.ops.rms_norm(jnp.ones((1, x.shape[1])), 0, x, self.architecture.norm_epsilon)

    def norm_streams(self, stack: str, x: Array) -> tuple[Array, Float[Array, "T streams"]]:
        """RMSNorm of each stream, with gains of its own. Also returns the norms that they had."""
        rows, norms = self.bare_norm(x.reshape(-1, self.architecture.width))
        return rows.reshape(x.shape) * self.small_weight(stack)[None], norms.reshape(len(x), -1)

    def normed_inputs(
        self, stack: str, x: Float[Array, "T D"], epsilon: float | None = None
    ) -> tuple[Inputs, Float[Array, " T"]]:
        """RMSNorm before `linear`. Also returns the norms that the rows had."""
        epsilon = epsilon or self.architecture.norm_epsilon
        return self.ops.normed_inputs(self.stack(stack), self.stack_index(stack), x, epsilon)

    def feed_forward(self, prefix: str, x: Inputs) -> Float[Array, "T D"]:
        """The single block of a dense layer, or a shared expert."""
        gate_up = self.linear(f"{prefix}gate_up", x)
        return self.linear(
            f"{prefix}down", self.ops.activate(self.architecture.activation, gate_up)
        )

    def state(self, cache: Cache, name: str) -> LayerState:
        name = of_variant(name, self.variant)
        shape = self.architecture.states[name]
        table = cache.tables[shape.window]
        return LayerState(shape, cache.arrays[name], table, self.index_in(shape.layers))

    def with_state(self, cache: Cache, name: str, array: Array) -> Cache:
        return cache.replace(arrays=cache.arrays | {of_variant(name, self.variant): array})
