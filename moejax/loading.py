"""From a model's name to a model that runs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from host_ffi.memory import memory_limit
from moejax.backends.cpu import CpuExperts, choose_host, cpu_backend, host_devices
from moejax.backends.hybrid.memory import held_stacks
from moejax.backends.hybrid.settings import Hybrid, host_beside
from moejax.backends.hybrid.support import default_platform
from moejax.backends.reference import ReferenceBackend
from moejax.distributed import job
from moejax.distributed.programs import write_from_this_process
from moejax.engine.caches import CacheAllocator, host_cache_tokens
from moejax.engine.executor import Executor, Limits
from moejax.errors import InputError
from moejax.files import cache_folder, digest
from moejax.model import Model
from moejax.models.backend import Backend
from moejax.models.decoder import Decoder
from moejax.neuron_levels import own_levels
from moejax.progress import Progress, quietly
from moejax.store.cached import cached_store
from moejax.store.calibration import RECORD, read_calibration
from moejax.store.checkpoint import Checkpoint
from moejax.store.hub import locate
from moejax.store.manifest import is_store, stored_layouts
from moejax.store.model_config import note_adapter
from moejax.store.recipe_choice import choose_recipe
from moejax.store.split import SplitStore, again_if_revised
from moejax.umia.calibration import NeuronLevels


@again_if_revised
def load(
    model: str | Path,
    backend: str | Hybrid | Backend | None = None,
    *,
    threads: int | None = None,
    revision: str | None = None,
    cache_bits: int = 16,
    progress: Progress = quietly,
    mesh: Mesh | None = None,
    **parallel: Any,
) -> Model:
    """Loads a split store, a Hugging Face folder or a hub id, which may have a `revision`.

    A store runs by default on `hybrid` if JAX has a GPU, and otherwise on `cpu`. A checkpoint runs
    unquantized on `reference`; on any other backend it is first converted, into the cache.
    On `cpu`, a `cache_bits` of 8 nearly halves the key-value cache.

    With a `mesh`, experts are divided among its devices; `parallel` may then have `policy`,
    `slots`, `group`, `pool`, `cluster` and `overlap`.
    """
    if mesh is None and parallel:
        raise InputError(f"{next(iter(parallel))} needs a mesh, as from moejax.distributed.init()")
    if mesh is not None:  # What only some backends need is imported late, for a quick start.
        from moejax.engine.mesh_loading import Parallel, check_mesh, load_on_mesh, mesh_host

        settings, backend = Parallel(**parallel), backend or default_backend()
    if cache_bits != 16:
        _check_cache_bits(cache_bits, backend or default_backend(), mesh)
        backend = cpu_backend(choose_host(threads), cache_bits)
    chosen = _backend(backend, threads) if isinstance(backend, str) else backend
    hybrid = chosen if isinstance(chosen, Hybrid) else None
    converts = chosen is not None and not isinstance(chosen, ReferenceBackend)
    if mesh is not None and not converts:
        raise InputError("a mesh needs the cpu or the hybrid backend")
    if mesh is not None:  # Before a download.
        check_mesh(mesh, hybrid)
    elif hybrid:
        hybrid.find_devices()
    recipe = hybrid.recipe if hybrid else "default"
    folder = locate(model, (recipe, cache_folder()) if converts else None, revision)
    cache_programs_on_disk()
    if not is_store(folder):
        checkpoint = Checkpoint(folder, progress=progress)
        if not converts:
            reference: Any = chosen or ReferenceBackend()
            executor = host_executor(reference, checkpoint.load)
            return Model(folder, digest(checkpoint.weights_hash, checkpoint.architecture), executor)
        choice = choose_recipe(recipe, checkpoint.config)
        if hybrid and mesh is None:  # Before a conversion.
            from moejax.engine.hybrid import prepare

            layouts = stored_layouts(checkpoint.architecture, choice.recipe)
            prepare(hybrid, choose_host(threads), checkpoint.architecture, layouts)
        folder = cached_store(model, checkpoint, choice, choose_host(threads), progress, revision)
    note_adapter(folder)
    store, chosen = SplitStore(folder), chosen or _backend(default_backend(), threads)
    if mesh is not None:
        executor = load_on_mesh(store, hybrid, mesh_host(mesh, threads), mesh, settings)
    elif isinstance(chosen, Hybrid):
        executor = _hybrid_executor(store, chosen, threads)
    else:
        executor = host_executor(chosen, lambda: store.load(chosen))
    levels = functools.partial(_own_levels, threads=threads, progress=progress)
    return Model(folder, lambda: store.identity, executor, levels)


def default_backend() -> str:
    return "hybrid" if default_platform() == "gpu" else "cpu"


def cache_programs_on_disk() -> None:
    """Turns on JAX's persistent cache, unless the user has configured it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = cache_folder() / "programs"
        if process := jax.process_index():
            folder /= f"process-{process}"
            write_from_this_process()
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def host_executor(backend: Backend, read: Callable[[], Decoder]) -> Executor:
    """Where a GPU is JAX's default, arrays that are committed to the CPU draw programs there."""
    if jax.default_backend() == "cpu":
        mesh, params = None, read()
    else:
        with jax.default_device(device := host_devices()[0]):
            mesh = Mesh(np.array([device]), (job.AXIS,))
            params = jax.device_put(read(), NamedSharding(mesh, jax.P()))
    # On `reference`, every token reads the whole cache.
    limits = Limits(cache_tokens=4096) if isinstance(backend, ReferenceBackend) else Limits()
    if isinstance(backend.experts, CpuExperts):
        limits = Limits(cache_tokens=host_cache_tokens(params, backend.ops, memory_limit()))
    return Executor(backend, params, CacheAllocator(params.architecture, backend.ops, mesh), limits)


def _hybrid_executor(store: SplitStore, settings: Hybrid, threads: int | None) -> Executor:
    from moejax.engine.hybrid import HybridExecutor, prepare

    host = host_beside(settings.find_devices(), threads)
    layouts = store.manifest.dense | store.manifest.experts
    setup, usage = prepare(settings, host, store.architecture, layouts), None
    if 0 < setup.plan.share < 1 and (store.folder / RECORD).exists():
        usage = read_calibration(store.folder).usage
    dense, held = (
        store.read_dense(for_gpu=True),
        dict.fromkeys(held_stacks(layouts), setup.plan.share),
    )
    return HybridExecutor(setup, dense, store.map_experts(setup.backend.experts, held), usage)


def _own_levels(model: Model, threads: int | None, progress: Progress) -> NeuronLevels:
    def on_cpu() -> Model:
        is_on_cpu = isinstance(model.executor.backend.experts, CpuExperts)
        if is_on_cpu and model.identity == model.stored_identity:
            return model
        store, backend = SplitStore(model.folder), cpu_backend(choose_host(threads))
        executor = host_executor(backend, lambda: store.load(backend, preload=False))
        return Model(model.folder, model.stored_identity, executor)

    return own_levels(model, on_cpu, progress)


def _check_cache_bits(bits: int, backend: object, mesh: Mesh | None) -> None:
    if bits != 8:
        raise InputError(f"the cache can have 8 or 16 bits for a value, not {bits!r}")
    if backend != "cpu" or mesh is not None:
        raise InputError("an 8-bit cache needs the backend named cpu, without a mesh")


def _backend(name: str, threads: int | None) -> Backend | Hybrid:
    if name == "hybrid":
        return Hybrid()
    if name == "reference":
        return ReferenceBackend()
    if name != "cpu":
        raise InputError(f"unknown backend {name!r}; choose cpu, hybrid or reference")
    return cpu_backend(choose_host(threads))
