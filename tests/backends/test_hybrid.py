"""Whole models on the hybrid backend, with CPUs as its devices."""

import dataclasses
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import tiny
import tiny_families
from by_layer import INT8, assert_layers_agree, layer_errors
from hypothesis import given
from hypothesis import strategies as st

import moejax
from host_ffi.exchange import host_held, outstanding_jobs
from moejax import Hybrid, InputError
from moejax.backends.hybrid.memory import plan_memory
from moejax.backends.hybrid.residency import add_uses, choose_slots
from moejax.backends.reference import ReferenceBackend
from moejax.models.architecture import Architecture, GroupedQuery, RoutedExperts
from moejax.models.rotary import Rotary
from moejax.resplit.recipe import load_recipe
from moejax.sizes import size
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


def slots_of(model):
    """Each expert's place on the device that has its layer, or -1."""
    shape = model.params.location.shape
    return np.array(model.params.pool.held.arrays()["slot"]).reshape(-1, *shape).max(axis=0)


@pytest.mark.parametrize(
    ("share", "devices"),
    [("25%", 1), ("100%", 2)]
    + [
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in [("0%", 1), ("100%", 1), ("0%", 2), ("25%", 2)]
    ],
)
def test_it_agrees_with_the_reference(store, twin, share, devices):
    model = hybrid(store, device_memory=share, devices=devices)
    assert np.mean(slots_of(model) >= 0) == pytest.approx(float(share[:-1]) / 100, abs=0.15)
    assert_layers_agree(model, twin, IDS[:32], "top:2" if devices == 1 else IMPACT)


def test_the_bound_notices_one_missing_residual_in_any_layer(store, twin):
    errors, _, _ = layer_errors(moejax.load(store, "cpu"), twin, IDS[:32], "top:2", "top:3")
    assert (np.median(errors[1::2], axis=1) > INT8).all() and (errors[::2] < INT8).all()


@pytest.mark.exhaustive
def test_dense_layers_and_a_long_prompt_on_two_devices(tmp_path):
    shape = {"num_hidden_layers": 6, "mlp_only_layers": [0, 3, 4], "initializer_range": 0.06}
    tiny_families.save(tmp_path / "source", "qwen3_moe", **shape)
    folder = moejax.convert(tmp_path / "source", tmp_path / "store").folder
    model = hybrid(folder, device_memory="25%", devices=2, long_prompt=32)
    assert model.executor.limits.chunks == (32, 64)
    twin = moejax.load(folder, ReferenceBackend(emulate_rounding=True))
    assert_layers_agree(model, twin, IDS, "top:2")


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe"]
    + [
        pytest.param(each, marks=pytest.mark.exhaustive)
        for each in ("deepseek_v3", "qwen3_next", "glm5_next", "deepseek_v4")
    ],
)
def test_a_whole_model_on_the_interpreted_kernels(family, tmp_path):
    tiny_families.save(tmp_path / "source", family, initializer_range=0.06)
    folder = moejax.convert(tmp_path / "source", tmp_path / "store").folder
    twin = moejax.load(folder, ReferenceBackend(emulate_rounding=True))
    model = hybrid(folder, device_memory="50%", kernels="interpret")
    assert_layers_agree(model, twin, IDS[:32], "top:2")


