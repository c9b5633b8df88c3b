"""Forked and truncated sequences, against the same tokens in sequences of their own."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from test_state import converted

import moejax
from moejax import InputError
from moejax.backends.reference import ReferenceOps
from moejax.engine.caches import CacheAllocator
from moejax.engine.forks import Forks
from moejax.models.cache import entries_needed
from moejax.models.shapes import PAGE, UNLIMITED, Fixed, Pages

CAPACITY, WINDOW = 8 * PAGE, 20
STATES = {
    "pages": Pages(1, 1, (1,), layers=(0,)),
    "ring": Pages(1, 1, (1,), WINDOW, layers=(0,)),
    "fixed": Fixed(1, (1, 1), layers=(0,)),
}
exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def allocator(names, devices=1):
    states = {name: STATES[name] for name in names}
    windows = sorted({each.window for each in states.values()})
    architecture = types.SimpleNamespace(states=states, state=states.get, windows=windows, depth=1)
    mesh = moejax.distributed.init() if devices > 1 else None
    return CacheAllocator(architecture, ReferenceOps(), mesh)


def random_program(rng, forks, cache, extend, counts=(4,), rounds=30):
    """Yields the cache and its sequences' tokens after each change. Lengths favour pages' ends."""
    texts = [[] for _ in cache.lengths]

    def near_an_end(low, high):
        length = rng.integers(low, high + 1)
        end = round(length / PAGE) * PAGE + rng.integers(-1, 2)
        return end if low <= end <= high and rng.random() < 0.5 else length

    for action in rng.choice(["fork", "truncate", "step"], rounds, p=[0.4, 0.2, 0.4]):
        if action == "fork":
            sources = rng.integers(len(texts), size=rng.choice(counts))
            cache, texts = forks.fork(cache, sources), [texts[each] for each in sources]
        elif action == "truncate":
            least = np.asarray(cache.shortest_lengths())
            lengths = [
                near_an_end(max(low, len(text) - 200), len(text)) * (rng.random() > 0.1)
                for low, text in zip(least, texts, strict=True)
            ]
            cache = forks.truncate(cache, np.int32(lengths))
            texts = [text[:length] for text, length in zip(texts, lengths, strict=True)]
        else:
            ends = [near_an_end(len(text), min(len(text) + 260, CAPACITY - 1)) for text in texts]
            added = [
                rng.integers(1, tiny.VOCABULARY, end - len(text)).tolist()
                for text, end in zip(texts, ends, strict=True)
            ]
            cache = extend(cache, added)
            texts = [text + more for text, more in zip(texts, added, strict=True)]
        assert cache.lengths.tolist() == [*map(len, texts)]
        yield cache, texts


def write_tokens(cache, added):
    """In place of a step: a page holds its tokens, and fixed-size state their sum."""
    arrays, lengths = jax.tree.map(np.array, (cache.arrays, cache.lengths))
    for name, array in arrays.items():
        tables = np.asarray(cache.tables[STATES[name].window])
        for table, start, tokens in zip(tables, lengths, added, strict=True):
            if name == "fixed":
                array[0, 0, table[0]] = array[0, 0, table[0]] * (start > 0) + sum(tokens)
            else:
                page, row = np.divmod(start + np.arange(len(tokens)), PAGE)
                array[0, 0, table[page], 0, row, 0] = tokens
    new = arrays, lengths + np.int32([*map(len, added)])
    placed = jax.tree.map(lambda each: each.sharding, (cache.arrays, cache.lengths))
    arrays, lengths = jax.device_put(new, placed)
    return cache.replace(arrays=arrays, lengths=lengths)


@pytest.mark.parametrize(
    ("names", "devices", "counts"),
    [
        (["pages", "ring"], 1, [4]),
        exhaustive(["pages", "ring"], 2, [4]),
        exhaustive(["pages"], 1, [1, 3, 6]),
        exhaustive(["ring"], 1, [2, 5]),
        exhaustive(["pages", "ring", "fixed"], 2, [2, 5]),
    ],
)
def test_every_sequence_keeps_its_state_in_entries_that_only_it_writes(names, devices, counts):
    caches = allocator(names, devices)
    forks, rng = Forks(caches), np.random.default_rng(0)
    for _ in range(2 * devices):
        empty = caches.new(counts[0], CAPACITY)
        for cache, texts in random_program(rng, forks, empty, write_tokens, counts, 60):
            cache.require_own_entries()
            arrays, tables, peaks = jax.device_get((cache.arrays, cache.tables, cache.peaks))
            homes = []
            for name, array in arrays.items():
                window = STATES[name].window
                homes.append(tables[window] // (array.shape[2] // devices))
                for table, text, peak in zip(tables[window], texts, peaks, strict=True):
                    held = array[0, 0, table].ravel()
                    if name == "fixed":
                        assert not text or held == sum(text)
                    else:
                        first = max(peak - PAGE * entries_needed(window, CAPACITY), 0)
                        assert first <= max(len(text) + 1 - window, 0)
                        assert held[first : len(text)].tolist() == text[first:]
            assert not np.ptp(np.hstack(homes), axis=1).any()


@pytest.mark.parametrize(
    ("name", "devices"), [("ring", 1), exhaustive("pages", 1), exhaustive("pages", 2)]
)
def test_a_fork_copies_only_pages_that_differ(name, devices):
    caches = allocator([name], devices)
    forks, text = Forks(caches), [*range(1, 301)]
    cache = forks.fork(write_tokens(caches.new(4, CAPACITY), [text, [], [], []]), [0] * 4)
    cache = write_tokens(cache, [[1], [2], [3], [4]])
    marks = np.arange(cache.arrays[name].shape[2], dtype=np.float32).reshape(1, 1, -1, 1, 1, 1)
    marked = jax.device_put(marks + 0 * cache.arrays[name], cache.arrays[name].sharding)
    forked = forks.fork(cache.replace(arrays={name: marked}), [1, 1, 1, 2])
    assert (forked.arrays[name] != marked).any(axis=4).sum() == 2
    if name == "pages":
        assert len(np.unique(forked.tables[UNLIMITED][:, :2])) <= 2 * (1 + 2 * (devices - 1))


def assert_forks_match_plain_sequences(model, gate="top:2", tolerance=0, rounds=12):
    step, each = jax.jit(model.step, donate_argnums=1), 32
    fork, truncate = (jax.jit(call, donate_argnums=0) for call in (model.fork, model.truncate))
    forks, gate = types.SimpleNamespace(fork=fork, truncate=truncate), model.gate(gate)

    def run(cache, added):
        """Also returns the logits of all those tokens."""
        starts, logits = np.array(cache.lengths), [[] for _ in added]
        for first in range(0, max(map(len, added)), each):
            fields = np.zeros((4, len(added), each), np.int32)
            fields[1] = -1
            for row, tokens in enumerate(part := [own[first : first + each] for own in added]):
                fields[0, row, : len(tokens)], fields[1, row, : len(tokens)] = tokens, row
                fields[2, row] = starts[row] + first + np.arange(each)
            found, cache, _ = step(model.params, cache, moejax.Batch(*fields.reshape(4, -1)), gate)
            for row, tokens in enumerate(part):
                logits[row].extend(np.asarray(found)[row * each :][: len(tokens)])
        return cache, logits

    def extend(cache, added):
        cache, logits = run(cache, added)
        latest.append(logits)
        return cache

    latest, compared, rng = [], 0, np.random.default_rng(1)
    start = model.new_cache(4, CAPACITY, gate)
    for cache, texts in random_program(rng, forks, start, extend, rounds=rounds):
        model.check(cache)
        if latest:
            _, plain = run(model.new_cache(4, CAPACITY, gate), texts)
            for ours, theirs in zip(latest.pop(), plain, strict=True):
                expected, compared = theirs[len(theirs) - len(ours) :], compared + len(ours)
                np.testing.assert_allclose(ours, expected, 0, tolerance, equal_nan=False)
    assert compared > 1000


class Counting(moejax.Gate):
    """What it refines depends on every earlier token."""

    def init(self, candidates):
        return 0

    def update(self, candidates, total):
        return (candidates.experts + total) % 2 == 0, total + candidates.experts.sum()


@pytest.mark.parametrize("gate", ["top:2", exhaustive(Counting())], ids=["plain", "stateful"])
def test_on_cpu_forked_sequences_are_bit_identical_to_plain_ones(model, gate):
    assert_forks_match_plain_sequences(model, gate)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "glm_moe_dsa", "deepseek_v4"])
def test_so_they_are_with_every_kind_of_state(tmp_path, family):
    assert_forks_match_plain_sequences(moejax.load(converted(tmp_path, family)), rounds=24)


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["reference", "hybrid", "two devices", "mesh"])
def test_forks_on_other_backends(tmp_path, backend):
    """Where pages lie may change the order of a sum, and so a logit's last bits."""
    options = {
        "reference": {"backend": "reference"},
        "hybrid": {"backend": moejax.Hybrid(device="cpu")},
        "two devices": {"backend": moejax.Hybrid(device="cpu", devices=2)},
        "mesh": {"mesh": moejax.distributed.init(), "policy": "vanilla"},
    }
    model = moejax.load(converted(tmp_path, "gpt_oss"), threads=1, **options[backend])
    assert_forks_match_plain_sequences(model, "all", 1e-4)


