"""The frontier search for UMIA's (Θ, α) (RapidMoE, Algorithm 2)."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from moejax.errors import InputError
from moejax.umia.latency import LatencyModel

PREFILL_WEIGHT, DECODE_WEIGHT = 1.5, 1.0
ALPHAS = np.linspace(1, 1.5, 101)[1:]


class Setting(NamedTuple):
    level: float  # Θ
    alpha: float


class Limits(NamedTuple):
    """Latencies relative to those with r* experts refined."""

    prefill: float
    decode: float


@dataclasses.dataclass(frozen=True)
class Prompt:
    """Sorted scores g / β of one prompt's choices. They give r at any setting without a new run."""

    prefill: Float[np.ndarray, " N"]
    decode: Float[np.ndarray, " M"]
    per_token: int

    @classmethod
    def pooled(cls, prompts: Sequence["Prompt"]) -> "Prompt":
        prefill = np.sort(np.concatenate([prompt.prefill for prompt in prompts]))
        decode = np.sort(np.concatenate([prompt.decode for prompt in prompts]))
        return cls(prefill, decode, prompts[0].per_token)

    def refined(self, setting: Setting) -> tuple[float, float]:
        """The mean of r in prefill and in decode."""
        level, alpha = setting
        return self._above(self.prefill, level), self._above(self.decode, level * alpha)

    def _above(self, scores: np.ndarray, level: float) -> float:
        below = scores.searchsorted(scores.dtype.type(level))
        return self.per_token * (1 - int(below) / len(scores))


def level_grid(prompts: Sequence[Prompt], count: int = 1000) -> Float[np.ndarray, " levels"]:
    """Values of Θ from refining everything to refining nothing, evenly spaced in r.

    The paper's 100 even steps over (0, 1) would move r by a whole expert at a time.
    """
    pooled = Prompt.pooled(prompts)
    beyond = 2 * max(pooled.prefill[-1], pooled.decode[-1])
    return np.unique([0, *np.quantile(pooled.prefill, np.linspace(0, 1, count)), beyond])


def check_limits(latency: LatencyModel, limits: Limits) -> None:
    for phase, limit, least in zip(
        Limits._fields, limits, (latency.prefill(0), latency.decode(0)), strict=True
    ):
        if not limit >= least:
            raise InputError(
                f"no setting meets a {phase} latency of {limit:g}: with nothing refined it is"
                f" {least:.4g}, so ask for at least that"
            )


def frontier_search(
    prompts: Sequence[Prompt],
    losses: Callable[[Setting], tuple[float, float]],
    latency: LatencyModel,
    limits: Limits,
    levels: Sequence[float] | np.ndarray,
    alphas: Sequence[float] | np.ndarray = ALPHAS,
) -> Setting:
    """The setting with the least 1.5 · KL_prefill + KL_decode within the limits.

    Each prompt nominates its first feasible setting, as in the paper. A nominee that suits one
    prompt may break the limits over all of them, so those are dropped and the whole set nominates
    one too. `losses` runs the model; it is not asked about a nominee that another beats in both
    phases, since loss grows with the threshold.
    """
    check_limits(latency, limits)
    whole = Prompt.pooled(prompts)

    def within(prompt: Prompt, setting: Setting) -> tuple[bool, bool]:
        prefill, decode = prompt.refined(setting)
        return latency.prefill(prefill) <= limits.prefill, latency.decode(decode) <= limits.decode

    def first_feasible(prompt: Prompt) -> Setting | None:
        for level in levels:
            if all(within(prompt, Setting(level, alphas[-1]))):
                settings = (Setting(float(level), float(alpha)) for alpha in alphas)
                return next(setting for setting in settings if all(within(prompt, setting)))
        return None

    nominees = {first_feasible(prompt) for prompt in [*prompts, whole]}
    frontier: list[Setting] = []
    for setting in sorted(each for each in nominees if each and all(within(whole, each))):
        if all(setting.level * setting.alpha < kept.level * kept.alpha for kept in frontier):
            frontier.append(setting)
    if not frontier:
        raise InputError("no setting on the grid meets the latency limits; add higher levels")
    if len(frontier) == 1:
        return frontier[0]
    return min(frontier, key=lambda each: np.dot(losses(each), (PREFILL_WEIGHT, DECODE_WEIGHT)))
