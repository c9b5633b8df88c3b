"""Copies that this load has no use for, which soften the steps after a change of workload.

Until a plan has followed a change, the load is as uneven as before, but on other experts. Nothing
says which, so spare copies go to all experts alike.
"""

import functools

import numpy as np
from jaxtyping import Float, Int

from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import EMPTY, Placement, Topology


def with_spares(
    plan: Placement,
    tokens: Float[np.ndarray, " L"],
    unaided: Float[np.ndarray, " L"],
    risk: float,
    topology: Topology,
    cost: CostModel,
) -> Placement:
    """Fills further slots where that pays, if `risk` is the share of steps that follow a change.

    `unaided` is each layer's balance without copies. Those of an expert divide its peak.
    """
    needed, options = (plan.slots >= 0).sum(axis=2).max(axis=1), np.arange(topology.buffer + 1)
    spare = np.maximum(options - needed[:, None], 0)
    changed = np.minimum(unaided[:, None] * (1 + spare * topology.devices / topology.experts), 1)
    expected = 1 / (1 - risk + risk / changed)
    # No layer gives up a slot that it needs.
    counts = cost.slot_counts(tokens, np.where(options < needed[:, None], 1e-3, expected), topology)
    if (counts <= needed).all() or (counts < needed).any():
        return plan
    slots, place = plan.slots.copy(), options[:-1]
    spares = _spares(topology)[:, np.maximum(place - needed[:, None], 0)].transpose(1, 0, 2)
    is_wanted = (place >= needed[:, None]) & (place < counts[:, None])
    is_new = (spares[..., None] != plan.slots[:, :, None]).all(axis=3)
    is_pooled = topology.pooled[np.arange(len(slots))[:, None, None], spares]
    np.copyto(slots, spares, where=is_wanted[:, None] & is_new & is_pooled)
    return plan._replace(slots=slots)


@functools.lru_cache(8)
def _spares(topology: Topology) -> Int[np.ndarray, "N S"]:
    """Each slot has the expert with the fewest copies so far. Ties fall at random, but alike."""
    random, copies = np.random.default_rng(0), np.zeros(topology.experts)
    spares = np.full((topology.devices, topology.buffer), EMPTY, np.int32)
    for slot, device in np.ndindex(spares.T.shape):
        rank = np.where(topology.home_of == device, np.inf, copies + random.random(len(copies)))
        rank[spares[device, :slot][spares[device, :slot] >= 0]] = np.inf
        if np.isfinite(rank.min()):
            spares[device, slot] = rank.argmin()
            copies[rank.argmin()] += 1
    return spares
