"""Figure 13: skipping, preserving, UMIA, `impact` and `neurons`, in quality, bytes and speed."""

from typing import Any

import numpy as np
from harness.figures import Results, label, line, log_axis, panels
from harness.run import Run

from rapidmoe.measures import KL, counts, rates, swept

NAMES = {
    "skip": "skipping",
    "top": "preserving",
    "umia": "UMIA",
    "impact": "impact",
    "neurons": "neurons",
}


def measure(run: Run) -> Results:
    model, settings = run.inputs.model, run.settings
    gates = {
        f"{kind}:{count}": model.gate(f"{kind}:{count}")
        for kind in NAMES
        if kind != "neurons"
        for count in counts(run, getattr(settings, f"{kind}_shares"))
    }
    for share in settings.neurons_shares if model.has_neurons else ():
        name = f"neurons:{share * model.architecture.experts.per_token:g}"
        gates[name] = model.gate(name)
    fixed = {name: "top:" + name.partition(":")[2] for name in gates}
    found = swept(run, gates, {name: top for name, top in fixed.items() if top in gates})
    cases = [(gate, "decode", settings.tokens) for gate in gates.values()]
    for name, rate in zip(gates, run.timed(rates, model, cases, settings.rounds), strict=True):
        found[name]["decode_tokens_per_s"] = rate
    return {"gates": found}


def draw(figure: Any, results: Results) -> None:
    left, right = panels(figure, 2, height=3.8)
    for kind, name in NAMES.items():
        points = [each for gate, each in results["gates"].items() if gate.startswith(kind)]
        if not points:
            continue
        divergences = [each["kl"] for each in points]
        rate, spread = np.transpose([each["decode_tokens_per_s"] for each in points])
        line(left, [each["host_bytes_per_token"] / 1e6 for each in points], divergences, name)
        line(right, rate, divergences, xerr=spread, elinewidth=0.6)
    for axes, x in [
        (left, "read by the host to refine (MB a token)"),
        (right, "decode rate (tokens/s)"),
    ]:
        log_axis(axes, "y")
        label(axes, "", x, KL)
