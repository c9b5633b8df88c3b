"""From a model's name to a split store, and to a model that runs."""

import re
from pathlib import Path

import jax

from host_ffi import Host
from moejax.errors import InputError
from moejax.files import cache_folder, digest
from moejax.models.backend import Backend
from moejax.progress import Progress, quietly
from moejax.resplit.recipe import load_recipe
from moejax.runtime.cpu import CpuBackend
from moejax.runtime.model import Model
from moejax.runtime.reference import ReferenceBackend
from moejax.store.checkpoint import Checkpoint
from moejax.store.convert import write_store
from moejax.store.hub import locate
from moejax.store.manifest import MANIFEST, VERSION, Origin, is_store
from moejax.store.split import SplitStore


def load(
    model: str | Path,
    backend: str | Backend | None = None,
    *,
    threads: int | None = None,
    progress: Progress = quietly,
) -> Model:
    """Loads a split store, a Hugging Face folder or a hub id.

    A store runs on `cpu` by default. A checkpoint runs unquantized on `reference`; on any other
    backend it is first converted with the default recipe, into the cache.
    """
    chosen = _backend(backend, threads) if isinstance(backend, str) else backend
    folder = locate(model)
    _cache_programs_on_disk()
    if not is_store(folder):
        checkpoint, chosen = Checkpoint(folder), chosen or ReferenceBackend()
        if isinstance(chosen, ReferenceBackend):
            return Model(folder, checkpoint.fingerprint, chosen, checkpoint.load())
        origin = _origin(str(folder), checkpoint, "default")
        name = re.sub(r"[^\w.-]+", "-", Path(model).name)[:64]
        folder = cache_folder() / "stores" / f"{name}-{digest(VERSION, origin)}"
        if not (folder / MANIFEST).exists():
            write_store(checkpoint, origin, folder, _host(threads), progress)
    store, chosen = SplitStore(folder), chosen or _backend("cpu", threads)
    return Model(folder, digest(store.manifest), chosen, store.load(chosen))


def convert(
    model: str | Path,
    output: str | Path,
    recipe: str | Path = "default",
    *,
    threads: int | None = None,
    progress: Progress = quietly,
) -> SplitStore:
    """Writes a split store of a Hugging Face folder or a hub id. Run it again to resume."""
    host, folder = _host(threads), locate(model)
    if is_store(folder):
        raise InputError(f"{model} is already a split store; convert the original checkpoint")
    checkpoint, output = Checkpoint(folder), Path(output).expanduser().resolve()
    source = str(folder if Path(model).expanduser().is_dir() else model)
    write_store(checkpoint, _origin(source, checkpoint, recipe), output, host, progress)
    return SplitStore(output)


def _origin(source: str, checkpoint: Checkpoint, recipe: str | Path) -> Origin:
    return Origin(source=source, fingerprint=checkpoint.fingerprint, recipe=load_recipe(recipe))


def _host(threads: int | None) -> Host:
    try:
        return Host.choose(threads=threads)
    except ValueError as error:
        raise InputError(str(error)) from None


def _backend(name: str, threads: int | None) -> Backend:
    if name == "reference":
        return ReferenceBackend()
    if name != "cpu":
        raise InputError(f"unknown backend {name!r}; choose cpu or reference")
    if jax.default_backend() != "cpu":
        raise InputError("the cpu backend needs JAX on the CPU: set JAX_PLATFORMS=cpu")
    return CpuBackend(_host(threads))


def _cache_programs_on_disk() -> None:
    """Turns on JAX's persistent cache, unless the user has configured it."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
