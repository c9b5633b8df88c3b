"""Lets every process of a job keep its compiled programs on disk.

JAX writes its cache from the first process alone, but on CPUs a program's key differs by process,
so the others would compile each time. On GPUs, XLA divides the tuning of a program among the
processes that compile it, and those wait for ever for one that had it in its cache.
"""

import os
import warnings
from typing import Any

import jax
from jax._src import compilation_cache, compiler


def compile_apart() -> None:
    """Call it before JAX starts its backends. A user's own flag comes later, and so wins."""
    os.environ["XLA_FLAGS"] = f"--xla_gpu_shard_autotuning=false {os.environ.get('XLA_FLAGS', '')}"


def write_from_this_process() -> None:
    """Its cache must be a folder of its own."""
    compiler._cache_write = _write


def _write(
    cache_key: str,
    compile_time_secs: float,
    module_name: str,
    backend: Any,
    executable: Any,
    host_callbacks: Any,
) -> None:
    least = jax.config.values["jax_persistent_cache_min_compile_time_secs"]
    try:
        if compile_time_secs >= least and not host_callbacks:
            compilation_cache.put_executable_and_time(
                cache_key, module_name, executable, backend, int(compile_time_secs)
            )
    except (OSError, jax.errors.JaxRuntimeError) as error:
        warnings.warn(f"cannot keep the program {module_name}: {error}", stacklevel=1)
