"""The tensors of safetensors files. The library's own reader cannot give FP8 to NumPy.

Rows are copied from a file, and not mapped, so that what has been read takes no memory later.
"""

import json
import math
import os
import weakref
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np
import safetensors

from moejax.errors import InputError

FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
INTEGERS: dict[str, Any] = {"I32": np.int32, "I64": np.int64}
DTYPES: dict[str, Any] = {
    **FLOATS,
    **INTEGERS,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I8": np.int8,
    "U8": np.uint8,
}
_MAX_READ_BYTES = 2**30  # Linux and macOS read at most 2 GiB in a call.


class Stored(Protocol):
    """A tensor as a shard has it."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    def take(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Some rows of the tensor, as if it were reshaped to rows of that length."""


class _File:
    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, start: int, size: int) -> np.ndarray:
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            rest = data[done : done + _MAX_READ_BYTES].data
            if not (count := os.preadv(self._descriptor, [rest], start + done)):
                raise InputError(f"{self._path} was truncated while it was in use")
            done += count
        return data


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: _File
    start: int

    def take(self, rows: np.ndarray, length: int) -> np.ndarray:
        size = length * np.dtype(DTYPES[self.dtype]).itemsize

        def run(first: int, count: int) -> np.ndarray:
            return self.file.read(self.start + first * size, count * size).reshape(count, size)

        first = int(rows.min())
        span = int(rows.max()) + 1 - first
        if span > 4 * len(rows):
            data = np.concatenate([run(row, 1) for row in rows.tolist()])
        elif (np.diff(rows) == 1).all():
            data = run(first, span)
        else:
            data = run(first, span)[rows - first]
        return data.view(DTYPES[self.dtype])


def whole(tensor: Stored) -> np.ndarray:
    return tensor.take(np.arange(1), math.prod(tensor.shape)).reshape(tensor.shape)


def open_shard(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
        file = _File(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing, truncated or damaged: {error}") from None
    size = int(file.read(0, 8).view("<u8")[0])
    header = json.loads(file.read(8, size).tobytes())
    entries = ((name, header[name]) for name in names)
    return {
        name: Tensor(each["dtype"], tuple(each["shape"]), file, 8 + size + each["data_offsets"][0])
        for name, each in entries
    }
