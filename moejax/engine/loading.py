"""From a model's name to a split store, and to a model that runs."""

import functools
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from host_ffi import Host, available_cores
from moejax.backends.cpu import CpuBackend, host_devices
from moejax.backends.hybrid.memory import held_stacks
from moejax.backends.hybrid.settings import Hybrid
from moejax.backends.reference import ReferenceBackend
from moejax.calibration.own_text import write_windows
from moejax.distributed import job
from moejax.engine.executor import Engine
from moejax.engine.hybrid_loading import prepare, start_engine
from moejax.engine.mesh_loading import Parallel, load_parallel
from moejax.errors import InputError
from moejax.files import cache_folder, digest
from moejax.model import Model, checked_windows
from moejax.models.backend import Backend
from moejax.models.decoder import Decoder
from moejax.progress import Progress, quietly
from moejax.resplit.recipe import Recipe, load_recipe
from moejax.store.activations import Sample
from moejax.store.calibration import RECORD, read_calibration
from moejax.store.checkpoint import Checkpoint
from moejax.store.convert import write_store
from moejax.store.hub import download_side_files, is_hub_id, locate
from moejax.store.manifest import MANIFEST, VERSION, Origin, is_store, stored_layouts
from moejax.store.remote import RemoteShards
from moejax.store.split import SplitStore
from moejax.text.corpus import MAX_WINDOWS, WINDOW, read_corpus
from moejax.text.tokenizer import Tokenizer, has_tokenizer


