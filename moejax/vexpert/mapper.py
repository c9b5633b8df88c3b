"""The paper's three-step mapper (§4.1, Appendix E), and the fit of its gain to traces."""

import itertools

import numpy as np
from jaxtyping import Float, Int

from moejax.vexpert.cost import CostModel, Gain
from moejax.vexpert.placement import EMPTY, Placement, Topology, at_copies, balance_of, per_expert

BALANCED = 0.7  # A layer above this gives its slots to the rest of its group.


def map_experts(load: Float[np.ndarray, "L E"], topology: Topology, cost: CostModel) -> Placement:
    """A plan for a step's mean load. Copies share their expert's tokens evenly."""
    loads = topology.home_loads(load)
    balance = balance_of(loads)[:, None]
    expected = cost.gain.after(balance, np.arange(topology.buffer + 1))
    expected = np.where(balance > BALANCED, balance, expected)
    return Placement(pack(load, cost.slot_counts(loads.mean(axis=1), expected, topology), topology))


def pack(
    load: Float[np.ndarray, "L E"], slot_counts: Int[np.ndarray, " L"], topology: Topology
) -> Int[np.ndarray, "L N S"]:
    """Steps 2 and 3: each of the hottest experts goes to the lightest device that can take it.

    With more slots than experts to copy, the ranking starts again from the top.
    """
    devices, layer = topology.devices, np.arange(topology.layers)
    heat = np.where(topology.pooled, load, 0)
    ranking, available = np.argsort(-heat, axis=1, kind="stable"), (heat > 0).sum(axis=1)
    rank = np.arange(slot_counts.max() * devices)
    wanted = rank < np.minimum(slot_counts * devices, available * (devices - 1))[:, None]
    picks = np.take_along_axis(ranking, rank % np.maximum(available, 1)[:, None], axis=1)
    picks = np.where(wanted, picks, EMPTY)

    share = load / (1 + per_expert(picks[:, None], topology.experts))
    weights = np.where(wanted, np.take_along_axis(share, picks, axis=1), 0)
    order = np.argsort(-weights, axis=1, kind="stable")
    picks, weights = (np.take_along_axis(a, order, axis=1).T for a in (picks, weights))

    # An extra device, too heavy to be chosen before another, takes the picks that fit nowhere.
    # The loop's time goes on NumPy's overhead, so its arrays are flat.
    width, kinds = devices + 1, topology.experts + 1
    at_home = np.zeros((kinds, width), bool)
    at_home[np.arange(topology.experts), topology.home_of] = at_home[EMPTY, :-1] = True
    barred, rows = np.tile(at_home, (topology.layers, 1)), layer * kinds + picks % kinds
    loads = np.full((topology.layers, width), 1e300)
    loads[:, :-1] = topology.home_loads(share)
    flat_loads, first, free = loads.ravel(), layer * width, slot_counts.repeat(width)
    free[devices::width] = len(picks) + 1
    chosen, left = np.empty_like(rows), np.empty_like(rows)
    for turn, (row, weight) in enumerate(zip(rows, weights, strict=True)):
        chosen[turn] = device = np.where(barred.take(row, axis=0), np.inf, loads).argmin(axis=1)
        barred[row, device] = device < devices
        cell = first + device
        free[cell] = left[turn] = free[cell] - 1
        flat_loads[cell] += np.where(left[turn], weight, np.inf)
    slots, placed = Placement.at_home(topology).slots, chosen < devices
    place = slot_counts - 1 - left
    slots[np.nonzero(placed)[1], chosen[placed], place[placed]] = picks[placed]
    return slots


def fit_gain(counts: Int[np.ndarray, "steps L E"], topology: Topology) -> Gain:
    """Appendix B.4."""
    return Gain.fit(gain_samples(counts, topology))


def gain_samples(
    counts: Int[np.ndarray, "steps L E"], topology: Topology
) -> Float[np.ndarray, "S 3"]:
    """Rows of L, V and L + Δ: each step mapped with 1 to `buffer` slots, scored on the next."""
    samples = []
    for seen, scored in itertools.pairwise(counts):
        before = balance_of(topology.home_loads(scored))
        for count in range(1, topology.buffer + 1):
            slot_counts = np.full(topology.layers, count)
            slots = pack(seen, slot_counts, topology)
            share = scored / (1 + per_expert(slots, topology.experts))
            copied = np.where(slots < 0, 0, at_copies(share, slots)).sum(axis=-1)
            after = balance_of(topology.home_loads(share) + copied)
            samples += list(np.stack([before, slot_counts, after], axis=1)[scored.any(axis=1)])
    return np.array(samples)
