"""From settings and shapes to a backend and its plan, and from those and weights to an engine."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from host_ffi import Host
from host_ffi.exchange import Link
from kernels_pallas.kernels import Kernels
from moejax.backends.hybrid.backend import HybridBackend
from moejax.backends.hybrid.block_table import blocks_for
from moejax.backends.hybrid.memory import MemoryPlan, plan_memory
from moejax.backends.hybrid.settings import Hybrid, capability
from moejax.backends.hybrid.weights import AXIS, arrange, place
from moejax.engine.hybrid import HybridEngine
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import ExpertPool
from moejax.resplit.formats import Layout


def prepare(
    settings: Hybrid, host: Host, architecture: Architecture, layouts: Mapping[str, Layout]
) -> tuple[HybridBackend, MemoryPlan]:
    """Refuses what cannot run. It reads no weights."""
    kind = (
        "separate"
        if "gate_up_high" in layouts
        else "default"
        if "down_high" in layouts
        else "unsplit"
    )
    if settings.baseline and kind != settings.recipe:
        raise InputError(
            f"the baseline {settings.baseline} needs a store converted with"
            f" --recipe {settings.recipe}"
        )
    devices = settings.find_devices()
    on_cpu = devices[0].platform == "cpu"
    if on_cpu and not (settings.device or settings.kernels):
        warnings.warn(
            "JAX has no GPU here, so the hybrid backend runs its device side on the CPU, in plain"
            " JAX, which is slow; ask for the device gpu to learn what is missing",
            stacklevel=4,
        )
    plan = plan_memory(architecture, layouts, settings, min(map(free_bytes, devices)))
    backend = HybridBackend(
        kernels_for(settings, devices[0]),
        Link(host, settings.deadline),
        Mesh(np.array(devices), (AXIS,)),
        plan.long_prompt,
        fetch_misses=settings.misses == "fetch",
    )
    return backend, plan


def kernels_for(settings: Hybrid, device: jax.Device) -> Kernels:
    mode = settings.kernels or ("twin" if device.platform == "cpu" else "pallas")
    return Kernels(mode, blocks_for(capability(device)))


def start_engine(
    backend: HybridBackend,
    plan: MemoryPlan,
    architecture: Architecture,
    dense: Mapping[str, Any],
    pool: ExpertPool,
    usage: np.ndarray | None = None,
) -> HybridEngine:
    params = place(arrange(architecture, dense, pool, plan), backend.mesh)
    engine = HybridEngine(backend, params, plan, usage)
    engine.begin_request()
    return engine


def free_bytes(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)
