"""Which experts the devices hold: the most used, changed only where that repays the copy."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

HALF_LIFE = 4096  # Tokens after which a use counts half.
PRIOR_TOKENS = 1024  # What the calibration text's usage is worth.
# Copying an expert takes about as long as the host does to compute this many misses of it.
_COPY_COST = 8


def choose_slots(
    slot: Int[np.ndarray, "L E"], uses: Float[np.ndarray, "L E"], spans: Sequence[range], slots: int
) -> Int[np.ndarray, "L E"]:
    """Each expert's slot on its layer's device, or -1. One that stays keeps its slot."""
    chosen = np.full_like(slot, -1)
    for span in spans:
        # Experts run along the first axis, so that ties spread evenly over the layers.
        old, worth = (each[span.start : span.stop].T.ravel() for each in (slot, uses))
        best = np.argsort(-(worth + _COPY_COST * (old >= 0)), kind="stable")[:slots]
        new = np.full_like(old, -1)
        new[best] = old[best]
        arriving = best[old[best] < 0]
        new[arriving] = np.setdiff1d(np.arange(slots), new)[: len(arriving)]
        chosen[span.start : span.stop] = new.reshape(slot.shape[1], -1).T
    return chosen


def add_uses(
    uses: Float[np.ndarray, "L E"], experts: Int[np.ndarray, "L T K"]
) -> Float[np.ndarray, "L E"]:
    flat = experts + np.arange(0, uses.size, uses.shape[1])[:, None, None]
    counts = np.bincount(flat.ravel(), minlength=uses.size).reshape(uses.shape)
    return uses * 0.5 ** (experts.shape[1] / HALF_LIFE) + counts
