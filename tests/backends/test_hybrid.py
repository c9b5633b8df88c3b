"""Whole models on the hybrid backend, with CPUs as its devices."""

import dataclasses
import math
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tiny
import tiny_families
from hypothesis import given
from hypothesis import strategies as st
from test_model import mean_kl

import moejax
from host_ffi.exchange import host_held, outstanding_jobs
from moejax import Hybrid, InputError
from moejax.backends.hybrid.memory import plan_memory, size
from moejax.backends.hybrid.residency import add_uses, choose_slots
from moejax.backends.reference import ReferenceBackend
from moejax.models.architecture import Architecture, GroupedQuery, RoutedExperts
from moejax.models.rotary import Rotary
from moejax.resplit.recipe import load_recipe
from moejax.store.manifest import stored_layouts
from moejax.store.split import SplitStore

IDS = tiny.tokens(60)
IMPACT = moejax.Impact(gains=np.ones((3, 7), np.float32), level=0.1)


def hybrid(store, **settings):
    return moejax.load(store, Hybrid(device="cpu", **settings), threads=2)


@pytest.fixture(scope="module")
def twin(store):
    return moejax.load(store, ReferenceBackend(emulate_rounding=True))


@pytest.fixture(scope="module")
def quarter(store):
    return hybrid(store, device_memory="25%", devices=2)


def assert_agree(model, twin, gate, ids=IDS, bound=2.5e-4):
    """Closer than refining one expert more or less makes them."""
    expected, chosen = twin.engine.run(ids, twin.gate(gate))
    hidden, routing = model.engine.run(ids, model.gate(gate))
    assert mean_kl(twin.engine.logits(expected), model.engine.logits(hidden)) < bound
    # Near-ties reorder experts or swap the last one, differently on each CPU. A swap counts once.
    in_both = (chosen.experts[..., None] == routing.experts[..., None, :]).any(axis=-1)
    assert np.mean(in_both) > 0.98
    assert np.mean(routing.actions == chosen.actions) > 0.97


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("share", ["0%", "25%", "100%"])
def test_it_agrees_with_the_reference(store, twin, share, devices):
    model = hybrid(store, device_memory=share, devices=devices)
    slots = np.asarray(model.params.layers.mixture.pool.slot)
    assert np.mean(slots >= 0) == pytest.approx(float(share[:-1]) / 100, abs=0.15)
    assert_agree(model, twin, "top:2" if devices == 1 else IMPACT, IDS[:32])


def test_the_bound_of_agreement_tells_gates_apart(twin):
    assert mean_kl(twin.logits(IDS[:32], "top:2"), twin.logits(IDS[:32], "top:3")) > 5e-4


def test_dense_layers_and_a_long_prompt_on_two_devices(tmp_path):
    shape = {"num_hidden_layers": 6, "mlp_only_layers": [0, 3, 4], "initializer_range": 0.06}
    tiny_families.save(tmp_path / "source", "qwen3_moe", **shape)
    folder = moejax.convert(tmp_path / "source", tmp_path / "store").folder
    model = hybrid(folder, device_memory="25%", devices=2, long_prompt=32)
    assert model.engine.chunks == (32, 64)
    twin = moejax.load(folder, ReferenceBackend(emulate_rounding=True))
    one_more = mean_kl(twin.logits(IDS, "top:2"), twin.logits(IDS, "top:3"))
    assert_agree(model, twin, "top:2", bound=one_more / 2)


def test_shared_experts(tmp_path):
    theirs = tiny.granite(shared_intermediate_size=40)
    theirs.save_pretrained(tmp_path)
    expected = tiny.logits_of(theirs, IDS[:32])
    np.testing.assert_allclose(moejax.load(tmp_path).logits(IDS[:32]), expected, atol=1e-3)
    model = hybrid(tmp_path)
    twin = moejax.load(model.folder, ReferenceBackend(emulate_rounding=True))
    assert_agree(model, twin, "top:2", IDS[:32])
    assert_agree(moejax.load(model.folder, "cpu"), twin, "top:2", IDS[:32])


def test_requests_refill_the_slots_with_the_most_used(quarter, model, compilations):
    def slots():
        return np.array(quarter.params.layers.mixture.pool.slot)

    expected, before = model.generate(IDS, gate="top:2", max_tokens=8), slots()
    assert quarter.generate(IDS, gate="top:2", max_tokens=8) == expected
    kept, compiled = quarter.params, len(compilations)
    assert quarter.generate(IDS, gate="top:2", max_tokens=8) == expected
    np.testing.assert_array_equal(slots(), before)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(kept))

    del kept
    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda _: quarter.generate(IDS, gate="top:2", max_tokens=8), range(3))
    assert list(replies) == [expected] * 3 and len(compilations) == compiled
    experts = quarter.engine.run(IDS, quarter.gate("top:2"))[1].experts
    hits = [np.mean(each[np.arange(3)[:, None, None], experts] >= 0) for each in (before, slots())]
    assert hits[1] > hits[0] + 0.05


