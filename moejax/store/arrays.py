"""Reads the arrays of an Orbax checkpoint with TensorStore alone, as Orbax is slow to import."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore
from numpy.typing import DTypeLike

from moejax.files import read_json


def load_arrays(folder: Path) -> dict[str, np.ndarray]:
    arrays = {}
    for name, stored in open_arrays(folder).items():
        arrays[name] = aligned(stored.shape, stored.dtype.numpy_dtype)
        target = tensorstore.array(arrays[name], copy=False, write=True)
        for chunk in chunks(stored):
            target[chunk].write(stored[chunk]).result()
    return arrays


def open_arrays(folder: Path) -> dict[str, Any]:
    """As TensorStores, whose values are not read yet."""
    metadata, arrays = read_json(folder / "_METADATA"), {}
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    spec = {
        "driver": "zarr3" if metadata["use_zarr3"] else "zarr",
        "fill_missing_data_reads": False,
    }
    for entry in metadata["tree_metadata"].values():
        name = entry["key_metadata"][0]["key"]
        keys = {"driver": "ocdbt", "base": base, "path": name}
        arrays[name] = tensorstore.open(spec | {"kvstore": keys}).result()
    return arrays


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
