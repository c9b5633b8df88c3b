"""The tensors of safetensors files, mapped. The library's own reader cannot give FP8 to NumPy."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors

from moejax.errors import InputError

DTYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I32": np.int32,
    "I64": np.int64,
}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    file: np.ndarray
    span: slice

    @property
    def values(self) -> np.ndarray:
        return self.file[self.span].view(DTYPES[self.dtype]).reshape(self.shape)


def map_shard(path: Path) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            names = checked.keys()
        file = np.asarray(np.memmap(path, np.uint8, "r"))
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing, truncated or damaged: {error}") from None
    start = 8 + int(file[:8].view("<u8")[0])
    header, data = json.loads(file[8:start].tobytes()), file[start:]
    entries = ((name, header[name]) for name in names)
    return {
        name: Tensor(entry["dtype"], tuple(entry["shape"]), data, slice(*entry["data_offsets"]))
        for name, entry in entries
    }
