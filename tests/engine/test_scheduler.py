import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import tiny
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax.engine.gate_keys import reads_phase
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling, sample
from moejax.engine.scheduler import Scheduler
from moejax.text.completion import Completion

BY_PHASE = moejax.Top([[4, 0]])


@pytest.fixture
def scheduler(model):
    return Scheduler(model.executor, sequences=4, cache_tokens=1024, chunk=32)


@pytest.fixture
def ask(model):
    def ask(prompt, max_tokens=6, gate="top:2", seed=0, **options):
        sampling = Sampling(temperature=1.0, top_p=0.9, seed=seed)
        return Request(model.encode(prompt), model.gate(gate), max_tokens, sampling, **options)

    return ask


def alone(model, request):
    """By a plain loop, which shares nothing with the scheduler but the step and the sampler."""
    ids, gate = request.prompt.tolist(), request.gate
    logits, cache = model.prefill(model.new_cache(1, 1024), [request.prompt], gate)
    for _ in range(request.max_tokens):
        ids.append(int(_sample(logits[0], len(ids), request.sampling.arrays())))
        logits, cache = _step(model, model.params, cache, np.int32(ids[-1:]), gate)
    return ids[len(request.prompt) :]


_sample = jax.jit(sample)
_step = jax.jit(lambda model, *rest: model.step(*rest)[:2], static_argnums=0, donate_argnums=2)


def finish(scheduler, *requests):
    updates = {}
    for request in requests:
        scheduler.add(request)
    while not scheduler.is_idle:
        for update in scheduler.step():
            updates.setdefault(update.request, []).append(update)
    assert scheduler.held_pages == 0
    return [updates[request] for request in requests]


def tokens_of(updates):
    return [update.token for update in updates]


def test_requests_with_their_own_settings_get_what_they_would_alone(model, scheduler, ask):
    lengths, gates = [1, 200, 5, 129, 40, 128, 9, 77, 3], ["top:2", "none", "all"] * 3
    requests = [
        ask(tiny.tokens(length, seed), 3 + 2 * seed, gate, seed)
        for seed, (length, gate) in enumerate(zip(lengths, gates, strict=True))
    ]
    requests[3] = dataclasses.replace(requests[3], sampling=Sampling())
    for request, updates in zip(requests, finish(scheduler, *requests), strict=True):
        assert tokens_of(updates) == alone(model, request)
        assert (updates[0].refined == request.gate.count).all()


def test_a_long_prompt_holds_up_neither_a_reply_nor_a_short_prompt(scheduler, ask):
    scheduler.add(talking := ask([1], 30))
    scheduler.step()
    scheduler.add(ask(tiny.tokens(300)))
    scheduler.add(short := ask([2, 3], 1))
    served = [[update.request for update in scheduler.step()] for _ in range(9)]
    assert served == [[talking, short]] + [[talking]] * 8
    assert scheduler.totals.tokens.tolist() == [1 + 9 * 31, 9]


def test_a_prefix_is_reused_to_the_token_but_not_under_another_gate(model, scheduler, ask):
    first = tiny.tokens(250).tolist()
    reply = tokens_of(*finish(scheduler, ask(first, 10)))
    for prompt, gate, cached in [
        ([*first, *reply, 7], "top:2", 259),
        (first, "top:2", 249),
        ([*first[:128], 300 - first[128]], "top:2", 128),
        ([*first[:20], 300 - first[20], *first[21:]], "top:2", 20),
        (first, "top:3", 0),
    ]:
        before = scheduler.totals.tokens[0]
        [updates] = finish(scheduler, request := ask(prompt, gate=gate))
        assert updates[0].cached == cached == len(prompt) - (scheduler.totals.tokens[0] - before)
        assert tokens_of(updates) == alone(model, request)


def test_a_reply_is_not_reused_as_a_prompt_if_the_gate_tells_them_apart(model, scheduler, ask):
    first, context = tiny.tokens(20).tolist(), model.new_context(BY_PHASE)
    reply = tokens_of(*finish(scheduler, ask(first, 12, BY_PHASE)))
    [updates] = finish(scheduler, request := ask([*first, *reply], 12, BY_PHASE))
    assert updates[0].cached == 20 and tokens_of(updates) == alone(model, request)

    options = {"gate": context, "max_tokens": 12, "ignore_stop": True} | vars(request.sampling)
    assert model.generate(first, **options) == reply
    assert model.generate(request.prompt, **options) == tokens_of(updates)


def test_which_gates_read_the_phase(model):
    for gate, expected in [
        ("all", False),
        (moejax.Impact(gains=np.ones((3, 7))), False),
        (moejax.Threshold(moejax.Temporal()), True),
        (moejax.Averaged(moejax.Top(2)), True),
        (lambda c: jnp.where(c.phase[:, None] > 0, c.experts, 1) > 0, True),
    ]:
        assert reads_phase(model.gate(gate), model.architecture) == expected


