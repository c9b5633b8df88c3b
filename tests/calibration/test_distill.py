import json
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import tiny_families

import moejax
from moejax import InputError
from moejax.backends.reference import ReferenceBackend, times_transpose
from moejax.calibration import distill_factors
from moejax.calibration.distill import WORK
from moejax.calibration.distill_backend import tuning_backend
from moejax.calibration.distill_loss import TEMPERATURE, first_scored, mean_kl, open_student
from moejax.evaluation.quality import compare
from moejax.resplit.formats import decode
from moejax.resplit.recipe import load_recipe
from moejax.resplit.rotation import unrotate
from moejax.store.revision import revise
from moejax.store.split import SplitStore

SIZE = 64  # The models' context, and so a window.
TEXT, OTHER = tiny.tokens(16 * SIZE) % 8, tiny.tokens(8 * SIZE, seed=1) % 8
OPTIONS = {"gates": "top:2", "learning_rate": 0.003}


class Loudest(moejax.Gate):
    needs_neurons = True

    def __call__(self, candidates):
        harm = candidates.weights[..., None] * candidates.neuron_errors
        return harm > 2 * harm.mean(axis=(1, 2), keepdims=True)


class KilledError(Exception):
    pass


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    tiny.granite(max_position_embeddings=SIZE, num_hidden_layers=2).save_pretrained(folder)
    return moejax.load(folder)


@pytest.fixture(scope="module")
def plain(original, tmp_path_factory):
    return moejax.load(moejax.convert(original.folder, tmp_path_factory.mktemp("plain")).folder)


@pytest.fixture(scope="module")
def distilled(plain, tmp_path_factory):
    folder = tiny.copy(plain.folder, tmp_path_factory.mktemp("distilled"))
    return folder, moejax.distill(moejax.load(folder), TEXT, **OPTIONS)


@pytest.fixture
def copy(plain, tmp_path):
    return moejax.load(tiny.copy(plain.folder, tmp_path))


def weights_of(folder):
    store = SplitStore(folder)
    experts = [store.expert_bytes(name) for name in store.manifest.experts]
    return [each.tobytes() for each in jax.tree.leaves((store.read_dense(), experts))]


def kill_at(task, step):
    def progress(*state):
        if state[:2] == (task, step):
            raise KilledError

    return progress


def test_the_store_gains_on_other_text(distilled, plain, original):
    folder, summary = distilled
    assert summary["written"] and summary["reference"] == str(original.folder)
    assert (summary["tokens"], summary["held_out_tokens"]) == (14 * SIZE, 2 * SIZE)
    assert summary["gates"] == ["top:2", "all"] and not (folder / WORK).exists()
    before, after = (
        moejax.evaluate(each, OTHER, reference=original, gate="top:2", windows=8)
        for each in (plain, moejax.load(folder))
    )
    change, error = after.minus(before)
    assert change < -3 * error


def test_a_run_resumes_to_the_same_weights(distilled, plain, copy):
    with pytest.raises(KilledError):
        moejax.distill(copy, TEXT, **OPTIONS, progress=kill_at("Distilling", 5))
    assert weights_of(copy.folder) == weights_of(plain.folder)
    seen = []
    summary = moejax.distill(copy, TEXT, **OPTIONS, progress=lambda *state: seen.append(state))
    assert min(done for task, done, _ in seen if task == "Distilling") == 5
    assert summary == distilled[1] and weights_of(copy.folder) == weights_of(distilled[0])


def test_a_worse_result_is_not_written(copy, run, tmp_path):
    (text := tmp_path / "text").write_text(" ".join(map(str, TEXT)))
    files = tiny.snapshot(copy.folder)
    options = "--gate", "top:2", "--learning-rate", 1, "--json"
    summary = run("distill", copy.folder, "--text", text, *options)
    assert not summary["written"] and summary["kl_after"][0] > summary["kl_before"][0]
    assert tiny.snapshot(copy.folder) == files


def test_a_gain_that_would_cost_all_is_kept_in_part(plain, copy):
    summary = moejax.distill(copy, TEXT, gates="none", learning_rate=0.02)
    assert summary["kept"] == "low down" and summary["kl_after"][0] < summary["kl_before"][0]
    ids, tuned = OTHER[:SIZE], moejax.load(copy.folder)
    np.testing.assert_array_equal(tuned.logits(ids, "all"), plain.logits(ids, "all"))
    assert (tuned.logits(ids, "none") != plain.logits(ids, "none")).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": TEXT[: SIZE + 5]}, "at least 128 tokens"),
        ({"windows": 1}, "at least 2 windows"),
        ({"passes": 0}, "passes"),
        ({"learning_rate": float("nan")}, "learning rate"),
        ({"gates": ["all", "top:9"]}, "above the model's 4"),
    ],
)
def test_bad_input_is_refused(plain, options, message):
    with pytest.raises(InputError, match=message):
        moejax.distill(plain, **{"text": TEXT} | options)
    assert not (plain.folder / WORK).exists()


def test_it_needs_a_new_store_and_the_original(plain, original, tmp_path):
    with pytest.raises(InputError, match="not a split store"):
        moejax.distill(original, TEXT)
    with pytest.raises(InputError, match="the store itself"):
        moejax.distill(plain, TEXT, reference=plain)
    old = tiny.copy(Path(__file__).parents[1] / "released/f390609/plain", tmp_path)
    with pytest.raises(InputError, match="version 1"):
        moejax.distill(moejax.load(old), TEXT, reference=original)
    hidden = original.folder.rename(tmp_path / "hidden")
    try:
        with pytest.raises(InputError, match="--reference"):
            moejax.distill(plain, TEXT)
    finally:
        hidden.rename(original.folder)