def test_a_cpu_imports_no_gpu_backend(store):
    program = f"""import sys, moejax
for backend in "cpu", moejax.Hybrid(device="cpu"):
    moejax.load({str(store)!r}, backend)
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "kernels_pallas.kernels" in modules
    assert not [name for name in modules if re.match(r"jax.experimental.(pallas|mosaic)", name)]


@pytest.mark.exhaustive
def test_steps_may_be_shorter_than_the_usual_chunk(store):
    assert len(hybrid(store, long_prompt=4).generate(IDS, max_tokens=2, ignore_stop=True)) == 2


def test_shared_experts(tmp_path):
    theirs = tiny.granite(shared_intermediate_size=40)
    theirs.save_pretrained(tmp_path)
    expected = tiny.logits_of(theirs, IDS[:32])
    np.testing.assert_allclose(moejax.load(tmp_path).logits(IDS[:32]), expected, atol=1e-3)
    model = hybrid(tmp_path)
    twin = moejax.load(model.folder, ReferenceBackend(emulate_rounding=True))
    assert_layers_agree(model, twin, IDS[:32], "top:2")
    assert_layers_agree(moejax.load(model.folder, "cpu"), twin, IDS[:32], "top:2")


def test_requests_refill_the_slots_with_the_most_used(quarter, compilations):
    def reply(_=None):
        return quarter.generate(IDS, gate="top:2", max_tokens=8)

    def first_token(params):
        return int(step(params, quarter.new_cache(), np.int32([5]))[0].argmax())

    # A user's loop holds the weights meanwhile, and its program serves before and after.
    kept, step, before = quarter.params, jax.jit(quarter.step), slots_of(quarter)
    token, expected, compiled = first_token(kept), reply(), len(compilations)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(reply, range(3))) == [expected] * 3
    assert first_token(kept) == token and len(compilations) == compiled
    experts = quarter.routing(IDS, "top:2").experts
    hits = [
        np.mean(each[np.arange(3)[:, None, None], experts] >= 0)
        for each in (before, slots_of(quarter))
    ]
    assert hits[1] > hits[0] + 0.05


def test_a_failed_or_stalled_job_is_an_error(store):
    model = hybrid(store, device_memory="0%", deadline=0.5)
    with host_held(), pytest.raises(moejax.HostError, match=r"within the deadline of 0\.5 s"):
        model.logits(IDS[:9])
    while outstanding_jobs():
        pass
    assert np.isfinite(model.logits(IDS[:9])).all()

    params = jax.tree.map(lambda leaf: leaf, model.params)
    params.location += 1000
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
    assert model.executor.setup.plan.share < 0.1
    with pytest.raises(InputError, match="raise the cache tokens"):
        model.new_cache(sequences=4)


def test_the_plan_counts_what_is_placed(quarter):
    plan, device = quarter.executor.setup.plan, jax.devices()[1]
    arrays = [leaf for leaf in jax.tree.leaves(quarter.params) if leaf.dtype != np.int32]
    shards = [s.data for array in arrays for s in array.addressable_shards if s.device == device]
    assert sum(shard.nbytes for shard in shards) == plan.dense_bytes + plan.expert_bytes
    assert (
        sum(each.nbytes for each in quarter.new_cache(1, 2048).arrays.values()) / 2 * 1.5
        == plan.cache_bytes
    )


LARGE = Architecture(
    129280,
    7168,
    163840,
    (GroupedQuery(64, 4, 128, 1, Rotary(128, 1e4)),) * 58,
    RoutedExperts(256, 8, 2048),
    1,
    False,
)


@given(st.integers(11, 400), st.integers(1, 4))
@pytest.mark.parametrize("recipe", ["default", "by-expert"])
def test_plans_keep_within_their_budget_and_fill_it(recipe, gigabytes, devices):
    layouts = stored_layouts(LARGE, load_recipe(recipe))
    settings = Hybrid(devices=devices, cache_tokens=8192)
    plan = plan_memory(LARGE, layouts, settings, gigabytes * 1e9)
    assert plan.device_bytes <= gigabytes * 1e9
    assert plan.share == 1 or plan.spare_bytes < layouts["gate_up"].nbytes + layouts["down"].nbytes
    unstreamed = plan_memory(
        LARGE, layouts, dataclasses.replace(settings, long_prompt=0), gigabytes * 1e9
    )
    assert plan.slots >= 0.75 * unstreamed.slots
    if recipe == "default":  # Only bases are streamed.
        assert not (plan.long_prompt and unstreamed.share == 1)
    else:
        assert plan.long_prompt or plan.share < 1 or plan.spare_bytes < 20e9


@given(st.integers(0, 2**32), st.integers(0, 12))
def test_slots_go_to_the_most_used_and_stay_put(seed, slots):
    uses = np.random.default_rng(seed).permutation(18).reshape(3, 6) * 100.0
    spans = [range(2), range(2, 3), range(3, 3)]
    first = choose_slots(np.full((3, slots), -1), uses[::-1], spans)
    second = choose_slots(first, uses, spans)
    for span, before, after in zip(spans, first, second, strict=True):
        own, held = set(range(6 * span.start, 6 * span.stop)), set(after) - {-1}
        assert held <= own and len(held) == np.sum(after >= 0) == min(slots, len(own))
        assert all(uses.flat[one] > uses.flat[other] for one in held for other in own - held)
        stayed = np.isin(before, list(held))
        np.testing.assert_array_equal(before[stayed], after[stayed])
    slightly = add_uses(np.zeros((3, 6)), np.full((3, 2, 1), 5))
    np.testing.assert_array_equal(choose_slots(second, slightly, spans), second)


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
        ({"device": "GPU"}, "a GPU was asked for, but (no NVIDIA driver|the NVIDIA|JAX )"),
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
