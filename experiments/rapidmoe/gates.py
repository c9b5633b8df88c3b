"""Figure 13: skipping against preserving against UMIA against `impact`, in quality and speed."""

from typing import Any

import numpy as np
from harness.figures import Results, label, line, log_axis, panels
from harness.run import Run

from rapidmoe.measures import KL, Scores, counts, rates

NAMES = {"skip": "skipping", "top": "preserving", "umia": "UMIA", "impact": "impact"}


def measure(run: Run) -> Results:
    model, settings, score = run.inputs.model, run.settings, Scores(run)
    gates = {
        f"{kind}:{count}": model.gate(f"{kind}:{count}")
        for kind in NAMES
        for count in counts(run, getattr(settings, f"{kind}_shares"))
    }
    found = {name: score(gate, "both") for name, gate in gates.items()}
    for name, gate in gates.items():
        if (fixed := "top:" + name.partition(":")[2]) in gates:
            found[name] = score(gate, "both", against=gates[fixed])
    cases = [(gate, "decode", settings.tokens) for gate in gates.values()]
    for name, rate in zip(gates, run.timed(rates, model, cases, settings.rounds), strict=True):
        found[name]["decode_tokens_per_s"] = rate
    return {"gates": found}


def draw(figure: Any, results: Results) -> None:
    left, right = panels(figure, 2, height=3.8)
    for kind, name in NAMES.items():
        points = [each for gate, each in results["gates"].items() if gate.startswith(kind)]
        divergences = [each["kl"] for each in points]
        rate, spread = np.transpose([each["decode_tokens_per_s"] for each in points])
        line(left, [each["mean_refined"] for each in points], divergences, name)
        line(right, rate, divergences, xerr=spread, elinewidth=0.6)
    for axes, x in [(left, "experts refined, on average"), (right, "decode rate (tokens/s)")]:
        log_axis(axes, "y")
        label(axes, "", x, KL)
