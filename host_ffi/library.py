"""Loads the compiled library, and calls its handlers from JAX."""

import ctypes
import dataclasses
import functools
import itertools
import os
import weakref
from importlib import resources
from pathlib import Path
from typing import Any

import jax
import numpy as np

from host_ffi.cores import default_threads

MAX_THREADS = 1024
_HANDLERS = (
    "zeros",
    "copy_entries",
    "embed",
    "rms_norm",
    "turn_last_neighbours",
    "linear",
    "split_linear",
    "float_linear",
    "coarse_product",
    "pair_groups",
    "look_up",
    "stream_weights",
    "attend",
    "choose",
    "pool",
    "convolve",
    "delta_rule",
    "multiply",
    "base_gate_up",
    "choose_neurons",
    "finish_experts",
)
# These exist for CUDA too. On a GPU, some reserve memory before the program runs.
_DEVICE_HANDLERS = ("submit", "wait", "start_fetch", "finish_fetch", "mark_step")
_INITIALIZED = ("submit", "start_fetch", "mark_step")


@functools.cache
def library() -> ctypes.CDLL:
    """Opens the library and registers its handlers with XLA, once."""
    loaded = ctypes.CDLL(str(resources.files("host_ffi") / "libmoejax_host.so"))
    for name in (
        "instruction_set",
        "find_nodes",
        "open_mapping",
        "release_matrices",
        "read_mapping",
        "round",
        "stop_timing",
        "open_cuda_driver",
        "cuda_kernels",
        "last_failure",
    ):
        getattr(loaded, f"moejax_{name}").restype = ctypes.c_char_p

    def handler(name: str) -> Any:
        return jax.ffi.pycapsule(getattr(loaded, f"moejax_{name}"))

    for name in _HANDLERS + _DEVICE_HANDLERS:
        jax.ffi.register_ffi_target(f"moejax_{name}", handler(name), platform="cpu")
    for name in _DEVICE_HANDLERS:
        stages = {"execute": handler(f"cuda_{name}")}
        if name in _INITIALIZED:
            stages["initialize"] = handler(f"cuda_initialize_{name}")
        jax.ffi.register_ffi_target(f"moejax_{name}", stages, platform="CUDA")
    return loaded


def instruction_sets() -> list[str]:
    """The instruction sets that this CPU can run, fastest first."""
    names = map(library().moejax_instruction_set, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


@dataclasses.dataclass(frozen=True)
class Host:
    """The instruction set and the number of threads that kernels run with."""

    isa: str
    threads: int

    def __post_init__(self) -> None:
        if self.isa not in instruction_sets():
            raise ValueError(
                f"this CPU cannot run the instruction set {self.isa!r};"
                f" it has {', '.join(instruction_sets())}"
            )
        if not 1 <= self.threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}")
        if message := library().moejax_find_nodes():
            raise ValueError(message.decode())

    @classmethod
    def choose(cls, isa: str | None = None, threads: int | None = None) -> "Host":
        """Defaults to $MOEJAX_ISA or the fastest instruction set, on every available core."""
        return cls(
            isa or os.environ.get("MOEJAX_ISA") or instruction_sets()[0],
            default_threads() if threads is None else threads,
        )

    def call(
        self,
        handler: str,
        results: Any,
        *operands: Any,
        aliases: dict[int, int] | None = None,
        has_effect: bool = False,
        **attributes: Any,
    ) -> Any:
        """Calls a handler. `aliases` gives the result that each operand becomes, in place."""
        call = jax.ffi.ffi_call(
            f"moejax_{handler}",
            results,
            input_output_aliases=aliases,
            has_side_effect=has_effect,
            vmap_method="sequential",
        )
        return call(*operands, isa=self.isa, threads=np.int32(self.threads), **attributes)


class Mapping:
    """A file of matrices in the host pool. Handlers find it by `handle`, an int32 array of one.

    The file stays mapped while this object lives, and while XLA holds a buffer made from `handle`:
    the array is aligned so that `jax.device_put` shares it rather than copying it.
    """

    def __init__(self, path: Path, tiles: int, tile_bytes: int) -> None:
        storage = np.zeros(32, np.int32)
        start = -storage.ctypes.data % 64 // storage.itemsize
        self.handle = storage[start : start + 1]
        pointer = ctypes.c_void_p(self.handle.ctypes.data)
        shape = ctypes.c_int64(tiles), ctypes.c_int64(tile_bytes)
        if message := library().moejax_open_mapping(os.fsencode(path), *shape, pointer):
            raise OSError(os.fsdecode(message))
        close = weakref.finalize(storage, library().moejax_close_mapping, int(self.handle[0]))
        close.atexit = False
        self.nbytes = path.stat().st_size

    def release(self, matrices: np.ndarray) -> None:
        """Frees these matrices' memory, unless the file was read ahead. They stay readable."""
        ordered = np.unique(matrices)
        for run in np.split(ordered, 1 + np.flatnonzero(np.diff(ordered) > 1)):
            if len(run):
                span = ctypes.c_int64(run[0]), ctypes.c_int64(len(run))
                if message := library().moejax_release_matrices(int(self.handle[0]), *span):
                    raise ValueError(message.decode())
