"""Replaces a finished store's weights, in place or in a copy. The switch to them comes at once."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from flax import nnx

from moejax.errors import InputError
from moejax.models.decoder import Decoder
from moejax.progress import Progress, quietly
from moejax.sizes import require_disk
from moejax.store.array_writer import save_arrays
from moejax.store.arrays import open_arrays
from moejax.store.checksums import CHANGED, Checksum, checksums_of, files_in, write_sealed
from moejax.store.hub import local_path
from moejax.store.integrity import require_intact
from moejax.store.manifest import (
    MANIFEST,
    Manifest,
    RevisedError,
    damaged,
    read_manifest,
    require_store,
)
from moejax.store.model_config import SIDE_FILES
from moejax.store.split import SplitStore
from moejax.store.writer import remove_leftovers, sync

# From a stack's name, an index into it and that expert's bytes [tiles, tile_bytes], to new bytes.
Reviser = Callable[[str, int, np.ndarray], np.ndarray]
_TASK = "Writing the new weights"


def revise(
    store: SplitStore,
    dense: Mapping[str, np.ndarray],
    experts: Reviser,
    progress: Progress = quietly,
) -> None:
    """Call it under `claim`. `dense` replaces arrays by name, and `store` then has the new weights.

    `experts` gets each stack's entries in order, and may change the one it is given in place.
    """
    require_revisable(store)
    try:
        store.manifest = _write_revision(store, store.folder, dense, experts, progress)
    finally:
        remove_leftovers(store.folder)


def save_copy(
    folder: Path, identity: str, params: Decoder, output: str | Path, progress: Progress
) -> Path:
    """Copies the store with this identity, but for the `nnx.Param`s, which `params` has."""
    require_store(folder)
    store, target = SplitStore(folder), local_path(output).resolve()
    _require_version_2(store)
    if store.identity != identity:
        raise RevisedError(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{output} already exists; choose a new or empty folder")
    tunable = [name for name, each in params.dense.items() if isinstance(each, nnx.Param)]
    dense = {name: np.asarray(params.weights[name], np.float32) for name in tunable}
    if broken := [name for name, values in dense.items() if not np.isfinite(values).all()]:
        raise InputError(f"the weight {broken[0]} is not finite; tune with a lower learning rate")
    require_disk({"a copy of the store": (target, sum(store.manifest.files.values()))})
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".unfinished", f"{target.name}.", target.parent) as parent:
        draft = Path(parent, "store")
        for source in _all_but_weights(store):
            (copy := draft / source.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            sync(shutil.copyfile(source, copy))
        _write_revision(store, draft, dense, lambda stack, index, entry: entry, progress)
        draft.rename(target)
    return target


def _all_but_weights(store: SplitStore) -> list[Path]:
    """The settings, the tables, and what moejax has added since, such as a calibration."""
    folder, manifest = store.folder, store.manifest
    paths = {folder / name for name in (*manifest.side_files, *SIDE_FILES, *manifest.table_files)}
    for added in folder.glob("moejax-*"):
        if ".unfinished" not in added.name:
            paths |= {added, *added.rglob("*")}
    return [path for path in paths if path.is_file()]


def _write_revision(
    store: SplitStore,
    target: Path,
    dense: Mapping[str, np.ndarray],
    experts: Reviser,
    progress: Progress,
) -> Manifest:
    old = store.manifest
    new = old.model_copy(update={"revision": old.revision + 1})
    checksums = _write_dense(store, target, new, dense)
    checksums |= _write_experts(store, target, new, experts, progress)
    for part in (new.dense_folder, new.experts_folder):
        for path in [*(target / part).rglob("*"), target / part, target]:
            sync(path)
    sizes = {name: (target / name).stat().st_size for name in checksums}
    kept = old.side_files + old.table_files
    new = new.model_copy(
        update={
            "files": {name: old.files[name] for name in kept} | sizes,
            "checksums": {name: old.checksums[name] for name in kept} | checksums,
        }
    )
    write_sealed(target / MANIFEST, new)
    return new


def require_revisable(store: SplitStore) -> None:
    """Call it under `claim`, before long work. It also clears what a killed revision left."""
    folder, manifest = store.folder, store.manifest
    _require_version_2(store)
    if read_manifest(folder) != manifest:
        raise RevisedError(folder)
    remove_leftovers(folder)
    kept = manifest.side_files + manifest.table_files
    weights = sum(size for name, size in manifest.files.items() if name not in kept)
    require_disk({"a second copy of the weights": (folder, weights)})


def _require_version_2(store: SplitStore) -> None:
    if store.manifest.version == 1:
        raise InputError(
            f"{store.folder} is a store of version 1, whose weights cannot be changed;"
            " convert the model again, into a new folder"
        )


def _write_dense(
    store: SplitStore, target: Path, new: Manifest, changed: Mapping[str, np.ndarray]
) -> dict[str, str]:
    folder, old = store.folder, store.manifest
    require_intact(folder, old, old.dense_files)
    arrays = open_arrays(folder / old.dense_folder)
    for name, values in changed.items():
        if name not in arrays:
            raise ValueError(f"the store has no dense array {name}")
        _require_alike(name, values, arrays[name].shape, arrays[name].dtype.numpy_dtype)
    arrays |= {name: np.asarray(values) for name, values in changed.items()}
    save_arrays(target / new.dense_folder, arrays)
    return checksums_of(target, files_in(target / new.dense_folder))


def _write_experts(
    store: SplitStore, target: Path, new: Manifest, change: Reviser, progress: Progress
) -> dict[str, str]:
    folder, old = store.folder, store.manifest
    checksums, done = {}, 0
    total = sum(old.files[old.expert_file(stack)] for stack in old.experts)
    (target / new.experts_folder).mkdir()
    for stack in old.experts:
        written = Checksum()
        with (target / new.expert_file(stack)).open("wb") as output:
            for index, entry in enumerate(_checked_entries(folder, old, stack)):
                progress(_TASK, done, total)
                values = np.ascontiguousarray(change(stack, index, entry))
                _require_alike(f"{stack}[{index}]", values, entry.shape, entry.dtype)
                written.update(values.data)
                done += output.write(values.data)
        checksums[new.expert_file(stack)] = written.value
    progress(_TASK, total, total)
    return checksums


def _checked_entries(folder: Path, manifest: Manifest, stack: str) -> Iterator[np.ndarray]:
    """Raises after the last one, unless these very bytes match the file's checksum."""
    name, layout, found = manifest.expert_file(stack), manifest.experts[stack], Checksum()
    with (folder / name).open("rb") as file:
        while file.readinto((entry := np.empty((layout.tiles, layout.tile_bytes), np.uint8)).data):
            found.update(entry.data)
            yield entry
    if found.value != manifest.checksums[name]:
        raise damaged(folder, f"{name} {CHANGED}")


def _require_alike(name: str, values: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if values.shape != shape or values.dtype != dtype:
        raise InputError(f"{name} must be {dtype}{shape}, not {values.dtype}{values.shape}")
