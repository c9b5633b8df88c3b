"""Named arrays in an Orbax checkpoint, written and read a chunk at a time."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from numpy.typing import DTypeLike
from orbax.checkpoint import type_handlers

_CHUNK_BYTES = 2**24


def save_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Replaces `folder`, which appears only once it is complete."""
    # Packed weights do not compress.
    try:
        with _checkpointer(use_compression=False) as checkpointer:
            checkpointer.save(folder, dict(arrays), force=True)
    except ValueError as error:  # This is how TensorStore reports a failed write.
        raise OSError(str(error).split(" [")[0]) from None


def load_arrays(folder: Path) -> dict[str, np.ndarray]:
    with _checkpointer() as checkpointer:
        return checkpointer.restore(folder)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array that `jax.device_put` takes without copying."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    storage = np.empty(size + 64, np.uint8)
    return storage[-storage.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _checkpointer(**options: bool) -> ocp.Checkpointer:
    """For this process alone. By default Orbax would wait for every process of a job."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"process {me}")
    registry = type_handlers.create_type_handler_registry(
        (np.ndarray, _InChunks()), (jax.Array, type_handlers.get_type_handler(jax.Array))
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=registry, **options
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class _InChunks(type_handlers.NumpyHandler):
    """Orbax's own handler copies every array at once, and saves only in a job's first process."""

    async def serialize(self, values: Sequence[np.ndarray], infos: Any, args: Any = None) -> list:
        for value, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            spec = type_handlers.get_json_tspec_write(
                info, True, value.shape, _chunk_shape(value), value.dtype, process_index=0
            )
            stored = await tensorstore.open(spec, create=True, context=info.ts_context)
            for chunk in _chunks(stored):
                await stored[chunk].write(value[chunk])
        return []

    async def deserialize(self, infos: Any, args: Any = None) -> list[np.ndarray]:
        arrays = []
        for info in infos:
            spec = type_handlers.get_json_tspec_read(info, use_ocdbt=True)
            stored = await tensorstore.open(spec, open=True, context=info.ts_context)
            arrays.append(aligned(stored.shape, stored.dtype.numpy_dtype))
            for chunk in _chunks(stored):
                await tensorstore.array(arrays[-1], copy=False, write=True)[chunk].write(
                    stored[chunk]
                )
        return arrays


def _chunk_shape(array: np.ndarray) -> tuple[int, ...]:
    """Of consecutive bytes. An axis is cut evenly, because the last chunk is padded."""
    shape, room = [], _CHUNK_BYTES // array.itemsize
    for length in reversed(array.shape):
        shape.append(-(-length // -(-length // room)))
        room = room // length or 1
    return tuple(reversed(shape))


def _chunks(stored: Any) -> Iterator[tuple[slice, ...]]:
    axes = zip(stored.shape, stored.chunk_layout.read_chunk.shape or (), strict=True)
    return itertools.product(
        *([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in axes)
    )