def test_a_failed_or_stalled_job_is_an_error(store):
    model = hybrid(store, device_memory="0%", deadline=0.5)
    with host_held(), pytest.raises(moejax.HostError, match=r"within the deadline of 0\.5 s"):
        model.logits(IDS[:9])
    while outstanding_jobs():
        pass
    assert np.isfinite(model.logits(IDS[:9])).all()

    params = jax.tree.map(lambda leaf: leaf, model.params)
    params.layers.mixture.location += 1000
    step = jax.jit(model.step, static_argnames="gate")
    logits, cache, _ = step(params, model.new_cache(), np.int32([5]), "all")
    assert np.isnan(logits).all()
    with pytest.raises(moejax.HostError, match="location is out of range"):
        model.check(cache)


def test_a_small_budget_is_refused_before_loading_with_the_size_needed(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="dense weights") as error:
        patch.delattr(SplitStore, "read_dense")
        hybrid(store, device_memory="100 kB")
    model = hybrid(store, device_memory=re.search(r"needs (\S+ \w+)", str(error.value))[1])
    assert model.engine.plan.share < 0.1
    with pytest.raises(InputError, match="raise the cache tokens"):
        model.new_cache(sequences=4)


def test_the_plan_counts_what_is_placed(quarter):
    plan, device = quarter.engine.plan, jax.devices()[1]
    arrays = [leaf for leaf in jax.tree.leaves(quarter.params) if leaf.dtype != np.int32]
    shards = [s.data for array in arrays for s in array.addressable_shards if s.device == device]
    assert sum(shard.nbytes for shard in shards) == plan.dense_bytes + plan.expert_bytes
    assert quarter.new_cache(1, 2048).pages.nbytes / 2 * 1.5 == plan.cache_bytes


LARGE = Architecture(
    129280,
    7168,
    58,
    163840,
    GroupedQuery(64, 4, 128, 1, Rotary(128, 1e4)),
    RoutedExperts(256, 8, 2048),
    1,
    False,
)


@given(st.integers(11, 400), st.integers(1, 4))
def test_plans_keep_within_their_budget_and_fill_it(gigabytes, devices):
    layouts, settings = stored_layouts(LARGE, load_recipe("default")), Hybrid(devices=devices)
    plan = plan_memory(LARGE, layouts, settings, gigabytes * 1e9)
    assert plan.device_bytes <= gigabytes * 1e9
    assert plan.share == 1 or plan.spare_bytes < layouts["gate_up"].nbytes + layouts["down"].nbytes
    unstreamed = plan_memory(
        LARGE, layouts, dataclasses.replace(settings, long_prompt=0), gigabytes * 1e9
    )
    assert plan.slots >= 0.75 * unstreamed.slots
    assert plan.long_prompt or plan.share < 1 or plan.spare_bytes < 20e9


@given(st.integers(0, 2**32), st.integers(0, 12))
def test_slots_go_to_the_most_used_and_stay_put(seed, slots):
    uses = np.random.default_rng(seed).permutation(18).reshape(3, 6) * 100.0
    spans, empty = [range(2), range(2, 3), range(3, 3)], np.full((3, 6), -1)
    first = choose_slots(empty, uses[::-1], spans, slots)
    second = choose_slots(first, uses, spans, slots)
    for span in spans:
        held = second[span] >= 0
        assert len(set(second[span][held])) == held.sum() == min(slots, held.size)
        assert second[span].max(initial=-1) < slots
        assert uses[span][held].min(initial=math.inf) > uses[span][~held].max(initial=-1)
    stayed = (first >= 0) & (second >= 0)
    np.testing.assert_array_equal(first[stayed], second[stayed])
    slightly = add_uses(np.zeros((3, 6)), np.full((3, 2, 1), 5))
    np.testing.assert_array_equal(choose_slots(second, slightly, spans, slots), second)


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("20GB", (20 * 10**9, None)),
        (" 1.5 gib ", (3 * 2**29, None)),
        ("512M", (512 * 10**6, None)),
        (10**9, (10**9, None)),
        ("12.5 %", (None, 0.125)),
        ("0%", (None, 0)),
    ],
)
def test_budgets(text, budget):
    assert Hybrid(device_memory=text).budget() == budget


@given(st.integers(1000, 10**13))
def test_a_size_that_is_needed_can_be_asked_for(count):
    assert count <= Hybrid(device_memory=size(count, up=True)).budget()[0] <= 1.011 * count


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device_memory": "101%"}, "from 0% to 100%"),
        ({"device_memory": "24"}, "a size such as 20GB"),
        ({"device_memory": 0.25}, "a size such as 20GB"),
        ({"device_memory": "-1GB"}, "a size such as 20GB"),
        ({"devices": 0}, "from 1 to 64"),
        ({"devices": 3}, "JAX has 2"),
        ({"deadline": math.nan}, "deadline must be above 0"),
        ({"kernels": "cuda"}, "one of pallas, interpret, twin"),
        ({"kernels": "pallas", "device": "cpu"}, "only for a GPU"),
        ({"device": "GPU"}, "a GPU was asked for, but (no NVIDIA driver|the NVIDIA|JAX cannot)"),
        ({"baseline": "hybrimoe", "device": "cpu"}, "--recipe unsplit"),
        ({"baseline": "ktransformers", "device_memory": "5GB"}, "sets device_memory to 0%"),
    ],
    ids=str,
)
def test_bad_settings(store, settings, message):
    with pytest.raises(InputError, match=message):
        moejax.load(store, Hybrid(**settings))


def test_running_without_a_gpu_is_not_silent(store):
    with pytest.warns(UserWarning, match="JAX has no GPU"):
        assert moejax.load(store, "hybrid").describe()["kernels"] == "twin"
