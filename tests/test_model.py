import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moejax
from moejax.backends.reference import ReferenceBackend
from moejax.evaluation.quality import compare


def mean_kl(expected, actual):
    return float(compare(expected, actual, np.zeros(len(actual), int))[0].mean())


@pytest.mark.parametrize(
    ("changes", "dtype", "saving"),
    [
        ({}, torch.float32, {}),
        ({"tie_word_embeddings": True, "num_key_value_heads": 4}, torch.bfloat16, {}),
        ({"hidden_size": 132, "num_attention_heads": 6}, torch.float16, {"max_shard_size": "99KB"}),
        (
            {"num_experts_per_tok": 1, "rope_theta": 1e6},
            torch.float32,
            {"save_original_format": False},
        ),
    ],
)
def test_unquantized_logits_match_transformers(tmp_path, changes, dtype, saving):
    theirs, ids = tiny.granite(**changes), tiny.tokens(150)
    for weights in theirs.parameters():  # Not the buffers: rotary frequencies stay float32.
        weights.data = weights.data.to(dtype)
    theirs.save_pretrained(tmp_path, **saving)
    ours = moejax.load(tmp_path)
    assert ours.backend == "reference"
    np.testing.assert_allclose(ours.logits(ids), tiny.logits_of(theirs, ids), atol=1e-3)


def test_backends_agree_on_a_store_and_refining_helps(store, model, original):
    ids = tiny.tokens(128)
    twin, expected = (
        moejax.load(store, ReferenceBackend(emulate_rounding=True)),
        original.logits(ids),
    )
    losses = []
    for gate in ("all", "top:2", "none"):
        logits = model.logits(ids, gate)
        losses.append(mean_kl(expected, logits))
        assert mean_kl(twin.logits(ids, gate), logits) < losses[0] / 5
    assert losses == sorted(losses)
    assert losses[0] < losses[2] / 3


def test_reference_is_differentiable(store):
    twin = moejax.load(store, ReferenceBackend(emulate_rounding=True))

    def loss(gains):
        params = jax.tree.map(lambda leaf: leaf, twin.params)
        params.weights = params.weights | {"attention_norm": gains}
        ids = jnp.arange(3)
        return twin.step(params, twin.new_cache(1, 8), moejax.Batch(ids, 0 * ids, ids, ids))[
            0
        ].sum()

    gradient = jax.jit(jax.grad(loss))(twin.params.weights["attention_norm"])
    assert np.isfinite(gradient).all() and np.all(gradient != 0)


@pytest.fixture(scope="module")
def steppers(store):
    models = [moejax.load(store, threads=threads) for threads in (1, 5)]
    return [(model, jax.jit(model.step, donate_argnums=1)) for model in models]


@pytest.mark.usefixtures("optimized")
@settings(max_examples=8)
@given(seed=st.integers(0, 2**16), which=st.integers(0, 1))
def test_logits_do_not_depend_on_batch_chunking_or_threads(model, steppers, seed, which):
    generator, (other, step) = np.random.default_rng(seed), steppers[which]
    gate = moejax.Threshold(level=0.22)
    prompts = [tiny.tokens(length, seed + length) for length in (140, 37, 1)]
    expected = [model.logits(ids, gate) for ids in prompts]
    order = generator.permutation(np.repeat([0, 1, 2, -1], [140, 37, 1, 30]))
    cache, done = other.new_cache(3, 256), [0, 0, 0, 0]
    while len(order):
        size = generator.choice([1, 3, 67])
        sequence = np.pad(order[:size], (0, max(0, size - len(order))), constant_values=-1)
        position = np.array([done[s] + np.sum(sequence[:i] == s) for i, s in enumerate(sequence)])
        ids = np.array(
            [prompts[s][p] if s >= 0 else 0 for s, p in zip(sequence, position, strict=True)]
        )
        logits, cache, _ = step(
            other.params, cache, moejax.Batch(ids, sequence, position, 0 * ids), gate
        )
        for row, s, p in zip(np.asarray(logits), sequence, position, strict=True):
            done[s] += 1
            if s >= 0:
                np.testing.assert_array_equal(row, expected[s][p])
        order = order[size:]
    assert cache.lengths.tolist() == [140, 37, 1]


@pytest.mark.parametrize("name", ["model", "original"])
def test_a_users_scan_matches_generate(request, name):
    model = request.getfixturevalue(name)
    prompts, gate = [tiny.tokens(5), tiny.tokens(130, 1)], model.gate("top:3")

    @functools.partial(jax.jit, donate_argnames="cache")
    def decode(params, gate, cache, tokens):
        def body(carry, _):
            logits, cache, routing = model.step(params, *carry, gate)
            return (cache, logits.argmax(-1)), (carry[1], routing.refined)

        return jax.lax.scan(body, (cache, tokens), length=6)

    logits, cache = model.prefill(model.new_cache(2, 256), prompts, gate)
    _, (tokens, refined) = decode(model.params, gate, cache, logits.argmax(-1))
    assert refined.shape == (6, 3, 2, 4) and (refined.sum(-1) == 3).all()
    for ids, ours in zip(prompts, tokens.T, strict=True):
        assert model.generate(ids, gate=gate, max_tokens=6, ignore_stop=True) == ours.tolist()


def test_the_compiled_step_copies_neither_cache_nor_weights(model):
    cache = model.new_cache(1, 4096)
    step = jax.jit(model.step, donate_argnums=1)
    compiled = step.lower(model.params, cache, jnp.array([1])).compile()
    smallest = min(
        *(each.nbytes // 3 for each in cache.arrays.values()),
        model.params.weights["qkv"].data.nbytes,
    )
    assert compiled.memory_analysis().temp_size_in_bytes < smallest
    assert "callback" not in compiled.as_text()


def test_python_threads_can_share_a_model(model):
    prompts = [tiny.tokens(20, seed) for seed in range(6)]
    generate = functools.partial(model.generate, max_tokens=30)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(generate, prompts)) == list(map(generate, prompts))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 301], "token id 301 is outside the vocabulary"),
        ([-1], "token id -1 is outside"),
        ([2**70], "outside the vocabulary"),
        ([1.5], "whole numbers"),
        ([[[1, 2]]], "flat list"),
        ([], "empty"),
        ([1] * 1501, "1501 tokens, more than the model's context of 1500"),
    ],
)
def test_bad_token_ids(model, ids, message):
    for call in (model.logits, model.generate):
        with pytest.raises(moejax.InputError, match=message):
            call(ids)


def test_prefill_refuses_a_small_cache_and_leaves_it_usable(model):
    cache = model.new_cache(1, 128)
    with pytest.raises(moejax.InputError, match="129 tokens do not fit"):
        model.prefill(cache, [tiny.tokens(129)])
    assert model.prefill(cache, [tiny.tokens(128)])[1].lengths.tolist() == [128]


def test_prefills_together_stay_within_the_context(model):
    _, cache = model.prefill(model.new_cache(1, 2048), [tiny.tokens(1000)])
    with pytest.raises(moejax.InputError, match="2000 tokens do not fit"):
        model.prefill(cache, [tiny.tokens(1000)])