def test_a_tall_matrix_is_transposed_in_parts():
    layout = load_recipe("default").layouts("head", 2070, 40)["head"]
    random = np.random.default_rng(0)
    tiles = random.integers(60, 64, (layout.tiles, layout.tile_bytes), np.uint8)
    y = random.normal(size=(3, layout.rows)).astype(np.float32)
    expected = y @ unrotate(decode(layout, tiles), 40)[: layout.rows]
    actual = jax.jit(times_transpose, static_argnums=0)(layout, tiles, y)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def check_the_loss_is_that_of_the_revised_store(model, original, gate, scratch):
    """Its value is that of the bytes written, and its gradient is the one `reference` has."""
    store, ids, gate = SplitStore(model.folder), TEXT[:SIZE], model.gate(gate)
    random, first = np.random.default_rng(0), first_scored(SIZE)
    tuned = distill_factors.no_change(student := open_student(store, model.params, scratch))
    # Powers of two change bfloat16 scales exactly.
    factors = {
        name: random.choice(np.float32([0.5, 1, 1, 1]), each.shape)
        for name, each in distill_factors.factors_of(tuned).items()
    }
    factors["gate_up_residual"] = factors["gate_up"]
    expected, backend = (
        original.logits(ids)[first:],
        tuning_backend(model.executor.backend.ops.host),
    )
    loss, gradients = jax.jit(jax.value_and_grad(mean_kl), static_argnums=2)(
        factors, student, backend, gate, ids, expected
    )
    assert all(np.any(gradients[name]) and np.isfinite(gradients[name]).all() for name in tuned)

    def experts(*entry):
        return distill_factors.revised_expert(store.manifest.experts, factors, *entry)

    revise(store, distill_factors.revised_dense(model.params.weights, factors), experts)
    twin = moejax.load(model.folder, ReferenceBackend(emulate_rounding=True))
    gains = twin.params.weights["attention_norm"]

    def twins_loss(change, params):
        params.weights["attention_norm"] = gains * change
        batch = moejax.Batch.prompt(jnp.asarray(ids))
        logits, _, _ = twin.step(params, twin.new_cache(1, SIZE), batch, gate)
        return compare(expected / TEMPERATURE, logits[first:] / TEMPERATURE, ids[first:])[0].mean()

    twins, slope = jax.jit(jax.value_and_grad(twins_loss))(jnp.ones_like(gains), twin.params)
    assert float(loss) == pytest.approx(float(twins), rel=0.01)
    ours = gradients["attention_norm"] * factors["attention_norm"]
    assert np.linalg.norm(ours - slope) < 0.1 * np.linalg.norm(slope)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "recipe", ["default", "by-expert", "separate", "unsplit", "paper", "four-bit"]
)
def test_every_recipe(original, recipe, tmp_path):
    model = moejax.load(moejax.convert(original.folder, tmp_path / "store", recipe).folder)
    gate = {"default": Loudest(), "unsplit": "all"}.get(recipe, "top:2")
    check_the_loss_is_that_of_the_revised_store(model, original, gate, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", tiny_families.CONFIGS)
def test_every_family(family, tmp_path):
    # At a clamp the slope jumps, so rounding alone would part the two gradients.
    smooth = {"swiglu_limit": 100.0} if "swiglu_limit" in tiny_families.CONFIGS[family] else {}
    source = tiny_families.save(
        tmp_path / "source", family, tie_word_embeddings="qwen" in family, **smooth
    )
    model = moejax.load(moejax.convert(source, tmp_path / "store").folder)
    check_the_loss_is_that_of_the_revised_store(model, moejax.load(source), Loudest(), tmp_path)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimized")
def test_memory_does_not_grow_with_depth(tmp_path):
    def working_bytes(depth):
        tiny.granite(num_hidden_layers=depth).save_pretrained(source := tmp_path / f"{depth}")
        store = moejax.convert(source, source / "store")
        model, ids = moejax.load(store.folder), tiny.tokens(256)
        student = open_student(store, model.params, source)
        factors = distill_factors.factors_of(distill_factors.no_change(student))
        backend = tuning_backend(model.executor.backend.ops.host)
        inputs = student, backend, model.gate("top:2"), ids, model.logits(ids, "all")[16:]
        program = jax.jit(jax.grad(mean_kl), static_argnums=2).lower(factors, *inputs).compile()
        return program.memory_analysis().temp_size_in_bytes

    stream = 256 * tiny.CONFIG["hidden_size"] * 4  # Each layer keeps its input, and little else.
    assert working_bytes(12) - working_bytes(2) < 10 * 1.5 * stream


@pytest.mark.exhaustive
def test_the_command_survives_a_kill(copy, tmp_path):
    (text := tmp_path / "text").write_text(" ".join(map(str, TEXT)))
    other = tiny.copy(copy.folder, tmp_path / "other")
    command = [sys.executable, "-m", "moejax", "distill", "--text", text, "--passes", "4", "--json"]
    with subprocess.Popen([*command, copy.folder], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Distilling: 12/"))
        process.kill()
    assert weights_of(copy.folder) == weights_of(other)
    resumed, whole = (
        subprocess.run([*command, folder], capture_output=True, text=True, check=True)
        for folder in (copy.folder, other)
    )
    assert "Distilling: 0/" in whole.stderr and "Distilling: 0/" not in resumed.stderr
    assert resumed.stdout == whole.stdout and weights_of(copy.folder) == weights_of(other)
    summary = json.loads(whole.stdout)
    assert summary["written"] and summary["gates"] == [copy.default_gate, "all"]