def load(
    model: str | Path,
    backend: str | Hybrid | Backend | None = None,
    *,
    threads: int | None = None,
    progress: Progress = quietly,
    mesh: jax.sharding.Mesh | None = None,
    **parallel: Any,
) -> Model:
    """Loads a split store, a Hugging Face folder or a hub id.

    A store runs by default on `hybrid` if JAX has a GPU, and otherwise on `cpu`. A checkpoint runs
    unquantized on `reference`; on any other backend it is first converted, into the cache.

    With a `mesh`, experts are divided among its devices; `parallel` may then have `policy`,
    `slots`, `group`, `pool`, `cluster` and `overlap`.
    """
    settings, converting_threads = Parallel(**parallel), threads
    if mesh is None and parallel:
        raise InputError(f"{next(iter(parallel))} needs a mesh, as from moejax.distributed.init()")
    if mesh is not None:
        backend = backend or default_backend()
        threads = max(1, available_cores() // job.current().sharers) if threads is None else threads
    chosen = _backend(backend, threads) if isinstance(backend, str) else backend
    if mesh is not None and not isinstance(chosen, CpuBackend | Hybrid):
        raise InputError("a mesh needs the cpu or the hybrid backend")
    if isinstance(chosen, Hybrid):
        chosen.find_devices()  # Before a download.
    recipe = load_recipe(chosen.recipe if isinstance(chosen, Hybrid) else "default")
    converts = chosen is not None and not isinstance(chosen, ReferenceBackend)
    folder = locate(model, (recipe, cache_folder()) if converts else None)
    _cache_programs_on_disk()
    if not is_store(folder):
        checkpoint, chosen = Checkpoint(folder), chosen or ReferenceBackend()
        if isinstance(chosen, ReferenceBackend):
            return Model(folder, checkpoint.fingerprint, _host_engine(chosen, checkpoint.load))
        if isinstance(chosen, Hybrid) and mesh is None:  # Before a conversion.
            architecture = checkpoint.architecture
            prepare(
                chosen, choose_host(threads), architecture, stored_layouts(architecture, recipe)
            )
        origin = _origin(model, checkpoint, recipe)
        folder = _cached_store(checkpoint, origin, converting_threads, progress)
    store, chosen = SplitStore(folder), chosen or _backend(default_backend(), threads)
    identity = digest(store.manifest, store.architecture)
    if mesh is not None and isinstance(chosen, CpuBackend | Hybrid):
        return load_parallel(store, identity, chosen, choose_host(threads), mesh, settings)
    if isinstance(chosen, Hybrid):
        engine: Engine = _hybrid_engine(store, chosen, threads)
    else:
        engine = _host_engine(chosen, functools.partial(store.load, chosen))
    return Model(folder, identity, engine)


def default_backend() -> str:
    return "hybrid" if jax.default_backend() == "gpu" else "cpu"


def _cached_store(
    checkpoint: Checkpoint, origin: Origin, threads: int | None, progress: Progress
) -> Path:
    name = re.sub(r"[^\w.-]+", "-", Path(origin.source).name)[:64]
    versions = cache_folder() / "stores" / f"{name}-{digest(origin.source, origin.recipe)}"
    folder = versions / digest(VERSION, origin)
    if not (folder / MANIFEST).exists():
        with jax.default_device(host_devices()[0]):
            write_store(checkpoint, origin, folder, choose_host(threads), progress)
        # Stores of what the source held before it changed would never be used again.
        for outdated in {path.parent for path in versions.glob(f"*/{MANIFEST}")} - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
    return folder


def _host_engine(backend: Backend, read: Callable[[], Decoder]) -> Engine:
    """Where a GPU is JAX's default, weights that are committed to the CPU draw programs there."""
    if jax.default_backend() == "cpu":
        return Engine(backend, read())
    with jax.default_device(device := host_devices()[0]):
        return Engine(backend, jax.device_put(read(), device), device)


def _hybrid_engine(store: SplitStore, settings: Hybrid, threads: int | None) -> Engine:
    architecture, layouts = store.architecture, store.manifest.dense | store.manifest.experts
    backend, plan = prepare(settings, choose_host(threads), architecture, layouts)
    usage = None
    if 0 < plan.share < 1 and (store.folder / RECORD).exists():
        usage = read_calibration(store.folder).usage
    dense, held = store.read_dense(), dict.fromkeys(held_stacks(layouts), plan.share)
    return start_engine(backend, plan, architecture, dense, store.map_experts(backend, held), usage)


def convert(
    model: str | Path,
    output: str | Path,
    recipe: str | Path = "default",
    *,
    calibration: str | Path | None = None,
    calibration_windows: int = 64,
    stream: bool = False,
    threads: int | None = None,
    progress: Progress = quietly,
) -> SplitStore:
    """Writes a split store of a Hugging Face folder or a hub id. Run it again to resume.

    `calibration` is a file of text, or "auto" to have the model write its own. With `stream`, a hub
    model's shards are fetched as they are needed and deleted after.
    """
    host, chosen = choose_host(threads), load_recipe(recipe)
    if not 1 <= calibration_windows <= MAX_WINDOWS:
        raise InputError(f"calibration takes from 1 to {MAX_WINDOWS} windows")
    text = None if calibration in (None, "auto") else read_corpus(Path(calibration or ""))
    output = Path(output).expanduser().resolve()
    checkpoint = _open_source(model, (chosen, output), stream=stream)
    folder = checkpoint.folder
    architecture, name, sample = checkpoint.architecture, None, None
    if text is not None:
        tokenizer = Tokenizer(folder) if has_tokenizer(folder) else None
        windows = checked_windows(
            architecture, tokenizer, text.strip(), calibration_windows, WINDOW, spread=True
        )
        name = digest(windows.tolist())
        sample = Sample(lambda: windows, windows.shape, ReferenceBackend())
    elif calibration:
        size = min(WINDOW, architecture.context)

        def write() -> np.ndarray:
            recipe = load_recipe("default")
            source = _open_source(model, (recipe, cache_folder()), stream=stream)
            plain = _cached_store(source, _origin(model, source, recipe), threads, progress)
            return write_windows(
                load(plain, "cpu", threads=threads), calibration_windows, size, progress
            )

        name = f"auto:{calibration_windows}"
        sample = Sample(write, (calibration_windows, size), ReferenceBackend())
    origin = _origin(model, checkpoint, chosen, name)
    _cache_programs_on_disk()
    with jax.default_device(host_devices()[0]):
        write_store(checkpoint, origin, output, host, progress, sample)
    return SplitStore(output)


def _open_source(model: str | Path, conversion: tuple[Recipe, Path], *, stream: bool) -> Checkpoint:
    if stream and is_hub_id(model):
        folder = download_side_files(str(model))
        return Checkpoint(folder, functools.partial(RemoteShards, str(model), folder))
    if is_store(folder := locate(model, conversion)):
        raise InputError(f"{model} is already a split store; convert the original checkpoint")
    if stream:
        raise InputError(f"{model} is a folder, and only a hub model's shards can be streamed")
    return Checkpoint(folder)


def _origin(
    model: str | Path, checkpoint: Checkpoint, recipe: Recipe, calibration: str | None = None
) -> Origin:
    return Origin(
        source=str(checkpoint.folder if Path(model).expanduser().is_dir() else model),
        fingerprint=checkpoint.fingerprint,
        recipe=recipe,
        calibration=calibration,
        streamed=checkpoint.remote is not None,
    )


def choose_host(threads: int | None) -> Host:
    try:
        return Host.choose(threads=threads)
    except ValueError as error:
        raise InputError(str(error)) from None


def _backend(name: str, threads: int | None) -> Backend | Hybrid:
    if name == "hybrid":
        return Hybrid()
    if name == "reference":
        return ReferenceBackend()
    if name != "cpu":
        raise InputError(f"unknown backend {name!r}; choose cpu, hybrid or reference")
    return CpuBackend(choose_host(threads))


def _cache_programs_on_disk() -> None:
    """Turns on JAX's persistent cache, unless the user has configured it."""
    # Not in a job: processes can hang when some take a program from it and others compile.
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
