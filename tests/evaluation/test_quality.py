import os

import numpy as np
import pytest
import scipy.special
import tiny

import moejax


def test_figures_follow_the_protocol(model, original):
    ids = tiny.tokens(600)
    result = moejax.evaluate(model, ids, gate="top:1", reference=original, window_size=258)
    windows = ids[:516].reshape(2, 258)
    p, q = (
        scipy.special.softmax(np.float64([m.logits(w, g)[129:-1] for w in windows]), axis=-1)
        for m, g in [(original, "all"), (model, "top:1")]
    )
    divergences = scipy.special.rel_entr(p, q).sum(axis=-1)
    likelihoods = np.take_along_axis(q, windows[:, 130:, None], axis=-1)
    assert result.kl == pytest.approx(divergences.mean(), rel=1e-3)
    blocks = divergences.reshape(8, 32).mean(axis=1)
    assert result.kl_error == pytest.approx(blocks.std(ddof=1) / np.sqrt(8), rel=1e-2)
    assert result.perplexity == pytest.approx(np.exp(-np.log(likelihoods).mean()), rel=1e-4)
    assert result.top1 == np.mean(p.argmax(-1) == q.argmax(-1))
    assert result.host_bytes_per_token == (model.folder / "experts/neurons.bin").stat().st_size / 7


def test_the_reference_runs_once_for_all_gates(model, original, monkeypatch):
    ids = tiny.tokens(512, seed=5)
    first = moejax.evaluate(model, ids, gate="all", reference=original)
    monkeypatch.setattr(original.executor, "run", None)
    again, worse = (
        moejax.evaluate(model, ids, gate=g, reference=original) for g in ("all", "none")
    )
    assert again.minus(first) == (0, 0)
    assert worse.minus(first)[0] > 0


def test_a_reference_is_known_by_its_weights_and_not_by_its_place_or_date(original, tmp_path):
    copy = tiny.copy(original.folder, tmp_path)
    before = (weights := copy / "model.safetensors").stat()
    assert moejax.load(copy).identity == original.identity
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(0.125).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = moejax.load(copy).identity
    tiny.edit_json(copy / "config.json", rms_norm_eps=0.5)
    assert len({original.identity, changed, moejax.load(copy).identity}) == 3


def test_decode_is_teacher_forced(model, original):
    gate = moejax.Top([[4, 1]])
    prefill, decode = (
        moejax.evaluate(model, tiny.tokens(512), gate=gate, reference=original, phase=phase)
        for phase in ("prefill", "decode")
    )
    assert (prefill.mean_refined, decode.mean_refined) == (4, 1)
    assert prefill.kl < decode.kl
