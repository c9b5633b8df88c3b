"""Reading the tensors of a `torch.save` file, without torch and without running any of it."""

import dataclasses
import io
import math
import pickle
import zipfile
from typing import Any

import ml_dtypes
import numpy as np

from moejax.errors import InputError

MAX_PICKLE_BYTES = 2**22
_STORAGES = {
    "ByteStorage": np.uint8,
    "CharStorage": np.int8,
    "ShortStorage": np.int16,
    "IntStorage": np.int32,
    "LongStorage": np.int64,
    "HalfStorage": np.float16,
    "BFloat16Storage": ml_dtypes.bfloat16,
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "BoolStorage": np.bool_,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor's elements are. None is read until it is asked for."""

    storage: tuple[str, str]  # Its type, and its member of the archive.
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, archive: zipfile.ZipFile) -> np.ndarray:
        kind, member = self.storage
        dtype, data = np.dtype(_STORAGES[kind]), archive.read(member)
        if math.prod(self.shape) * dtype.itemsize > len(data):
            raise ValueError("a tensor is larger than its storage")
        strides = [stride * dtype.itemsize for stride in self.strides]
        array = np.ndarray(self.shape, dtype, data, self.offset * dtype.itemsize, strides)
        return array.astype(np.float32) if kind == "BFloat16Storage" else array


class _Reader(pickle._Unpickler):  # The C reader allocates as much as a file's indices ask for.
    """A pickle can only call what `find_class` gives it, and here that only describes tensors."""

    folder: str

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *fields: Tensor(*fields[:4])
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module == "torch" and name in _STORAGES:
            return name
        raise InputError(f"it names {module}.{name}; only tensors and plain data are read")

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        return reference[1], f"{self.folder}data/{reference[2]}"


def read_dictionary(archive: zipfile.ZipFile) -> dict[str, Any]:
    """What was saved, with its values still to be given to `read_value`."""
    name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
    if archive.getinfo(name).file_size > MAX_PICKLE_BYTES:
        raise InputError(f"its pickled part is above the limit of {MAX_PICKLE_BYTES >> 20} MiB")
    reader = _Reader(io.BytesIO(archive.read(name)))
    reader.folder = name.removesuffix("data.pkl")
    order = f"{reader.folder}byteorder"
    if order in archive.namelist() and archive.read(order) != b"little":
        raise InputError("it was saved on a big-endian machine")
    if not isinstance(saved := reader.load(), dict):
        raise InputError("it must hold a dictionary")
    return {key: value for key, value in saved.items() if isinstance(key, str)}


def read_value(value: Any, archive: zipfile.ZipFile) -> Any:
    """A tensor as an array, or plain data as it is."""
    if isinstance(value, Tensor):
        return value.read(archive)
    # A small pickle can nest one list in itself, or repeat it, without end.
    level, size = [value], 0
    while level := [items for items in level if isinstance(items, list | tuple)]:
        if (size := size + sum(map(len, level))) > MAX_PICKLE_BYTES:
            raise InputError(f"its lists are above the limit of {MAX_PICKLE_BYTES:,} items")
        level = [item for items in level for item in items]
    return value
