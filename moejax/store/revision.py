"""Replaces a finished store's weights. They are written beside the old, and switched to at once."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from moejax.errors import InputError
from moejax.progress import Progress, quietly
from moejax.sizes import require_disk
from moejax.store.array_writer import save_arrays
from moejax.store.arrays import open_arrays
from moejax.store.checksums import CHANGED, Checksum, checksums_of, files_in, write_sealed
from moejax.store.integrity import require_intact
from moejax.store.manifest import MANIFEST, Manifest, RevisedError, damaged, read_manifest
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
    folder, old = store.folder, store.manifest
    new = old.model_copy(update={"revision": old.revision + 1})
    try:
        checksums = _write_dense(folder, old, new, dense)
        checksums |= _write_experts(folder, old, new, experts, progress)
        for part in (new.dense_folder, new.experts_folder):
            for path in [*(folder / part).rglob("*"), folder / part, folder]:
                sync(path)
        sizes = {name: (folder / name).stat().st_size for name in checksums}
        kept = old.side_files + old.table_files
        new = new.model_copy(
            update={
                "files": {name: old.files[name] for name in kept} | sizes,
                "checksums": {name: old.checksums[name] for name in kept} | checksums,
            }
        )
        write_sealed(folder / MANIFEST, new)
        store.manifest = new
    finally:
        remove_leftovers(folder)


def require_revisable(store: SplitStore) -> None:
    """Call it under `claim`, before long work. It also clears what a killed revision left."""
    folder, manifest = store.folder, store.manifest
    if manifest.version == 1:
        raise InputError(
            f"{folder} is a store of version 1, whose weights cannot be changed;"
            " convert the model again, into a new folder"
        )
    if read_manifest(folder) != manifest:
        raise RevisedError(folder)
    remove_leftovers(folder)
    kept = manifest.side_files + manifest.table_files
    weights = sum(size for name, size in manifest.files.items() if name not in kept)
    require_disk({"a second copy of the weights": (folder, weights)})


def _write_dense(
    folder: Path, old: Manifest, new: Manifest, changed: Mapping[str, np.ndarray]
) -> dict[str, str]:
    require_intact(folder, old, old.dense_files)
    arrays = open_arrays(folder / old.dense_folder)
    for name, values in changed.items():
        if name not in arrays:
            raise ValueError(f"the store has no dense array {name}")
        _require_alike(name, values, arrays[name].shape, arrays[name].dtype.numpy_dtype)
    arrays |= {name: np.asarray(values) for name, values in changed.items()}
    save_arrays(folder / new.dense_folder, arrays)
    return checksums_of(folder, files_in(folder / new.dense_folder))


def _write_experts(
    folder: Path, old: Manifest, new: Manifest, change: Reviser, progress: Progress
) -> dict[str, str]:
    checksums, done = {}, 0
    total = sum(old.files[old.expert_file(stack)] for stack in old.experts)
    (folder / new.experts_folder).mkdir()
    for stack in old.experts:
        written = Checksum()
        with (folder / new.expert_file(stack)).open("wb") as output:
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
        raise ValueError(f"{name} must be {dtype}{shape}, not {values.dtype}{values.shape}")
