"""Runs the Python examples of the manual, on a tiny model."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny

import moejax

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["python.md", "gates.md"])
def test_examples(page, store, checkpoint, tmp_path, monkeypatch, capsys):
    (tmp_path / "granite-split").symlink_to(store)
    (tmp_path / "calibration.txt").write_text(tiny.text(250))
    (tmp_path / "test.txt").write_text(tiny.text(250, seed=1))
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    source = "\n".join(examples).replace(
        "ibm-granite/granite-3.1-1b-a400m-instruct", str(checkpoint)
    )
    names = {"moejax": moejax}
    exec(compile(source, page, "exec"), names)
    output = capsys.readouterr().out
    if page == "gates.md":
        refined = [float(mean) for mean in re.findall(r"mean_refined=([\d.]+)", output)]
        assert refined == pytest.approx([3] * 4, abs=0.3)
    else:
        assert names["refined"].shape == (32, 3, 2, 4)


def run_example(page, store, tmp_path, monkeypatch):
    (tmp_path / "granite-split").symlink_to(store)
    monkeypatch.chdir(tmp_path)
    (source,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    exec(compile(source, page, "exec"), names := {"moejax": moejax, "jax": jax})
    return names


def test_cluster_example(store, model, tmp_path, monkeypatch):
    replies = run_example("clusters.md", store, tmp_path, monkeypatch)["replies"]
    assert replies[1] == model.generate("Name three rivers.", max_tokens=16)


def test_gpu_example(store, tmp_path, monkeypatch):
    names = run_example("gpu.md", store, tmp_path, monkeypatch)
    assert names["logits"].shape == (1, tiny.VOCABULARY) and np.isfinite(names["logits"]).all()


def test_placement_policy_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, hot in [("prose.npz", 0), ("code.npz", 9)]:
        np.savez(name, topk_ids=np.array([*range(16), *[hot] * 16]).reshape(-1, 1, 1))
    (source,) = re.findall(r"```python\n(.*?)```", (DOCS / "balance.md").read_text(), re.DOTALL)
    exec(compile(source, "balance.md", "exec"), {"moejax": moejax})
    vanilla, own = map(float, capsys.readouterr().out.split())
    assert vanilla < 0.3 and own > 0.9
