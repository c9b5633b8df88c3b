"""The cost model, the paper's mapper, and the fits."""

import itertools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import InputError, Placement, replay
from moejax.vexpert.cost import CostModel, Gain, Link
from moejax.vexpert.links import Timings, fit_links
from moejax.vexpert.mapper import fit_gain, map_experts, pack
from moejax.vexpert.placement import Topology, balance_of

PAPER = CostModel.load("paper")
seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize(("tokens", "compute_bound"), [(4000, True), (100, False)])
def test_layer_time_is_equation_2(tokens, compute_bound):
    cost, topology = PAPER.model_copy(update={"batch": None}), Topology(1, 256, 64)
    balance, slots = 0.45, 2
    delta = -0.75 * balance + 0.1 * slots + 0.53
    gamma = delta / (balance + delta)
    exchange = tokens / balance * 21504 / 22.6e9
    compute = 8.8e-8 * (tokens / balance * (1 - gamma) if compute_bound else 160 * 4)
    expected = exchange * (1 - gamma) + compute + 0.19 * slots * 44040192 / 26e9
    after = cost.gain.after(np.array(balance), np.array(slots))
    assert cost.layer_seconds(np.array(tokens), after, slots, topology) == pytest.approx(expected)


@given(seeds, st.integers(1, 3), st.integers(0, 2))
def test_slot_counts_are_the_best_that_fit_and_hide(seed, group, slots):
    random = np.random.default_rng(seed)
    cost, topology = PAPER.model_copy(update={"batch": None}), Topology(5, 8, 4, slots, group)
    tokens = random.uniform(500, 5000, 5)
    balances = np.sort(random.uniform(0.3, 1, (5, topology.buffer + 1)))
    groups, expected = np.split(np.arange(5), range(group, 5, group)), []
    for before, layers in zip([groups[-1], *groups], groups, strict=False):
        cover = cost.layer_seconds(tokens[before], 1, 0, topology).sum()
        times = {
            counts: cost.layer_seconds(tokens[layers], balances[layers, counts], counts, topology)
            for counts in itertools.product(range(topology.buffer + 1), repeat=len(layers))
            if sum(counts) <= slots * len(layers) and cost.copy_seconds(sum(counts)) <= cover
        }
        expected += min(times, key=lambda counts: times[counts].sum())
    assert cost.slot_counts(tokens, balances, topology).tolist() == expected


def slots_filled(load, cost=PAPER):
    slots = map_experts(np.array(load, float), Topology(len(load), 8, 4), cost).slots
    return (slots >= 0).sum(axis=-1).max(axis=-1).tolist()


def test_balanced_layers_donate_and_slots_that_do_not_pay_stay_empty():
    skewed, fair = [9, 9, 1, 1, 1, 1, 1, 1], [4, 4, 3, 3, 3, 3, 2, 2]
    assert slots_filled([skewed, skewed, fair, skewed, fair, fair]) == [1, 1, 0, 2, 0, 0]
    assert slots_filled([skewed, skewed], PAPER.model_copy(update={"contention": 50})) == [0, 0]
    slow = {"contention": 0, "host_link": Link(latency=0, bandwidth=1e9)}
    assert slots_filled([skewed, skewed], PAPER.model_copy(update=slow)) == [0, 0]


def plain_pack(load, count, topology):
    hottest = sorted(np.flatnonzero(load), key=lambda expert: -load[expert])
    picks = (hottest * (topology.devices - 1))[: count * topology.devices]
    share = [load[expert] / (1 + picks.count(expert)) for expert in range(len(load))]
    homes = [[expert for expert in own if expert >= 0] for own in topology.homes]
    held = [list(own) for own in homes]
    for expert in sorted(picks, key=lambda expert: -share[expert]):
        pairs = zip(held, homes, strict=True)
        free = [has for has, own in pairs if expert not in has and len(has) < len(own) + count]
        if free:
            min(free, key=lambda has: sum(share[e] for e in has)).append(expert)
    return [has[len(own) :] for has, own in zip(held, homes, strict=True)]


@given(seeds, st.integers(2, 12), st.integers(1, 6))
def test_packing_matches_a_plain_loop(seed, experts, devices):
    random, topology = np.random.default_rng(seed), Topology(3, experts, devices)
    load = random.lognormal(0, 1, (3, experts)) * (random.random((3, experts)) < 0.8)
    for count, slots in enumerate(pack(load, np.arange(3), topology)):
        assert [list(row[row >= 0]) for row in slots] == plain_pack(load[count], count, topology)


def even(state, counts, topology, cost):
    return state, Placement(pack(counts, np.ones(topology.layers, int), topology))


def test_gain_is_recovered_from_samples_and_fitted_to_traces():
    samples = [(b, v, b - 0.5 * b + 0.05 * v + 0.4) for b in (0.3, 0.5, 0.6) for v in (1, 2)]
    gain = Gain.fit(samples)
    assert (gain.alpha, gain.beta, gain.k) == pytest.approx((-0.5, 0.05, 0.4))
    with pytest.raises(InputError, match="must differ"):
        Gain.fit(samples[::2])
    odds = np.random.default_rng(0).dirichlet(np.ones(60), 5)
    counts = np.random.default_rng(1).multinomial(4000, odds, (4, 5))
    gain = fit_gain(counts, Topology(5, 60, 8))
    before, after = (
        replay(counts, name, devices=8, lag=1).tokens[1:] for name in ("vanilla", even)
    )
    predicted = gain.after(balance_of(before), np.ones((3, 5), int))
    assert predicted.mean() == pytest.approx(balance_of(after).mean(), abs=0.02)
    assert predicted.mean() > balance_of(before).mean() + 0.05


def test_links_are_recovered_from_samples():
    sizes = [1e3, 1e6, 1e8]
    copies, exchanges = ([(n, 1e-5 + n / rate) for n in sizes] for rate in (2e10, 1e10))
    cost = fit_links(PAPER, Timings(copies, exchanges, exchanges[-1][1] + 0.002, 0.008))
    assert (cost.host_link.latency, cost.host_link.bandwidth) == pytest.approx((1e-5, 2e10))
    assert (cost.exchange.bandwidth, cost.contention) == pytest.approx((1e10, 0.25))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "pairs"),
        ([(1, 1), (2, 0)], "above zero"),
        ([(1, 1)], "two"),
        ([(1, 2), (9, 1)], "grow"),
    ],
)
def test_useless_samples_are_refused(samples, message):
    with pytest.raises(InputError, match=message):
        Link.fit(samples)


def test_the_microbenchmark_samples_every_size():
    script = (
        "import jax, json; from moejax.vexpert.links import time_links;"
        " print(json.dumps(time_links(jax.devices(), [4096, 99], repeats=1)))"
    )
    settings = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    timings = Timings(
        *json.loads(subprocess.check_output([sys.executable, "-c", script], env=settings))
    )
    assert [size for size, _ in timings.copies + timings.exchanges] == [100, 4096] * 2
