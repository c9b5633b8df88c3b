import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from flax import nnx

import moejax
from moejax import BASE, REFINE, Impact, InputError, Learned, Neurons, Top
from moejax.calibration.distill_loss import first_scored
from moejax.calibration.gate_descent import descend
from moejax.calibration.harms import noise
from moejax.calibration.margins import Trainable, comparisons
from moejax.calibration.recording import Recording, record
from moejax.progress import quietly
from moejax.umia.base import as_gate

SIZE, LAYERS, K, WIDTH = 64, 2, 4, 8
TEXT, OTHER = tiny.tokens(16 * SIZE) % 8, tiny.tokens(8 * SIZE, seed=1) % 8


class Network(nnx.Module):
    needs_norms = True

    def __init__(self, width):
        self.linear = nnx.Linear(width, 1, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
        self.kept = nnx.BatchStat(jnp.ones(()))

    def __call__(self, candidates, level):
        score = jnp.log(candidates.weights * candidates.activation_norms)
        return score + self.kept * self.linear(candidates.expert_input) >= level


class Remembering(moejax.Gate):
    probe: np.ndarray
    level: float = 0.0

    def init(self, candidates):
        return jnp.zeros(())

    def update(self, candidates, state):
        score = candidates.expert_input[0] @ self.probe + state / 8 + candidates.state_below / 8
        return score + jnp.log(candidates.weights) >= self.level, jnp.where(score > 0, score, 0)


def flipped(probe, candidates, level):
    cheap = (candidates.expert_input @ probe)[:, None] + jnp.log(candidates.weights) < level
    return jnp.where(cheap & (candidates.position > 0)[:, None], BASE, REFINE)


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """A model and its original, with windows of `SIZE`."""
    folder = tmp_path_factory.mktemp("original")
    tiny.granite(max_position_embeddings=SIZE, num_hidden_layers=LAYERS).save_pretrained(folder)
    store = moejax.convert(folder, tmp_path_factory.mktemp("store")).folder
    return moejax.load(store), moejax.load(folder)


@pytest.fixture(scope="module")
def planted():
    """A recording in which a token's harm grows with the first entry of its input."""
    generator, shape = np.random.default_rng(0), (16 * SIZE, LAYERS)
    recording, zeros = Recording("", *shape, by_neuron=False), np.zeros(shape, np.int32)
    x, weights = generator.normal(size=(*shape, WIDTH)), generator.dirichlet(np.ones(K) * 9, shape)
    recording.arrays = {
        "weights": weights,
        "experts": np.broadcast_to(np.arange(K), weights.shape),
        "position": zeros + np.arange(shape[0])[:, None] % SIZE,
        "phase": zeros,
        "sequence": zeros,
        "stream_norm": np.ones(shape),
        "activation_norms": np.ones(weights.shape),
        "expert_input": x,
        "slopes": (weights * np.exp(x[..., :1]) * generator.normal(size=weights.shape))[..., None],
    }
    return recording


@pytest.mark.parametrize(
    ("gate", "probe_of"),
    [
        (Network(WIDTH), lambda gate: gate.rule.linear.kernel[:, 0]),
        pytest.param(
            jax.tree_util.Partial(flipped, jnp.zeros(WIDTH)),
            lambda gate: gate.rule.args[0],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            Remembering(np.zeros(WIDTH)), lambda gate: gate.probe, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_descent_finds_what_the_harm_depends_on(planted, gate, probe_of):
    rows, trainable = np.arange(16 * SIZE).reshape(16, SIZE), Trainable.of(as_gate(gate))
    trained = descend(trainable, planted, rows[2:], rows[:2], 0.4, optax.adam(0.05), 80, quietly)
    probe = np.asarray(probe_of(trained))
    assert probe[0] > 4 * np.abs(probe[1:]).max()
    assert not np.any(probe_of(as_gate(gate)))
    if isinstance(gate, Network):
        assert trained.rule.kept[...] == 1 and trained.needs_norms


def test_a_comparison_knows_its_effect(planted):
    seen = planted.lesson(np.arange(3), False).candidates()
    trainable = Trainable.of(as_gate(jax.tree_util.Partial(flipped, jnp.ones(WIDTH))))
    found = jax.jit(lambda: comparisons(trainable, trainable.start(), seen))()
    assert (found.effect[:, 0] == 0).all() and (found.effect[:, 1:] == -1).all()
    np.testing.assert_array_equal(found.refined[:, 1:], (found.high <= found.low)[:, 1:])


def test_the_noise_has_the_curvature_of_the_kl():
    logits, count = jnp.array([2.0, 0.5, 0.0, -1.0]), 20_000
    draws = np.asarray(jax.jit(noise)(jnp.tile(logits, (count, 1)), 0))
    chances = np.exp(logits) / np.exp(logits).sum()
    curvature = np.diag(chances) - np.outer(chances, chances)
    np.testing.assert_allclose(draws.T @ draws / count, curvature, atol=1 / np.sqrt(count))


def rounded(probe, candidates, level):
    return jnp.round(probe[0]) * candidates.weights >= level


def unused(probe, candidates, level):
    return candidates.weights >= level


@pytest.mark.parametrize(
    ("gate", "changes", "message"),
    [
        ("top:2", {}, "no arrays of floats"),
        (jax.tree_util.Partial(unused, jnp.ones(1)), {}, "no gradient flows.*score >= level"),
        (jax.tree_util.Partial(lambda a, c, level: c.weights * a[0], jnp.ones(1)), {}, "score >="),
        (jax.tree_util.Partial(lambda a, c: c.weights > a[0], jnp.ones(1)), {}, "has no level"),
        (Impact(), {"budget": 4}, "above 0 and below the model's 4"),
        (Impact(), {"budget": float("nan")}, "above 0"),
        (Impact(), {"steps": 0}, "steps"),
        (Impact(), {"windows": 1}, "at least 2 windows"),
        (Impact(), {"text": [1] * 1000}, "too short"),
    ],
)
def test_mistakes_are_refused_before_any_work(model, original, gate, changes, message):
    arguments = {"text": TEXT, "budget": 2, "progress": lambda *_: pytest.fail("began")} | changes
    with pytest.raises(InputError, match=message):
        moejax.train_gate(model, gate, **arguments, reference=original)


@pytest.mark.exhaustive
def test_a_gradient_of_zero_is_refused(planted):
    rows, gate = np.arange(16 * SIZE).reshape(16, SIZE), jax.tree_util.Partial(rounded, jnp.ones(1))
    with pytest.raises(InputError, match=r"gradient .* is zero.*score >= level"):
        descend(Trainable.of(as_gate(gate)), planted, rows, rows, 0.4, optax.sgd(1), 50, quietly)


@pytest.mark.exhaustive
def test_training_mends_a_poor_gate(short):
    (model, original), tasks = short, []

    def train(gate, budget):
        note = lambda task, *_: tasks.append(task)  # noqa: E731
        return moejax.train_gate(model, gate, TEXT, budget, reference=original, progress=note)

    def quality(gate):
        return moejax.evaluate(model, OTHER, reference=original, gate=gate, windows=8)

    lopsided = np.float32([4, 0.25])
    for gate in [
        Neurons(Learned(model), layer_gains=model.neuron_levels.gains * lopsided),
        Impact(gains=np.ones((LAYERS, 7), np.float32) * lopsided[:, None]),
    ]:
        trained, fitted = train(gate, 1.5), moejax.fit(model, gate, TEXT, 1.5)
        amounts = [model.routing(ids, trained).amounts for ids in TEXT.reshape(-1, SIZE)]
        assert np.mean(amounts) * K == pytest.approx(1.5, rel=0.03)
        change, error = quality(trained).minus(quality(fitted))
        assert change < -3 * error
    assert tasks.count("Measuring the harm of each choice") == 16 + 1
    counts = train(Top([0.3, 3.9]), 2)
    assert quality(counts).mean_refined == 2 and not np.allclose(counts.count, [0.3, 3.9])


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["default", "by-expert", "separate"])
def test_slopes_are_what_unrefining_does_in_the_last_layer(short, recipe, tmp_path):
    """No other layer follows, so the slopes sum to the noise times the change of the logits."""
    original, ids = short[1], TEXT[:SIZE]
    model = moejax.load(moejax.convert(original.folder, tmp_path, recipe=recipe).folder)
    slopes = record(model, model, original, ids[None], False, quietly).arrays["slopes"]
    plain, first = moejax.load(model.folder, "reference"), first_scored(SIZE)
    change = plain.logits(ids, Top([K, K])) - plain.logits(ids, Top([K, K - 1]))
    expected = np.sum(noise(original.logits(ids)[first:], 0) * change[first:], axis=1)
    errors = np.float32(slopes[first:, -1, -1, 0]) - expected
    # The final norm is not linear, and the host's rounding changes a few tokens' experts.
    assert np.median(np.abs(errors)) < 0.15 * np.median(np.abs(expected))


@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimized")
class TestOptimized:
    def test_learned_is_alike_in_every_batch_and_backend(self, model):
        generator, ids = np.random.default_rng(0), tiny.tokens(40)
        learned = jax.tree.map(lambda x: np.float32(generator.normal(size=x.shape)), Learned(model))
        gate = model.gate("neurons:1").replace(modulators=(learned,))
        logits, cache = model.prefill(model.new_cache(1, 128), [ids[:-1]], gate)
        step = jax.jit(model.step)(model.params, cache, ids[-1:], gate)[0]
        np.testing.assert_array_equal([logits[0], step[0]], model.logits(ids, gate)[-2:])
        hybrid = moejax.load(model.folder, moejax.Hybrid(device="cpu", kernels="twin"))
        amounts = [each.routing(ids, gate).amounts[0].sum() for each in (model, hybrid)]
        assert amounts[0] == pytest.approx(amounts[1], rel=0.02)
