"""From a store and a mesh to an executor whose experts are divided among its devices."""

import dataclasses
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from host_ffi import Host
from host_ffi.exchange import Link
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import CpuExperts, CpuOps
from moejax.backends.hybrid.memory import Division
from moejax.backends.hybrid.ops import DeviceOps
from moejax.backends.hybrid.settings import Hybrid, host_beside
from moejax.backends.hybrid.support import require_supported
from moejax.backends.hybrid.weights import DevicePool, arrange
from moejax.backends.parallel.experts import BASE_STACKS, MeshExperts
from moejax.distributed import job
from moejax.engine.hybrid import free_bytes, kernels_for
from moejax.engine.mesh import MeshExecutor
from moejax.errors import InputError
from moejax.files import digest
from moejax.models.architecture import Architecture
from moejax.models.backend import Backend, ExpertPool, Ops
from moejax.models.decoder import Decoder
from moejax.sizes import size
from moejax.store.calibration import RECORD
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


def mesh_parts(
    architecture: Architecture,
    dense: dict[str, Any],
    pool: ExpertPool,
    sides: tuple[Kernels | None, Link],
    planner: Planner,
    overlap: bool,
) -> tuple[Backend, Decoder]:
    """A backend, and weights in host memory. With no GPU kernels in `sides`, devices are CPUs."""
    kernels, link = sides
    ops: Ops = CpuOps(link.host)
    if kernels:
        whole = Division(architecture.depth, 1)
        ops, dense = DeviceOps(kernels, link, whole), arrange(architecture, dense, whole)
    slots = planner.topology.group, planner.late_slots
    experts = MeshExperts(kernels, link, *slots, overlap, planner.cost.refinement)
    pool = DevicePool(**vars(pool), plan=planner.placement, pooled=planner.topology.pooled)  # type: ignore[arg-type]
    return Backend("hybrid" if kernels else "cpu", ops, experts), Decoder(architecture, dense, pool)


def check_mesh(mesh: Mesh, hybrid: Hybrid | None) -> None:
    """Refuses devices and settings that no model could run with."""
    platform = mesh.local_devices[0].platform
    if not hybrid:
        if platform != "cpu":
            raise InputError("the cpu backend needs a mesh of CPUs: set JAX_PLATFORMS=cpu")
        return
    if hybrid != Hybrid(device=hybrid.device, kernels=hybrid.kernels, deadline=hybrid.deadline):
        raise InputError("on a mesh, the hybrid backend's only settings are kernels and deadline")
    if hybrid.platform() != platform:
        raise InputError(f"the mesh has {platform} devices, not those that were asked for")
    require_supported(mesh.local_devices)


def mesh_host(mesh: Mesh, threads: int | None) -> Host:
    """A mesh's GPUs all work at once, each with threads of its own, so they divide the cores."""
    gpus = sum(device.platform == "gpu" for device in mesh.local_devices)
    return host_beside(mesh.local_devices[:1], threads, job.current().sharers * max(gpus, 1))


def load_on_mesh(
    store: SplitStore, hybrid: Hybrid | None, host: Host, mesh: Mesh, settings: Parallel
) -> MeshExecutor:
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
        | {"backend": "hybrid" if hybrid else "cpu", "cost profile": digest(planner.cost)}
    )
    if "gate_up_high" in layouts:
        raise InputError("a store with two separate precisions cannot be divided among devices")
    kernels = kernels_for(hybrid, mesh.local_devices[0]) if hybrid else None
    dense, resident = store.read_dense(for_gpu=bool(hybrid)), planner.placement.resident
    # Two groups' slots, and the first group's under this plan and the two that may follow it.
    experts = len(resident) * resident.shape[2] + 5 * planner.topology.buffer
    needed = experts * sum(layouts[name].nbytes for name in BASE_STACKS if kernels) + sum(
        leaf.nbytes for leaf in jax.tree.leaves(dense)
    )
    if needed > (free := min(map(free_bytes, mesh.local_devices))):
        raise InputError(
            f"a device's weights take {size(needed)}, but it has {size(free)}; use more devices"
        )

    link, pool = Link(host, (hybrid or Hybrid).deadline), store.map_experts(CpuExperts(host))
    parts = mesh_parts(architecture, dense, pool, (kernels, link), planner, settings.overlap)
    files = {name: store.expert_bytes(name) for name in BASE_STACKS if kernels}
    return MeshExecutor(parts[0], link, mesh, parts[1], planner, files)


def _content(store: SplitStore) -> str:
    """Alike for stores that were converted apart, in the same way and from the same weights."""
    manifest, generator = store.manifest, np.random.default_rng(0)
    weights = store.expert_bytes("gate_up")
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
