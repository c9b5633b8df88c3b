"""Drafts change nothing but the number of steps, and are made only where they pay."""

import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from test_scheduler import finish, tokens_of
from test_state import ask, assert_as_from_nothing, converted

import moejax
from moejax.engine import drafting
from moejax.engine.drafting import Costs, Drafter
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling
from moejax.engine.scheduler import Scheduler
from moejax.text.grammar import Grammar, Vocabulary

exhaustive = pytest.mark.exhaustive
SETTINGS = [
    Sampling(),
    Sampling(1.0, top_p=0.9),
    Sampling(0.7, frequency_penalty=0.4, presence_penalty=-1),
    Sampling(repetition_penalty=1.8, logit_bias={7: 9, 12: -100}),
]
SCHEMA = {"type": "array", "items": {"enum": ["ab", 12, None]}, "minItems": 6, "maxItems": 9}
# Of two tokens, so that a reply soon repeats itself, and then departs from that.
COIN = {"logit_bias": {70: 99, 71: 100}, "temperature": 0.5, "max_tokens": 90, "seed": 1}


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    monkeypatch.setattr(Costs, "observe_check", lambda *_: None)


@pytest.fixture
def scripted(monkeypatch):
    """Drafts of any length from the known `texts`, in which some tokens are then made wrong."""
    generator, texts, wrong = np.random.default_rng(0), [], []

    def draft(self, count):
        ids = self._ids
        text = next(each for each in texts if each[: len(ids)] == ids)
        tokens = [*text[len(ids) :], *[1] * count][:count]
        if generator.random() < 0.5:
            place = generator.integers(count)
            tokens[place] = (tokens[place] + 1) % 256
            wrong.append(ids + tokens)
        return tokens

    monkeypatch.setattr(Drafter, "draft", draft)
    monkeypatch.setattr(Drafter, "chances", lambda _, most: [1.0] * generator.integers(most + 1))
    monkeypatch.setattr(Drafter, "tokens_until", lambda *_: 2)
    monkeypatch.setattr(drafting, "_MARGIN", 0.5)
    return texts, wrong


def outcome(updates):
    return [(each.token, each.last, each.refined.tolist(), each.score) for each in updates]


def check_equality(model, scripted, seed, gate, grammar=None):
    """Four requests crowd a cache, cross a page's end, and stop in every way."""
    (texts, _), generator = scripted, np.random.default_rng(seed)
    sizes = {"sequences": 2, "cache_tokens": 512, "chunk": 32}
    requests = [
        Request(
            prompt := tiny.tokens(int(generator.integers(235, 250)), 10 * seed + number),
            gate,
            int(generator.integers(30, 50)),
            dataclasses.replace(sampling, seed=seed),
            score_from=[None, len(prompt), len(prompt) - 3][generator.integers(3)],
            alternatives=3,
            runs_final_token=bool(generator.integers(2)),
            grammar=grammar if number == seed % 4 else None,
        )
        for number, sampling in enumerate(SETTINGS)
    ]
    plain = Scheduler(model.executor, **sizes)
    for number in (0, 1):
        late = tokens_of(*finish(plain, requests[number]))[-8:]
        requests[number] = dataclasses.replace(requests[number], stops={late[0]})
    expected = finish(plain, *requests)
    texts += [
        [*each.prompt.tolist(), *(u.token for u in updates if u.token is not None)]
        for each, updates in zip(requests, expected, strict=True)
    ]
    scheduler = Scheduler(model.executor, **sizes)
    found = finish(scheduler, *(dataclasses.replace(each, drafts=True) for each in requests))
    assert list(map(outcome, found)) == list(map(outcome, expected))
    totals = scheduler.totals
    assert totals.drafted == sum(updates[-1].drafted for updates in found) > totals.accepted > 20
    assert totals.accepted == sum(updates[-1].accepted for updates in found)
    return scheduler


