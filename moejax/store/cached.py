"""The stores that are kept in the cache, for models that were named by their checkpoint."""

import contextlib
import re
import shutil
import warnings
from pathlib import Path

import jax

from host_ffi import Host
from moejax.backends.cpu import host_devices
from moejax.files import cache_folder, digest
from moejax.progress import Progress
from moejax.resplit.recipe import Recipe, load_recipe
from moejax.store.checkpoint import Checkpoint
from moejax.store.manifest import JOURNAL, MANIFEST, VERSION, Origin
from moejax.store.recipe_choice import FOUR_BIT_NOTE, suited_recipe
from moejax.store.released import as_released, gains, released_origin

_NOTED = ".upgrade-noted"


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


def cached_store(
    model: str | Path, checkpoint: Checkpoint, asked: str, host: Host, progress: Progress
) -> Path:
    """Converts the checkpoint, unless that has been done, even to a store of version 1."""
    recipe_name = suited_recipe(asked, checkpoint.config)
    origin = origin_of(model, checkpoint, load_recipe(recipe_name))
    name = re.sub(r"[^\w.-]+", "-", Path(origin.source).name)[:64]
    versions = cache_folder() / "stores" / f"{name}-{digest(origin.source, origin.recipe)}"
    folder = versions / digest(VERSION, origin)
    if (folder / MANIFEST).exists() and not (folder / JOURNAL).exists():
        return folder
    released = as_released(origin, recipe_name)
    old = _released_stores(versions.parent, name, released)
    if released in old and not (folder / MANIFEST).exists():
        _note_upgrade(old[released], gains(checkpoint.architecture, origin.recipe))
        return old[released]
    from moejax.store.convert import write_store  # It takes long to import.

    if recipe_name != asked:
        warnings.warn(FOUR_BIT_NOTE, stacklevel=2)
    with jax.default_device(host_devices()[0]):
        write_store(checkpoint, origin, folder, host, progress)
    # Stores of what the source held before it changed would never be used again.
    outdated = {path.parent for path in versions.glob(f"*/{MANIFEST}")} - {folder}
    for path in outdated | {path for each, path in old.items() if each != released}:
        shutil.rmtree(path, ignore_errors=True)
    return folder


def _released_stores(stores: Path, name: str, released: Origin) -> dict[Origin, Path]:
    """Those of version 1 with these settings. Their folders' digests are of an older `Recipe`."""
    found = ((released_origin(folder), folder) for folder in stores.glob(f"{name}-*/*/"))
    return {each: folder for each, folder in found if each and each.has_settings_of(released)}


def _note_upgrade(folder: Path, gain: str) -> None:
    if not (folder.parent / _NOTED).exists():
        warnings.warn(
            f"this model's store in the cache has version 1, and stays in use; to gain {gain},"
            f" delete {folder.parent} and load the model again, which converts it",
            stacklevel=2,
        )
        with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
            (folder.parent / _NOTED).touch()
