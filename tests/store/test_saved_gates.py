"""Gates that a store keeps, and gates that the command line takes from a file."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny

import moejax
from moejax import Averaged, Impact, InputError, Learned, Neurons, Spatial, Temporal, Threshold, Top
from moejax.engine.gate_keys import gate_key
from moejax.store.checksums import SEAL, _seal
from moejax.store.saved_gates import GATES
from moejax.store.verification import verify

RELEASED = Path(__file__).parents[1] / "released/f390609/plain"
OWN = """\ufeffimport jax.numpy as jnp
import moejax

print("loaded")
two = moejax.Top(2)
unused = jnp.ones(3)


class Heavy(moejax.Gate):
    def __call__(self, candidates):
        return candidates.weights >= candidates.weights[:, 1:2]
""".replace("\n", "\r\n")
ASK = "1,2,3", "--token-ids", "--max-tokens", 4, "--json"


@pytest.fixture
def own(model, tmp_path):
    """The shared model's programs, on a copy of its store."""
    folder = tiny.copy(model.folder, tmp_path)
    return moejax.Model(folder, model.identity, model.executor)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "my gates.py").write_bytes(OWN.encode())
    return path


@pytest.fixture
def shared(own, monkeypatch):
    monkeypatch.setattr(moejax, "load", lambda *_, **__: own, raising=False)
    return own


def forge(folder, change):
    data = json.loads((folder / GATES).read_text())
    change(data)
    (folder / GATES).write_text(json.dumps(data | {SEAL: _seal(data)}))


def test_every_built_in_gate_comes_back_the_same(own):
    generator = np.random.default_rng(0)
    learned = jax.tree.map(lambda x: np.float32(generator.normal(size=x.shape)), Learned(own))
    gates = {
        "skipping": own.gate("skip:2"),
        "Counts_1.5": Top([[3, 2]], Temporal(1.5)),
        "never": Neurons(learned, level=np.inf, layer_gains=np.ones(3, np.float32)),
        "impact-2": Impact(learned, level=0.1, gains=np.ones((3, 7), np.float32)),
        "paced": moejax.Paced(Top(4), np.float32([0, 0.5, 1]), 0.02),
        "batched": Averaged(Threshold(Spatial(2, np.float32([1, 2, 3])))),
    }
    own.save_gate("skipping", "all")
    for name, gate in gates.items():
        own.save_gate(name, gate)
    for name, gate in gates.items():
        assert gate_key(own.gate(f" {name.upper()}")) == gate_key(own.gate(gate))
    with pytest.raises(InputError, match=r"unknown gate 'other'; choose batched, counts_1.5, "):
        own.gate("other")
    assert not verify(own.folder).damaged


def test_a_store_of_version_1_keeps_gates(tmp_path):
    moejax.load(folder := tiny.copy(RELEASED, tmp_path)).save_gate("mine", Top(1))
    assert moejax.load(folder).gate("mine").count == 1 and not verify(folder).damaged


@pytest.mark.parametrize(
    "name", ["", "../up", "a/b", "top", "ALL", "top:2", "a@b", "x.py", "é", "a\nb", "a" * 65, None]
)
def test_bad_names(own, name):
    with pytest.raises(InputError, match="cannot save a gate as"):
        own.save_gate(name, Top(1))


def test_what_cannot_be_saved(own, original):
    class Derived(Threshold):
        pass

    for gate, message in [
        (lambda candidates: candidates.weights > 0, "cannot keep <lambda>.*FILE.py:NAME"),
        (Threshold(np.size), "cannot keep size"),
        (Derived(), "cannot keep Derived"),
        (Top([1, 2]), "does not fit this model"),
        (Threshold(level=np.nan), "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            own.save_gate("mine", gate)
    with pytest.raises(InputError, match="not a split store"):
        original.save_gate("mine", "all")
    assert not (own.folder / GATES).exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=2), "newer moejax"),
        (lambda data: data["gates"]["mine"].update(rule="os.system"), "not a rule"),
        (lambda data: data["gates"]["mine"].update(rule="Function"), "not a rule"),
        (lambda data: data["gates"]["mine"]["fields"].update(__call__=1), "must have the fields"),
        (
            lambda data: data["gates"]["mine"]["fields"].update(level="evil.py:gate"),
            "not supported",
        ),
        (lambda data: data["gates"]["mine"]["fields"]["count"].update(dtype="O"), "not supported"),
        (lambda data: data["gates"]["mine"]["fields"]["count"].update(shape=[9**30]), "not valid"),
        (lambda data: data["gates"]["mine"]["fields"].update(modulators=1), "does not fit"),
        (lambda data: data["gates"].update(mine="evil.py:gate"), "not supported"),
    ],
)
def test_a_forged_file_is_refused(own, change, message):
    own.save_gate("mine", Top([1, 2, 3]))
    forge(own.folder, change)
    with pytest.raises(InputError, match=message):
        own.gate("mine")


def test_verify_names_a_damaged_file(own, run):
    own.save_gate("mine", Top(2))
    whole = (path := own.folder / GATES).read_text()
    for text in whole.replace("2.0", "3.0"), whole[:-9], whole.replace(SEAL, "other"):
        path.write_text(text)
        error = run("verify", own.folder, status=1)
        assert f"damaged: {GATES}" in error and error.count("save the gates again") == 1
        with pytest.raises(InputError, match="save the gates again"):
            own.save_gate("other", "all")
    assert own.gate("top:1").count == 1


def test_commands_take_a_saved_gate_and_a_file(shared, file, run):
    shared.save_gate("mine", "top:2")
    expected = run("generate", shared.folder, *ASK, "--gate", "top:2")
    for gate in "mine", f"{file}:two":
        found = run("generate", shared.folder, *ASK, "--gate", gate)
        assert found["token_ids"] == expected["token_ids"] and found["mean_refined"] == 2
        assert "cannot tell how much" in run("plan", shared.folder, "--gate", gate, status=2)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (None, ":two", "cannot read .*No such file"),
        (OWN, "", "as in .*FILE:NAME"),
        (OWN, ":three", "defines no 'three'; it has two, Heavy"),
        (OWN, ":unused", "FILE:unused: a gate is"),
        ("def (", ":two", "raised SyntaxError"),
        ("x = 0\n1 / x", ":two", "raised ZeroDivisionError at line 2: division by zero"),
        ("raise SystemExit(0)", ":two", "raised SystemExit at line 1"),
    ],
)
def test_a_bad_file_gets_a_short_message(shared, tmp_path, run, source, name, message):
    path = tmp_path / "gates.py"
    if source:
        path.write_text(source)
    error = run("generate", shared.folder, *ASK, "--gate", f"{path}{name}", status=2)
    assert re.search(message, error.replace(str(path), "FILE")) and "Traceback" not in error


def test_no_text_but_the_option_runs_a_file(own, tmp_path, monkeypatch):
    monkeypatch.chdir(own.folder)
    Path("evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name in "evil.py:gate", f"{own.folder}/evil.py:gate", "evil.py", "evil", GATES:
        with pytest.raises(InputError, match="unknown gate"):
            own.gate(name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.exhaustive
@pytest.mark.parametrize("gate", ["mine", "FILE:Heavy"])
def test_several_processes(own, file, gate):
    own.save_gate("mine", "top:2")
    options = *ASK, "--processes", 2, "--gate", gate.replace("FILE", file.name)
    command = [sys.executable, "-m", "moejax", "generate", own.folder, *map(str, options)]
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    printed = subprocess.check_output(command, cwd=file.parent, env=quick, timeout=500)
    assert json.loads(printed)["mean_refined"] == 2
