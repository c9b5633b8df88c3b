"""What `calibrate` measures, and the gates that follow from it for any budget."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from moejax.umia.gates import Impact, Neurons, Paced, Threshold
from moejax.umia.modulators import Spatial, Temporal
from moejax.umia.search import Setting

_QUANTILES = 1025


def score_curve(scores: np.ndarray) -> Float[np.ndarray, " quantiles"]:
    return np.quantile(scores, np.linspace(0, 1, _QUANTILES)).astype(np.float32)


def _level(curve: np.ndarray, share: float) -> float:
    """That this share of the scores reaches."""
    if not 0 < share < 1:
        return 0.0 if share >= 1 else np.inf
    return float(np.interp(1 - share, np.linspace(0, 1, len(curve)), curve))


class NeuronLevels(NamedTuple):
    gains: Float[np.ndarray, " L"]
    curve: Float[np.ndarray, " quantiles"]

    def gate(self, share: float) -> Neurons:
        return Neurons(level=_level(self.curve, share), layer_gains=self.gains)

    def paced(self, target: float) -> Paced:
        return Paced(self.gate(1), np.append(self.curve[:0:-1], np.float32(0)), target)


@dataclasses.dataclass(frozen=True)
class Calibration:
    layer_kl: Float[np.ndarray, " L"]
    gains: Float[np.ndarray, "L E"]
    usage: Float[np.ndarray, "L E"]  # The share of tokens that chose each expert.
    impact_curve: Float[np.ndarray, " quantiles"]
    umia_curves: Float[np.ndarray, "phases quantiles"]
    alphas: Float[np.ndarray, " K"]  # What the search found under the latencies of r = 1, ..., K.
    beta_exponent: float
    target: Setting | None  # What it found under the user's own limits.
    neuron_gains: Float[np.ndarray, " L"] | None = None  # If the store has neurons' records.
    neuron_curve: Float[np.ndarray, " quantiles"] | None = None
    neuron_budget: Float[np.ndarray, " 1"] | None = None  # The most that the user's limits allow.

    @property
    def neuron_levels(self) -> NeuronLevels | None:
        if self.neuron_gains is None or self.neuron_curve is None:
            return None
        return NeuronLevels(self.neuron_gains, self.neuron_curve)

    def impact(self, budget: float) -> Impact:
        return Impact(level=self._level(self.impact_curve, budget), gains=self.gains)

    def umia(self, budget: float) -> Threshold:
        """The lowest Θ that keeps both phases within the budget, at the search's α."""
        alpha = float(np.interp(budget, np.arange(len(self.alphas)) + 1, self.alphas))
        prefill, decode = (self._level(curve, budget) for curve in self.umia_curves)
        return self.umia_at(Setting(max(prefill, decode / alpha), alpha))

    def umia_at(self, setting: Setting) -> Threshold:
        spatial = Spatial(self.beta_exponent, self.layer_kl)
        return Threshold(spatial, Temporal(setting.alpha), level=setting.level)

    def _level(self, curve: np.ndarray, budget: float) -> float:
        return _level(curve, budget / len(self.alphas))