@pytest.mark.parametrize("divided", [False, exhaustive(True)])
def test_a_fork_changes_the_number_of_sequences_and_leaves_its_cache(model, store, divided):
    if divided:
        model = moejax.load(store, mesh=moejax.distributed.init(), policy="vanilla", threads=1)
    prompt, step = tiny.tokens(130), jax.jit(model.step)
    _, one = model.prefill(model.new_cache(1, 256), [prompt], "all")
    logits, four, _ = step(model.params, model.fork(one, [0] * 4), np.arange(4), model.gate("all"))
    last, two, _ = step(model.params, model.fork(four, [1, 0]), np.arange(2), model.gate("all"))
    model.check(two)
    np.testing.assert_array_equal(model.prefill(one, [[3]], "all")[0][0], logits[3])
    for row, ids in enumerate([[1, 0], [0, 1]]):
        _, cache = model.prefill(model.new_cache(1, 256), [prompt], "all")
        np.testing.assert_array_equal(model.prefill(cache, [ids], "all")[0][0], last[row])


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("name", ["model", exhaustive("original")])
def test_a_loop_of_forks_and_cuts_copies_no_array_of_the_cache(request, name):
    model = request.getfixturevalue(name)

    def loop(cache, choices):
        def body(cache, sources):
            cache = model.fork(cache, sources)
            return model.truncate(cache, cache.lengths - 1), None

        return jax.lax.scan(body, cache, choices)[0]

    cache = model.new_cache(4, 8192)
    compiled = jax.jit(loop, donate_argnums=0).lower(cache, np.zeros((3, 4), np.int32)).compile()
    [size], memory = [each.nbytes for each in cache.arrays.values()], compiled.memory_analysis()
    assert memory.temp_size_in_bytes < size / 50 and memory.alias_size_in_bytes >= size


