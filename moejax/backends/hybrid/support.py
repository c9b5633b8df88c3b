"""Which cards, drivers and versions of JAX the kernels run with, and what to say of the others."""

import contextlib
import ctypes
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

import jax

from host_ffi.exchange import driver_problem
from moejax.errors import InputError

_OLDEST_JAX, _NEWEST_JAX = (0, 11, 2), (0, 12, 1)
_OLDEST_CARD, _NEWEST_CARD = 8, 12  # Major compute capabilities.
_DRIVERS = {13: 580, 12: 525}  # The first for each of JAX's CUDA plugins, in the order it prefers.
_DRIVER_LIBRARY = "libcuda.so.1"


def default_platform() -> str:
    """JAX's. It passes over a GPU whose driver is too old, without saying that this is why."""
    with starting_jax():
        platform = jax.default_backend()
    if platform != "gpu" and not jax.config.values["jax_platforms"] and (problem := _old_driver()):
        warnings.warn(f"the GPU is not used, because {problem}", stacklevel=1)
    return platform


@contextlib.contextmanager
def starting_jax() -> Iterator[None]:
    """For what may be JAX's first use of its devices, which fails if a plugin rejects the GPU."""
    try:
        yield
    except RuntimeError as error:
        if "Unable to initialize backend" not in str(error):
            raise
        raise InputError(f"JAX cannot start: {_old_driver() or error}") from None


def local_gpus() -> list[jax.Device]:
    """At least one, whether or not it is supported."""
    try:
        with starting_jax():
            return jax.local_devices(backend="gpu")
    except RuntimeError:
        raise _refusal(why_no_gpu()) from None


def why_no_gpu() -> str:
    return (
        _old_driver()
        or driver_problem()
        or _jax_problem()
        or f"JAX cannot use it: install jax[cuda13], or jax[cuda12] for a driver older than"
        f" {_DRIVERS[13]}, and leave JAX_PLATFORMS unset"
    )


def require_supported(devices: Sequence[jax.Device]) -> None:
    """Names everything that keeps the kernels from running on these. A CPU needs nothing."""
    if gpus := [each for each in devices if each.platform == "gpu"]:
        problems = *map(_card_problem, gpus), _old_driver() or driver_problem(), _jax_problem()
        if any(problems):
            raise _refusal(", and ".join(dict.fromkeys(filter(None, problems))))


def _refusal(problem: str) -> InputError:
    return InputError(f"a GPU was asked for, but {problem}; the cpu backend needs none")


def _card_problem(gpu: jax.Device) -> str | None:
    if not (match := re.fullmatch(r"([0-9]+)\.[0-9]", gpu.compute_capability)):
        return f"the {gpu.device_kind} is not NVIDIA's"
    if _OLDEST_CARD <= int(match[1]) <= _NEWEST_CARD:
        return None
    return (
        f"the {gpu.device_kind} has compute capability {match[0]}, where the kernels need"
        f" {_OLDEST_CARD}.0 to {_NEWEST_CARD}.x (CUDA_VISIBLE_DEVICES chooses among cards)"
    )


def _jax_problem() -> str | None:
    if _OLDEST_JAX <= jax.__version_info__[:3] <= _NEWEST_JAX:
        return None
    oldest, newest = (".".join(map(str, each)) for each in (_OLDEST_JAX, _NEWEST_JAX))
    python = " (those need Python 3.12, and this is 3.11)" * (sys.version_info < (3, 12))
    return (
        f"JAX {jax.__version__} is installed, where the kernels need {oldest} to {newest}{python}"
    )


def _old_driver() -> str | None:
    """Within one major version of CUDA, any driver serves any plugin."""
    installed = (each for each in _DRIVERS if importlib.util.find_spec(f"jax_cuda{each}_plugin"))
    if not (plugin := next(installed, None)) or not (cuda := _driver_cuda()) or cuda[0] >= plugin:
        return None
    return (
        f"the NVIDIA driver supports only CUDA {cuda[0]}.{cuda[1]}, and JAX's plugin is for CUDA"
        f" {plugin}: install a driver from {_DRIVERS[plugin]} on"
        + f", or jax[cuda{cuda[0]}] in place of jax[cuda{plugin}]"
        * (cuda[0] in _DRIVERS)
    )


def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, if there is one. Asking does not start it."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return divmod(version.value // 10, 100) if version.value else None
