"""`doctor` says each result before it starts on the next, so a crash or a hang loses none."""

import json

import pytest

from moejax.cli import app
from moejax.hardware.checks import Trial

SMALL = ["--width", 64, "--expert-width", 32]


class Crash(Exception):
    pass


def crash(*_):
    raise Crash


def with_trials(monkeypatch, *trials):
    monkeypatch.setattr("moejax.hardware.doctor.trials", lambda *_: trials)


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_checks_are_printed_before_a_crash(run, monkeypatch, capsys, tmp_path, flags):
    right, wrong = Trial("right", 0.5, lambda: 0.25), Trial("wrong", 0.5, lambda: 0.75)
    with_trials(monkeypatch, right, wrong, Trial("fatal", 0.5, crash))
    with pytest.raises(Crash):
        run("doctor", "-o", tmp_path / "mine.toml", *flags)
    out, err = capsys.readouterr()
    lines = [line.split() for line in (err if flags else out).splitlines()]
    assert ["backend", "cpu"] in lines and not (flags and out)
    assert lines[-3:] == [
        ["right", "0.25", "0.5", "ok"],
        ["wrong", "0.75", "0.5", "FAILED"],
        ["fatal"],
    ]


def test_figures_are_printed_before_a_crash(run, monkeypatch, capsys, tmp_path):
    with_trials(monkeypatch, Trial("right", 0.5, lambda: 0.25))
    monkeypatch.setattr("moejax.hardware.measure.exchange_seconds", lambda _: 0.125)
    monkeypatch.setattr("moejax.hardware.measure.host_bandwidth", crash)
    with pytest.raises(Crash):
        run("doctor", *SMALL, "-o", tmp_path / "mine.toml")
    assert capsys.readouterr().out.splitlines()[-1].split() == ["exchange_s", "0.125"]
    assert not (tmp_path / "mine.toml").exists()


def test_after_a_failure_the_output_is_still_one_json_object(monkeypatch, capsys, tmp_path):
    with_trials(monkeypatch, Trial("wrong", 0.5, lambda: None), Trial("right", 0.5, lambda: 0.25))
    arguments = ["doctor", "-o", str(tmp_path / "mine.toml"), "--json"]
    assert app(arguments, standalone_mode=False) == 1
    result = json.loads(capsys.readouterr().out)
    assert [each["ok"] for each in result["checks"]] == [False, True]
    assert not result["ok"] and not {"profile", "exchange_s"} & result.keys()
