"""The stores that are kept in the cache, for models that were named by their checkpoint."""

import contextlib
import os
import re
import shutil
import warnings
from pathlib import Path

import jax

from host_ffi import Host
from moejax.backends.cpu import host_devices
from moejax.errors import InputError
from moejax.files import cache_folder, digest
from moejax.progress import Progress
from moejax.resplit.recipe import Recipe
from moejax.store.checkpoint import Checkpoint
from moejax.store.checksums import write_sealed
from moejax.store.hub import is_hub_id
from moejax.store.integrity import examine
from moejax.store.manifest import (
    JOURNAL,
    MANIFEST,
    VERSION,
    Manifest,
    Origin,
    parse_manifest,
    read_manifest,
)
from moejax.store.recipe_choice import Choice
from moejax.store.refresh import note_edits, outdated_files
from moejax.store.released import as_released, gains, origin_for

_NOTED, _OUTDATED = ".upgrade-noted", ".outdated"


def origin_of(
    model: str | Path,
    checkpoint: Checkpoint,
    recipe: Recipe,
    calibration: str | None = None,
    revision: str | None = None,
) -> Origin:
    source = os.fsencode(model if is_hub_id(model) else checkpoint.folder)
    return Origin(
        source=source.decode(errors="replace"),  # A folder's name need not be UTF-8.
        hub_revision=None if revision == "main" else revision,
        fingerprint=checkpoint.fingerprint,
        weights=checkpoint.weights_hash,
        recipe=recipe,
        calibration=calibration,
    )


def cached_store(
    model: str | Path,
    checkpoint: Checkpoint,
    choice: Choice,
    host: Host,
    progress: Progress,
    revision: str | None = None,
) -> Path:
    """Converts the checkpoint, unless its weights have been, even to a store of version 1.

    Each source and revision has its own store, and so its own template. Equal weights are linked.
    """
    origin = origin_of(model, checkpoint, choice.recipe, None, revision)
    wanted = {VERSION: origin, 1: as_released(origin, choice.name)}
    stores = cache_folder() / "stores"
    name = re.sub(r"[^\w.-]+", "-", Path(origin.source).name)[:64]
    own = {
        folder: each
        for folder, each in _finished(stores, f"{name}-*").items()
        if each.origin.has_source_of(origin) and each.origin.has_settings_of(wanted[each.version])
    }
    for each in own.values():
        if is_hub_id(model) and not (each.origin.weights or each.origin.has_weights_of(origin)):
            _hash_earlier_commit(checkpoint.folder.parent, each.origin.fingerprint)
    current = [folder for folder, each in own.items() if each.origin.has_weights_of(origin)]
    if current:
        folder = max(current, key=lambda folder: own[folder].version)
        if own[folder].version == 1:
            origin = wanted[1]
            _note_upgrade(folder, gains(checkpoint.architecture, choice.recipe))
        outdated, edited = outdated_files(folder, checkpoint.folder, origin)
    else:
        versions = stores / f"{name}-{digest(origin.source, origin.hub_revision, origin.recipe)}"
        folder = versions / digest(VERSION, origin.weights)
        origin = origin_for(folder, origin, choice, checkpoint.architecture, progress)
        _link_equal_weights(stores, folder, origin, progress)
    if not current or outdated or (folder / JOURNAL).exists():
        from moejax.store.convert import write_store  # It takes long to import.

        with jax.default_device(host_devices()[0]):
            write_store(checkpoint, origin, folder, host, progress)
    else:
        note_edits(folder, edited)
    read_manifest(folder)  # Only a whole store takes the place of others.
    _remove_outdated(stores, name, own.keys() - {folder, *current})
    return folder


def _finished(stores: Path, pattern: str) -> dict[Path, Manifest]:
    found = {}
    for path in sorted(stores.glob(f"{pattern}/*/{MANIFEST}")):
        with contextlib.suppress(InputError):
            if path.parent.suffix != _OUTDATED:
                found[path.parent] = parse_manifest(path.parent)
    return found


def _hash_earlier_commit(snapshots: Path, fingerprint: str) -> None:
    """A store that has only its source's fingerprint is recognized once that source is hashed."""
    for snapshot in snapshots.iterdir():
        with contextlib.suppress(InputError):
            if (earlier := Checkpoint(snapshot)).fingerprint == fingerprint:
                _ = earlier.weights_hash


def _link_equal_weights(stores: Path, folder: Path, origin: Origin, progress: Progress) -> None:
    """If another source's store has these weights, undamaged. `write_store` adds the rest."""
    from moejax.store.writer import claim, start_over

    for other, manifest in _finished(stores, "*").items():
        if manifest.version == 1 or manifest.revision or not manifest.origin.serves_for(origin):
            continue
        files = {name: manifest.files[name] for name in manifest.weight_files}
        if any(examine(other, manifest, name) for name in files):
            continue
        with claim(folder, progress):
            if not (folder / MANIFEST).exists():
                start_over(folder, origin)
                for name in files:
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    _link(other / name, folder / name)
                checksums = {name: manifest.checksums[name] for name in files}
                new = {"origin": origin, "files": files, "checksums": checksums}
                write_sealed(folder / MANIFEST, manifest.model_copy(update=new))
        return


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no links.
        shutil.copyfile(source, target)


def _remove_outdated(stores: Path, name: str, folders: set[Path]) -> None:
    """They are renamed first, so that an interruption leaves nothing that looks like a store."""
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rename(folder.with_suffix(_OUTDATED))
    for folder in list(stores.glob(f"{name}-*/*{_OUTDATED}")):
        shutil.rmtree(folder, ignore_errors=True)


def _note_upgrade(folder: Path, gain: str) -> None:
    if not (folder.parent / _NOTED).exists():
        warnings.warn(
            f"this model's store in the cache has version 1, and stays in use; to gain {gain},"
            f" delete {folder.parent} and load the model again, which converts it",
            stacklevel=2,
        )
        with contextlib.suppress(OSError):  # A cache that cannot be written still serves.
            (folder.parent / _NOTED).touch()
