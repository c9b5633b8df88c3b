"""Playing recorded counts through a policy, with the planner and the division that a run uses."""

import collections
import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moejax.progress import Progress, quietly
from moejax.vexpert.copies import assign
from moejax.vexpert.placement import Placement, Topology, balance_of, require_whole
from moejax.vexpert.planner import Planner
from moejax.vexpert.policies import LAG


@dataclasses.dataclass(frozen=True)
class Replay:
    """Balance and bytes are counted; times are the cost model's estimates."""

    balance: float  # The mean over every step and layer that has tokens.
    bytes_per_step: float  # Copied to all devices: into slots, and to move resident experts.
    step_seconds: float
    plan_changes: int
    tokens: Int[np.ndarray, "steps L N"] = dataclasses.field(repr=False)
    filled: Int[np.ndarray, "steps L"] = dataclasses.field(
        repr=False
    )  # The most slots of a device.
    placement: Placement = dataclasses.field(repr=False)  # The last that was planned.

    @property
    def balance_by_step(self) -> Float[np.ndarray, " steps"]:
        busy = self.tokens.max(axis=-1) > 0
        total, layers = (balance_of(self.tokens) * busy).sum(axis=1), busy.sum(axis=1)
        return np.divide(total, layers, out=np.ones(len(total)), where=layers > 0)

    def summary(self) -> dict[str, float]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}


def play(
    counts: Int[np.ndarray, "steps L E"],
    planner: Planner,
    lag: int = LAG,
    progress: Progress = quietly,
) -> Replay:
    """Step t runs under the plan made from steps up to t - `lag`."""
    require_whole("lag", lag, 1, 1000)
    topology, previous = planner.topology, planner.placement
    pending = collections.deque([previous] * lag)
    residents = previous.resident.shape[-1]
    tokens, slots, seconds, copied, changes = [], [], 0.0, 0, 0
    for step in counts:
        plan = pending.popleft()
        held, taken = assign_layers(step, plan, planner)
        tokens.append(taken.sum(axis=-1))
        # A layer without tokens is dense, or the step is idle. Neither copies anything.
        filled = (held[..., residents:] >= 0).sum(axis=-1) * step.any(axis=1)[:, None]
        slots.append(filled.max(axis=1))
        moved = _arrivals(previous, plan, topology)
        seconds += _step_seconds(tokens[-1], filled, moved, planner)
        copied += int(filled.sum() + moved.sum())
        changes += not all(map(np.array_equal, _experts_of(previous), _experts_of(plan)))
        previous = plan
        pending.append(planner.observe(step))
        progress("Replaying", len(tokens), len(counts))
    loads = np.stack(tokens)
    return Replay(
        balance=float(balance_of(loads)[loads.any(axis=-1)].mean()) if loads.any() else 1.0,
        bytes_per_step=copied * planner.cost.expert_bytes / len(counts),
        step_seconds=seconds / len(counts),
        plan_changes=changes,
        tokens=loads,
        filled=np.stack(slots),
        placement=planner.placement,
    )


def assign_layers(
    counts: Int[np.ndarray, "L E"], plan: Placement, planner: Planner
) -> tuple[Int[np.ndarray, "L N C"], Int[np.ndarray, "L N C"]]:
    """`assign` for every layer of a step, on the host."""
    counts = jax.device_put(counts.astype(np.int32), jax.local_devices(backend="cpu")[0])
    pooled = planner.topology.pooled
    return jax.device_get(_assign_layers(counts, plan, pooled, planner.late_slots))


@functools.partial(jax.jit, static_argnums=3)
def _assign_layers(
    counts: Int[Array, "L E"], plan: Placement, pooled: Bool[Array, "L E"], late_slots: int
) -> tuple[Int[Array, "L N C"], Int[Array, "L N C"]]:
    return jax.lax.map(lambda row: assign(*row, late_slots=late_slots), (counts, plan, pooled))


def _experts_of(plan: Placement) -> tuple[np.ndarray, np.ndarray]:
    return plan.resident, plan.slots


def _arrivals(old: Placement, new: Placement, topology: Topology) -> Int[np.ndarray, " N"]:
    """Resident experts that each device did not have before, over all layers."""
    if np.array_equal(old.resident, new.resident):
        return np.zeros(topology.devices, int)
    cells = np.arange(topology.layers * topology.devices).reshape(topology.layers, -1, 1)
    offsets = cells * (topology.experts + 1)
    had = np.isin(new.resident + offsets, old.resident + offsets)
    return (~had & (new.resident >= 0)).sum(axis=(0, 2))


def _step_seconds(
    tokens: Int[np.ndarray, "L N"],
    filled: Int[np.ndarray, "L N"],
    moved: Int[np.ndarray, " N"],
    planner: Planner,
) -> float:
    cost, topology = planner.cost, planner.topology
    mean, slots = tokens.mean(axis=1), filled.max(axis=1)
    if planner.late_slots:  # The layer waits for the whole copy, so it contends with nothing.
        layers = cost.layer_seconds(mean, balance_of(tokens), 0, topology)
        waits = cost.copy_seconds(slots)
    else:
        layers = cost.layer_seconds(mean, balance_of(tokens), slots, topology)
        cover = np.roll(topology.by_group(np.where(mean > 0, layers, layers.max())), 1)
        waits = np.maximum(cost.copy_seconds(topology.by_group(filled).max(axis=1)) - cover, 0)
    stall = max(cost.stall_seconds, float(cost.copy_seconds(moved.max()))) if moved.any() else 0
    return float(layers.sum() + waits.sum() + stall)
