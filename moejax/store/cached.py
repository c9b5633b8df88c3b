"""The stores that are kept in the cache, for models that were named by their checkpoint."""

import re
import shutil
from pathlib import Path

import jax

from host_ffi import Host
from moejax.backends.cpu import host_devices
from moejax.files import cache_folder, digest
from moejax.progress import Progress
from moejax.resplit.recipe import Recipe
from moejax.store.checkpoint import Checkpoint
from moejax.store.manifest import MANIFEST, VERSION, Origin


def origin_of(
    model: str | Path, checkpoint: Checkpoint, recipe: Recipe, calibration: str | None = None
) -> Origin:
    return Origin(
        source=str(checkpoint.folder if Path(model).expanduser().is_dir() else model),
        fingerprint=checkpoint.fingerprint,
        recipe=recipe,
        calibration=calibration,
        streamed=checkpoint.remote is not None,
    )


def cached_store(checkpoint: Checkpoint, origin: Origin, host: Host, progress: Progress) -> Path:
    """Converts the checkpoint, unless that has been done."""
    name = re.sub(r"[^\w.-]+", "-", Path(origin.source).name)[:64]
    versions = cache_folder() / "stores" / f"{name}-{digest(origin.source, origin.recipe)}"
    folder = versions / digest(VERSION, origin)
    if not (folder / MANIFEST).exists():
        from moejax.store.convert import write_store  # It takes long to import.

        with jax.default_device(host_devices()[0]):
            write_store(checkpoint, origin, folder, host, progress)
        # Stores of what the source held before it changed would never be used again.
        for outdated in {path.parent for path in versions.glob(f"*/{MANIFEST}")} - {folder}:
            shutil.rmtree(outdated, ignore_errors=True)
    return folder
