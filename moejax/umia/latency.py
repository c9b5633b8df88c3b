"""The latency estimator (RapidMoE, Equation 2), and the hardware profiles that hold its figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import pydantic
import scipy
import tomli_w

from moejax.errors import InputError, validated
from moejax.files import read_toml, replacing

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, pydantic.Field(ge=0, lt=1)]
_NEEDED: dict[str, tuple[str, ...]] = {
    "latency": ("sigma", "eta", "r_star"),
    "capacity": ("memory_bytes",),
    "rates": ("host_bytes_per_s", "exchange_s"),
}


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

    def most_refined(self, prefill: float, decode: float) -> float:
        """The largest r within both limits. It is negative if even r = 0 is too slow."""
        limit = min(prefill, (decode - self.sigma) / (1 - self.sigma))
        if limit >= 1:
            return limit * self.r_star
        return self.r_star - (1 - limit) / self.eta if self.eta else -1.0


def fit_latency(prefill: Sequence[float], decode: Sequence[float]) -> LatencyModel:
    """The least squares fit to a layer's times with 0, 1, 2, ... experts refined."""
    refined, fits = np.arange(len(prefill)), []
    for r_star in np.arange(2, 4 * len(prefill) - 3) / 4:
        # The time is a·max(1, r / r*) − b·max(0, r* − r), where η = b / a.
        terms = np.stack([np.maximum(1, refined / r_star), np.minimum(0, refined - r_star)], axis=1)
        (a, b), miss = scipy.optimize.nnls(terms, np.asarray(prefill) / max(prefill))
        fits.append((miss, float(r_star), min(b / a, 0.999 / max(1, r_star))))
    _, r_star, eta = min(fits)
    shape = list(map(LatencyModel(sigma=0, eta=eta, r_star=r_star).prefill, refined.tolist()))
    terms = np.stack([np.ones(len(shape)), shape], axis=1)
    (fixed, varying), _ = scipy.optimize.nnls(terms, np.asarray(decode) / max(decode))
    return LatencyModel(sigma=min(fixed / (fixed + varying), 0.999), eta=eta, r_star=r_star)


class Rates(pydantic.BaseModel, frozen=True, extra="forbid"):
    """What `doctor` measured. Those of a device are missing without a GPU."""

    host_bytes_per_s: Positive
    exchange_s: Positive
    device_bytes_per_s: Positive | None = None
    decode_kernel_bytes_per_s: Positive | None = None
    upload_bytes_per_s: Positive | None = None
    host_products_per_s: Positive | None = None  # Of a weight and an input, in a long prompt.
    device_products_per_s: Positive | None = None
    disk_bytes_per_s: Positive | None = None  # Not measured.


ByTokens = tuple[Positive, Positive, Positive, Positive]  # With 1, 4, 16 and 64 for each weight.


class KernelRates(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The host's kernels, as `doctor` measured them. docs/large-models.md explains each."""

    products_per_s_2_bits: ByTokens
    products_per_s_3_bits: ByTokens
    products_per_s_4_bits: ByTokens
    products_per_s_6_bits: ByTokens
    products_per_s_8_bits: ByTokens
    scattered_bytes_per_s: ByTokens
    whole_bytes_per_s: ByTokens
    float_products_per_s: Positive
    attention_products_per_s: Positive
    recurrent_values_per_s: Positive
    values_per_s: Positive
    call_s: Positive

    def scaled(self, factor: float) -> "KernelRates":
        """For so many times as many threads."""
        rates = self.model_dump(exclude={"call_s"})
        faster = {name: np.multiply(rate, factor).tolist() for name, rate in rates.items()}
        return KernelRates(**faster, call_s=self.call_s)


class Capacity(pydantic.BaseModel, frozen=True, extra="forbid"):
    memory_bytes: Positive
    gpus: Annotated[int, pydantic.Field(ge=0, le=64)] = 0
    gpu_bytes: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 0  # JAX's, of each.


class HardwareProfile(pydantic.BaseModel, frozen=True, extra="forbid"):
    version: Literal[1] = 1
    latency: LatencyModel
    neuron_latency: LatencyModel | None = None  # Where r is experts' worth of scattered neurons.
    capacity: Capacity | None = None
    rates: Rates | None = None
    kernels: KernelRates | None = None
    # The tables and figures that its file lacks, and that are the desktop's.
    borrowed: tuple[str, ...] = pydantic.Field(default=(), exclude=True)


def load_hardware(name: str | Path) -> HardwareProfile:
    """A shipped profile by its name, or a user's by the path of its TOML file."""
    given, desktop = read_toml("hardware", name), read_toml("hardware", "desktop")
    borrowed = []
    for table, keys in _NEEDED.items():
        if table not in given:
            given[table] = desktop[table]
            borrowed.append(table)
        elif isinstance(own := given[table], dict):
            has_gpu = table == "capacity" and own.get("gpus", own.get("gpu_bytes"))
            for key in keys + ("gpus", "gpu_bytes") * bool(has_gpu):
                if key not in own:
                    own[key] = desktop[table][key]
                    borrowed.append(f"{table}.{key}")
    return validated(HardwareProfile, given | {"borrowed": borrowed}, name)


def check_destination(path: Path) -> None:
    """A profile may replace only another, and needs a folder to go in."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path.exists():
        try:
            load_hardware(path.absolute())
        except InputError:
            raise InputError(f"{path} is not a hardware profile; choose another file") from None


def save_hardware(path: Path, profile: HardwareProfile) -> None:
    with replacing(path) as file:
        tomli_w.dump(profile.model_dump(exclude_none=True), file)