def check_later_prompts(model, scheduler, scripted, gate):
    """A reply is dropped just after a wrong guess. Later prompts go on with it, and without it."""
    texts, wrong = scripted
    request = dataclasses.replace(ask(model, tiny.tokens(100, 99), 60), gate=gate)
    reply = tokens_of(*finish(scheduler, request))
    texts.append(text := [*request.prompt.tolist(), *reply])
    wrong.clear()
    other = dataclasses.replace(request, drafts=True)
    scheduler.add(other)
    while not wrong:
        assert not scheduler.is_idle
        scheduler.step()
    scheduler.cancel(other)
    for prompt in (wrong[0], text[: len(wrong[0]) + 1]):
        later = dataclasses.replace(ask(model, [*prompt, 5]), gate=gate)
        [updates] = finish(scheduler, later)
        assert updates[0].cached >= 100
        assert_as_from_nothing(model, later, updates)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=exhaustive) for n in range(1, 8))])
def test_drafts_change_nothing_in_pages(model, scripted, seed):
    vocabulary = Vocabulary(model.tokenizer, tiny.VOCABULARY, model.stop_tokens)
    gate = model.gate(moejax.Threshold(level=0.25))
    scheduler = check_equality(model, scripted, seed + 1, gate, Grammar.json(vocabulary, SCHEMA))
    assert scheduler.preemptions > 0 or seed
    check_later_prompts(model, scheduler, scripted, gate)


class Counting(moejax.Gate):
    """Every token that it has seen changes what it refines."""

    def init(self, candidates):
        return jnp.int32(0)

    def update(self, candidates, total):
        total += candidates.experts[0, 0] + 1
        return jnp.arange(candidates.experts.shape[1])[None] < total % 5, total


def test_drafts_change_nothing_in_a_gates_state(model, scripted):
    scheduler = check_equality(model, scripted, 0, gate := model.gate(Counting()))
    check_later_prompts(model, scheduler, scripted, gate)


OTHERS = [
    "qwen3_next",
    "mixtral",
    "gpt_oss",
    "gemma4",
    "glm_moe_dsa",
    "glm5_next",
    "qwen4_exp",
    "deepseek_v4",
]


@exhaustive
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("family", OTHERS)
def test_drafts_change_nothing_in_other_kinds_of_state(tmp_path, scripted, family):
    model = moejax.load(converted(tmp_path, family), threads=2)
    scheduler = check_equality(model, scripted, 0, gate := model.gate("top:2"))
    check_later_prompts(model, scheduler, scripted, gate)


@exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
@pytest.mark.parametrize("backend", ["hybrid", "mesh"])
def test_other_backends_draft_too(tmp_path, monkeypatch, family, backend):
    options = {
        "hybrid": {"backend": moejax.Hybrid(device="cpu")},
        "mesh": {"mesh": moejax.distributed.init(), "threads": 1, "policy": "vanilla"},
    }
    if backend == "mesh":  # No clock may have a say.
        monkeypatch.delattr(Costs, "observe_check")
        monkeypatch.delattr(Costs, "observe_plain")
    monkeypatch.setattr(drafting, "_MARGIN", 0.5)
    model, prompts = moejax.load(converted(tmp_path, family), **options[backend]), [[1], [2], [3]]
    replies = dict(model.complete(prompts, gate="top:2", draft="ngram", **COIN))
    expected = model.generate(prompts, gate="top:2", **COIN)
    assert [replies[n].token_ids for n in range(3)] == expected
    assert all(each.drafted_tokens > each.accepted_tokens > 0 for each in replies.values())


def test_a_reply_drafts_from_its_own_text(model):
    plain, context = model.stream("Toss", **COIN).finish(), model.new_context()
    for options in ({}, {"gate": context}, {"gate": context, "stop": plain.text[60:72]}):
        expected = model.stream("Toss", **COIN | options).finish()
        reply = model.stream("Toss", draft="ngram", **COIN | options).finish()
        assert (reply.text, reply.token_ids) == (expected.text, expected.token_ids)
        np.testing.assert_array_equal(reply.refined, expected.refined)
        assert reply.drafted_tokens > reply.accepted_tokens > expected.drafted_tokens == 0
    with pytest.raises(moejax.InputError, match="draft must be 'ngram' or None, not 'eagle'"):
        model.generate("Toss", draft="eagle")


