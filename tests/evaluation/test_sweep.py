import csv
import json
import sys
from unittest import mock

import numpy as np
import pytest
import tiny

import moejax
from moejax import InputError
from moejax.calibration import sweeping

TEXTS = {"first": tiny.tokens(1024, seed=1), "second": tiny.tokens(512, seed=2)}
NAMES = ["=1+1", "_hidden", r"$\broken$", 'a,"b"\né']


def heavy(candidates, level):
    return candidates.weights >= level


@pytest.fixture
def sweep(model, original):
    def sweep(gates, budgets, texts=TEXTS, **options):
        return moejax.sweep(model, gates, budgets, texts, reference=original, windows=1, **options)

    return sweep


def test_each_row_is_what_fit_and_evaluate_give(sweep, model, original):
    logits = mock.patch.object(original.executor, "logits", wraps=original.executor.logits)
    with logits as calls, pytest.warns(UserWarning, match="'top' is left out at the budget 1.5"):
        table = sweep(["top", heavy, "all"], np.array([2, 1.5, 1]))
    assert calls.call_count == len(TEXTS)
    rows = {(row["text"], row["gate"], row["budget"]): row for row in table.rows}
    points = [("top", 1), ("top", 2), ("heavy", 1), ("heavy", 1.5), ("heavy", 2), ("all", 4)]
    assert list(rows) == [(text, *point) for text in TEXTS for point in points]

    fitted = moejax.fit(model, heavy, TEXTS["first"][512:], 2)
    own, top = (
        moejax.evaluate(model, TEXTS["second"], reference=original, gate=gate, phase="both")
        for gate in (fitted, "top:2")
    )
    row = rows["second", "heavy", 2]
    assert row.items() >= (own.summary() | {"level": fitted.level}).items()
    assert (row["kl_difference"], row["kl_difference_error"]) == own.minus(top)
    assert rows["first", "heavy", 1.5]["kl_difference"] is None
    assert rows["first", "heavy", 1.5]["mean_refined"] == pytest.approx(1.5, abs=0.1)


def test_no_scored_text_is_fitted_on(sweep, monkeypatch):
    monkeypatch.setattr(sweeping, "fit", fit := mock.Mock(return_value=moejax.Top(1)))
    shifted = np.concatenate([tiny.tokens(400, seed=3), TEXTS["second"], tiny.tokens(624, seed=4)])
    sweep(heavy, 1, fit_text=shifted)
    np.testing.assert_array_equal(fit.call_args.args[2], shifted[1024:])
    with pytest.raises(InputError, match="also being scored"):
        sweep(heavy, 1, fit_text=TEXTS["second"], window_size=32)
    with pytest.raises(InputError, match="no text has 512 tokens to spare"):
        sweep(heavy, 1, TEXTS["second"].tolist())


def test_names_stay_text_in_every_file(sweep, tmp_path):
    import matplotlib

    gates = {name: f"top:{count}" for count, name in enumerate(NAMES)}
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        files = {"output": tmp_path / "table.CSV", "plot": tmp_path / "plot.svg"}
        table = sweep(gates, [], {"-$x^$": TEXTS["second"]}, **files)
    assert all(name in files["plot"].read_text() for name in [*NAMES[:3], "-$x^$"])
    with files["output"].open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["gate"] for row in rows] == ["'=1+1", *NAMES[1:]]
    assert {(row["text"], row["version"]) for row in rows} == {("'-$x^$", "1")}
    assert [float(row["kl"]) for row in rows] == [row["kl"] for row in table.rows]
    table.save(tmp_path / "table.json")
    saved = json.loads((tmp_path / "table.json").read_text())
    assert saved["version"] == 1 and saved["rows"] == table.rows


def test_gates_of_one_name_stay_apart(sweep):
    table = sweep([moejax.Top(1), moejax.Top(3)], [], [TEXTS["second"]])
    assert {row["gate"]: row["mean_refined"] for row in table.rows} == {"Top": 1, "Top (2)": 3}


@pytest.mark.parametrize(
    "gates, budgets, options, cause",
    [
        ([], 1, {}, "at least one gate"),
        ("top", [5], {}, "from 0 to the model's 4 experts"),
        ("top", "1,2", {}, "a budget is a number"),
        ("impact", [], {}, "needs a number"),
        ("top", 1, {"output": "table.txt"}, "must end in .csv or .json"),
        ("top", 1, {"plot": "absent/plot.png"}, "a folder that exists"),
        ("top", 1, {"texts": {"brief": [1, 2]}}, "text 'brief': the text is too short"),
    ],
)
def test_mistakes_are_refused_before_any_work(sweep, gates, budgets, options, cause):
    with pytest.raises(InputError, match=cause):
        sweep(gates, budgets, progress=mock.Mock(side_effect=AssertionError), **options)


def test_the_command_names_a_missing_matplotlib_before_it_loads(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    options = ["--gate", "top", "--budget", 1, "--text", "absent", "--reference", "absent"]
    assert "[plot]" in run("sweep", "absent", *options, "--plot", tmp_path / "a.png", status=2)
