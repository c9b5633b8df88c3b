"""The latency estimator (RapidMoE, Equation 2)."""

from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from moejax.files import read_settings

Share = Annotated[float, pydantic.Field(ge=0, lt=1)]


class LatencyModel(pydantic.BaseModel, frozen=True, extra="forbid"):
    """A layer's latency with r experts refined, relative to its latency with r*."""

    sigma: Share  # σ: the share of a decode step that synchronisation takes.
    eta: Share  # η: what each expert below r* saves, while the device is the slower side.
    r_star: Annotated[float, pydantic.Field(gt=0, le=4096)]  # Where host and device take as long.

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.eta * self.r_star > 1:
            raise ValueError("eta times r_star must be at most 1, or latency would be negative")
        return self

    def prefill(self, refined: float) -> float:
        if refined < self.r_star:
            return 1 - self.eta * (self.r_star - refined)
        return refined / self.r_star

    def decode(self, refined: float) -> float:
        return self.sigma + (1 - self.sigma) * self.prefill(refined)


class HardwareProfile(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1] = 1
    latency: LatencyModel


def load_hardware(name: str | Path) -> HardwareProfile:
    """A shipped profile by its name, or a user's by the path of its TOML file."""
    return read_settings(HardwareProfile, "hardware", name)
