"""Lookup tables that are too large for a device, and stay in files on the host."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from host_ffi import Mapping
from host_ffi.memory import mapping_on_demand


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """The host's kernels find a store's by `handle`. `read` gives rows in plain NumPy."""

    handle: Any  # An int32 array of one, or None.
    columns: int = dataclasses.field(metadata={"static": True})
    read: Callable[[np.ndarray], np.ndarray] = dataclasses.field(metadata={"static": True})
    mapping: Mapping | None = dataclasses.field(default=None, metadata={"static": True})


def open_table(path: Path, columns: int) -> Table:
    words = np.memmap(path, np.uint32, "r").reshape(-1, row_words(columns))
    with mapping_on_demand(True):
        mapping = Mapping(path, 1, 4 * row_words(columns))
    return Table(mapping.handle, columns, lambda rows: decode_rows(words[rows], columns), mapping)


def row_words(columns: int) -> int:
    """A stored row is a float32 scale, and then its values as int8, in words of four bytes."""
    return 1 + -(-columns // 4)


def encode_rows(rows: Float[np.ndarray, "R N"]) -> UInt32[np.ndarray, "R words"]:
    rows = np.pad(rows.astype(np.float32), [(0, 0), (0, -rows.shape[1] % 4)])
    scales = np.abs(rows).max(axis=1, keepdims=True) / np.float32(127)
    codes = np.rint(rows / np.where(scales > 0, scales, 1)).astype(np.int8)
    return np.hstack([scales.view(np.uint32), codes.view(np.uint32)])


def decode_rows(words: Any, columns: int) -> Any:
    """Of NumPy's words or of JAX's."""
    scales, codes = words[..., :1].view(jnp.float32), words[..., 1:].view(jnp.int8)
    return codes[..., :columns].astype(jnp.float32) * scales
