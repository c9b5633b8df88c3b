import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax import (
    BASE,
    DECODE,
    PREFILL,
    REFINE,
    SKIP,
    Averaged,
    Candidates,
    Impact,
    InputError,
    Spatial,
    Temporal,
    Threshold,
    Top,
)
from moejax.umia.base import as_gate, decide

WEIGHTS = np.array([[0.7, 0.2, 0.06, 0.04], [0.4, 0.3, 0.2, 0.1], [0.3, 0.26, 0.24, 0.2]])


def candidates(layer=0, phase=(PREFILL,) * 3, sequence=(0, 0, 0)):
    return Candidates(
        weights=jnp.array(WEIGHTS),
        experts=jnp.tile(jnp.array([3, 1, 0, 2]), (3, 1)),
        layer=jnp.array(layer),
        phase=jnp.array(phase),
        position=jnp.arange(3),
        sequence=jnp.array(sequence),
        stream_norm=jnp.array([1.0, 2.0, 1.0]),
        activation_norms=jnp.tile(jnp.array([1.0, 1.0, 10.0, 1.0]), (3, 1)),
        layers=2,
    )


def counts(gate, **options):
    return (decide(gate, candidates(**options)).actions == REFINE).sum(axis=1).tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("all", [REFINE] * 4),
        ("none", [BASE] * 4),
        (" TOP: 1", [REFINE, BASE, BASE, BASE]),
        ("skip:3", [REFINE, REFINE, REFINE, SKIP]),
    ],
)
def test_named_gates_and_padding(model, name, expected):
    actions = decide(model.gate(name), candidates(sequence=(0, 0, -1))).actions
    assert actions.tolist() == [expected, expected, [SKIP] * 4]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("top:5", "above the model's 4"),
        ("impact:4.5", "above the model's 4"),
        ("top:1.5", "whole number"),
        ("top:-1", "whole number"),
        ("umia:nan", "number of experts"),
        ("all:2", "unknown gate"),
        ("impact:2", "moejax calibrate .*store.* --text FILE"),
        (Threshold(Spatial()), "moejax calibrate"),
        (Top([1, 2]), "figures for 2 layers, but 3"),
        (Threshold, "instance of Gate"),
    ],
)
def test_bad_gates(model, name, message):
    with pytest.raises(InputError, match=message):
        model.logits([1], name)


@given(level=st.floats(0.011, 0.5), alpha=st.floats(1, 1.5), layer=st.integers(0, 1))
def test_threshold_is_equation_4(level, alpha, layer):
    gate = Threshold(Spatial(layer_kl=np.array([0.01, 0.03])), Temporal(alpha), level=level)
    limit = level * [1.5, 0.5][layer] * np.array([1, alpha, alpha])[:, None]
    clear = np.abs(WEIGHTS - limit) > 1e-5
    refined = gate(candidates(layer, phase=(PREFILL, DECODE, DECODE)))
    assert (refined == (limit <= WEIGHTS))[clear].all()


def test_fixed_counts_vary_by_layer_and_phase():
    phase = (PREFILL, PREFILL, DECODE)
    assert counts(Top([3, 1]), layer=1) == [1, 1, 1]
    assert counts(Top([[4, 3], [2, 0]]), layer=1, phase=phase) == [2, 2, 0]
    assert counts(Top([[3, 1]]), layer=1, phase=phase) == [3, 3, 1]
    assert counts(Top(3, Temporal(1.5)), phase=phase) == [3, 3, 2]


def test_impact_weighs_activation_gain_and_stream():
    gate = Impact(level=0.5, gains=np.array([[1, 1, 4, 1], [0, 0, 0, 0]], np.float32))
    assert gate(candidates()).astype(int).tolist() == [[1, 0, 1, 0], [0, 0, 1, 0], [0, 0, 1, 1]]
    assert counts(gate, layer=1) == [0, 0, 0]


def test_the_averaged_rule_gives_tokens_that_run_together_one_count():
    gate = Threshold(level=0.19)
    assert counts(gate) == [2, 3, 4]
    assert counts(Averaged(gate)) == [2, 2, 2]
    assert counts(Averaged(gate), sequence=(-1, 0, 0)) == [0, 3, 3]
    assert counts(Averaged(gate), phase=(DECODE,) * 3, sequence=(0, 1, 2)) == [2, 2, 2]
    assert counts(Averaged(gate), phase=(DECODE,) * 3) == [2, 3, 4]


class Loudest(moejax.Gate):
    level: float = 1.0
    needs_norms = True

    def __call__(self, candidates):
        return candidates.activation_norms >= self.level


def late_layers(candidates):
    return 1 / (1 + candidates.layer)


def near_the_best(candidates, level):
    return jnp.log(candidates.weights / candidates.weights[:, :1]) >= level


def overflowing(candidates, level):
    """At a large level it compares NaN, and refines none again."""
    return candidates.weights * jnp.exp(level) / (1 + jnp.exp(level / 2)) > 1


