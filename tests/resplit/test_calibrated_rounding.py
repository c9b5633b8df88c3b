import re

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from packing import unpack

import moejax
from host_ffi import Host, instruction_sets
from moejax import InputError
from moejax.resplit import quantize as rounding
from moejax.resplit.calibrated import Rounder, _fit_down
from moejax.resplit.codebooks import codebooks
from moejax.resplit.formats import Layout
from moejax.resplit.recipe import load_recipe
from moejax.resplit.statistics import column_spans, describe_inputs, ridge
from moejax.store.arrays import load_arrays
from moejax.store.split import SplitStore

GENERATOR = np.random.default_rng(0)
WEIGHTS = GENERATOR.standard_normal((50, 300), np.float32)
INPUTS = GENERATOR.standard_normal((2000, 300)) @ (
    GENERATOR.standard_normal((300, 300)) / np.arange(1, 301)[:, None] ** 0.7
)
MOMENTS = jnp.array(INPUTS.T @ INPUTS / 2000)


def output_errors(name, inputs, isa=None, weights=WEIGHTS):
    codebook = codebooks()[name]
    tiles = rounding.quantize(Host.choose(isa), weights, codebook, inputs)
    parts = [
        unpack(Layout(*weights.shape, f), t) for f, t in zip(codebook.formats, tiles, strict=True)
    ]
    return np.sum(((np.cumsum(parts, axis=0) - weights) @ INPUTS.T) ** 2, axis=(1, 2))


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("name", ["2+2", "1.5", "6"])
def test_feedback_helps_base_and_sum_and_tuning_helps_further(name, isa, monkeypatch):
    inputs = describe_inputs(MOMENTS + ridge(MOMENTS, 0.01))
    weights = np.random.default_rng(1).standard_normal((400, 300), np.float32)  # To average luck.
    tuned = output_errors(name, inputs, isa, weights)
    monkeypatch.setattr(rounding, "tune_scales", lambda host, layouts, tiles, *_: tiles)
    untuned = output_errors(name, inputs, isa, weights)
    assert (untuned < 0.4 * output_errors(name, None, isa, weights)).all()
    shares = [0.15, 1][-len(tuned) :]
    assert tuned @ shares < 0.99 * untuned @ shares


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_residual_that_is_rounded_after_its_base_adds_its_own_precision(calibrated):
    weights, recipe = WEIGHTS[:, :256], load_recipe("four-bit")
    moments = MOMENTS[:256, :256]
    inputs = describe_inputs(moments + ridge(moments, 0.01)) if calibrated else None
    rounded = Rounder(Host.choose(), recipe)._round("gate_up", lambda _: (weights, inputs, None))
    parts = [unpack(each, rounded[n]) for n, each in recipe.layouts("gate_up", 50, 256).items()]
    base, both = np.sum(((np.cumsum(parts, 0) - weights) @ INPUTS[:, :256].T) ** 2, axis=(1, 2))
    assert 10 * np.log10(base / both) > (17 if calibrated else 20)  # Four bits give 22 dB at best.


def test_feedback_factors_the_moments():
    moments, feedback = describe_inputs(MOMENTS + ridge(MOMENTS, 0.5))
    unit = np.concatenate(np.float64(feedback), axis=1)
    rest = np.linalg.solve(unit, np.linalg.solve(unit, np.float64(moments)).T)
    on_diagonal = np.kron(np.eye(len(feedback)), np.ones((16, 16))) > 0
    np.testing.assert_allclose(unit[on_diagonal], np.eye(len(unit))[on_diagonal], atol=1e-5)
    assert np.abs(rest[~on_diagonal]).max() < 1e-4 * rest.max()


def test_workers_give_lapack_no_batch_because_two_could_deadlock():
    fit = _fit_down.lower(WEIGHTS, jnp.stack([MOMENTS] * 3), 1.0)
    programs = describe_inputs.lower(MOMENTS).as_text() + fit.as_text()
    assert set(re.findall(r'@lapack.*num_batch_dims = "(\d+)"', programs)) == {"0"}


def test_a_wide_matrix_is_rounded_in_spans(monkeypatch):
    monkeypatch.setattr("moejax.resplit.statistics._WIDEST_SPAN", 256)
    monkeypatch.setattr(rounding, "tune_scales", lambda host, layouts, tiles, *_: tiles)
    spans = column_spans(300)
    assert spans == [slice(0, 256), slice(256, 300)]
    moments = [MOMENTS[span, span] for span in spans]
    inputs = [describe_inputs(each + ridge(each, 0.01)) for each in moments]
    tiles = Rounder(Host.choose(), load_recipe("default")).dense("qkv", WEIGHTS, inputs)["qkv"]
    rounded = unpack(Layout(50, 300, codebooks()["6"].formats[0]), tiles)
    assert np.sum(((rounded - WEIGHTS) @ INPUTS.T) ** 2) < 0.6 * output_errors("6", None)[0]


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(tiny.text(900))
    return path


@pytest.fixture(scope="module")
def calibrated(checkpoint, text_file, tmp_path_factory):
    return moejax.convert(checkpoint, tmp_path_factory.mktemp("store"), calibration=text_file)


def test_calibration_lowers_kl_on_other_text_in_the_same_format(calibrated, model, original):
    better, text = moejax.load(calibrated.folder), tiny.text(900)[::-1]
    for gate in ("all", "none"):
        ours, plain = (
            moejax.evaluate(m, text, gate=gate, reference=original) for m in (better, model)
        )
        difference, error = ours.minus(plain)
        assert difference < -2 * error
    assert calibrated.manifest.experts == SplitStore(model.folder).manifest.experts
    assert calibrated.summary()["calibration_tokens"] == 8 * 512


