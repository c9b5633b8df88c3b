"""Penalties, a bias and grammars, against a plain loop over the model's logits."""

import itertools
import json
import time

import jax
import numpy as np
import pytest
import tiny
from test_scheduler import finish, tokens_of

import moejax
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling, sample
from moejax.engine.scheduler import Scheduler
from moejax.text.grammar import Grammar, Matcher, Vocabulary

SETTINGS = [
    Sampling(presence_penalty=1.5),
    Sampling(0.7, seed=1, frequency_penalty=0.4, presence_penalty=-2),
    Sampling(repetition_penalty=1.8, logit_bias={"7": 9, 12: -100, 300: 1.5}),
    Sampling(1.0, min_p=0.1, seed=3),
]
SCHEMA = {"type": "array", "items": {"enum": ["ab", 12, None]}, "minItems": 3, "maxItems": 4}
_sample = jax.jit(sample)


@pytest.fixture(scope="module")
def grammar(model):
    return Grammar.json(Vocabulary(model.tokenizer, tiny.VOCABULARY, model.stop_tokens), SCHEMA)


def scheduler_of(model):
    return Scheduler(model.executor, sequences=4, cache_tokens=1024, chunk=32, run_seconds=1e9)


def assert_follows_the_definitions(model, request, reply):
    """In the order of vLLM and transformers. Only repetition counts the prompt."""
    settings, start = request.sampling, len(request.prompt)
    rows = model.logits([*request.prompt, *reply[:-1]], request.gate)[start - 1 :].copy()
    matcher = request.grammar and request.grammar.matcher()
    for count, (logits, token) in enumerate(zip(rows, reply, strict=True)):
        for each, bias in (settings.logit_bias or {}).items():
            logits[each] += bias
        for each in {*request.prompt, *reply[:count]}:
            logits[each] *= settings.repetition_penalty ** (-1 if logits[each] > 0 else 1)
        for each in set(reply[:count]):
            logits[each] -= settings.presence_penalty
            logits[each] -= settings.frequency_penalty * reply[:count].count(each)
        if matcher:
            logits[~matcher.allowed] = -np.inf
            matcher.advance(token)
        assert token == _sample(logits, start + count, settings.arrays())


def test_each_request_is_steered_as_defined_whatever_its_batch_mates(model, grammar):
    scheduler, gate = scheduler_of(model), model.gate("top:2")
    requests = [Request(tiny.tokens(245, n), gate, 30, each) for n, each in enumerate(SETTINGS)]
    requests.reverse()  # The last to join is the one that is set back.
    replies = finish(scheduler, *requests)
    assert scheduler.preemptions > 0
    mixed = [Request(tiny.tokens(9), gate, 30, each, grammar=grammar) for each in SETTINGS[1:]]
    mixed.append(Request(tiny.tokens(9), gate, 30, SETTINGS[0]))
    for request, updates in zip(requests + mixed, replies + finish(scheduler, *mixed), strict=True):
        assert_follows_the_definitions(model, request, tokens_of(updates))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["reference", "hybrid", "two devices", "mesh"])
def test_other_backends(store, grammar, backend):
    options = {
        "reference": {"backend": "reference"},
        "hybrid": {"backend": moejax.Hybrid(device="cpu")},
        "two devices": {"backend": moejax.Hybrid(device="cpu", devices=2)},
        "mesh": {"mesh": moejax.distributed.init(), "threads": 1, "policy": "vanilla"},
    }
    model = moejax.load(store, **options[backend])
    requests = [
        Request(tiny.tokens(9), model.gate("all"), 12, each, grammar=own)
        for each in SETTINGS
        for own in (None, grammar)
    ]
    scheduler = scheduler_of(model)
    for group in (requests[::2], requests[1::2]):
        for request, updates in zip(group, finish(scheduler, *group), strict=True):
            assert_follows_the_definitions(model, request, tokens_of(updates))


def test_a_grammar_ends_a_reply_even_without_stop_tokens(model, grammar):
    request = Request(tiny.tokens(5), model.gate("top:2"), 400, Sampling(1.0), grammar=grammar)
    *reply, last = tokens_of(*finish(scheduler_of(model), request))
    assert last == tiny.END and len(json.loads(model.tokenizer.decode(reply))) in (3, 4)


def test_a_matcher_or_a_bias_that_fails_fails_only_its_request(model, grammar, monkeypatch):
    def request(*settings, **options):
        return Request(tiny.tokens(5), model.gate("top:2"), 8, *settings, **options)

    advance = Matcher.advance
    monkeypatch.setattr(Matcher, "advance", lambda self, _: advance(self, 257))
    requests = request(grammar=grammar), request(Sampling(logit_bias={301: 1})), request()
    [stuck], [outside], good = finish(scheduler_of(model), *requests)
    assert "cannot follow its grammar" in str(stuck.error) and "301" in str(outside.error)
    assert tokens_of(good) == model.generate(
        tiny.tokens(5), gate="top:2", max_tokens=8, ignore_stop=True
    )


def test_others_run_on_while_a_request_with_slow_masks_rests(model, grammar, monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=1000).__next__)
    scheduler, gate = scheduler_of(model), model.gate("top:2")
    scheduler.add(slow := Request(tiny.tokens(5), gate, 6, grammar=grammar))
    scheduler.add(other := Request(tiny.tokens(6, 1), gate, 20))
    updates = [update for _ in range(30) for update in scheduler.step()]
    assert [update.request for update in updates] == [slow] + [other] * 20 + [slow] * 5
    assert_follows_the_definitions(model, slow, tokens_of(u for u in updates if u.request is slow))


def test_steering_compiles_nothing(model, grammar, compilations):
    scheduler = scheduler_of(model)
    finish(scheduler, Request(tiny.tokens(5), model.gate("top:2"), 3))
    compilations.clear()
    finish(scheduler, Request(tiny.tokens(5), model.gate("top:2"), 3, SETTINGS[2], grammar=grammar))
    assert compilations == []


def test_top_p_0_is_greedy_and_seed_minus_1_is_random(model):
    def reply(**options):
        return tuple(model.generate([1, 2], max_tokens=16, ignore_stop=True, **options))

    assert reply(temperature=5, top_p=0) == reply()
    assert len({reply(temperature=5, seed=-1) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "bad",
    [
        {"presence_penalty": 2.5},
        {"frequency_penalty": np.nan},
        {"repetition_penalty": 0},
        {"seed": -2},
        {"logit_bias": [1]},
        {"logit_bias": {"the": 1}},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: 10**400}},
        {"logit_bias": {1: "1"}},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(moejax.InputError, match=next(iter(bad))):
        Sampling(**bad)
