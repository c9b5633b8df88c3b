"""The policy `waterfill`: copies for an estimate of the load, levelled by each step's counts."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.vexpert.copies import Copies, fill_slot, no_copies
from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import EMPTY, Placement, Topology, at_copies, balance_of
from moejax.vexpert.policies import LAG, Counts, Policy
from moejax.vexpert.spares import with_spares

_RESOLUTION = 2**24  # Whole tokens that stand for a layer's estimated load.
_HORIZON = 256  # Steps over which changes of workload are counted.
_ENOUGH = 128  # Tokens on a device from which its load is known to within a tenth.


class Estimate(NamedTuple):
    """Sums over each layer's recent steps, in which older ones count for less."""

    counts: Float[np.ndarray, "L E"]
    tokens: Float[np.ndarray, "L 1"]
    peaks: Float[np.ndarray, "L 1"]  # Of the busiest device, had there been no copies.
    steps: Float[np.ndarray, "L 1"]

    @classmethod
    def of_step(cls, counts: Counts, topology: Topology) -> "Estimate":
        loads = topology.home_loads(load := counts.astype(float))
        tokens = loads.sum(axis=1, keepdims=True)
        return cls(load, tokens, loads.max(axis=1, keepdims=True), np.sign(tokens))

    @property
    def step_size(self) -> Float[np.ndarray, "L 1"]:
        return self.tokens / np.maximum(self.steps, 1)

    def unaided(self, devices: int) -> Float[np.ndarray, " L"]:
        """The balance without copies."""
        return np.where(self.tokens > 0, self.tokens / devices / np.maximum(self.peaks, 1), 1)[:, 0]

    def distance(self, other: "Estimate") -> Float[np.ndarray, "L 1"]:
        """Chi-squared between two distributions, for each token and degree of freedom."""
        mine, theirs = np.maximum(self.tokens, 1), np.maximum(other.tokens, 1)
        both, gap = self.counts + other.counts, self.counts - other.counts * (mine / theirs)
        total = (gap * gap / (both + 1e-30)).sum(axis=1, keepdims=True) * (mine + theirs) / mine**2
        return total / np.maximum(np.count_nonzero(both, axis=1, keepdims=True) - 1, 1)

    def surprise(self, other: "Estimate") -> Float[np.ndarray, "L 1"]:
        """About 1 for independent draws from one distribution, whatever their sizes."""
        size = self.tokens * other.tokens / np.maximum(self.tokens + other.tokens, 1)
        return self.distance(other) * size


class Tracking(NamedTuple):
    last: Estimate
    recent: Estimate
    basis: Estimate  # What each layer's copies were chosen for.
    noise: float  # The usual surprise of one step after another.
    plan: Placement  # For `basis`, without spare copies.
    changes: float = 1  # Of workload, in about so many recent steps. The start counts as one.
    steps: float = 16


