"""Fixed-size state and sliding windows, which cannot be cut back to any earlier position."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
import tiny_families
from test_scheduler import alone, finish, tokens_of

import moejax
from moejax.engine.pools import common_length
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling
from moejax.engine.scheduler import Scheduler
from moejax.prompting import Options, Prompter

DROPS_REASONING = (
    "{% for m in messages %}<|role|>{{ m.role }}\n{% if m.role == 'assistant' and not"
    " messages[loop.index:] | selectattr('role', '==', 'user') | list %}Hm. {% endif %}"
    "{{ m.content }}<|end|>{% endfor %}<|role|>assistant\nHm. "
)
SHARED = tiny.tokens(150).tolist()


def converted(folder, family, **changes):
    tiny_families.save(folder / "source", family, max_position_embeddings=4096, **changes)
    return moejax.convert(folder / "source", folder / "store").folder


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    return moejax.load(converted(tmp_path_factory.mktemp("next"), "qwen3_next"), threads=2)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return moejax.load(converted(tmp_path_factory.mktemp("window"), "mixtral"), threads=2)


def ask(model, prompt, max_tokens=4, **options):
    """Its scores show any change in the last bit of a logit."""
    options = {"score_from": len(prompt), "alternatives": 5} | options
    return Request(np.int32(prompt), model.gate("top:2"), max_tokens, Sampling(1.0), **options)


def small(model, **sizes):
    return Scheduler(model.executor, **{"sequences": 2, "cache_tokens": 512, "chunk": 32} | sizes)


def assert_as_from_nothing(model, request, updates):
    """To the bit, although the other run has different chunks and nothing beside it."""
    ids = [*request.prompt, *tokens_of(updates)]
    rows = model.logits(ids, request.gate)[len(request.prompt) - 1 : -1]
    expected = [type(u.score).of(u.token, row, 5) for u, row in zip(updates, rows, strict=True)]
    assert [update.score for update in updates] == expected


def test_snapshots_let_a_later_prompt_resume(recurrent):
    scheduler = small(recurrent, snapshots=8)
    reply = tokens_of(*finish(scheduler, ask(recurrent, SHARED)))
    for prompt, cached in [
        ([*SHARED, *reply, 7], 153),  # The next turn of a conversation.
        ([*SHARED[:146], 1, 2], 143),  # Its end is edited.
        (SHARED, 146),  # The same again,
        (SHARED, 149),  # and once more.
        ([*SHARED[:60], 1, 2], 0),  # A fork is noticed,
        ([*SHARED[:60], 3, 4], 60),  # and serves from then on.
    ]:
        [updates] = finish(scheduler, request := ask(recurrent, prompt))
        assert updates[0].cached == cached
        assert_as_from_nothing(recurrent, request, updates)


@pytest.mark.parametrize(
    "name", ["recurrent", pytest.param("windowed", marks=pytest.mark.exhaustive)]
)
def test_a_chat_resumes_although_its_template_drops_reasoning(request, name, tmp_path):
    model = request.getfixturevalue(name)
    tiny.add_tokenizer(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer_config.json", chat_template=DROPS_REASONING)
    prompter, scheduler = Prompter(tmp_path, model.architecture), small(model, cache_tokens=2048)
    messages, earlier = [{"role": "user", "content": tiny.text(120)}], None
    for role in ["tool", "tool", "tool", "user", None]:
        [prepared] = prompter.prepare([messages], model.gate("top:2"), Options(4))
        own = dataclasses.replace(
            ask(model, prepared.request.prompt), question_end=prepared.request.question_end
        )
        stranger = ask(model, tiny.tokens(40, len(messages)))
        updates, _ = finish(scheduler, own, stranger)
        if earlier is not None:
            assert updates[0].cached >= 0.95 * common_length(earlier, own.prompt) > 550
        messages += [{"role": "assistant", "content": "?"}, {"role": role, "content": "ok " * 20}]
        earlier = own.prompt
    assert updates[0].cached < 650
    assert_as_from_nothing(model, own, updates)


def test_requests_that_arrive_together_share_a_snapshot(recurrent):
    scheduler, requests = small(recurrent), [ask(recurrent, [*SHARED, n, n]) for n in range(4)]
    for request, updates in zip(requests, finish(scheduler, *requests), strict=True):
        assert_as_from_nothing(recurrent, request, updates)
    assert scheduler.totals.tokens[0] == 150 + 4 * 2


def test_state_that_ran_past_a_stop_is_not_reused(recurrent):
    scheduler = small(recurrent, run_seconds=1e9)
    reply = tokens_of(*finish(scheduler, ask(recurrent, [1], 20, score_from=None)))
    stops = [*sorted(set(range(50)) - set(reply)), reply[9]]  # The loop sees only the first few.
    [updates] = finish(
        scheduler := small(recurrent, run_seconds=1e9),
        ask(recurrent, [1], 20, score_from=None, stops=stops),
    )
    assert tokens_of(updates) == reply[:10] and scheduler.totals.tokens[1] > 10
    [updates] = finish(scheduler, request := ask(recurrent, [1, *reply[:10], 5]))
    assert_as_from_nothing(recurrent, request, updates)


@pytest.mark.parametrize("name", ["recurrent", "windowed"])
def test_a_full_cache_sets_requests_back_without_changing_them(request, name):
    model = request.getfixturevalue(name)
    scheduler = small(model, cache_tokens=512 if name == "recurrent" else 256)
    length = 250 if name == "recurrent" else 120
    requests = [ask(model, tiny.tokens(length, seed), 20) for seed in range(3)]
    for each, updates in zip(requests, finish(scheduler, *requests), strict=True):
        assert_as_from_nothing(model, each, updates)
    assert scheduler.preemptions > 0


@pytest.mark.usefixtures("optimized")
def test_threads_and_the_decode_loop_change_no_bit(recurrent):
    other = moejax.load(recurrent.folder, threads=5)
    requests = [ask(other, SHARED), ask(other, SHARED[7:40])]
    for request, updates in zip(requests, finish(small(other), *requests), strict=True):
        assert_as_from_nothing(recurrent, request, updates)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("reference", marks=pytest.mark.exhaustive),
        pytest.param("hybrid", marks=pytest.mark.exhaustive),
        pytest.param("mesh", marks=pytest.mark.exhaustive),
    ],
)
def test_other_backends_resume_and_set_back(recurrent, backend):
    options = {
        "reference": {"backend": "reference"},
        "hybrid": {"backend": moejax.Hybrid(device="cpu", device_memory="50%", devices=2)},
        # With copies of experts, the batch would decide the order in which they are added.
        "mesh": {"mesh": moejax.distributed.init(), "threads": 1, "policy": "vanilla"},
    }
    model = moejax.load(recurrent.folder, **options[backend])
    scheduler = small(model)
    requests = [ask(model, tiny.tokens(250, seed), 10, score_from=None) for seed in range(4)]
    replies = list(map(tokens_of, finish(scheduler, *requests)))
    assert replies == [alone(model, each) for each in requests] and scheduler.preemptions > 0
    reply = tokens_of(*finish(scheduler, ask(model, SHARED)))
    [updates] = finish(scheduler, request := ask(model, [*SHARED, *reply, 7]))
    assert updates[0].cached == 153 and tokens_of(updates) == alone(model, request)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    "family", ["gpt_oss", "gemma4", "glm_moe_dsa", "glm5_next", "qwen4_exp", "deepseek_v4"]
)
def test_every_kind_of_state_resumes_within_a_block_and_beside_others(tmp_path, family):
    model = moejax.load(converted(tmp_path, family), threads=2)
    scheduler = small(model, snapshots=8, cache_tokens=1024)
    _, reply = map(tokens_of, finish(scheduler, ask(model, SHARED[9:50]), ask(model, SHARED)))
    requests = ask(model, [*SHARED, *reply, 7]), ask(model, [*SHARED[:146], 1, 2])
    for request, updates in zip(requests, finish(scheduler, *requests), strict=True):
        assert updates[0].cached in (153, 146, 143)
        assert_as_from_nothing(model, request, updates)


def test_a_cache_stops_growing_at_its_window(windowed):
    def size(capacity):
        return sum(each.nbytes for each in windowed.new_cache(1, capacity).arrays.values())

    assert size(128) < size(512) == size(4096)
    scheduler, held = small(windowed, cache_tokens=4096), []
    scheduler.add(request := ask(windowed, tiny.tokens(1500)))
    updates = []
    while not scheduler.is_idle:
        updates += scheduler.step()
        held.append(scheduler.held_pages)
    assert max(held) <= 2 and scheduler.pages < 4096 // 128
    assert_as_from_nothing(windowed, request, updates)
    [updates] = finish(scheduler, request := ask(windowed, [*request.prompt[:1400], 3]))
    assert updates[0].cached == 1400
    assert_as_from_nothing(windowed, request, updates)


@pytest.mark.parametrize("name", ["recurrent", "windowed"])
def test_a_device_budget_has_room_for_the_sequences_of_a_server(request, name):
    def load(memory):
        sequences = 32 if name == "recurrent" else None  # Windows can share fewer pages.
        settings = moejax.Hybrid(
            device_memory=memory, device="cpu", long_prompt=0, sequences=sequences
        )
        return moejax.load(request.getfixturevalue(name).folder, settings)

    model = load(load("50%").describe()["device_bytes"])
    assert model.describe()["device_share"] < 1
    assert Scheduler(model.executor, sequences=32).sequences == 32


def test_a_users_step_cannot_go_back_in_fixed_size_state(recurrent):
    step, one = jax.jit(recurrent.step), np.ones(1, np.int32)
    first, cache = recurrent.prefill(recurrent.new_cache(1, 128), [[1]])
    _, cache = recurrent.prefill(cache, [[2, 3]])
    logits, _, _ = step(recurrent.params, cache, moejax.Batch(one, 0 * one, 0 * one, 0 * one))
    np.testing.assert_array_equal(logits, first)
    logits, cache, _ = step(recurrent.params, cache, moejax.Batch(one, 0 * one, one, 0 * one))
    assert np.isnan(logits).all()
    with pytest.raises(moejax.InputError, match="no longer has"):
        recurrent.check(cache)


@pytest.mark.parametrize("name", ["model", "recurrent"])
def test_a_cache_whose_sequences_overwrite_each_other_is_refused(request, name):
    model = request.getfixturevalue(name)
    cache = model.new_cache(3, 256)

    def reordered(rows, length):
        tables = {window: table[np.array(rows)] for window, table in cache.tables.items()}
        return cache.replace(tables=tables, lengths=np.full(3, length, np.int32))

    for length in (0, 128, 256):
        model.check(reordered([2, 0, 1], length))
        with pytest.raises(moejax.InputError, match="sequences 0 and 2 share an entry"):
            model.check(reordered([1, 0, 1], length))
    with pytest.raises(moejax.InputError, match="share an entry"):
        model.prefill(reordered([1, 0, 1], 0), [[1]] * 3)


def test_sequences_may_share_only_the_full_pages_of_a_prefix(model):
    cache = model.new_cache(2, 256)
    shared = cache.replace(tables=jax.tree.map(lambda table: table.at[1, 0].set(0), cache.tables))
    model.check(shared.replace(lengths=np.array([128, 200])))
    with pytest.raises(moejax.InputError, match="share an entry"):
        model.check(shared.replace(lengths=np.array([127, 200])))
