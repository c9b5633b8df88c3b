"""Reads the arrays of an Orbax checkpoint with TensorStore alone, as Orbax is slow to import."""

import atexit
import functools
import itertools
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from numpy.typing import DTypeLike

from moejax.files import read_json

# What a damaged checkpoint, or one that moejax did not write, makes its readers raise.
UNREADABLE = AttributeError, LookupError, TypeError, ValueError
# Orbax reads these as a glob or a bucket, and TensorStore as a separator, a lock or not as text.
_MISREAD = re.compile(r"[*?[]|:/|^/(gs|s3|az|hf)/|\\|\.__lock|[\ud800-\udfff]")


def load_arrays(folder: Path, most_bytes: float = math.inf) -> dict[str, np.ndarray]:
    arrays, opened = {}, open_arrays(folder)
    if sum(each.size * each.dtype.numpy_dtype.itemsize for each in opened.values()) > most_bytes:
        raise ValueError(f"the arrays in {folder} are too large")
    for name, stored in opened.items():
        arrays[name] = aligned(stored.shape, stored.dtype.numpy_dtype)
        target = tensorstore.array(arrays[name], copy=False, write=True)
        for chunk in chunks(stored):
            target[chunk].write(stored[chunk]).result()
    return arrays


def open_arrays(folder: Path) -> dict[str, Any]:
    """As TensorStores, whose values are not read yet."""
    metadata, arrays = read_json(folder / "_METADATA"), {}
    if not (folder / "manifest.ocdbt").exists():  # Orbax leaves it out if the path is like a glob.
        folder /= "ocdbt.process_0"
    base = {"driver": "file", "path": f"{plain_path(folder)}/"}
    spec = {
        "driver": "zarr3" if metadata["use_zarr3"] else "zarr",
        "fill_missing_data_reads": False,
    }
    for entry in metadata["tree_metadata"].values():
        name = entry["key_metadata"][0]["key"]
        keys = {"driver": "ocdbt", "base": base, "path": name}
        arrays[name] = tensorstore.open(spec | {"kvstore": keys}).result()
    return arrays


def plain_path(path: Path) -> Path:
    """Another name for it if need be, which lasts as long as this process."""
    parent = path.absolute().parent
    return (_link_to(parent) if _MISREAD.search(f"{parent}/") else parent) / path.name


@functools.cache
def _link_to(folder: Path) -> Path:
    atexit.register(shutil.rmtree, temporary := tempfile.mkdtemp(prefix="moejax-"), True)
    (link := Path(temporary, "link")).symlink_to(folder)
    return link


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that `jax.device_put` takes without copying."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    storage = np.empty(size + 64, np.uint8)
    return storage[-storage.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def chunks(stored: Any) -> Iterator[tuple[slice, ...]]:
    axes = zip(stored.shape, stored.chunk_layout.read_chunk.shape or (), strict=True)
    return itertools.product(
        *([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in axes)
    )