@dataclasses.dataclass(frozen=True)
class Waterfill(Policy):
    """Follows the load, and plans a layer again only when that has changed by more than chance.

    A step that is `drift` times as surprising as usual is a change of workload, and the estimate
    starts again from it. Otherwise the estimate averages about `memory` steps, and a layer keeps
    its copies until that has moved by `tolerance` times the sampling variance of a step. Copies
    chosen from very few tokens are chosen again whenever the evidence has doubled. The more
    often the workload changes, the more of the other slots get spare copies.
    """

    memory: float = 16
    drift: float = 3
    tolerance: float = 2

    def start(self, topology: Topology) -> Placement:
        nothing = np.zeros((topology.layers, topology.experts), np.int32)
        if topology.slots:  # Compiles now, so that the first plan is as quick as the rest.
            _fill(_no_copies(nothing, topology), 0)
        return Placement.at_home(topology)

    def __call__(
        self, state: Tracking | None, counts: Counts, topology: Topology, cost: CostModel
    ) -> tuple[Tracking, Placement]:
        state = self._follow(state, Estimate.of_step(counts, topology), topology, cost)
        tokens = state.basis.step_size[:, 0] / topology.devices
        risk, unaided = (
            min(LAG * state.changes / state.steps, 1),
            state.basis.unaided(topology.devices),
        )
        return state, with_spares(state.plan, tokens, unaided, risk, topology, cost)

    def _follow(
        self, state: Tracking | None, step: Estimate, topology: Topology, cost: CostModel
    ) -> Tracking:
        if state is None:
            return Tracking(step, step, step, 1.0, levelling_plan(step, topology, cost))
        busy = step.tokens > 0
        if not busy.any():
            return state

        surprise, limit = step.surprise(state.recent), self.drift * state.noise
        # One layer is a smaller sample than all of them, so alone it needs more evidence.
        drifted = (np.median(surprise[busy]) > limit) | (surprise > 3 * limit)
        restart = busy & (drifted | (state.recent.tokens == 0))
        decay = np.where(restart, 0, 1 - busy / self.memory)
        recent = Estimate(*(decay * a + b for a, b in zip(state.recent, step, strict=True)))
        jitter = min(float(np.median(step.surprise(state.last)[busy])), limit)
        noise = max(1.0, (3 * state.noise + jitter) / 4)

        basis, size = state.basis, recent.step_size
        moved = recent.distance(basis) * size
        thin = (basis.tokens < _ENOUGH * topology.devices) & (recent.steps > 1.9 * basis.steps)
        stale = restart | (moved > np.where(thin, 1e-9, self.tolerance))
        if cost.batch is None:  # Whether a slot pays then depends on the size of a step.
            stale |= (size > 1.5 * basis.step_size) | (basis.step_size > 1.5 * size)
        plan = state.plan
        if stale.any():
            basis = Estimate(*(np.where(stale, a, b) for a, b in zip(recent, basis, strict=True)))
            plan = levelling_plan(basis, topology, cost)
        kept = 1 - 1 / _HORIZON
        changes, steps = kept * state.changes + float(drifted[busy].mean()), kept * state.steps + 1
        return Tracking(step, recent, basis, noise, plan, changes, steps)


def levelling_plan(estimate: Estimate, topology: Topology, cost: CostModel) -> Placement:
    """Fills a slot of every layer at a time, then keeps those that Equation 5 pays for."""
    tokens = estimate.step_size[:, 0] / topology.devices
    whole = np.rint(estimate.counts * (_RESOLUTION / np.maximum(estimate.tokens, 1)))
    copies = _no_copies(whole.astype(np.int32), topology)
    balances = [estimate.unaided(topology.devices)]
    for slot in range(topology.buffer):
        now = cost.layer_seconds(tokens, balances[-1], slot, topology)
        if (cost.layer_seconds(tokens, 1, slot + 1, topology) >= now).all():
            break  # Not even perfect balance would pay for another.
        copies, loads = _fill(copies, slot)
        balances.append(balance_of(np.asarray(loads)))
    counts = cost.slot_counts(tokens, np.stack(balances, axis=1), topology)
    slots = np.where(np.arange(topology.buffer) < counts[:, None, None], copies.slots, EMPTY)
    shares = np.asarray(copies.given) / np.maximum(at_copies(whole, slots), 1)
    return Placement(slots, shares * (slots >= 0), waterfill=True)


def _no_copies(counts: Counts, topology: Topology) -> Copies:
    """On the host, so that planning does not queue behind a step on an accelerator."""
    on_host = jax.device_put(counts, jax.local_devices(backend="cpu")[0])
    return _start(on_host, topology.pooled, topology.homes, topology.buffer)


_start = jax.jit(jax.vmap(no_copies, in_axes=(0, 0, None, None)), static_argnums=3)


@jax.jit
def _fill(copies: Copies, slot: int) -> tuple[Copies, Int[Array, "L N"]]:
    copies = jax.vmap(lambda layer: fill_slot(layer, slot, margin=True))(copies)
    return copies, copies.loads
