"""SIMD kernels and their thread pool, behind XLA FFI. The C++ is in csrc/."""

from host_ffi.cores import available_cores
from host_ffi.encoder import round_weights
from host_ffi.library import Host, Mapping, instruction_sets

__all__ = ["Host", "Mapping", "available_cores", "instruction_sets", "round_weights"]
