import dataclasses
import json
import math
import re

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import moejax
from host_ffi import Host
from kernels_pallas import decoder
from kernels_pallas.blocks import VectorBlock
from kernels_pallas.kernels import Kernels
from moejax import Hybrid, InputError
from moejax.backends.hybrid.block_table import blocks_for, save_blocks, tuned_path
from moejax.hardware import checks, measure, tuning
from moejax.hardware.cases import CASES
from moejax.hardware.random_experts import RandomExperts
from moejax.models.architecture import RoutedExperts
from moejax.umia.latency import LatencyModel, fit_latency, load_hardware

SMALL = ["--width", 64, "--expert-width", 32]


def only(monkeypatch, pattern):
    """Other tests cover every format and kind of exchange."""
    chosen = lambda *arguments: (t for t in checks.trials(*arguments) if re.search(pattern, t.name))  # noqa: E731
    monkeypatch.setattr("moejax.hardware.doctor.trials", chosen)


def test_doctor_writes_a_profile(run, tmp_path, monkeypatch):
    only(
        monkeypatch,
        "host products, 2 |(router|(ed|nt) attention), 1 |all of the base|stalled|l, cpu",
    )
    result = run("doctor", *SMALL, "-o", tmp_path / "mine.toml", "--json")
    assert result["ok"] and len(result["checks"]) == 8 and result["backend"] == "cpu"
    profile = load_hardware(tmp_path / "mine.toml")
    assert moejax.plan("kimi-k2", tmp_path / "mine.toml").footprint.gpus == 0
    assert profile.rates.host_products_per_s == result["host_products_per_s"]
    assert list(profile.kernels.scattered_bytes_per_s) == result["scattered_bytes_per_s"]
    assert profile.latency.r_star == result["r_star"]
    assert profile.neuron_latency.r_star == result["neuron_r_star"]
    assert profile.rates.exchange_s == result["exchange_s"] and not profile.rates.device_bytes_per_s


@pytest.mark.exhaustive
def test_the_checks_of_mixers_pass():
    kernels = Kernels("interpret", blocks_for(80))
    trials = checks.trials(moejax.Hybrid(device="cpu"), kernels, Host.choose(), 1)
    results = [trial.run() for trial in trials if re.search("at once|a table", trial.name)]
    assert len(results) == 2 * len(CASES) + 1 and not [each for each in results if not each.ok]


def test_doctor_catches_a_wrong_kernel(run, tmp_path, monkeypatch):
    only(monkeypatch, "device products, 2 ")
    right = decoder._bits
    monkeypatch.setattr(decoder, "_bits", lambda lines, *field: right(lines[::-1], *field))
    run("doctor", *SMALL, "-o", tmp_path / "mine.toml", status=1)
    Kernels.multiply.clear_cache()
    assert not (tmp_path / "mine.toml").exists()


def test_a_check_that_raises_is_a_failure_with_its_reason():
    def broken():
        raise RuntimeError("no kernel image")

    check = checks.Trial("a kernel", 1, broken).run()
    assert not check.ok and check.failure == "no kernel image"


def test_doctor_and_tune_refuse(run, tmp_path):
    (tmp_path / "notes.toml").write_text("mine = 1")
    assert "not a hardware profile" in run("doctor", "-o", tmp_path / "notes.toml", status=2)
    assert "does not exist" in run("doctor", "-o", tmp_path / "no" / "p.toml", status=2)
    assert "a GPU was asked for" in run("doctor", "--device", "gpu", status=2)
    assert "a GPU was asked for" in run("tune", status=2)


def test_the_measurements_of_a_gpu_run_on_a_cpu():
    with RandomExperts(64, RoutedExperts(4, 2, 32)) as experts:
        executor = experts.executor(Hybrid(device="cpu"), Host.choose(threads=1))
        figures = (
            measure.device_bandwidths(experts, executor)
            | measure.measure_layer(experts, executor)[1]
        )
    assert len(figures) == 7 and all(0 < each < math.inf for each in jax.tree.leaves(figures))


@given(st.floats(0, 0.9), st.floats(0, 0.9), st.sampled_from([1.5, 2, 3.25, 6]))
def test_the_fit_recovers_a_latency_model(sigma, saving, r_star):
    model = LatencyModel(sigma=sigma, eta=saving / r_star, r_star=r_star)
    times = [
        [scale * curve(r) for r in range(9)]
        for scale, curve in [(3, model.prefill), (1e-4, model.decode)]
    ]
    assert fit_latency(*times).model_dump() == pytest.approx(model.model_dump(), abs=1e-6)


@given(st.floats(0, 0.9), st.floats(0.01, 0.4), st.floats(0, 8))
def test_limits_give_back_the_budget_that_meets_them(sigma, eta, budget):
    model = LatencyModel(sigma=sigma, eta=eta, r_star=2)
    for limits in [(model.prefill(budget), math.inf), (9, model.decode(budget))]:
        assert model.most_refined(*limits) == pytest.approx(budget, abs=1e-9)


def test_the_search_descends_to_the_fastest_block():
    def cost(block):
        return (
            math.inf if block.warps > 8 else 1 + abs(math.log2(block.rows / 256)) + 8 / block.warps
        )

    assert tuning.descend(VectorBlock(64, 8, 4), cost) == (VectorBlock(256, 8, 8), 2.5)


def test_tuning_times_only_blocks_that_keep_the_results():
    kernels = Kernels("twin", blocks_for(80))
    for name, cases in tuning._workloads(128, 16).items():
        (run, arrays), block = cases[-1], getattr(kernels.blocks, name)
        right = run(kernels, *arrays)
        assert tuning.block_seconds(kernels, name, cases[-1:], [right], block) < math.inf
    assert tuning.block_seconds(kernels, name, cases[-1:], [1.1 * right], block) == math.inf


def test_tuned_blocks_override_the_shipped_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path / "new"))
    shipped = blocks_for(80)
    assert blocks_for(86) == shipped != blocks_for(90) == blocks_for(120)
    save_blocks(86, tuned := dataclasses.replace(shipped, vector=VectorBlock(16, 32, 4)))
    assert (blocks_for(80), blocks_for(86), blocks_for(87)) == (shipped, tuned, tuned)
    tuned_path().write_text(tuned_path().read_text().replace('"rows":16', '"rows":17'))
    with pytest.raises(InputError, match="rows must be a power of two"):
        blocks_for(86)
    tuned_path().write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="newer moejax"):
        blocks_for(86)
