import functools

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import moejax
from kernels_pallas.odds import least_kept_plainly
from moejax.engine.sampling import Sampling, sample_at_once, sample_rows, stacked
from moejax.engine.steering import DTYPES, Steering


def unsteered(sampler):
    return lambda rows, *rest: sampler(
        rows, *rest, Steering(*(np.zeros_like(rows, t) for t in DTYPES))
    )


SAMPLERS = {
    "cpu": unsteered(sample_rows),
    "gpu": unsteered(jax.jit(functools.partial(sample_at_once, least_kept_plainly))),
}


def plain_odds(logits, settings):
    """The distribution to sample from, by sorting."""
    odds = np.exp((logits - logits.max()) / settings.temperature)
    order = np.argsort(-odds)
    odds[order[settings.top_k or len(odds) :]] = 0
    before = np.cumsum(odds[order]) - odds[order]
    odds[order[before >= settings.top_p * odds.sum()]] = 0
    odds[odds < settings.min_p] = 0
    return odds / odds.sum()


@pytest.mark.parametrize("device", SAMPLERS)
@given(
    st.builds(
        Sampling,
        temperature=st.floats(0.3, 3),
        top_k=st.integers(0, 30),
        top_p=st.sampled_from([1e-6, 0.5, 0.9, 1.0]),
        min_p=st.sampled_from([0, 0.1, 1.0]),
        seed=st.integers(0, 2**64 - 1),
    )
)
def test_samples_follow_the_filtered_distribution(device, settings):
    logits = np.random.default_rng(settings.seed).standard_normal(24) * 2
    rows = np.tile(np.float32(logits), (4000, 1))
    drawn = SAMPLERS[device](rows, np.arange(4000), stacked([settings.arrays()] * 4000))
    shares, expected = np.bincount(drawn, minlength=24) / 4000, plain_odds(logits, settings)
    assert not shares[expected == 0].any()
    assert (np.abs(shares - expected) <= 5 * np.sqrt(expected / 4000) + 1e-3).all()


def test_both_samplers_give_each_row_its_own_settings():
    logits = np.random.default_rng(0).standard_normal((5, 300), np.float32)
    logits[4, 7] = np.inf
    rows = Sampling(top_k=5), Sampling(9, top_k=1), Sampling(1, seed=3), Sampling(2, seed=2**63)
    settings = stacked([each.arrays() for each in (*rows, Sampling())])
    cpu, gpu = (each(logits, np.arange(5), settings).tolist() for each in SAMPLERS.values())
    assert cpu == gpu and cpu[:2] == logits.argmax(axis=1)[:2].tolist() and cpu[4] == -1


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": np.nan}, {"top_p": 2}, {"top_k": -1}, {"min_p": 2}],
)
def test_bad_sampling_settings(model, bad):
    with pytest.raises(moejax.InputError, match=next(iter(bad))):
        model.stream("Hi", **bad)


def test_greedy_follows_the_logits_across_a_growing_cache(model):
    prompt = tiny.tokens(1010)
    reply = model.generate(prompt, max_tokens=40, ignore_stop=True)
    logits = model.logits([*prompt, *reply])
    assert reply == logits[1009:-1].argmax(-1).tolist()


def test_randomness_depends_on_only_seed_and_position(model):
    options = {"temperature": 1.0, "ignore_stop": True}
    reply = model.generate([1, 2], max_tokens=20, seed=7, **options)
    assert model.generate([1, 2, *reply[:8]], max_tokens=12, seed=7, **options) == reply[8:]
    assert model.generate([1, 2], max_tokens=20, seed=8, **options) != reply


def test_lengths_gates_and_settings_do_not_recompile(store, compilations):
    model = moejax.load(store)
    for length in (5, 100, 400):
        for gate in ("all", "neurons:1"):
            model.generate(tiny.tokens(length), gate=gate, max_tokens=3)
    assert compilations
    compilations.clear()
    for length, gate in [(1, "none"), (33, "top:1"), (77, "skip:2"), (300, "all"), (901, "top:3")]:
        model.generate(tiny.tokens(length), gate=gate, max_tokens=40, temperature=1, top_k=length)
        model.generate(tiny.tokens(length), gate=f"neurons:{length % 5}", max_tokens=3)
    assert compilations == []


def test_a_reply_ends_with_the_context(model):
    assert len(model.generate(tiny.tokens(1497), max_tokens=50, ignore_stop=True)) == 3
    with pytest.raises(moejax.InputError, match="fills the model's context"):
        model.generate(tiny.tokens(1500))


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_every_named_stop_token_ends_a_reply(model, store, tmp_path, file):
    reply = model.generate([1, 2, 3], max_tokens=30, temperature=1.0, ignore_stop=True)
    stop = next(token for token in reply[3:] if token < 90)  # A printable character.
    copy = tiny.copy(store, tmp_path)
    tiny.edit_json(copy / file, eos_token_id=[300, stop], eos_token={"content": chr(33 + stop)})
    completion = moejax.load(copy).stream([1, 2, 3], max_tokens=30, temperature=1.0).finish()
    assert completion.stopped and completion.token_ids == reply[: reply.index(stop)]


def test_a_context_reuses_its_prefix_and_gives_the_same_replies(model, monkeypatch):
    context, fed, run = model.new_context(), [], model.executor.run
    first = tiny.tokens(50).tolist()
    reply = model.generate(first, max_tokens=5, ignore_stop=True)
    prompts = [first, [*first, *reply, 7, 8], [*first[:20], 9], [*first[:20], 9]]
    expected = [model.generate(ids, max_tokens=5, ignore_stop=True) for ids in prompts]

    def counting(cache, batch, gate):
        fed.append(np.sum(batch.sequence >= 0))
        return run(cache, batch, gate)

    monkeypatch.setattr(model.executor, "run", counting)
    replies = [model.generate(p, gate=context, max_tokens=5, ignore_stop=True) for p in prompts]
    assert replies == expected
    assert fed == [32, 18, 2, 1, 1]


def test_an_overtaken_reply_fails_rather_than_mixing_sequences(model):
    context = model.new_context()
    first = iter(model.stream([1], gate=context, max_tokens=200, ignore_stop=True))
    next(first)
    model.generate([2, 3], gate=context, max_tokens=2)
    with pytest.raises(moejax.InputError, match="later reply"):
        list(first)


def test_streamed_text_and_refined_counts(model):
    completion = model.stream("Hi", gate="top:3", max_tokens=20, ignore_stop=True)
    assert "".join(completion) == completion.text != ""
    assert completion.text == model.generate("Hi", gate="top:3", max_tokens=20, ignore_stop=True)
    assert completion.refined.tolist() == [[3, 3, 3]] * 20


def test_a_checkpoint_without_a_tokenizer_runs_on_ids(checkpoint, model, tmp_path):
    copy = tiny.copy(checkpoint, tmp_path)
    for path in copy.glob("tokenizer*"):
        path.unlink()
    bare = moejax.load(copy, "cpu")
    assert bare.generate([1, 2], max_tokens=5) == model.generate([1, 2], max_tokens=5)
    with pytest.raises(moejax.InputError, match="no tokenizer"):
        bare.generate("Hello")
