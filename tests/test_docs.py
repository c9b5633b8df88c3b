"""Runs the Python examples of the manual, on a tiny model."""

import re
from pathlib import Path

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
