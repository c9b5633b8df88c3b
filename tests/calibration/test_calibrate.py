import json
import shutil

import numpy as np
import pytest
import tiny
from by_layer import INT8

import moejax
from moejax import InputError
from moejax.store import calibration as stored

TEXT, OTHER = tiny.text(500), tiny.text(500)[::-1]


@pytest.fixture(scope="module")
def calibrated(store, tmp_path_factory):
    model = moejax.load(tiny.copy(store, tmp_path_factory.mktemp("calibrated")))
    summary = moejax.calibrate(model, TEXT, prefill_latency=1.25, decode_latency=0.95)
    return moejax.load(model.folder), summary


def measure(model, original, gate, phase="prefill"):
    return moejax.evaluate(model, OTHER, gate=gate, reference=original, phase=phase)


@pytest.mark.parametrize("budget", [0, 0.7, 2, 3.25, 4])
def test_any_budget_works_on_other_text(calibrated, original, budget):
    model, _ = calibrated
    refined = measure(model, original, f"impact:{budget}").mean_refined
    assert refined == pytest.approx(budget, abs=0.3 if 0 < budget < 4 else 0)
    assert measure(model, original, f"neurons:{budget}").mean_refined == pytest.approx(budget, 0.1)
    for phase in ("prefill", "decode"):
        refined = measure(model, original, f"umia:{budget}", phase).mean_refined
        assert budget - 0.6 <= refined <= budget + 0.3


def test_neurons_is_the_default_and_beats_impact_which_beats_a_fixed_count(calibrated, original):
    model, _ = calibrated
    assert model.default_gate == "neurons:0.5"
    found = [measure(model, original, f"{kind}:2").kl for kind in ("neurons", "impact", "top")]
    assert found == sorted(found)


def test_latency_limits_hold_in_each_phase(calibrated, original, checkpoint):
    model, summary = calibrated
    assert summary["reference"] == str(checkpoint)
    assert summary["estimated_prefill_latency"] <= 1.25
    assert summary["estimated_decode_latency"] <= 0.95
    for phase in ("prefill", "decode"):
        refined = measure(model, original, "umia", phase).mean_refined
        assert refined == pytest.approx(summary[f"{phase}_refined"], abs=0.3)
    # By the paper's profile, decode allows 1 - 0.05 / 0.8, which is 0.0625 / 0.15 experts below 2.
    assert summary["neuron_budget"] == pytest.approx(2 - 0.0625 / 0.15)
    assert measure(model, original, "neurons").mean_refined == pytest.approx(1.583, rel=0.1)
    with pytest.raises(InputError, match=r"prefill latency of 0\.1.*0\.7"):
        moejax.calibrate(model, TEXT, prefill_latency=0.1)


def test_beta_finds_a_harmless_layer_without_the_source(checkpoint, tmp_path):
    source, name = (
        tiny.copy(checkpoint, tmp_path),
        "model.layers.1.block_sparse_moe.output_linear.weight",
    )
    tiny.edit_tensors(source, lambda tensors: tensors.update({name: tensors[name] * 0}))
    moejax.convert(source, tmp_path / "store")
    shutil.rmtree(source)
    model = moejax.load(tmp_path / "store")
    summary = moejax.calibrate(model, TEXT, windows=1)
    assert summary["reference"] == "the store, every expert refined"
    assert np.argmin(summary["layer_kl"]) == 1
    for gate in ("umia:2", "impact:2"):
        assert model.stream([1], gate=gate, max_tokens=20).finish().refined[:, 1].mean() < 0.2
    for gate in ("umia", "neurons"):
        with pytest.raises(InputError, match="needs latency limits"):
            model.gate(gate)


def test_an_interruption_keeps_the_old_calibration_and_resumes(calibrated, tmp_path, monkeypatch):
    model = moejax.load(tiny.copy(calibrated[0].folder, tmp_path))
    before = model.logits([1, 2, 3], "impact:2")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stored, "write_sealed", interrupt)
        moejax.calibrate(model, OTHER, windows=2)
    np.testing.assert_array_equal(moejax.load(model.folder).logits([1, 2, 3], "impact:2"), before)
    monkeypatch.setattr("moejax.calibration.sensitivity.compare", interrupt)
    moejax.calibrate(model, OTHER, windows=2)
    assert json.loads((model.folder / "moejax-calibration.json").read_text())["tokens"] == 1024
    assert len(list(model.folder.glob("moejax-calibration*"))) == 2


def test_a_damaged_or_newer_calibration_leaves_fixed_gates_usable(calibrated, tmp_path):
    folder = tiny.copy(calibrated[0].folder, tmp_path)
    shutil.rmtree(next(folder.glob("moejax-calibration-*")))
    with pytest.raises(InputError, match="damaged: run `moejax calibrate"):
        moejax.load(folder).gate("impact:2")
    tiny.edit_json(folder / "moejax-calibration.json", version=3)
    with pytest.raises(InputError, match="newer moejax"):
        moejax.load(folder).gate("impact:2")
    assert np.isfinite(moejax.load(folder).logits([1], "top:2")).all()


def test_only_split_stores_can_be_calibrated(checkpoint, original, tmp_path):
    with pytest.raises(InputError, match="run `moejax convert` first"):
        moejax.calibrate(original, TEXT)
    moejax.convert(checkpoint, tmp_path, "unsplit")
    with pytest.raises(InputError, match="not split"):
        moejax.calibrate(moejax.load(tmp_path), TEXT)


def test_the_hybrid_backend_measures_experts_as_the_cpu_does(store, model):
    hybrid, windows = moejax.load(store, moejax.Hybrid(device="cpu")), tiny.tokens(32)[None]
    found, expected = (
        moejax.Sensitivity(each, windows, each).expert_errors()[0] for each in (hybrid, model)
    )
    # Only in the first layer have both backends had the same inputs.
    np.testing.assert_allclose(found[0], expected[0], rtol=INT8)
