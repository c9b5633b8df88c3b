"""The gate `neurons`, and users' gates of neurons, on whole models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from by_layer import INT8, layer_errors

import moejax
from moejax import InputError
from moejax.backends.reference import ReferenceBackend
from moejax.models.activation import SWIGLU, TANH_GELU, Activation

IDS = tiny.tokens(140)


class Loud(moejax.Gate):
    level: float = 1.0
    needs_neurons = True

    def __call__(self, candidates):
        return jnp.abs(candidates.activations) * candidates.weights[..., None] >= self.level


class Striped(moejax.Gate):
    needs_neurons: bool = True

    def __call__(self, candidates):
        return jnp.arange(33)[None, None] % 4 < candidates.experts[..., None]


@pytest.mark.parametrize(("name", "same"), [("neurons:4", "all"), ("neurons:0", "none")])
def test_the_ends_of_the_range_are_all_and_none(model, name, same):
    np.testing.assert_array_equal(model.logits(IDS, name), model.logits(IDS, same))


def test_it_is_the_default_and_meets_its_budget_without_calibration(model, original):
    assert not model.is_calibrated and model.default_gate == "neurons:1"
    found = {
        name: moejax.evaluate(model, tiny.text(300), gate=name, reference=original)
        for name in ("neurons:0.5", "neurons:2", "top:2")
    }
    for name, each in found.items():
        assert each.mean_refined == pytest.approx(float(name.partition(":")[2]), rel=0.1)
        expected = 3 * each.mean_refined * model.params.pool.neurons.layout.nbytes
        assert each.host_bytes_per_token == pytest.approx(expected, rel=1e-5)
    assert found["neurons:2"].kl < found["top:2"].kl
    reply = model.stream([1], max_tokens=60, ignore_stop=True, temperature=1).finish()
    assert reply.mean_refined == pytest.approx(1, abs=0.2)


def test_the_score_predicts_what_refining_a_neuron_changes(model, original):
    """So at one budget it beats the size of the activation alone, and a fixed pattern."""
    text, kl = tiny.tokens(1024), {}
    for name, gate in {"score": moejax.Neurons(), "size": Loud()}.items():
        fitted = moejax.fit(model, gate, text, 1.5, windows=1)
        assert model.routing(text[:512], fitted).amounts.sum(2).mean() == pytest.approx(1.5, 0.05)
        kl[name] = moejax.evaluate(model, text, gate=fitted, reference=original).kl
    assert kl["score"] < kl["size"]


@pytest.mark.parametrize("activation", [SWIGLU, TANH_GELU, Activation(1.702, offset=1.0)])
def test_slopes_are_the_derivatives(activation):
    gate_up = jnp.linspace(-4, 3, 40)
    expected = jax.grad(lambda each: activation(each).sum())(gate_up)
    np.testing.assert_allclose(jnp.concatenate(activation.slopes(gate_up)), expected, atol=1e-5)


def test_levels_are_measured_once_even_while_tracing(store, model, tmp_path, monkeypatch):
    expected = model.gate().level
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path))
    first = moejax.load(store, "reference")
    jax.make_jaxpr(first.step)(first.params, first.new_cache(), jnp.array([1]))
    monkeypatch.setattr("moejax.neuron_levels.measure_levels", None)
    assert first.gate().level == moejax.load(store).gate().level == expected


@pytest.mark.parametrize("backend", ["cpu", moejax.Hybrid(device="cpu", device_memory="50%")])
def test_a_users_mask_runs_as_on_the_reference(store, backend):
    twin = moejax.load(store, ReferenceBackend(emulate_rounding=True))
    errors, routing, _ = layer_errors(moejax.load(store, backend), twin, IDS[:30], Striped())
    np.testing.assert_array_less(errors, INT8)
    counts = np.array([0, 9, 17, 25, 33, 33, 33])[routing.experts]
    np.testing.assert_allclose(routing.shares, counts / 33, rtol=1e-6)
    np.testing.assert_array_equal(routing.refined, counts > 0)


@pytest.mark.usefixtures("optimized")
class TestExactness:
    def test_no_batch_or_thread_changes_a_logit(self, store):
        one, three = (moejax.load(store, threads=threads) for threads in (1, 3))
        expected, cache = three.logits(IDS, "neurons:1.5"), one.new_cache(2)
        step = jax.jit(one.step)
        for token, row in zip(IDS[:40], expected, strict=False):
            tokens = jnp.array([token, 5])
            logits, cache, _ = step(one.params, cache, tokens, one.gate("neurons:1.5"))
            np.testing.assert_array_equal(logits[0], row)


def test_mistakes(checkpoint, original, model, tmp_path):
    whole = moejax.load(moejax.convert(checkpoint, tmp_path, "by-expert").folder)
    assert whole.default_gate == "all"
    for loaded in (whole, original):
        for gate in ("neurons:1", Loud()):
            with pytest.raises(InputError, match="refines single neurons"):
                loaded.gate(gate)
    with pytest.raises(InputError, match="above the model's 4"):
        model.gate("neurons:4.5")
    with pytest.raises(TypeError, match="takes needs_neurons"):
        model.logits([1], lambda c: jnp.ones((*c.experts.shape, 33), bool))
