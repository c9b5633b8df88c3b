"""Quality, fits and speed, saved as they are measured."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from harness.figures import Results
from harness.run import Run

import moejax
from moejax import Gate, Model
from moejax.evaluation.quality import standard_error
from moejax.evaluation.speed import Workload, seconds
from moejax.text.corpus import WINDOW

KL = "KL from the original (nats)"


class Scores:
    """Scores gates on the first windows of the text, against the original model by default."""

    def __init__(self, run: Run, reference: Model | None = None) -> None:
        self._run, self._model, settings = run, run.inputs.model, run.settings
        self.windows = self._model.windows(run.inputs.text(), settings.windows, settings.size)
        self._reference = reference or run.inputs.original

    def __call__(self, gate: Any, phase: str = "prefill", against: Any = None) -> Results:
        """`kl` has its standard error, and so has its paired `change` from the gate `against`."""
        found = self._saved(gate, phase)
        divergences = np.array(found.pop("divergences"))
        found["kl"] = [found["kl"], found.pop("kl_error")]
        if against is not None:
            change = divergences - self._saved(against, phase)["divergences"]
            found["change"] = [change.mean(), standard_error(change)]
        return found

    def _saved(self, gate: Any, phase: str) -> Results:
        case = self._model, self._reference, self.windows, self._model.gate(gate), phase
        return self._run.saved.once(_evaluate, *case)


def _evaluate(model: Model, reference: Model, cut: np.ndarray, gate: Gate, phase: str) -> Results:
    shape = dict(zip(("windows", "window_size"), cut.shape, strict=True))
    found = moejax.evaluate(
        model, cut.ravel(), reference=reference, gate=gate, phase=phase, **shape
    )
    return found.summary() | {"divergences": found.divergences.round(6)}


def budget(run: Run) -> float:
    """Experts refined. Settings give a share of a token's experts, so as to suit any model."""
    return run.settings.share * run.inputs.model.architecture.experts.per_token


def counts(run: Run, shares: list[float]) -> list[int]:
    """The whole numbers of experts that are nearest to some shares."""
    return sorted({round(s * run.inputs.model.architecture.experts.per_token) for s in shares})


def fitted(run: Run, gate: Any, text: str) -> Gate:
    """The gate at the level that refines the budget on a text."""
    model = run.inputs.model
    ids = model.windows(text, run.settings.fit_windows, WINDOW, spread=True).ravel()
    gate = model.gate(gate)
    return gate.replace(level=run.saved.once(_level, model, gate, ids, budget(run)))


def _level(model: Model, gate: Gate, ids: np.ndarray, budget: float) -> float:
    return float(moejax.fit(model, gate, ids, budget, windows=len(ids) // WINDOW or 1).level)


def rates(model: Model, cases: list[tuple[Gate, str, int]], rounds: int) -> list[list[float]]:
    """Tokens a second of each gate, phase and number of tokens."""

    def rate(gate: Gate, phase: str, tokens: int) -> float:
        return tokens / seconds(getattr(Workload(model, gate), phase)(tokens))

    return in_turns([functools.partial(rate, *case) for case in cases], rounds)


def in_turns(timings: list[Callable[[], float]], rounds: int) -> list[list[float]]:
    """Each one's median and half its range, after a round that compiles."""
    table = [[timing() for timing in timings] for _ in range(1 + rounds)]
    return [
        [statistics.median(each), (max(each) - min(each)) / 2]
        for each in zip(*table[1:], strict=True)
    ]
