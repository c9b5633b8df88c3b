"""The executor of the hybrid backend: it spans the devices, and fills their slots."""

import dataclasses
import functools
import math
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from host_ffi import Host
from host_ffi.exchange import Link
from kernels_pallas.kernels import Kernels
from moejax.backends.hybrid.block_table import blocks_for
from moejax.backends.hybrid.experts import HybridExperts
from moejax.backends.hybrid.memory import MemoryPlan, held_stacks, plan_memory
from moejax.backends.hybrid.ops import DeviceOps
from moejax.backends.hybrid.residency import PRIOR_TOKENS, add_uses, choose_slots
from moejax.backends.hybrid.settings import Hybrid, capability
from moejax.backends.hybrid.slots import DIVIDED, WHOLE, Slots
from moejax.backends.hybrid.stages import take_turns
from moejax.backends.hybrid.weights import DevicePool, arrange, partitioning, place
from moejax.distributed.job import AXIS
from moejax.engine.caches import CacheAllocator
from moejax.engine.executor import Executor, Limits
from moejax.engine.steering import Steering
from moejax.errors import HostError, InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import Backend, ExpertPool
from moejax.models.batch import Batch, Routing
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder
from moejax.models.shapes import FIXED
from moejax.umia.base import Gate


class Setup(NamedTuple):
    """All that follows from settings and shapes, before any weight is read."""

    architecture: Architecture
    kernels: Kernels
    link: Link
    mesh: Mesh
    plan: MemoryPlan
    fetch_misses: bool

    @property
    def backend(self) -> Backend:
        division, layers = self.plan.division, self.architecture.sparse_layers
        options = self.plan.long_prompt, self.fetch_misses
        experts = HybridExperts(self.kernels, self.link, division, layers, *options)
        return Backend("hybrid", DeviceOps(self.kernels, self.link, division), experts)


def prepare(
    settings: Hybrid, host: Host, architecture: Architecture, layouts: Mapping[str, Any]
) -> Setup:
    """Refuses what cannot run."""
    split = "default" if layouts.keys() & {"down_high", "neurons"} else "unsplit"
    if settings.baseline and settings.recipe != (
        "separate" if "gate_up_high" in layouts else split
    ):
        raise InputError(
            f"the baseline {settings.baseline} needs a store converted with"
            f" --recipe {settings.recipe}"
        )
    devices = settings.find_devices()
    if devices[0].platform == "cpu" and not (settings.device or settings.kernels):
        warnings.warn(
            "JAX has no GPU here, so the hybrid backend runs its device side on the CPU, in plain"
            " JAX, which is slow; ask for the device gpu to learn what is missing",
            stacklevel=4,
        )
    plan = plan_memory(architecture, layouts, settings, min(map(free_bytes, devices)))
    link, mesh = Link(host, settings.deadline), Mesh(np.array(devices), (AXIS,))
    kernels = kernels_for(settings, devices[0])
    return Setup(architecture, kernels, link, mesh, plan, settings.misses == "fetch")


def kernels_for(settings: Hybrid, device: jax.Device) -> Kernels:
    mode = settings.kernels or ("twin" if device.platform == "cpu" else "pallas")
    return Kernels(mode, blocks_for(capability(device)))


def free_bytes(device: jax.Device) -> float:
    stats = device.memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


class HybridExecutor(Executor):
    """`usage` is each expert's share of the tokens, which decides what the slots have at first."""

    def __init__(
        self,
        setup: Setup,
        dense: Mapping[str, Any],
        pool: ExpertPool,
        usage: Float[np.ndarray, "L E"] | None = None,
    ) -> None:
        architecture, _, link, mesh, plan, _ = self.setup = setup
        pool = DevicePool(**vars(pool), complete=plan.share == 1)
        params = place(
            Decoder(architecture, arrange(architecture, dense, plan.division), pool), mesh
        )
        stacks = {name: pool.stacks[name] for name in held_stacks(pool.stacks)}
        self.slots = Slots(link, stacks, mesh, plan.slots, params.location.shape, exclusive=True)
        params.pool = dataclasses.replace(params.pool, held=self.slots.held)
        sequences = plan.sequences if FIXED in architecture.windows else Limits().sequences
        limits = Limits(plan.chunks, sequences, plan.served_tokens, states=plan.sequences)
        backend = setup.backend
        super().__init__(
            backend, params, CacheAllocator(architecture, backend.ops, mesh, plan), limits
        )
        self._uses = np.zeros(params.location.shape) if usage is None else usage * PRIOR_TOKENS
        self._lock, self._draw = threading.Lock(), jax.jit(self.draw)
        self.refill_slots()

    def forward(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Array, Cache, Routing]:
        if self.setup.mesh.size == 1:
            return super().forward(params, cache, batch, gate)
        walk, specs = (
            functools.partial(take_turns, self.setup.plan.division),
            cache.partition_specs(DIVIDED),
        )
        run = self._on_devices(
            lambda params, *rest: params(self.backend, *rest, walk),
            (partitioning(params), specs, WHOLE, WHOLE),
            (WHOLE, specs, WHOLE),
        )
        return run(params, cache, batch, gate)

    def head(
        self, params: Decoder, hidden: Array, split: bool = False, marks: Array | None = None
    ) -> Array:
        """A device reads the whole head faster than it could choose rows of it."""
        if self.setup.mesh.size == 1:
            return super().head(params, hidden)
        return self._on_devices(super().head, (partitioning(params), WHOLE), WHOLE)(params, hidden)

    def draw(self, logits: Array, positions: Array, settings: dict, steering: Steering) -> Array:
        if self.setup.mesh.size == 1:
            return super().draw(logits, positions, settings, steering)
        return self._on_devices(super().draw, WHOLE, WHOLE)(logits, positions, settings, steering)

    def refill_slots(self) -> None:
        spans = self.setup.plan.division.spans(self.architecture.sparse_layers)
        contents = self.slots.contents.copy()  # Another thread may be refilling them.
        if status := self.slots.refill(choose_slots(contents, self._uses, spans)):
            raise self._failure(status)

    def describe(self) -> dict[str, Any]:
        _, kernels, link, mesh, plan, _ = self.setup
        return super().describe() | {
            "device": mesh.devices[0].device_kind,
            "devices": mesh.size,
            "kernels": kernels.mode,
            "threads": link.host.threads,
            "device_share": plan.share,
            "device_bytes": plan.device_bytes,
            "long_prompt": plan.long_prompt,
        }

    def _observe(self, experts: Int[np.ndarray, "L T K"]) -> None:
        with self._lock:
            self._uses = add_uses(self._uses, experts)

    def _failure(self, status: int) -> Exception:
        return HostError(self.setup.link.explain(status))

    def _on_devices(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        return jax.shard_map(
            function, mesh=self.setup.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
