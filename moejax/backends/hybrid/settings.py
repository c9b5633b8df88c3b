"""What a user may choose of the hybrid backend."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, get_args

import jax

from host_ffi import Host, default_threads
from host_ffi.exchange import MAX_DEADLINE
from kernels_pallas.blocks import Mode
from moejax.backends.cpu import choose_host, host_devices
from moejax.backends.hybrid.support import default_platform, local_gpus, require_supported
from moejax.errors import InputError

LONG_PROMPT = 2048
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# Each baseline's recipe, and the settings that make this runtime behave like it.
BASELINES: dict[str, tuple[str, dict[str, Any]]] = {
    "ktransformers": ("unsplit", {"device_memory": "0%", "long_prompt": 0}),
    "hybrimoe": ("unsplit", {"long_prompt": 0}),
    "apex-c": ("separate", {"long_prompt": 0}),
    "apex-g": ("separate", {"long_prompt": 0, "misses": "fetch"}),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Hybrid:
    """Pass it to `load` as the backend. docs/gpu.md explains each setting."""

    device_memory: int | str | None = None  # For each device: bytes, "20GB", or "25%" of the base.
    devices: int = 1
    device: Literal["gpu", "cpu"] | None = None  # By default JAX's.
    kernels: Mode | None = None  # By default "pallas" on a GPU, and "twin" on a CPU.
    cache_tokens: int | None = None  # The budget keeps room for a cache of this many.
    long_prompt: int | None = None  # Longer steps stream their weights; 0 is never.
    misses: Literal["host", "fetch"] | None = None  # Of what the device lacks; by default "host".
    baseline: str | None = None
    deadline: float = 60.0  # Seconds that the device waits for one job on the host.
    sequences: int | None = None  # The budget keeps room for the state of this many at once.

    def __post_init__(self) -> None:
        for name, choices in [
            ("device", ("gpu", "cpu")),
            ("kernels", get_args(Mode)),
            ("misses", ("host", "fetch")),
            ("baseline", tuple(BASELINES)),
        ]:
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = _one_of(name, value, choices)
        for name, value in BASELINES[self.baseline][1].items() if self.baseline else ():
            if getattr(self, name) not in (None, value):
                raise InputError(f"the baseline {self.baseline} sets {name} to {value}")
            vars(self)[name] = value
        limits = {"devices": (1, 64), "cache_tokens": (1, 2**31 - 1), "long_prompt": (0, 16384)}
        for name, (least, most) in (limits | {"sequences": (1, 256)}).items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{name} must be a whole number from {least} to {most}: {value!r}")
        if not 0 < self.deadline <= MAX_DEADLINE:
            raise InputError(f"the deadline must be above 0 and at most {MAX_DEADLINE:g} seconds")
        self.budget()

    @property
    def recipe(self) -> str:
        """What a checkpoint is converted with."""
        return BASELINES[self.baseline][0] if self.baseline else "default"

    def budget(self) -> tuple[int | None, float | None]:
        """Bytes for each device, or the share of the base weights to hold, or neither."""
        if self.device_memory is None:
            return None, None
        text = str(self.device_memory).strip().lower()
        match = re.fullmatch(r"([0-9]{1,18}\.?[0-9]*|\.[0-9]+) *(?:(%)|([kmgt]i?|)b?)", text)
        if match and match[2] and float(match[1]) <= 100:
            return None, float(match[1]) / 100
        # A small number without a unit is more probably a share, or gigabytes.
        if match and not match[2] and (text[-1].isalpha() or float(match[1]) >= 1000):
            return int(float(match[1]) * _UNITS[match[3]]), None
        raise InputError(
            "device memory is a size such as 20GB or 512MiB, or a share of the base weights from"
            f" 0% to 100%, not {self.device_memory!r}"
        )

    def platform(self) -> str:
        """Raises if that is a GPU, and JAX has none."""
        if self.kernels == "pallas" and self.device == "cpu":
            raise InputError("Pallas kernels compile only for a GPU; interpret them on a CPU")
        if self.device == "gpu" or self.kernels == "pallas":
            return local_gpus()[0].platform
        return self.device or default_platform()

    def find_devices(self) -> list[jax.Device]:
        """Refuses a card, a driver or a version of JAX that is not supported."""
        platform = self.platform()
        found = local_gpus() if platform == "gpu" else host_devices()
        if len(found) < self.devices:
            hint = "; JAX_NUM_CPU_DEVICES makes more" * (platform != "gpu")
            raise InputError(
                f"{self.devices} devices were asked for, but JAX has {len(found)}{hint}"
            )
        require_supported(found[: self.devices])
        return found[: self.devices]


def _one_of(name: str, value: object, choices: Collection[str]) -> str:
    if (chosen := str(value).strip().lower()) not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return chosen


def host_beside(devices: Sequence[jax.Device], threads: int | None, sharers: int = 1) -> Host:
    """For devices that take turns with the host's cores, which so many `sharers` divide."""
    gpus = sum(device.platform == "gpu" for device in devices)
    return choose_host(default_threads(gpus, sharers) if threads is None else threads)


def capability(device: jax.Device) -> int:
    """90 for sm_90. A CPU, which only interprets, counts as the oldest supported GPU."""
    return 80 if device.platform == "cpu" else int(device.compute_capability.replace(".", ""))
