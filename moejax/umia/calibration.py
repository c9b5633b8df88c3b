"""What `calibrate` measures, and the gates that follow from it for any budget."""

import dataclasses

import numpy as np
from jaxtyping import Float

from moejax.umia.gates import Impact, Threshold
from moejax.umia.modulators import Spatial, Temporal
from moejax.umia.search import Setting

_QUANTILES = 1025


def score_curve(scores: np.ndarray) -> Float[np.ndarray, " quantiles"]:
    return np.quantile(scores, np.linspace(0, 1, _QUANTILES)).astype(np.float32)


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
        unrefined = 1 - budget / len(self.alphas)
        if not 0 < unrefined < 1:
            return 0.0 if unrefined <= 0 else np.inf
        return float(np.interp(unrefined, np.linspace(0, 1, len(curve)), curve))
