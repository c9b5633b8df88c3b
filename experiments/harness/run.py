"""What an experiment is given, and the record of where it ran."""

import dataclasses
import functools
import importlib.metadata
import platform
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from harness.inputs import Inputs
from harness.saved import Saved, key_of
from host_ffi import Host


@dataclasses.dataclass(frozen=True)
class Run:
    settings: Any  # The keys of the experiment's TOML file, as attributes.
    inputs: Inputs
    saved: Saved

    @property
    def seed(self) -> int:
        return self.inputs.options.seed

    def timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`saved.once` for a timing, which holds only for this hardware, and `--retime` repeats."""
        key = key_of(function, arguments, hardware(self.inputs.options.threads))
        found = self.saved.get(key, fresh=self.inputs.options.retime)
        return self.saved.put(key, function(*arguments)) if found is None else found


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def versions() -> dict[str, str]:
    packages = ("moejax", "jax", "jaxlib", "numpy")
    return {"python": platform.python_version()} | {
        name: importlib.metadata.version(name) for name in packages
    }


@functools.cache
def hardware(threads: int | None) -> dict[str, Any]:
    host, info = Host.choose(threads=threads), Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return {
        "cpu": names[0] if names else platform.machine(),
        "instructions": host.isa,
        "threads": host.threads,
        "devices": [device.device_kind for device in jax.devices()],
    }
