"""Gates that read the router's logits and the experts' input, and that keep state."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import tiny_families

import moejax
from moejax import Batch, InputError
from moejax.engine import runner
from moejax.engine.requests import Request, Score
from moejax.engine.sampling import Sampling
from moejax.engine.scheduler import Scheduler

IDS = tiny.tokens(150)
exhaustive = pytest.mark.exhaustive


class Recurrent(moejax.Gate):
    """Its sums would show any change of order, and its state has every kind of leaf."""

    level: float = 0.2

    def init(self, candidates):
        return {"h": jnp.zeros(5), "count": 2**30, "odd": False, "key": jax.random.key(3)}

    def update(self, candidates, state):
        x, below = candidates.expert_input[0], candidates.state_below
        weights = jnp.cos(jnp.arange(5.0 * len(x))).reshape(5, -1) / 10
        h = jnp.tanh(weights @ x + 0.7 * state["h"] + 0.3 * below["h"])
        h += 0.1 * jax.nn.logsumexp(candidates.router_logits)
        key, own = jax.random.split(state["key"])
        mask = candidates.weights >= self.level * jnp.exp(h.mean() * jax.random.uniform(own))
        return mask, {
            "h": h,
            "count": state["count"] + mask.sum(),
            "odd": ~state["odd"],
            "key": key,
        }


class Tally(moejax.Gate):
    """Counts the experts that it refined: in this layer so far, and for this token so far."""

    level: float = 0.25
    needs_norms = True

    def init(self, candidates):
        return 0, 0

    def update(self, candidates, state):
        bound = self.level * (1 + state[0] % 2 / 4) * candidates.activation_norms.mean()
        mask = candidates.weights * candidates.activation_norms >= bound
        return mask, (state[0] + mask.sum(), candidates.state_below[1] + mask.sum())


class Holding(moejax.Gate):
    """Moves the level of `Neurons` toward one expert's worth."""

    inner: moejax.Neurons
    needs_neurons = True

    def init(self, candidates):
        return self.inner.level

    def update(self, candidates, level):
        mask = self.inner.replace(level=level)(candidates)
        return mask, level * jnp.exp(0.2 * (mask.sum() / mask.shape[2] - 1))


def holding(model):
    return Holding(moejax.Neurons(layer_gains=np.ones(len(model.architecture.sparse_layers))))


def ask(model, gate, prompt, max_tokens=4):
    options = {"score_from": len(prompt), "alternatives": 5}
    return Request(np.int32(prompt), model.gate(gate), max_tokens, Sampling(1.0), **options)


def finish(scheduler, *requests):
    updates = []
    for request in requests:
        scheduler.add(request)
    while not scheduler.is_idle:
        updates += scheduler.step()
    assert not any(update.error for update in updates), updates
    return [[update for update in updates if update.request is each] for each in requests]


def assert_as_from_nothing(model, request, updates):
    rows = model.logits([*request.prompt, *(u.token for u in updates)], request.gate)
    rows = rows[len(request.prompt) - 1 : -1]
    expected = [Score.of(u.token, row, 5) for u, row in zip(updates, rows, strict=True)]
    assert [update.score for update in updates] == expected


def assert_tallies(traced):
    counts = traced["amounts"].sum(axis=2)
    assert 0.5 < counts.mean() < 3 and counts.std() > 0
    np.testing.assert_array_equal(traced["gate_state"][0], counts.cumsum(axis=1))
    np.testing.assert_array_equal(traced["gate_state"][1], counts.cumsum(axis=0))


