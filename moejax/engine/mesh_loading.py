"""From a store and a mesh to a model whose experts are divided among its devices."""

import dataclasses
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from host_ffi import Host
from host_ffi.exchange import Link
from moejax.backends.cpu import CpuBackend
from moejax.backends.hybrid import weights as hybrid
from moejax.backends.hybrid.backend import HybridBackend
from moejax.backends.hybrid.memory import size
from moejax.backends.hybrid.settings import Hybrid
from moejax.backends.parallel.backend import ParallelBackend
from moejax.backends.parallel.residents import Residents
from moejax.backends.parallel.weights import BASE_STACKS, ParallelPool, everywhere
from moejax.distributed import job
from moejax.engine.batching import ParallelContext
from moejax.engine.generation import Context
from moejax.engine.hybrid_loading import free_bytes, kernels_for
from moejax.engine.mesh import ParallelEngine
from moejax.engine.placements import Placements
from moejax.errors import InputError
from moejax.files import digest
from moejax.model import GateLike, Model
from moejax.models.architecture import Architecture
from moejax.models.backend import ExpertPool
from moejax.models.decoder import Decoder
from moejax.resplit.formats import Packed
from moejax.store.calibration import RECORD
from moejax.store.manifest import EXPERTS
from moejax.store.split import SplitStore
from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import Topology
from moejax.vexpert.planner import Planner
from moejax.vexpert.policies import PolicyFunction


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parallel:
    """The keywords that `load` takes with a mesh. docs/clusters.md explains them."""

    policy: str | PolicyFunction = "waterfill"
    slots: int = 1
    group: int = 2
    pool: int | None = None
    cluster: str | Path | CostModel = "paper"
    overlap: bool = False

    def planner(self, architecture: Architecture, devices: int, nodes: int) -> Planner:
        shape = len(architecture.sparse_layers), architecture.experts.count, devices
        topology = Topology(*shape, self.slots, self.group, self.pool, nodes)
        return Planner(self.policy, topology, CostModel.load(self.cluster), strict=False)


class ParallelModel(Model):
    engine: ParallelEngine

    def new_context(self, gate: GateLike = None) -> Context:
        return ParallelContext(self.engine, self.gate(gate))


def parallel_backend(
    local: CpuBackend | HybridBackend, planner: Planner, overlap: bool
) -> ParallelBackend:
    sides: Any = (
        (local, Link(local.host, Hybrid.deadline))
        if isinstance(local, CpuBackend)
        else (local.kernels, local.link)
    )
    return ParallelBackend(
        local, sides[0], sides[1], planner.topology.group, planner.late_slots, overlap
    )


def parallel_params(
    backend: ParallelBackend,
    architecture: Architecture,
    dense: dict[str, Any],
    pool: ExpertPool,
    planner: Planner,
) -> Decoder:
    """In host memory, and without the resident experts."""
    if isinstance(backend.local, HybridBackend):
        for name, stack in dense.items():
            if isinstance(stack, Packed):
                dense[name] = hybrid.Words(stack.data.view(np.uint32), None, stack.layout)
    view: dict[str, Any] = {
        "held": {},
        "slot": None,
        "span": None,
        "pooled": planner.topology.pooled,
    }
    return Decoder(
        architecture,
        dense,
        ParallelPool(**vars(pool), **view, complete=False, plan=planner.placement),
    )


def load_parallel(
    store: SplitStore,
    identity: str,
    chosen: CpuBackend | Hybrid,
    host: Host,
    mesh: Mesh,
    settings: Parallel,
) -> ParallelModel:
    architecture, layouts = store.architecture, store.manifest.experts
    mesh = Mesh(mesh.devices.ravel(), (job.AXIS,))
    planner = settings.planner(architecture, mesh.size, job.current().nodes)
    policy = getattr(planner.policy, "__qualname__", None) or (
        repr(planner.policy) if isinstance(settings.policy, str) else type(planner.policy).__name__
    )
    job.require_agreement(
        {name: repr(getattr(settings, name)) for name in ("slots", "group", "pool", "overlap")}
        | {
            "version of moejax": metadata.version("moejax"),
            "store": _content(store),
            "policy": policy,
        }
        | {"backend": type(chosen).__name__, "cost profile": digest(planner.cost)}
    )
    if "gate_up_high" in layouts:
        raise InputError("a store with two separate precisions cannot be divided among devices")
    local = _hybrid_side(chosen, host, mesh) if isinstance(chosen, Hybrid) else chosen
    if isinstance(local, CpuBackend) and mesh.devices[0].platform != "cpu":
        raise InputError("the cpu backend needs a mesh of CPUs: set JAX_PLATFORMS=cpu")
    backend, dense, resident = (
        parallel_backend(local, planner, settings.overlap),
        store.read_dense(),
        planner.placement.resident,
    )
    experts = len(resident) * resident.shape[2] + 2 * planner.topology.buffer
    needed = experts * sum(layouts[name].nbytes for name in BASE_STACKS) + sum(
        leaf.nbytes for leaf in jax.tree.leaves(dense)
    )
    if needed > (free := min(map(free_bytes, mesh.local_devices))):
        raise InputError(
            f"a device's weights take {size(needed)}, but it has {size(free)}; use more devices"
        )

    pool = store.map_experts(local)
    params = everywhere(parallel_params(backend, architecture, dense, pool, planner), mesh)
    residents = Residents(backend.link, pool, mesh, resident.shape, architecture.experts.count)
    residents.move(resident)
    params.layers.mixture.pool = dataclasses.replace(
        params.layers.mixture.pool, **residents.arrays()
    )
    return ParallelModel(
        store.folder,
        identity,
        ParallelEngine(backend, mesh, params, Placements(planner), residents),
    )


def _content(store: SplitStore) -> str:
    """Alike for stores that were converted apart, in the same way and from the same weights."""
    manifest, generator = store.manifest, np.random.default_rng(0)
    weights = np.memmap(store.folder / EXPERTS / "gate_up.bin", np.uint8, "r")
    sample = weights[np.sort(generator.integers(len(weights), size=256))].tobytes()
    calibrated = (store.folder / RECORD).exists()
    return digest(
        store.architecture,
        manifest.experts,
        manifest.dense,
        manifest.origin.calibration,
        calibrated,
        sample,
    )


def _hybrid_side(settings: Hybrid, host: Host, mesh: Mesh) -> HybridBackend:
    allowed = Hybrid(device=settings.device, kernels=settings.kernels, deadline=settings.deadline)
    if settings != allowed:
        raise InputError("on a mesh, the hybrid backend's only settings are kernels and deadline")
    device = mesh.local_devices[0]
    if settings.find_devices()[0].platform != device.platform:
        raise InputError(f"the mesh has {device.platform} devices, not those that were asked for")
    alone = Mesh(np.array([device]), (hybrid.AXIS,))
    return HybridBackend(kernels_for(settings, device), Link(host, settings.deadline), alone)
