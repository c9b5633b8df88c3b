"""The options of every command that loads a model to run it."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import moejax
from moejax.cli.common import Revision, Threads, stay_on_host, with_options
from moejax.cli.processes import NODES_HELP, TIMEOUT_HELP
from moejax.errors import InputError
from moejax.progress import Progress

if TYPE_CHECKING:
    from jax.sharding import Mesh


def _option(kind: type, text: str) -> Any:
    return Annotated[kind | None, typer.Option(help=text, show_default=False)]


_HYBRID = {
    "device_memory": _option(str, "For each GPU: a size such as 20GB, or 25% of the base weights."),
    "devices": _option(int, "Divide the layers among this many GPUs."),
    "device": _option(str, "gpu, or cpu to try the hybrid backend without one."),
    "kernels": _option(str, "pallas, interpret or twin (plain JAX)."),
    "cache_tokens": _option(
        int, "The context that the device budget keeps room for. [up to 65536]"
    ),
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
    "revision": Revision,
    "cache_bits": _option(int, "For each value in the key-value cache: 16, or on cpu 8. [16]"),
} | _HYBRID
_MESH = {
    "processes": _option(int, "Divide the experts among this many processes, started here."),
    "policy": _option(str, "What fills the slots: waterfill, exact, vexpert, eplb, vanilla."),
    "slots": _option(int, "For each device and layer. [1]"),
    "cluster": _option(str, "The profile of costs by which slots are filled. [paper]"),
    "overlap": Annotated[bool | None, typer.Option("--overlap", help="Two-batch overlap.")],
    "nodes": _option(int, NODES_HELP),
    "timeout": _option(float, f"{TIMEOUT_HELP} [300]"),
    "coordinator": _option(str, "Join a job at this host:port, in place of starting one."),
    "process": _option(int, "With --coordinator: which of the processes this is, from 0."),
}


class Loader:
    """Loads models as the options say."""

    def __init__(self, backend: str | None, threads: int | None, **options: Any) -> None:
        self.threads, self._backend, self.revision = threads, backend, options.get("revision")
        self._cache_bits = 16 if options.get("cache_bits") is None else options["cache_bits"]
        self._hybrid, self._mesh = (
            {name: options[name] for name in names if options.get(name) is not None}
            for names in (_HYBRID, _MESH)
        )
        if self._hybrid and backend not in (None, "hybrid"):
            option = next(iter(self._hybrid)).replace("_", "-")
            raise InputError(f"--{option} is for the hybrid backend, not for {backend}")
        for option, needed in [("nodes", "processes"), ("process", "coordinator")]:
            if option in self._mesh and needed not in self._mesh:
                raise InputError(f"--{option} needs --{needed}")

    @property
    def has_mesh(self) -> bool:
        return bool(self._mesh)

    @property
    def starts_processes(self) -> bool:
        from moejax.distributed.launch import COORDINATOR
        from moejax.distributed.schedulers import scheduled_seat

        joined = "coordinator" in self._mesh or COORDINATOR in os.environ or scheduled_seat()
        return "processes" in self._mesh and not joined

    def run_in_processes(self, *more_arguments: object, **more_options: Any) -> int:
        """Runs this command again in each process, and returns the job's status."""
        from moejax.distributed.launch import launch
        from moejax.vexpert.planner import parse_policy

        parse_policy(self._mesh.get("policy", "vanilla"))
        command = [sys.executable, "-m", "moejax", sys.argv[1], *map(str, more_arguments)]
        options = self._given("processes", "nodes", "timeout")
        return launch([*command, *sys.argv[2:]], **options, **more_options, one_voice=True)

    def join(self) -> "Mesh | None":
        """Joins the job, if the options ask for one. Loading a model does so too."""
        from moejax.backends.hybrid.support import starting_jax

        if not self._mesh:
            return None
        if self._backend == "cpu":
            stay_on_host()
        with starting_jax():
            return moejax.distributed.init(
                **self._given("coordinator", "processes", "process", "timeout")
            )

    def __call__(self, model: str, progress: Progress, **room: Any) -> "moejax.Model":
        """If there is a device budget, it keeps room for these `cache_tokens` and `sequences`."""
        from moejax.loading import default_backend

        backend: Any = self._backend
        room = {} if self._mesh else room
        if self._hybrid or (room and (backend or default_backend()) == "hybrid"):
            room = {name: count for name, count in room.items() if count}
            backend = moejax.Hybrid(**self._hybrid | room)
            _make_cpu_devices(backend.devices)
        if backend == "cpu":
            stay_on_host()
        parallel = self._given("policy", "slots", "cluster", "overlap") | {"mesh": self.join()}
        backend = backend or default_backend()
        return moejax.load(
            model,
            backend,
            threads=self.threads,
            revision=self.revision,
            cache_bits=self._cache_bits,
            progress=progress,
            **parallel,
        )

    def _given(self, *names: str) -> dict[str, Any]:
        return {name: self._mesh[name] for name in names if name in self._mesh}


def own_store(store: Path) -> Path:
    """The folder of a store that a command is going to change."""
    from moejax.store.hub import is_hub_id, local_path
    from moejax.store.manifest import require_store

    if is_hub_id(str(store)):
        raise InputError(
            f"{store} is not a folder; to change a store that is on the hub, make your own copy"
            f" with `hf download {store} --local-dir DIR`"
        )
    require_store(folder := local_path(store))
    return folder


def load_reference(
    name: str | None, revision: str | None, threads: int | None
) -> "moejax.Model | None":
    if name is None and revision is not None:
        raise InputError("--reference-revision needs --reference")
    return None if name is None else moejax.load(name, threads=threads, revision=revision)


def _make_cpu_devices(count: int) -> None:
    import jax

    if count > max(1, jax.config.values["jax_num_cpu_devices"]):
        jax.config.update("jax_num_cpu_devices", count)


def _with_options(options: dict[str, Any], command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command some options in place of its parameter `load`, which gets a `Loader`."""
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in options.items()
    ]

    @functools.wraps(command)
    def checked(**arguments: Any) -> None:
        if gates := arguments.get("gate") or arguments.get("gates") or arguments.get("rules"):
            from moejax.cli.gates import require_saved

            names = [gates] if isinstance(gates, str) else gates
            require_saved(names, arguments["model"], arguments["load"].revision)
        command(**arguments)

    return with_options("load", Loader, parameters, checked)


loads_a_model = functools.partial(_with_options, _OPTIONS)
loads_a_model_on_a_mesh = functools.partial(_with_options, _OPTIONS | _MESH)
# A server has a cache of a fixed size on every backend, and so its own option for it.
loads_a_model_to_serve = functools.partial(
    _with_options, {name: each for name, each in _OPTIONS.items() if name != "cache_tokens"} | _MESH
)