@pytest.mark.parametrize(
    ("call", "values", "message"),
    [
        ("fork", [0, 2], "source 2 is not a sequence"),
        ("fork", [-1, 0], "source -1 is not"),
        ("fork", [2**40], f"source {2**40} is not"),
        ("fork", [0.0, 1.0], "whole numbers.*not float64"),
        ("fork", [True, False], "not bool"),
        ("fork", [], "flat list"),
        ("fork", [[0], [0, 1]], "flat list"),
        ("truncate", 0, r"one for each sequence, not int64 of shape \(\)"),
        ("truncate", [0], "each of the cache's 2 sequences, not 1"),
        ("truncate", [0, 2**32], f"sequence 1 has 0 tokens, and cannot be cut to {2**32}"),
        ("truncate", [-1, 0], "cannot be cut to -1"),
    ],
)
def test_bad_sources_and_lengths(model, call, values, message):
    with pytest.raises(InputError, match=message):
        getattr(model, call)(model.new_cache(2, 128), values)


@pytest.mark.parametrize("call", [exhaustive("fork"), "truncate"])
def test_under_jit_check_reports_a_mistake(model, call):
    cache = jax.jit(getattr(model, call))(model.new_cache(2, 128), jnp.array([0, 2]))
    with pytest.raises(InputError, match=f"{call} was given"):
        model.check(cache)


def test_fixed_size_state_can_only_be_emptied():
    caches = allocator(["pages", "fixed"])
    forks, cache = Forks(caches), write_tokens(caches.new(2, 128), [[1, 2], [3]])
    assert forks.truncate(cache, [0, 1]).lengths.tolist() == [0, 1]
    with pytest.raises(InputError, match=r"cut to 1: .* fixed-size state"):
        forks.truncate(cache, [1, 1])


def test_a_gates_state_cannot_be_cut(model):
    cache = model.new_cache(1, 128, Counting())
    with pytest.raises(InputError, match="its gate keeps fixed-size state"):
        model.truncate(cache.replace(lengths=cache.lengths + 2), [1])


def test_a_ring_remembers_how_far_it_went():
    caches = allocator(["ring"])
    forks, cache = Forks(caches), write_tokens(caches.new(1, CAPACITY), [[1] * 1000])
    cache = forks.truncate(cache, [700])
    with pytest.raises(InputError, match=r"sliding window .* the least is 635"):
        forks.truncate(cache, [634])
    for positions, fails in [([635], False), ([634], True), ([0, 1], False)]:
        zeros = np.zeros(len(positions), np.int32)
        batch = moejax.Batch(zeros, zeros, np.int32(positions), zeros)
        assert bool(cache.admitting(batch).status) == fails


def test_an_overwrite_is_reported_after_its_rows_are_gone(model):
    def rows(cache, kept):
        tables, lengths = jax.tree.map(lambda x: x[np.array(kept)], (cache.tables, cache.lengths))
        return cache.replace(tables=tables, lengths=lengths)

    step, gate = jax.jit(model.step), model.gate("all")
    logits, cache, _ = step(model.params, rows(model.new_cache(2, 256), [0, 0]), np.arange(2), gate)
    assert np.isnan(logits).all()
    with pytest.raises(InputError, match=r"overwrite each other.*model.fork"):
        model.check(rows(cache, [0]))
    forked = model.fork(cache.replace(status=0 * cache.status, lengths=np.int32([130, 0])), [0, 0])
    _, cache, _ = step(model.params, forked.replace(lengths=np.int32([130, 5])), np.arange(2), gate)
    with pytest.raises(InputError, match=r"model.truncate"):
        model.check(rows(cache, [0]))