def fed(prompt, reply):
    drafter = Drafter(ids := list(prompt))
    for token in reply:
        ids.append(token)
        drafter.advance()
    return drafter


def test_a_draft_goes_on_from_where_the_last_tokens_stood_before():
    assert fed(range(30), [4, 5]).chances(4) == []
    assert fed(range(30), [4, 5, 6]).draft(3) == [7, 8, 9]
    assert fed(range(30), [4, 5, 6, 99, 8, 9, 10]).draft(2) == [11, 12]  # After an edit.
    assert fed([1, 2, 3, 4, 9, 2, 3, 4, 8, 0, 1, 2], [3, 4]).draft(1) == [9]  # It keeps its place.
    assert fed([7, 1, 2, 1, 2, 1], []).draft(5) == [2, 1, 2, 1, 2]


def test_a_token_costs_the_same_after_a_long_prompt():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            self.reads += len(found) if isinstance(index, slice) else 1
            return found

    drafter = Drafter(ids := Counted(np.random.default_rng(0).integers(3, size=30_000).tolist()))
    assert ids.reads < 4 * 30_000
    ids.reads = 0
    for token in np.random.default_rng(1).integers(3, size=200).tolist():
        ids.append(token)
        drafter.advance()
        drafter.draft(len(drafter.chances(15)))
    assert ids.reads < 200 * 30


def test_drafts_shrink_with_rejections_with_company_and_with_their_cost(model, monkeypatch):
    monkeypatch.undo()
    costs = Costs(model.architecture, (4, 8, 16, 32), compiled := {4, 8, 16, 32})

    def length(drafter, others=0, replays=False):
        return costs.choose([drafter.chances(15), *[[]] * others], 1 + others, replays=replays)[0]

    copying, begun = fed(range(200), range(60)), fed(range(200), range(16))
    assert length(copying) == 15 > length(begun) > length(fed(range(200), range(3))) == 0
    assert length(begun, replays=True) < length(begun) and length(copying, others=32) == 0
    misled = itertools.chain(*([*range(16 * n, 16 * n + 16), 9999] for n in range(40)))
    assert length(fed(range(999), [*misled, *range(700, 716)])) < length(begun)

    def shortest_match():
        return next(n for n in range(60) if length(fed(range(200), range(n))))

    warm = shortest_match()
    compiled -= {4, 8}
    assert shortest_match() > warm

    def check_takes(seconds):
        for size in (4, 8, 16):
            costs.observe_check(size, size, size * seconds)

    for _ in range(3):
        costs.observe_plain(1, 1, 1, 0.01)
    check_takes(9.0)  # Compiling.
    assert length(copying) == 15
    check_takes(0.02)
    check_takes(0.02)
    assert length(copying) == 0 and costs.least_chance(1, 1) == 1
    for _ in range(20):
        costs.observe_plain(1, 1, 32, 0.01)
    assert length(copying) == 15


def test_the_commands_report_drafts(run, store):
    arguments = "generate", store, "ab" * 40, "--max-tokens", 60, "--repetition-penalty", 0.01
    plain, found = run(*arguments, "--json"), run(*arguments, "--draft", "NGRAM", "--json")
    assert found.pop("drafted_tokens") >= found.pop("accepted_tokens") > 0
    assert plain == found | {"drafted_tokens": 0, "accepted_tokens": 0}
    assert "ngram" in run(*arguments, "--draft", "eagle", status=2)


@exhaustive
def test_bench_and_chat_draft(run, store):
    arguments = "bench", store, "--prompt-tokens", 8, "--decoded-tokens", 300, "--repeats", 1
    plain, found = run(*arguments, "--json"), run(*arguments, "--draft", "ngram", "--json")
    assert found["drafted_tokens"] >= found["accepted_tokens"] >= plain["drafted_tokens"] == 0
    assert found["mean_refined"] == plain["mean_refined"]
    arguments = "chat", store, "--max-tokens", 60, "--repetition-penalty", 0.01
    turns = b"abab\nbaba\n"
    assert run(*arguments, "--draft", "ngram", stdin=turns) == run(*arguments, stdin=turns)
