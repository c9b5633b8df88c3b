"""Writes named arrays as an Orbax checkpoint, a chunk at a time."""

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint import type_handlers

from moejax.store.arrays import chunks, open_arrays, plain_path

_CHUNK_BYTES = 2**24


def save_arrays(folder: Path, arrays: Mapping[str, Any]) -> None:
    """Takes arrays or TensorStores. Replaces `folder`, which appears only once it is complete."""
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(plain_path(folder), dict(arrays), force=True)
        open_arrays(folder)  # Orbax only logs some failures.
    except ValueError as error:  # This is how TensorStore reports a failed write.
        raise OSError(str(error).split(" [")[0]) from None


def _checkpointer() -> ocp.Checkpointer:
    """For this process alone. By default Orbax would wait for every process of a job."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, barrier_sync_key_prefix=f"process {me}")
    registry = type_handlers.create_type_handler_registry(
        (np.ndarray, _InChunks()),
        (tensorstore.TensorStore, _InChunks()),
        (jax.Array, type_handlers.get_type_handler(jax.Array)),
    )
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone,
        type_handler_registry=registry,
        use_compression=False,  # Packed weights do not compress.
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class _InChunks(type_handlers.NumpyHandler):
    """Orbax's own handler copies every array at once, and saves only in a job's first process."""

    async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> list:
        for value, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            dtype = np.dtype(value.dtype.name)
            spec = type_handlers.get_json_tspec_write(
                info, True, value.shape, _chunk_shape(value.shape, dtype), dtype, process_index=0
            )
            stored = await tensorstore.open(spec, create=True, context=info.ts_context)
            for chunk in chunks(stored):
                await stored[chunk].write(value[chunk])
                _release(value)
        return []


def _release(array: Any) -> None:
    """The pages of a mapped file would otherwise count as memory until all arrays are saved."""
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_DONTNEED)


def _chunk_shape(whole: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """Of consecutive bytes. An axis is cut evenly, because the last chunk is padded."""
    shape, room = [], _CHUNK_BYTES // dtype.itemsize
    for length in reversed(whole):
        shape.append(-(-length // -(-length // room)))
        room = room // length or 1
    return tuple(reversed(shape))
