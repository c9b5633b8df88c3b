"""Plans, and the division of tokens under them."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import InputError, Placement, rebalance_experts
from moejax.vexpert.copies import assign
from moejax.vexpert.placement import Topology, checked

SMALL = Topology(layers=1, experts=7, devices=5, slots=1, group=2)
seeds = st.integers(0, 2**32 - 1)


def random_layer(seed, scale, waterfill):
    random = np.random.default_rng(seed)
    counts = (random.dirichlet(np.full(7, 0.4)) * scale).astype(np.int32)
    slots = np.array([random.permutation(np.setdiff1d(range(7), own))[:2] for own in SMALL.homes])
    slots[random.random(slots.shape) < 0.3] = -1
    shares = random.random(slots.shape) / np.bincount(slots.ravel() + 1)[slots + 1]
    plan = checked(Placement(slots[None], shares[None], waterfill), SMALL)
    return counts, jax.tree.map(lambda rows: rows[0], plan)


def divided(counts, plan, late_slots=0):
    held, tokens = jax.device_get(assign(counts, plan, SMALL.pooled[0], late_slots=late_slots))
    assert (tokens >= 0).all() and not tokens[held < 0].any()
    assert [tokens[held == expert].sum() for expert in range(7)] == list(counts)
    return held, tokens


def least_peak(counts, held):
    """Any set of devices must carry the experts that live only there; the worst set decides."""
    bounds = []
    for inside in map(np.array, itertools.product([False, True], repeat=len(held))):
        confined = np.setdiff1d(range(len(counts)), held[~inside])
        bounds.append(-(-int(counts[confined].sum()) // max(inside.sum(), 1)))
    return max(bounds)


@pytest.mark.parametrize("scale", [0, 6, 1000, 2**28])
@given(seeds)
def test_water_filling_reaches_the_least_possible_peak(scale, seed):
    counts, plan = random_layer(seed, scale, waterfill=True)
    held, tokens = divided(counts, plan)
    assert tokens.sum(axis=1).max() == least_peak(counts, held)


@pytest.mark.parametrize("scale", [3, 1000, 2**28])
@given(seeds)
def test_shares_are_followed_to_within_rounding(scale, seed):
    counts, plan = random_layer(seed, scale, waterfill=False)
    _, tokens = divided(counts, plan)
    of_expert = counts[plan.slots]
    assert (abs(tokens[:, 2:] - plan.shares * of_expert) <= 1 + of_expert / 2**15).all()


@pytest.mark.parametrize("scale", [0, 6, 1000, 2**28])
@given(seeds)
def test_late_copies_are_valid_and_all_used(scale, seed):
    counts, plan = random_layer(seed, scale, waterfill=False)
    held, tokens = divided(counts, plan, late_slots=2)
    checked(Placement(held[None, :, 2:]), SMALL)
    assert tokens[:, 2:][held[:, 2:] >= 0].all()
    assert tokens.sum(axis=1).max() == -(-counts.sum() // 5)


def test_a_new_plan_does_not_recompile(compilations):
    divided(*random_layer(0, 100, waterfill=False))
    compilations.clear()
    divided(*random_layer(1, 500, waterfill=True))
    assert not compilations


def test_defaults_are_even_shares_and_the_homes():
    plan = checked(Placement([[[-1], [0], [0], [6], [-1]]]), SMALL)
    assert plan.shares[0, :, 0] == pytest.approx([0, 1 / 3, 1 / 3, 1 / 2, 0])
    assert plan.slots.shape == (1, 5, 2) and (plan.slots[..., 1] == -1).all()
    assert plan.resident[0].tolist() == [[0, 1], [2, 3], [4, -1], [5, -1], [6, -1]]


NONE = [[-1], [-1]]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (([NONE, NONE], None), "must be a Placement"),
        (Placement([NONE]), r"shape \[2 layers, 2 devices"),
        (Placement([NONE, [[2], [0, 1]]]), "differ in length"),
        (Placement([NONE, [[2.0], [0]]]), "whole numbers"),
        (Placement([NONE, [[4], [-1]]]), "in layer 1, slots of device 0 names an expert outside"),
        (Placement([NONE, [[-1], [-2]]]), "device 1 names an expert outside"),
        (Placement([NONE, [[-1], [2]]]), "layer 1 has two copies of one expert on device 1"),
        (Placement([[[-1, -1], [0, 1]], [[-1, -1], [0, -1]]]), "more than the 2 slots of device 1"),
        (Placement(np.full((2, 2, 3), -1)), "at most 2 fit"),
        (Placement([NONE, [[3], [-1]]]), "not in the pool"),
        (Placement([NONE, [[2], [0]]], [NONE, [[np.nan], [0]]]), "negative or not a number"),
        (Placement([NONE, [[2], [0]]], [NONE, [[1.1], [0]]]), "expert 2 add up to more than 1"),
        (Placement([NONE, NONE], [0.5]), "shares have shape"),
        (Placement([NONE, NONE], waterfill=[True] * 3), "one flag or 2"),
        (Placement([NONE, NONE], resident=[[[0, 1], [2, -1]]] * 2), "no device holds expert 3"),
        (
            Placement([[[2], [-1]]] * 2, [[[0.5], [0]]] * 2, resident=[[[0, 1], [3, -1]]] * 2),
            "expert 2 is resident nowhere",
        ),
    ],
)
def test_invalid_plans_are_refused(plan, message):
    with pytest.raises(InputError, match=message):
        checked(plan, Topology(layers=2, experts=4, devices=2, pool=3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 0}, "devices must be"),
        ({"slots": -1}, "slots must be"),
        ({"slots": 40}, "limit of 64"),
        ({"layers": 4096, "experts": 4096}, "limit of 4,194,304"),
        ({"nodes": 3}, "do not divide"),
        ({"expert_groups": 3}, "do not form"),
        ({"pool": 9}, "pool must be"),
        ({"pool": np.ones(8, bool)}, "mask"),
    ],
)
def test_impossible_topologies_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Topology(**{"layers": 2, "experts": 8, "devices": 4} | settings)


@pytest.mark.parametrize(
    ("experts", "replicas", "groups", "nodes", "devices"),
    [(12, 16, 4, 2, 8), (12, 16, 3, 2, 4), (6, 15, 1, 1, 3), (4, 8, 1, 1, 8), (3, 14, 1, 1, 2)],
)
@given(seeds)
def test_rebalance_experts_returns_consistent_maps(experts, replicas, groups, nodes, devices, seed):
    load = np.random.default_rng(seed).lognormal(0, 1.5, (6, experts)).round()
    load[0] = 0
    physical, logical, counts = rebalance_experts(load, replicas, groups, nodes, devices)
    assert {physical.dtype, logical.dtype, counts.dtype} == {np.dtype(np.int64)}
    assert logical.shape == (6, experts, counts.max()) and counts.min() >= 1
    for row, places, count in zip(physical, logical, counts, strict=True):
        for expert in range(experts):
            where = np.flatnonzero(row == expert).tolist()
            assert places[expert].tolist() == where + [-1] * (counts.max() - count[expert])
        unavoidable = -(-replicas // devices // experts)
        assert max(np.bincount(held).max() for held in row.reshape(devices, -1)) == unavoidable
        if groups % nodes == 0:
            on_nodes = [set(held * groups // experts) for held in row.reshape(nodes, -1)]
            assert sum(map(len, on_nodes)) == groups


def test_rebalance_experts_levels_a_load_that_can_be_levelled():
    load = np.array([[80, 30, 30, 20, 20, 10, 10]])
    physical, _, counts = rebalance_experts(load, 8, 1, 1, 4)
    assert (load / counts)[0, physical[0]].reshape(4, 2).sum(axis=1).tolist() == [50] * 4


@pytest.mark.parametrize(
    ("load", "replicas", "message"),
    [
        ([[1, -1]], 2, "not negative"),
        ([[1, 1], [1]], 2, "one length"),
        ([[1, 1]], 3, "do not divide"),
        ([[1, 1, 1]], 2, "replicas must be"),
    ],
)
def test_rebalance_experts_refuses_bad_input(load, replicas, message):
    with pytest.raises(InputError, match=message):
        rebalance_experts(load, replicas, 1, 1, 2)
