"""Quality, fits and speed, saved as they are measured."""

import functools
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from harness.figures import Results
from harness.run import Run

import moejax
from moejax import Gate, Model
from moejax.evaluation.speed import Workload, seconds

KL = "KL from the original (nats)"


def swept(
    run: Run,
    gates: Mapping[str, Any],
    against: Mapping[str, str] | None = None,
    *,
    fitted: bool = False,
    phase: str = "both",
    reference: Model | None = None,
) -> Results:
    """`moejax.sweep` on the text, by gate. `fitted` gates meet the budget on the calibration text.

    `kl` has its standard error, and so has the paired `change` from the gate named in `against`.
    """
    inputs, settings = run.inputs, run.settings
    options = {"phase": phase, "windows": settings.windows, "window_size": settings.size}
    if fitted:
        options |= {"fit_text": inputs.text("calibration"), "fit_windows": settings.fit_windows}
    arguments = inputs.model, gates, [budget(run)] if fitted else [], inputs.text()
    options["reference"] = reference or inputs.original
    return run.saved.once(_sweep, against or {}, *arguments, **options)


def _sweep(against: Mapping[str, str], *arguments: Any, **options: Any) -> Results:
    points = moejax.sweep(*arguments, **options).points
    scores, found = {point.name: point.scores["text"] for point in points}, {}
    for name, score in scores.items():
        found[name] = figures = score.summary()
        figures["kl"] = [figures["kl"], figures.pop("kl_error")]
        if name in against:
            figures["change"] = score.minus(scores[against[name]])
    return found


def budget(run: Run) -> float:
    """Experts refined. Settings give a share of a token's experts, so as to suit any model."""
    return run.settings.share * run.inputs.model.architecture.experts.per_token


def counts(run: Run, shares: list[float]) -> list[int]:
    """The whole numbers of experts that are nearest to some shares."""
    return sorted({round(s * run.inputs.model.architecture.experts.per_token) for s in shares})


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