def test_a_token_sees_the_state_of_the_token_before_and_of_the_layer_below(model):
    assert_tallies(model.trace(IDS, Tally(), ["gate_state", "amounts"]))


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    "make", [lambda _: Recurrent(), pytest.param(holding, marks=exhaustive)], ids=["rnn", "neurons"]
)
def test_state_has_the_same_bits_however_tokens_are_batched(model, make):
    gate, ids = model.gate(make(model)), jnp.array(IDS[:40])

    def state_of(cache, sequence):
        [name] = cache.arrays.keys() - model.architecture.states.keys()
        return np.asarray(cache.arrays[name])[:, 0, cache.tables[0][sequence, 0]]

    @jax.jit
    def one_by_one(params, gate, cache, tokens):
        def step(cache, own):
            logits, cache, _ = model.step(params, cache, own, gate)
            return cache, logits[-1]

        return jax.lax.scan(step, cache, tokens)

    last, expected = model.prefill(model.new_cache(1, 128), [ids], gate)
    for tokens in ids[:, None], jnp.stack([ids[::-1], ids[::-1] // 2, ids], axis=1):
        cache = model.new_cache(tokens.shape[1], 128, gate)
        cache, logits = one_by_one(model.params, gate, cache, tokens)
        np.testing.assert_array_equal(state_of(cache, -1), state_of(expected, 0))
        np.testing.assert_array_equal(logits[-1:], last)


def test_the_scheduler_reuses_and_sets_back_state_beside_other_gates(model):
    scheduler = Scheduler(model.executor, sequences=2, cache_tokens=512, chunk=32, snapshots=8)
    shared = IDS.tolist()
    [first] = finish(scheduler, ask(model, Tally(), shared))
    for gate, prompt, cached in [
        (Tally(), [*shared, *(update.token for update in first), 7], 153),
        (Tally(), [*shared[:146], 1, 2], 143),
        ("top:2", shared, 0),
        ("top:2", [*shared[:146], 1, 2], 146),  # A gate without state resumes anywhere.
        (Tally(0.3), shared, 0),
    ]:
        [updates] = finish(scheduler, request := ask(model, gate, prompt))
        assert updates[0].cached == cached
        assert_as_from_nothing(model, request, updates)
    requests = [ask(model, Tally(), tiny.tokens(250, seed), 20) for seed in range(1, 4)]
    for request, updates in zip(requests, finish(scheduler, *requests), strict=True):
        assert_as_from_nothing(model, request, updates)
    assert scheduler.preemptions > 0


def assert_forks(model):
    _, cache = model.prefill(model.new_cache(2, 128), [IDS[:7], IDS[7:20]], Tally())
    cache = model.fork(cache, [1, 1])
    batch = Batch(*np.int32([[5, 6], [0, 1], [13, 13], [0, 0]]), taps=("gate_state",))
    _, cache, routing = jax.jit(model.step)(model.params, cache, batch, Tally())
    before = model.trace(IDS[7:20], Tally(), ["gate_state"])["gate_state"][0][:, -1:]
    expected = before + np.sum(routing.refined, axis=2)
    np.testing.assert_array_equal(routing.taps["gate_state"][..., 0], expected)
    with pytest.raises(InputError, match="its gate keeps fixed-size state"):
        model.truncate(cache, [3, 3])


def test_state_is_forked_and_cannot_be_cut(model):
    assert_forks(model)


def test_state_begins_where_the_gate_did_not_see_the_token_before(model):
    _, cache = model.prefill(model.new_cache(1, 128, Tally()), [IDS[:9]], Tally())
    _, cache = model.prefill(cache, [IDS[:3]], "all")
    one = np.ones(1, np.int32)
    batch = Batch(one, 0 * one, 12 * one, one, taps=("gate_state",))
    _, _, routing = jax.jit(model.step)(model.params, cache, batch, Tally())
    np.testing.assert_array_equal(routing.taps["gate_state"][..., 0], routing.refined.sum(axis=2))


def test_a_step_needs_room_for_the_state(model):
    with pytest.raises(InputError, match=r"new_cache\(\.\.\., gate=gate\)"):
        jax.eval_shape(model.step, model.params, model.new_cache(), np.ones(1, np.int32), Tally())


@exhaustive
@pytest.mark.parametrize("backend", ["reference", "hybrid", "mesh", "cpu"])
def test_every_backend_keeps_state_beside_a_models_own(backend, tmp_path):
    source = tiny_families.save(tmp_path / "source", "qwen3_next", mlp_only_layers=[1])
    options = {
        "hybrid": {"backend": moejax.Hybrid(device="cpu", device_memory="50%", devices=2)},
        "mesh": {"mesh": moejax.distributed.init(), "threads": 1, "policy": "vanilla"},
    }
    store = moejax.convert(source, tmp_path / "store").folder
    model = moejax.load(store, **options.get(backend, {"backend": backend}))
    assert_tallies(model.trace(IDS[:40], Tally(), ["gate_state", "amounts"]))
    assert_forks(model)
    gate, prompts = holding(model), [IDS[:20].tolist(), IDS[20:31].tolist()]
    replies = dict(model.complete(prompts, gate=gate, max_tokens=12, ignore_stop=True))
    for index, prompt in enumerate(prompts):
        routing = model.routing([*prompt, *replies[index].token_ids], gate)
        expected = routing.amounts.sum(axis=2).T[len(prompt) - 1 : -1]
        assert np.abs(replies[index].refined - expected).mean() < 0.05 * expected.mean()


def test_a_function_may_read_the_logits_and_the_input_and_be_fitted(model):
    def rule(candidates, level):
        own = jnp.take_along_axis(candidates.router_logits, candidates.experts, axis=1)
        return own + candidates.expert_input[:, :1] >= level

    gate = moejax.fit(model, rule, ids := tiny.tokens(512), budget=2, windows=1)
    traced = model.trace(ids, gate, ["router_logits", "expert_input", "experts", "amounts"])
    own = np.take_along_axis(traced["router_logits"], traced["experts"], axis=2)
    np.testing.assert_array_equal(
        traced["amounts"], own + traced["expert_input"][..., :1] >= np.float32(gate.level)
    )
    assert traced["amounts"].sum(axis=2).mean() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("busy", [1, pytest.param(2, marks=exhaustive)])
def test_the_latency_gate_holds_its_target_on_a_simulated_clock(model, monkeypatch, busy):
    """A token takes 4 ms, and 3 ms more for each expert's worth that it refines."""
    scheduler = Scheduler(model.executor, sequences=2, cache_tokens=512, chunk=32)
    totals, clock = scheduler.totals, types.SimpleNamespace()
    clock.perf_counter = lambda: 0.004 * totals.tokens.sum() + 0.003 * totals.refined.sum()
    gates = {amount: model.gate(f"latency:{busy * (4 + 3 * amount)}") for amount in (0.4, 3)}
    monkeypatch.setattr(runner, "time", clock)
    for expected, gate in gates.items():
        requests = [Request(np.int32([1, 2, n]), gate, 200) for n in range(busy)]
        refined = [[update.refined for update in each] for each in finish(scheduler, *requests)]
        assert np.mean(refined, axis=(0, 2))[120:].mean() == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("name", ["latency", "latency:0", "latency:20ms", "latency:-1"])
def test_the_latency_gate_needs_milliseconds(model, name):
    with pytest.raises(InputError, match="as in latency:20"):
        model.gate(name)


def zero(*_):
    return {"spent": jnp.zeros(2)}


@pytest.mark.parametrize(
    ("init", "update", "message"),
    [
        (zero, lambda mask, state: mask, r"a pair \(actions, state\), not a single value"),
        (zero, lambda mask, state: (state, mask), r"of shape \(1, 4\), not dict"),
        (zero, lambda mask, state: (mask[0], state), r"\(1, 4\), not bool of shape \(4,\)"),
        (zero, lambda mask, state: (mask, state["spent"]), r"which is .*'spent'"),
        (zero, lambda mask, _: (mask, {"spent": 1.0}), r"\['spent'\] must be float32 of shape \(2"),
        (lambda *_: 0, lambda mask, state: (mask, state + 0.5), "be int32 .*, not float32"),
        (lambda *_: "none", lambda *pair: pair, "init must return .* not one with a str"),
        (zero, None, r"needs update\(candidates, state\)"),
        (None, lambda *pair: pair, r"needs init\(candidates\)"),
        (None, None, "must define __call__, or both init and update"),
    ],
)
def test_a_wrong_result_is_refused_with_what_was_expected(model, init, update, message):
    methods = {"init": init} if init else {}
    if update:
        methods["update"] = lambda _, candidates, state: update(candidates.weights > 0.2, state)
    with pytest.raises(InputError, match=message):
        model.logits([1], type("Mine", (moejax.Gate,), methods)())


def test_a_gate_without_state_cannot_wrap_one_with_it(model):
    with pytest.raises(InputError, match="Tally has state"):
        model.logits([1], moejax.Averaged(Tally()))