@pytest.mark.parametrize(
    "gate",
    [
        Threshold(),
        Threshold(Spatial(), Temporal(), late_layers),
        Averaged(Threshold(Spatial(0.5))),
        Impact(),
        Top([1, 2, 3]),
        Loudest(),
        near_the_best,
        overflowing,
    ],
)
def test_any_gate_fits_a_budget_and_runs_in_the_loop(model, gate):
    before = tiny.snapshot(model.folder)
    fitted = moejax.fit(model, gate, tiny.text(400), budget=2, windows=2)
    held_out = moejax.evaluate(model, tiny.text(200, 1), gate=fitted, reference=model, windows=1)
    assert held_out.mean_refined == pytest.approx(2, abs=0.4)
    reply = model.stream([1, 2], gate=fitted, max_tokens=6, ignore_stop=True).finish()
    routing = model.routing(np.array([1, 2, *reply.token_ids]), fitted, decode_from=2)
    np.testing.assert_array_equal(reply.refined, routing.refined.sum(axis=-1).T[2:])
    assert tiny.snapshot(model.folder) == before


@pytest.mark.parametrize(
    ("gate", "budget", "message"),
    [
        ("top:1", 2.5, "the nearest is"),
        (Threshold(), 5, "from 0 to the model's 4"),
        (lambda candidates: candidates.weights > 0.2, 2, "no 'level' to fit"),
    ],
)
def test_budgets_that_cannot_be_met(model, gate, budget, message):
    with pytest.raises(InputError, match=message):
        moejax.fit(model, gate, tiny.text(200), budget, windows=1)


def test_decode_from_changes_only_later_logits(model):
    ids, gate = tiny.tokens(20), Threshold(Temporal(1e9), level=1e-6)
    marked, refined = model.logits(ids, gate, decode_from=12), model.logits(ids, "all")
    np.testing.assert_array_equal(marked[:12], refined[:12])
    assert (marked[12:] != refined[12:]).any(axis=1).all()
    np.testing.assert_array_equal(model.logits(ids, gate, decode_from=0), model.logits(ids, "none"))


def test_a_sweep_compiles_once(model, compilations):
    def sweep(level):
        return model.logits([1, 2, 3], Threshold(late_layers, Temporal(1.0 + level), level=level))

    sweep(0.5)
    compilations.clear()
    results = [sweep(level) for level in (0, 0.3, np.float64(0.6), np.float32(0.7), 2)]
    assert compilations == []
    assert not np.array_equal(results[0], results[-1])


def test_a_gate_must_return_actions(model):
    with pytest.raises(TypeError, match=r"shape \(32, 4\)"):
        model.logits([1], lambda candidates: candidates.weights)
    assert jax.tree.leaves(model.gate(near_the_best)) == [1.0]


def traced_actions(rule):
    gate = as_gate(lambda each: rule(each.weights > 0.25))
    return jax.jit(decide)(gate, candidates()).actions


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda heavy: heavy.astype(jnp.int32), "not a mask of int32, in which 0 and 1 mean SKIP"),
        (lambda heavy: jax.jit(jnp.uint8)(heavy.T).T, "not a mask of uint8"),
        (lambda heavy: heavy * 1.0, r"not float32 of shape \(3, 4\)"),
        (lambda heavy: heavy[0], r"not bool of shape \(4,\)"),
        (lambda _: None, "not NoneType"),
        (lambda heavy: {"mask": heavy}, "not dict"),
    ],
)
def test_a_gates_wrong_result_is_refused_with_what_was_expected(rule, message):
    with pytest.raises(InputError, match=rf"mask of booleans.* of shape \(3, 4\), {message}"):
        traced_actions(rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda heavy: jnp.where(heavy, 1, 0), "only 0 and 1"),
        (lambda heavy: 1 - heavy * 1, "only 0 and 1"),
        (lambda heavy: jnp.zeros(heavy.shape, int).at[:, :2].set(1), "only 0 and 1"),
        (lambda heavy: np.tile([1, 1, 0, 0], (len(heavy), 1)), "only 0 and 1"),
        (lambda heavy: jnp.where(heavy, 1, -1), "can return -1"),
    ],
)
def test_doubtful_actions_run_with_a_warning(rule, message):
    with pytest.warns(UserWarning, match=message):
        assert np.array_equal(traced_actions(rule), rule(jnp.array(WEIGHTS > 0.25)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "rule",
    [
        lambda heavy: heavy.astype(jnp.int32) + BASE,
        lambda heavy: REFINE * heavy + BASE * ~heavy,
        lambda heavy: jnp.where(heavy, REFINE, SKIP),
        lambda heavy: jnp.full(heavy.shape, BASE),
    ],
)
def test_actions_may_be_computed_from_a_mask(rule):
    assert np.array_equal(traced_actions(rule), rule(WEIGHTS > 0.25))


def test_a_modulator_must_return_factors_for_the_tokens():
    with pytest.raises(InputError, match=r"\(3,\) or \(3, 4\), not of shape \(4,\)"):
        counts(Threshold(lambda each: each.weights[0]))


def test_gates_as_people_write_them(model):
    class Squared(Threshold):
        power: float = 2.0

        def importance(self, candidates):
            return candidates.weights**self.power

    class Annotated(Loudest):
        needs_norms: bool = True

    gate = Squared(Temporal(), late_layers, level=0.08)
    assert counts(gate) == [1, 2, 1]
    assert counts(gate.replace(power=1.0)) == [2, 4, 4]
    assert counts(Averaged(lambda candidates: candidates.weights > 0.19)) == [2, 2, 2]
    np.testing.assert_array_equal(model.logits([1], Annotated(0.0)), model.logits([1], "all"))


def test_refining_unsplit_experts_warns(original):
    with pytest.warns(UserWarning, match="not split"):
        original.gate("top:2")
