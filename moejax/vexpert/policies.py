"""What a placement policy is, and the ones that need no estimate of drift."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from moejax.errors import InputError
from moejax.vexpert.cost import CostModel
from moejax.vexpert.eplb import nodes_used, replicate_and_pack
from moejax.vexpert.mapper import map_experts
from moejax.vexpert.placement import EMPTY, Placement, Topology, require_whole

Counts = Int[np.ndarray, "L E"]
Load = Float[np.ndarray, "L E"]
# Called after every step, with that step's counts. The first state is None.
PolicyFunction = Callable[[Any, Counts, Topology, CostModel], tuple[Any, Placement]]
MAX_PERIOD = 10_000
# The counts of step t are planned for while step t + 1 runs, and that plan serves step t + LAG.
LAG = 2


@dataclasses.dataclass(frozen=True)
class Policy:
    """A policy function that also says how a run starts. As it is, it is `vanilla`."""

    def start(self, topology: Topology) -> Placement:
        """The plan before any counts. No later one may have more resident experts a device."""
        return Placement.at_home(topology)

    def __call__(
        self, state: Any, counts: Counts, topology: Topology, cost: CostModel
    ) -> tuple[Any, Placement]:
        return state, self.start(topology)


@dataclasses.dataclass(frozen=True)
class Exact(Policy):
    """Plans nothing ahead: `assign` fills the slots from each step's own routing."""


class Window(NamedTuple):
    recent: tuple[Counts, ...]
    steps: int
    plan: Placement


@dataclasses.dataclass(frozen=True)
class Periodic(Policy):
    """Plans after the first step and every `period`, for the mean of the last `window` steps."""

    period: int = 10
    window: int | None = None  # By default, the period.

    def __post_init__(self) -> None:
        require_whole("a policy's period", self.period, 1, MAX_PERIOD)
        if self.window is not None:
            require_whole("a policy's window", self.window, 1, MAX_PERIOD)

    def plan(self, load: Load, topology: Topology, cost: CostModel) -> Placement:
        raise NotImplementedError

    def __call__(
        self, state: Window | None, counts: Counts, topology: Topology, cost: CostModel
    ) -> tuple[Window, Placement]:
        recent, steps, plan = state or Window((), 0, self.start(topology))
        if counts.any():
            recent, steps = (*recent, counts)[-(self.window or self.period) :], steps + 1
            if steps == 1 or steps % self.period == 0:
                plan = self.plan(sum(recent, np.zeros(counts.shape)) / len(recent), topology, cost)
        return Window(recent, steps, plan), plan


@dataclasses.dataclass(frozen=True)
class VExpert(Periodic):
    """The paper's allocator."""

    def plan(self, load: Load, topology: Topology, cost: CostModel) -> Placement:
        return map_experts(load, topology, cost)


@dataclasses.dataclass(frozen=True)
class Eplb(Periodic):
    """Moves resident experts. Every layer keeps `topology.slots` redundant ones on each device."""

    def start(self, topology: Topology) -> Placement:
        resident = np.full((topology.layers, topology.devices, places_for(topology)), EMPTY)
        resident[..., : topology.homes.shape[1]] = topology.homes
        return Placement.at_home(topology)._replace(resident=resident)

    def plan(self, load: Load, topology: Topology, cost: CostModel) -> Placement:
        return Placement.at_home(topology)._replace(resident=static_table(load, topology))


def places_for(topology: Topology) -> int:
    """Resident experts of a device under EPLB: at most one of each that its node serves."""
    served = topology.experts // nodes_used(topology.expert_groups, topology.nodes)
    return min(topology.homes.shape[1] + topology.slots, served)


def static_table(load: Load, topology: Topology) -> Int[np.ndarray, "L N R"]:
    """EPLB's resident experts for a load."""
    replicas = places_for(topology) * topology.devices
    return replicate_and_pack(
        load, replicas, topology.expert_groups, topology.nodes, topology.devices
    )


@dataclasses.dataclass(frozen=True)
class Offload(Periodic):
    """The paper's offload baseline: each device's first expert lives only in the pool.

    Those are copied in on every step, the busiest of them to the lightest device.
    """

    def start(self, topology: Topology) -> Placement:
        if not topology.slots or not topology.pooled[:, _offloaded(topology)].all():
            raise InputError("offload needs a slot, and every device's first expert in the pool")
        homes = np.broadcast_to(topology.homes, (topology.layers, *topology.homes.shape))
        return Placement(homes[..., :1], resident=homes[..., 1:])

    def plan(self, load: Load, topology: Topology, cost: CostModel) -> Placement:
        away, staying = _offloaded(topology), load.copy()
        staying[:, away] = 0
        lightest = np.argsort(topology.home_loads(staying), axis=1, kind="stable")[:, : len(away)]
        busiest = away[np.argsort(-load[:, away], axis=1, kind="stable")]
        slots = np.full((topology.layers, topology.devices), EMPTY)
        np.put_along_axis(slots, lightest, busiest, axis=1)
        slots[~load.any(axis=1)] = topology.homes[:, 0]
        return self.start(topology)._replace(slots=slots[..., None])


def _offloaded(topology: Topology) -> Int[np.ndarray, " devices_with_experts"]:
    return topology.homes[: topology.experts, 0]
