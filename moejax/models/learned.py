"""The modulator that is made to be trained. It is here for the sums that no batch can change."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from moejax.errors import InputError
from moejax.models.sums import plain_product, sum_by_halves
from moejax.umia.base import Candidates, Parameters

_PACE = 4.0  # The probes count this much more, and the rest less, so that one rate suits them all.
_TINY = 1e-30


class Learned(Parameters):
    """exp(−(p + p_l) · x̂ − b_le − u_l log g − v_l log ‖h‖), which is 1 until it is trained.

    x̂ is the experts' input, scaled to a fixed length. The probes p learn from it how much an error
    in this token would harm the predictions.
    """

    probe: Float[ArrayLike, " D"]
    layer_probes: Float[ArrayLike, "L D"]
    biases: Float[ArrayLike, "L E"]
    exponents: Float[ArrayLike, "L 2"]

    def __init__(self, model: Any) -> None:
        architecture = model.architecture
        layers, width = len(architecture.sparse_layers), architecture.width
        shapes = width, (layers, width), (layers, architecture.experts.count), (layers, 2)
        arrays = (np.zeros(shape, np.float32) for shape in shapes)
        vars(self).update(zip(self._fields, arrays, strict=True))

    def __call__(self, candidates: Candidates) -> Float[Array, "T K"]:
        x, probe = candidates.expert_input, candidates.at_layer(self.layer_probes) + self.probe
        assert x is not None
        if probe.shape != x.shape[1:]:
            raise InputError(f"Learned is for a model of width {len(probe)}, not {x.shape[1]}")
        squares, along = (sum_by_halves(plain_product(x, each)) for each in (x, probe[None]))
        weights, (u, v) = candidates.weights, candidates.at_layer(self.exponents)
        rest = candidates.at_layer(self.biases)[candidates.experts]
        rest += plain_product(u, jnp.log(jnp.maximum(weights * weights.shape[1], _TINY)))
        rest += plain_product(v, jnp.log(jnp.maximum(candidates.stream_norm[:, None], _TINY)))
        length = jnp.sqrt(jnp.maximum(len(probe) * squares, _TINY))
        return jnp.exp(-_PACE * along / length - rest / _PACE)
