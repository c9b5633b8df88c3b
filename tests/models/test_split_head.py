"""Generation and `eval` use the split head, and all that reports a probability the whole one."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import tiny

import moejax
from moejax.engine.context import Context
from moejax.engine.feeding import run_sequence
from moejax.engine.requests import Request
from moejax.models.head import SHORTLIST

IDS = tiny.tokens(64)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its head's rows have a large common part, as real ones do."""
    folder = tmp_path_factory.mktemp("large")
    source = tiny.granite(vocab_size=8200, num_hidden_layers=1, logits_scaling=0.4)
    source.lm_head.weight.data += 0.3
    source.save_pretrained(folder / "source")
    (text := folder / "text.txt").write_text(",".join(map(str, tiny.tokens(512))))
    store = moejax.convert(folder / "source", folder / "store", calibration=text)
    return moejax.load(store.folder)


def both_logits(model):
    hidden, _ = run_sequence(model.executor, IDS, model.gate("all"))
    return model.executor.logits(hidden), model.executor.logits(hidden, split=True)


def test_the_likeliest_logits_are_exact_and_the_others_close(large):
    whole, split = both_logits(large)
    np.testing.assert_array_equal(large.logits(IDS, "all"), whole)
    assert (whole == split).sum(axis=1).mean() == pytest.approx(SHORTLIST, rel=0.1)
    likeliest = np.argsort(-whole)[:, :50]
    np.testing.assert_array_equal(*(np.take_along_axis(e, likeliest, 1) for e in (whole, split)))
    # Two bits leave noise of about 10 dB below the logits' spread, and the mean row adds none.
    assert ((split - whole).std(axis=1) < 0.5 * whole.std(axis=1)).all()
    assert np.abs((split - whole).mean(axis=1)).max() < 0.2 * whole.std(axis=1).min()


def test_eval_scores_the_split_head_against_the_whole(large):
    p, q = (scipy.special.softmax(np.float64(each[32:-1]), axis=1) for each in both_logits(large))
    found = moejax.evaluate(large, IDS, reference=large, gate="all", window_size=64)
    assert found.kl == pytest.approx(scipy.special.rel_entr(p, q).sum(axis=1).mean(), rel=0.02)
    assert found.kl > 1e-5 and found.top1 == 1


def test_a_step_splits_the_head_only_if_asked(large):
    whole, split = both_logits(large)
    for expected, options in [(whole, {}), (split, {"split_head": True})]:
        logits, _, _ = large.step(
            large.params, large.new_cache(), jnp.array(IDS[:1]), "all", **options
        )
        np.testing.assert_array_equal(logits[0], expected[0])


def test_log_probabilities_come_from_the_whole_head(large):
    request = Request(IDS[:9], large.gate("all"), 6, score_from=1)
    updates = [update for _, update in Context.sized_for(large.executor, [request]).run([request])]
    ids = [*IDS[:9], *(update.token for update in updates)]
    assert ids[9:] == large.generate(IDS[:9], gate="all", max_tokens=6, ignore_stop=True)
    expected = scipy.special.log_softmax(np.float64(large.logits(ids[:-1], "all")), axis=1)
    found = [*updates[0].prompt_scores, *(update.score for update in updates)]
    np.testing.assert_allclose([s.logprob for s in found], expected[range(14), ids[1:]], atol=1e-5)


def test_a_bias_makes_unlikely_logits_exact(large):
    """Rough logits would order these tokens otherwise."""
    whole, split = (each[8] for each in both_logits(large))
    unlikely, others = np.split(np.argsort(whole), [3000])
    best = unlikely[-1]
    assert unlikely[split[unlikely].argmax()] != best
    for tokens, bias in [(unlikely, 50), (others, -50)]:
        options = {
            "gate": "all",
            "max_tokens": 1,
            "logit_bias": dict.fromkeys(tokens.tolist(), bias),
        }
        assert large.generate(IDS[:9], **options) == [best]


@pytest.mark.exhaustive
def test_other_backends(large):
    expected = large.generate(IDS[:9], gate="all", max_tokens=3)
    for backend in ("reference", moejax.Hybrid(device="cpu")):
        other = moejax.load(large.folder, backend)
        assert other.generate(IDS[:9], gate="all", max_tokens=3) == expected
        assert np.array_equal(*both_logits(other)) == (backend != "reference")