def test_an_interrupted_run_resumes_to_the_same_bytes(
    checkpoint, calibrated, text_file, tmp_path, monkeypatch
):
    def interrupt(task, done, total):
        if task == stop and done > total * share:
            raise KeyboardInterrupt

    rounded, expert = [], Rounder.expert
    monkeypatch.setattr(Rounder, "expert", lambda *a: rounded.append(1) or expert(*a))
    monkeypatch.setattr("moejax.store.schedule._COMMIT_SECONDS", 0)
    stops = {"Layer 0": 0.1, "Layer 1": 0.8, "Converting with calibration": 0.4}
    for stop, share in stops.items():  # noqa: B007 (`interrupt` reads them)
        with pytest.raises(KeyboardInterrupt):
            moejax.convert(
                checkpoint, tmp_path / "store", calibration=text_file, progress=interrupt
            )
    windows = tmp_path / "windows.txt"
    windows.write_bytes(b"\xef\xbb\xbf\r\n" + text_file.read_bytes().replace(b"\n", b"\r\n"))
    resumed = moejax.convert(checkpoint, tmp_path / "store", calibration=windows)
    assert 21 <= len(rounded) <= 24  # Only the experts that were under way are rounded twice.
    np.testing.assert_equal(*(load_arrays(each.folder / "dense") for each in (resumed, calibrated)))
    assert resumed.manifest.coverage == calibrated.manifest.coverage
    experts = [
        sorted(tiny.snapshot(each.folder / "experts").values()) for each in (resumed, calibrated)
    ]
    assert experts[0] == experts[1]


def test_unreached_experts_are_counted_and_rounded_plainly(checkpoint, store, tmp_path):
    (text := tmp_path / "same.txt").write_text("a" * 512)  # One token, so one routing.
    result = moejax.convert(checkpoint, tmp_path / "store", calibration=text)
    assert result.summary()["unreached_experts"] == 3 * (7 - 4)
    for name in result.manifest.experts:
        ours, plain = (
            np.fromfile(folder / f"experts/{name}.bin", np.uint8).reshape(21, -1)
            for folder in (result.folder, store)
        )
        assert (ours == plain).all(axis=1).sum() == 9
    assert np.isfinite(moejax.load(result.folder).logits(tiny.tokens(64))).all()


def test_the_model_can_write_its_own_calibration_text(checkpoint, model, original, tmp_path):
    result = moejax.convert(checkpoint, tmp_path, calibration="auto", calibration_windows=8)
    assert result.summary()["calibration_tokens"] == 8 * 512
    ours, plain = (
        moejax.evaluate(m, tiny.tokens(2048), gate="none", reference=original)
        for m in (moejax.load(tmp_path), model)
    )
    assert ours.kl < plain.kl


def test_text_that_is_too_short_or_overflows(checkpoint, text_file, tmp_path):
    (short := tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(InputError, match="at least 512 are needed"):
        moejax.convert(checkpoint, tmp_path / "store", calibration=short)
    assert not (tmp_path / "store").exists()
    source, name = tiny.copy(checkpoint, tmp_path), "model.layers.0.input_layernorm.weight"
    tiny.edit_tensors(source, lambda tensors: tensors.update({name: tensors[name] * 1e30}))
    with pytest.raises(InputError, match=r"not finite.*other text"):
        moejax.convert(source, tmp_path / "store", calibration=text_file)


@pytest.fixture(scope="module")
def aligned(tmp_path_factory):
    """Widths of whole cache lines of scales, as real models have, so that nothing is padded."""
    folder = tmp_path_factory.mktemp("aligned")
    sizes = {"hidden_size": 1024, "intermediate_size": 256, "vocab_size": 304}
    tiny.granite(
        **sizes, num_hidden_layers=1, num_local_experts=4, initializer_range=0.06
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "base", "total", "high", "dense"),
    [
        ("default", 2.25, 4.4, 5.25, 6.5),
        ("fast", 2.25, 4.4, 5.25, 4.75),
        ("four-bit", 2.25, 6.4, 6.25, 6.5),
        ("paper", 1.75, 4.3, 4.125, 8.125),
        ("quality", 2.25, 4.84, 5.25, 8.125),
        ("unsplit", 4.125, 4.125, 0, 6.5),
    ],
)
def test_shipped_recipes_keep_their_budgets_and_run(
    aligned, tmp_path, recipe, base, total, high, dense
):
    bits = moejax.convert(aligned, tmp_path, recipe).summary()
    assert bits["base_bits"] <= base and bits["dense_bits"] <= dense
    assert bits["high_down_bits"] <= high and bits["base_bits"] + bits["residual_bits"] <= total
    ids = tiny.tokens(16)
    expected, actual = moejax.load(aligned).logits(ids), moejax.load(tmp_path).logits(ids, "all")
    assert np.linalg.norm(actual - expected) < 0.3 * np.linalg.norm(expected)


def test_a_users_recipe(tmp_path):
    text = "base = 2\nresidual = 3\ndown_low = 2.5\ndown_high = 5\ndense = 8\nvocabulary = 6\n"
    (path := tmp_path / "mine.toml").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    assert load_recipe(path).residual == 3
    for old, new, message in [
        ("residual = 3", "residual = 7", r"no format of 7 bits; choose from 1\.5, 2, "),
        ("down_high = 5", "", "both residual and down_high"),
        ("dense", "dence", "dense is missing"),
        ("= 2\n", "= \n", "not valid TOML"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(InputError, match=message):
            load_recipe(path)
    with pytest.raises(
        InputError, match="default, fast, four-bit, paper, quality, separate, unsplit"
    ):
        load_recipe("best")
