"""Which experts the devices hold: the most used, changed only where that repays the copy."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

HALF_LIFE = 4096  # Tokens after which a use counts half.
PRIOR_TOKENS = 1024  # What the calibration text's usage is worth.
# Copying an expert takes about as long as the host does to compute this many misses of it.
_COPY_COST = 8


def choose_slots(
    contents: Int[np.ndarray, "devices slots"],
    uses: Float[np.ndarray, "L E"],
    spans: Sequence[range],
) -> Int[np.ndarray, "devices slots"]:
    """Each slot's expert, as layer · E + expert or -1. One that stays keeps its slot."""
    chosen, numbers = np.full_like(contents, -1), np.arange(uses.size).reshape(uses.shape)
    for old, new, span in zip(contents, chosen, spans, strict=True):
        own = numbers[span.start : span.stop].T.ravel()  # So that ties spread over the layers.
        worth = uses.flat[own] + _COPY_COST * np.isin(own, old)
        best = own[np.argsort(-worth, kind="stable")[: len(old)]]
        stays, arriving = np.isin(old, best), best[~np.isin(best, old)]
        new[stays] = old[stays]
        new[np.flatnonzero(~stays)[: len(arriving)]] = arriving
    return chosen


def add_uses(
    uses: Float[np.ndarray, "L E"], experts: Int[np.ndarray, "L T K"]
) -> Float[np.ndarray, "L E"]:
    flat = experts + np.arange(0, uses.size, uses.shape[1])[:, None, None]
    counts = np.bincount(flat.ravel(), minlength=uses.size).reshape(uses.shape)
    return uses * 0.5 ** (experts.shape[1] / HALF_LIFE) + counts
