"""Files that the release wrote open today, and give what they gave then.

The token ids were chosen so that no choice of a router or a gate is near a tie. So routing must be
equal, and logits may differ only by rounding, for which released_stores.py derives the bounds.
"""

import functools
import json
import re
import shutil

import numpy as np
import pytest
import released_stores as stores
from released_stores import FIXTURES
from released_surface import reproduce

import moejax

STORES = stores.read("stores.json")
QUICK = {"cpu": ["plain", "calibrated", "paper", "latent", "window"], "reference": ["latent"]}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    @functools.cache
    def opened(name, backend):
        # Of two separate precisions a device uses the higher, so there the share changes results.
        hybrid = moejax.Hybrid(device="cpu", device_memory="0%" if name == "separate" else "50%")
        chosen = hybrid if backend == "hybrid" else backend
        return stores.load(stores.copy(name, tmp_path_factory.mktemp("released")), chosen)

    return opened


@functools.cache
def saved(name):
    with np.load(FIXTURES / name) as arrays:
        return dict(arrays)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(
            name, backend, marks=() if name in QUICK.get(backend, ()) else pytest.mark.exhaustive
        )
        for name in STORES
        for backend in ("cpu", "reference", "hybrid")
    ],
)
def test_a_store_gives_the_released_results(opened, name, backend):
    model, expected = opened(name, backend), saved(f"{name}.npz")
    source, bound = (backend, stores.FLOAT32) if backend == "reference" else ("cpu", stores.INT8)
    assert model.backend == backend
    for gate in STORES[name]["gates"]:
        found, key = stores.results(model, STORES[name]["ids"], gate), f"{source} {gate}"
        for field in ("experts", "actions"):
            np.testing.assert_array_equal(found[field], expected[f"{key} {field}"], err_msg=gate)
        assert found["logits"].dtype == np.float32
        assert stores.distance(found["logits"], expected[f"{key} logits"]) < bound, gate


def test_the_bound_notices_one_missing_residual(opened):
    ids, expected = STORES["plain"]["ids"], saved("plain.npz")["cpu all logits"]
    # Sending this expert to its base loses its residual, and its high down with it.
    logits = opened("plain", "cpu").logits(ids, lambda c: (c.layer != 1) | (c.experts != 0))
    assert stores.distance(logits, expected) > stores.INT8


@pytest.mark.parametrize("name", STORES)
def test_a_store_is_what_it_was(opened, name):
    model, members = opened(name, "cpu"), STORES[name]["members"]
    assert {member: getattr(model, member) for member in members} == members
    for text, ids in STORES[name]["prompts"].items():
        assert model.encode(text).tolist() == ids


@pytest.mark.parametrize("field", ["layer_kl", "gains", "usage"])
def test_the_calibration_is_read_exactly(opened, field):
    calibration = opened("calibrated", "cpu").calibration
    np.testing.assert_array_equal(getattr(calibration, field), saved("calibrated.npz")[field])


def test_a_trace_of_tokens_replays():
    options = {"devices": 5, "order": "recorded", "tokens": 16}  # Each device has one expert.
    chosen = saved("trace.npz")["topk_ids"].reshape(4, 16, 2, 3)
    counts = (chosen[..., None] == np.arange(5)).sum(axis=(1, 3))
    result = moejax.replay(FIXTURES / "trace.npz", "vanilla", **options)
    np.testing.assert_array_equal(result.tokens, counts)
    assert result.balance == pytest.approx((counts.mean(axis=2) / counts.max(axis=2)).mean())


def test_a_trace_of_counts_replays():
    result = moejax.replay(FIXTURES / "steps.npz", "vanilla", devices=5, order="recorded")
    np.testing.assert_array_equal(result.tokens, saved("steps.npz")["logical_count"])


def test_a_hardware_profile_sets_the_rates_of_a_plan(tmp_path, monkeypatch):
    def estimates(hardware):
        return moejax.plan(FIXTURES / "checkpoint", hardware, gates=["all"]).summary()["estimates"]

    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    profile, unmeasured = FIXTURES / "hardware.toml", estimates(None)
    shutil.copy(profile, tmp_path)
    assert estimates(None) == estimates(profile) != unmeasured
    for rate in ("host_bytes_per_s", "host_products_per_s"):
        (slower := tmp_path / "slower.toml").write_text(
            re.sub(rf"(?m)^{rate} = .*", f"{rate} = 1000.0", profile.read_text())
        )
        assert estimates(slower) != estimates(profile)


def test_tuned_blocks_are_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    store, table = stores.copy("plain", tmp_path), stores.read("blocks.json")
    shutil.copy(FIXTURES / "blocks.json", tmp_path)
    assert stores.load(store, moejax.Hybrid(device="cpu")).backend == "hybrid"
    # No result shows the sizes, but a file that was ignored could not be refused.
    table["architectures"]["sm_80"]["vector"]["rows"] = 17
    (tmp_path / "blocks.json").write_text(json.dumps(table))
    with pytest.raises(moejax.InputError, match="rows"):
        stores.load(store, moejax.Hybrid(device="cpu"))


@pytest.mark.exhaustive
def test_an_experiment_is_drawn_again_from_its_result(tmp_path):
    shutil.copy(FIXTURES / "drift.json", tmp_path)
    reproduce("drift", "--redraw", "--output", tmp_path)
    assert (tmp_path / "drift.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "drift.json").read_text()) == stores.read("drift.json")