def test_requests_that_arrive_together_compute_their_prefix_once(scheduler, ask):
    shared = tiny.tokens(150).tolist()
    finish(scheduler, *(ask([*shared, last], 1) for last in range(4)))
    assert scheduler.totals.tokens[0] == 150 + 4


def test_a_full_cache_sets_requests_back_without_changing_them(model, scheduler, ask):
    requests = [ask(tiny.tokens(250, seed), 12, BY_PHASE, seed) for seed in range(4)]
    requests.append(ask(tiny.tokens(1020, 9), 4, BY_PHASE))
    for request, updates in zip(requests, finish(scheduler, *requests), strict=True):
        assert tokens_of(updates) == alone(model, request)
    assert scheduler.preemptions > 0
    with pytest.raises(moejax.InputError, match="more than the context of 1024"):
        scheduler.add(ask(tiny.tokens(1020), 5))
    with pytest.raises(moejax.InputError, match="more than 128 cache tokens"):
        Scheduler(model.executor, cache_tokens=128, context=129)


def test_a_run_of_steps_ends_at_any_of_many_stop_tokens(model, scheduler, ask):
    reply = alone(model, ask([1], 40))
    for others in ([], sorted(set(range(50)) - set(reply))):
        request = ask([1], 40, stops=[*others, reply[20]])
        expected = reply[: reply.index(reply[20]) + 1]
        assert tokens_of(*finish(scheduler, request)) == expected


def test_a_failure_stays_with_its_request(model, scheduler, ask):
    scheduler.add(good := ask(tiny.tokens(30), 8))
    early = tokens_of(scheduler.step())
    outside = dataclasses.replace(ask([1], gate="none"), prompt=np.array([9999], np.int32))
    requests = ask([1], gate=lambda candidates: 1 / 0), outside, good
    for request in requests[:2]:
        scheduler.add(request)
    updates = [update for _ in range(12) for update in scheduler.step()]
    raising, failing, rest = ([u for u in updates if u.request is r] for r in requests)
    assert isinstance(raising[0].error, ZeroDivisionError)
    assert "outside the vocabulary" in str(failing[0].error)
    assert early + tokens_of(rest) == alone(model, good) and scheduler.held_pages == 0


def test_scores_are_the_log_softmax_of_the_logits(model, scheduler, ask):
    prompt = tiny.tokens(140).tolist()
    finish(scheduler, ask(prompt))  # Its pages must not stand in for the positions to score.
    [updates] = finish(scheduler, ask(prompt, score_from=3, alternatives=4))
    ids = prompt + tokens_of(updates)
    expected = scipy.special.log_softmax(model.logits(ids, "top:2").astype(float), axis=1)[2:-1]
    scores = [*updates[0].prompt_scores, *(update.score for update in updates)]
    for score, token, row in zip(scores, ids[3:], expected, strict=True):
        assert score.logprob == pytest.approx(row[token], abs=1e-5)
        assert [each for each, _ in score.likeliest] == np.argsort(-row)[:4].tolist()


def test_lists_of_prompts_and_of_continuations(model):
    options = {"max_tokens": 12, "temperature": 0.8, "seed": 5}
    prompts = ["Hi", [{"role": "user", "content": "Hello"}], [1, 2, 3]]
    replies = model.generate(prompts, **options)
    assert replies == [model.generate(prompt, **options) for prompt in prompts]
    stop = replies[0][2:4]
    cut = model.generate(prompts[:1] * 3, stop=stop, **options)
    assert (
        cut
        == [replies[0].partition(stop)[0]] * 3
        == [model.generate("Hi", stop=stop, **options)] * 3
    )

    pairs = [([5, 6], [7, 8]), ([5], []), ([5, 6, 7], [8])]
    scores = dict(model.score(pairs))
    assert scores[0][1:] == scores[2] and len(scores[0]) == 2 and not scores[1]


@given(
    st.lists(st.text("ab", max_size=3), max_size=8), st.sets(st.text("abc", min_size=1), max_size=2)
)
def test_stop_strings_across_tokens(pieces, strings):
    steps = [(index, np.zeros(1)) for index in range(len(pieces))]
    completion = Completion((), pieces.__getitem__, list(strings), steps)
    texts = ("".join(pieces[: count + 1]) for count in range(len(pieces)))
    whole = next((text for text in texts if any(s in text for s in strings)), "".join(pieces))
    end = min((whole.index(each) for each in strings if each in whole), default=None)
    assert "".join(completion) == completion.text == whole[:end]
    assert completion.stopped == (end is not None)
