"""SIMD kernels and their thread pool, behind XLA FFI. The C++ is in csrc/."""

from host_ffi.cores import available_cores, default_threads
from host_ffi.encoder import FEEDBACK_BLOCK, round_weights
from host_ffi.library import Host, Mapping, instruction_sets

__all__ = [
    "FEEDBACK_BLOCK",
    "Host",
    "Mapping",
    "available_cores",
    "default_threads",
    "instruction_sets",
    "round_weights",
]
