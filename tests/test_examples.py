"""Runs every script of examples/ on a tiny model. `NAME.py` needs a test called `test_NAME`."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tiny

import moejax

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(tiny.text(250))
    return path


@pytest.fixture
def example(request, store, model, original, monkeypatch, capsys):
    """Runs the test's script on the store, with further arguments. Returns what it printed."""
    script, load = EXAMPLES / f"{request.node.originalname.removeprefix('test_')}.py", moejax.load
    loaded = {(str(store),): model, (str(store), "cpu"): model, (str(original.folder),): original}

    def shared(*arguments, **options):
        """The fixtures' models have their programs compiled already."""
        known = not options and loaded.get(tuple(map(str, arguments)))
        return known or load(*arguments, **options)

    def example(*arguments):
        monkeypatch.setattr(moejax, "load", shared, raising=False)
        monkeypatch.setattr(sys, "argv", [*map(str, (script, store, *arguments))])
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return example


def numbers(output):
    return [float(each) for each in re.findall(r"-?\d+\.\d+", output)]


def test_every_example_has_a_test_and_is_listed():
    for script in EXAMPLES.glob("*.py"):
        assert f"test_{script.stem}" in globals()
        assert f"({script.name})" in (EXAMPLES / "README.md").read_text()


def test_ablate_modulators(example, text):
    _, *rows = example(text, "--windows", 1).splitlines()
    refined, _, kl = np.transpose([numbers(row)[:3] for row in rows])
    assert refined == pytest.approx([1, 2] * 3, abs=0.3)
    assert all(kl[1::2] < kl[::2]) and len(set(zip(refined, kl, strict=True))) > 4


def test_trained_gate(example, original, text):
    options = ["--budget", 2, "--windows", 2, "--steps", 20]
    before, _, after, refined = numbers(example(original.folder, text, text, *options))
    assert after < 1.1 * before and refined == pytest.approx(2, rel=0.1)


def test_tune_router(example, text, tmp_path, run):
    options = ["--steps", 6, "--tokens", 32, "--learning-rate", 0.01]
    text.write_text(tiny.text(20))
    before, _, after, _ = numbers(example(text, tmp_path / "tuned", *options))
    assert after < 0.9 * before
    run("verify", tmp_path / "tuned")


def test_beam_search(example, model, monkeypatch):
    """Against a search that runs each beam anew. It crosses a page's end, and one beam stops."""
    prompt = next(p for n in range(1, 999) if len(model.encode(p := "a " * n)) >= 125)
    ids, beams = model.encode(prompt).tolist(), [([], 0.0)]
    stop = model.generate(ids, gate="top:2", max_tokens=2, ignore_stop=True)[1]
    monkeypatch.setattr(moejax.Model, "stop_tokens", frozenset([stop]))
    for _ in range(7):
        longer = [beam for beam in beams if stop in beam[0]]
        for reply, score in (beam for beam in beams if stop not in beam[0]):
            gains = scipy.special.log_softmax(model.logits(ids + reply, "top:2")[-1])
            longer += [([*reply, token], score + gain) for token, gain in enumerate(gains)]
        beams = sorted(longer, key=lambda beam: -beam[1])[:4]
    assert 0 < sum(stop in reply for reply, _ in beams) < 4
    lines = example(prompt, "--max-tokens", 7, "--gate", "top:2").splitlines()
    for line, (reply, score) in zip(lines, beams, strict=True):
        text = model.tokenizer.decode([token for token in reply if token != stop])
        assert line.partition(" ")[2] == ascii(text)
        assert numbers(line)[0] == pytest.approx(score, abs=1e-3)


def test_placement_policy(store):
    script = EXAMPLES / "placement_policy.py"
    command = [sys.executable, "-m", "moejax", "launch", "-n", "2", script, store]
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    job = subprocess.run(command, capture_output=True, text=True, timeout=500, env=quick)
    assert job.returncode == 0 and "warning" not in job.stderr.lower(), job.stderr
    *replies, own, plain = job.stdout.splitlines()
    assert len(set(replies)) == 4 and "2 devices" in own
    assert numbers(own)[0] > numbers(plain)[0] + 0.05


def test_stateful_gate(example):
    *fixed, one, two, three, spent = numbers(example("--budget", 0.5, "--tokens", 200))
    assert [one, two, three] == pytest.approx([0.5] * 3, abs=0.03) and len(fixed) == 3 and spent > 0
