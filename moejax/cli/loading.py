"""The options of every command that loads a model to run it."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

import moejax
from moejax.cli.common import Threads, stay_on_host
from moejax.errors import InputError
from moejax.progress import Progress


def _option(kind: type, text: str) -> Any:
    return Annotated[kind | None, typer.Option(help=text, show_default=False)]


_HYBRID = {
    "device_memory": _option(str, "For each GPU: a size such as 20GB, or 25% of the base weights."),
    "devices": _option(int, "Divide the layers among this many GPUs."),
    "device": _option(str, "gpu, or cpu to try the hybrid backend without one."),
    "kernels": _option(str, "pallas, interpret or twin (plain JAX)."),
    "cache_tokens": _option(int, "The context that the device budget keeps room for. [8192]"),
    "long_prompt": _option(int, "Stream weights to the GPU for longer prompts; 0 is never."),
    "baseline": _option(str, "Run as ktransformers, hybrimoe, apex-c or apex-g."),
    "deadline": _option(float, "Seconds that the GPU waits for a job on the host. [60]"),
}
_OPTIONS = {
    "backend": _option(
        str,
        "hybrid (the default with a GPU), cpu (without), or reference (plain JAX; a checkpoint"
        " stays whole).",
    ),
    "threads": Threads,
} | _HYBRID


class Loader:
    """Loads models as the options say."""

    def __init__(self, backend: str | None, threads: int | None, **hybrid: Any) -> None:
        self.threads, self._backend = threads, backend
        self._hybrid = {name: value for name, value in hybrid.items() if value is not None}
        if self._hybrid and backend not in (None, "hybrid"):
            option = next(iter(self._hybrid)).replace("_", "-")
            raise InputError(f"--{option} is for the hybrid backend, not for {backend}")

    def __call__(self, model: str, progress: Progress) -> "moejax.Model":
        from moejax.runtime.loading import default_backend

        backend: Any = self._backend
        if self._hybrid:
            backend = moejax.Hybrid(**self._hybrid)
            _make_cpu_devices(backend.devices)
        if backend == "cpu":
            stay_on_host()
        backend = backend or default_backend()
        return moejax.load(model, backend, threads=self.threads, progress=progress)


def _make_cpu_devices(count: int) -> None:
    import jax

    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        jax.config.update("jax_num_cpu_devices", count)


def loads_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command these options in place of its parameter `load`, which gets a `Loader`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        load = Loader(**{name: arguments.pop(name) for name in _OPTIONS})
        command(load=load, **arguments)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "load"]
    own += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _OPTIONS.items()
    ]
    vars(with_options)["__signature__"] = inspect.Signature(own)
    with_options.__annotations__ = {each.name: each.annotation for each in own}
    return with_options
