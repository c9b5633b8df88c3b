"""The policies, through the planner and replay."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moejax import InputError, Placement, replay
from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import Topology
from moejax.vexpert.planner import Planner

AHEAD = ["vanilla", "eplb:2", "offload:2", "vexpert:2", "waterfill"]
PAPER = CostModel.load("paper")
TOPOLOGY = Topology(layers=5, experts=60, devices=8)


def workload(seed, steps, tokens=4000, skew=0.3):
    random = np.random.default_rng(seed)
    return random.multinomial(tokens, random.dirichlet(np.full(60, skew), 5), (steps, 5))


def odd_loads():
    counts = workload(0, 8)
    counts[0] = counts[4] = counts[:, 1] = 0  # Idle steps, and a dense layer.
    counts[:, 2] = 1
    counts[:, 2, 59] = 59 * 99
    counts[:, 3] = np.eye(60)[7]
    return counts


def plans(policy, counts, topology=TOPOLOGY, cost=PAPER):
    planner = Planner(policy, topology, cost, strict=True)
    return [planner.observe(step) for step in counts]


def same(first, second):
    return all(map(np.array_equal, first, second))


@pytest.mark.parametrize("policy", [*AHEAD, "exact"])
def test_odd_loads_lose_no_token(policy):
    counts = odd_loads()
    result = replay(counts, policy, devices=8)
    assert np.array_equal(result.tokens.sum(axis=-1), counts.sum(axis=-1))
    if policy in ("waterfill", "exact"):
        assert result.tokens[-1, 2].max() == -(-5900 // 8)
    assert replay(0 * counts, policy, devices=8).balance == 1


@settings(max_examples=40)
@given(st.data())
def test_any_cluster_gets_valid_plans_of_one_shape(data):
    experts, devices, layers, slots, group = (
        data.draw(st.integers(1, n)) for n in (20, 9, 4, 3, 3)
    )
    pool = data.draw(st.integers(min(devices, experts), experts))
    topology = Topology(layers, experts, devices, slots, group, pool)
    counts = workload(data.draw(st.integers(0, 99)), 4)[:, :layers, :experts]
    for policy in AHEAD[:-1]:
        made = plans(policy, counts, topology)
        assert len({tuple((a.shape, a.dtype) for a in plan) for plan in made}) == 1


@pytest.mark.parametrize("policy", AHEAD)
@pytest.mark.parametrize("tokens", [20, 4000])
def test_an_unchanged_load_keeps_its_plan(policy, tokens):
    first, *rest = plans(policy, workload(1, 1, tokens).repeat(12, axis=0))
    assert all(same(first, plan) for plan in rest)


def test_waterfill_ignores_noise_and_follows_drift_at_once():
    counts = np.concatenate([workload(2, 10), workload(3, 10)])
    result = replay(counts, "waterfill", devices=8)
    assert result.plan_changes == 2
    assert np.flatnonzero(result.balance_by_step < 0.93).tolist() == [0, 1, 10, 11]


def test_waterfill_replans_only_the_layer_that_changed():
    counts = workload(4, 6)
    counts[5, 4] = counts[5, 4, ::-1]
    *_, before, after = plans("waterfill", counts)
    assert (before.slots != after.slots).any(axis=(1, 2)).tolist() == [False] * 4 + [True]


def test_waterfill_follows_a_gradual_change():
    odds = np.linspace(workload(5, 1)[0], workload(6, 1)[0], 60) / 4000
    counts = np.random.default_rng(0).multinomial(4000, odds)
    assert replay(counts, "waterfill", devices=8).balance_by_step[2:].min() > 0.9


def test_waterfill_donates_slots_and_leaves_useless_ones_empty():
    counts = np.full((1, 5, 60), 1000)
    counts[0, :, 32:] = 1143  # The devices that have seven experts.
    counts[0, 1, :8] = 30_000
    counts[0, 1, 8:16] = 30_000
    (plan,) = plans("waterfill", counts)
    assert (plan.slots >= 0).sum(axis=-1).max(axis=-1).tolist() == [0, 2, 0, 0, 0]


def test_waterfill_fills_slots_once_steps_are_large_enough_to_pay():
    cost = PAPER.model_copy(update={"batch": None})
    made = plans("waterfill", workload(7, 1) * np.array([1, 1, 100])[:, None, None], cost=cost)
    assert [(plan.slots >= 0).any() for plan in made] == [False, False, True]


@pytest.mark.parametrize("policy", ["vexpert", "waterfill", "exact"])
def test_only_pooled_experts_are_copied(policy):
    counts, pool = workload(8, 4), np.zeros((5, 60), bool)
    pool[:, :8] = True  # The first device's, so the others can only gain tokens.
    counts[..., :8] += 300
    tokens = replay(counts, policy, devices=8, pool=pool).tokens
    gained = (tokens - TOPOLOGY.home_loads(counts))[..., 1:]
    assert gained.min() == 0 < gained.max()


@pytest.mark.parametrize("lag", [1, 3])
def test_a_users_plan_serves_the_step_after_the_lag(lag):
    def policy(state, counts, topology, cost):
        step = 0 if state is None else state + 1
        slots = np.full((5, 8, 1), -1)
        slots[:, 7] = 0 if step == 1 else -1
        return step, Placement(slots, np.full(slots.shape, 0.25))

    result = replay(np.full((6, 5, 60), 100), policy, devices=8, lag=lag)
    assert result.tokens[:, 0, 7].tolist() == [700 + 25 * (step == 1 + lag) for step in range(6)]
    assert result.bytes_per_step == pytest.approx(5 * PAPER.expert_bytes / 6)


def test_only_exact_sees_the_routing_it_is_scored_on():
    counts = np.zeros((6, 5, 60), int)
    counts[np.arange(6), :, 8 * np.arange(6)] = 800  # A new expert in every step.
    assert replay(counts, "exact", devices=8).balance == 1
    for policy in ["vexpert:1", "waterfill", "offload:1"]:
        assert replay(counts, policy, devices=8, lag=1).balance == 1 / 8


def test_copies_that_cannot_be_prefetched_and_stalls_are_charged():
    counts = workload(9, 1).repeat(4, axis=0)
    layer = float(PAPER.layer_seconds(np.array(500), 1, 0, TOPOLOGY))
    exact = replay(counts, "exact", devices=8)
    floor = (layer * exact.tokens.max(axis=-1) / 500).sum() / 4
    assert exact.step_seconds == pytest.approx(floor + 5 * 44040192 / 26e9)
    quick, slow = (
        replay(counts, "eplb", devices=8, cost=PAPER.model_copy(update={"stall_seconds": stall}))
        for stall in (1, 5)
    )
    assert slow.step_seconds - quick.step_seconds == pytest.approx(4 / 4)
    new = [
        set(a) - set(b)
        for row in slow.placement.resident
        for a, b in zip(row, TOPOLOGY.homes, strict=True)
    ]
    assert slow.bytes_per_step == sum(map(len, new)) * PAPER.expert_bytes / 4


def test_each_policy_improves_on_its_baseline():
    counts = workload(10, 6)
    names = ["vanilla", "offload", "vexpert", "eplb", "waterfill", "exact"]
    balance = {name: replay(counts, name, devices=8).balance_by_step[2:].mean() for name in names}
    assert balance["vanilla"] < balance["offload"] < balance["vexpert"] < balance["eplb"]
    assert balance["vexpert"] < balance["waterfill"] <= balance["exact"]


def test_hierarchical_eplb_keeps_each_group_on_a_node():
    (plan,) = plans("eplb", workload(11, 1), Topology(5, 60, 8, nodes=2, expert_groups=6))
    assert {len(set(node // 10)) for node in plan.resident.reshape(10, -1)} == {3}


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda state: (state, Placement(np.full((5, 8, 1), 60))), "after step 2 is invalid"),
        (lambda state: Placement.at_home(TOPOLOGY), "must return its state and a Placement"),
        (lambda state: 1 // 0, "by zero"),
    ],
)
def test_a_failed_plan_stops_a_replay_but_a_run_keeps_the_old_one(failure, message):
    def policy(state, counts, topology, cost):
        return failure(state) if state else (1, plans("vexpert", [counts])[0])

    counts = workload(12, 2)
    with pytest.raises((InputError, ZeroDivisionError), match=message):
        replay(counts, policy, devices=8)
    planner = Planner(policy, TOPOLOGY, PAPER, strict=False)
    old = planner.observe(counts[0])
    with pytest.warns(UserWarning, match=f"keeping the old placement.*{message}"):
        assert same(planner.observe(counts[1]), old) and (old.slots >= 0).any()


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        ("best", {}, "unknown policy"),
        ("exact:3", {}, "unknown policy"),
        ("eplb:0", {}, "period must be"),
        ("offload", {"slots": 0}, "needs a slot"),
        ("vanilla", {"lag": 0}, "lag must be"),
        ("vanilla", {"cost": "h100"}, "nor one of bases, paper"),
    ],
)
def test_bad_settings_are_refused(policy, settings, message):
    with pytest.raises(InputError, match=message):
        replay(workload(0, 1), policy, devices=8, **settings)


def test_spare_copies_soften_changes_of_workload_and_go_when_those_end():
    random = np.random.default_rng(0)
    loads = random.dirichlet(np.full(32, 0.7), (4, 2))
    changing = random.multinomial(8192, np.repeat(loads, [10, 10, 10, 600], axis=0))
    one, four = (replay(changing, devices=16, slots=n, cost="bases") for n in (1, 4))
    after = [10, 11, 20, 21, 30, 31]
    assert four.balance_by_step[after].mean() > one.balance_by_step[after].mean() + 0.2
    assert four.filled[30].min() >= 3 and four.filled[-1].max() <= 2
