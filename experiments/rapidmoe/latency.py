"""Figures 8 and 15: a layer's latency against the experts refined, and the fit of Equation 2.

The experts' time is that of the whole model, less its time with every expert skipped.
"""

from typing import Any

import numpy as np
from harness.figures import Results, label, line, panels
from harness.run import Run

from moejax.umia.latency import fit_latency, load_hardware
from rapidmoe.measures import rates

PHASES = ("decode", "prefill")


def measure(run: Run) -> Results:
    model, settings = run.inputs.model, run.settings
    refined = range(model.architecture.experts.per_token + 1)
    gates = [model.gate(name) for name in ("skip:0", *(f"top:{r}" for r in refined))]
    tokens = {"decode": settings.tokens, "prefill": settings.prompt_tokens}
    phases: Results = {}
    for phase in PHASES:
        cases = [(gate, phase, tokens[phase]) for gate in gates]
        rate, spread = np.transpose(run.timed(rates, model, cases, settings.rounds))
        step = (tokens[phase] if phase == "prefill" else 1) / rate
        each_layer = step / len(model.architecture.sparse_layers)
        # On a tiny model, noise can be larger than the experts' time.
        experts = np.maximum(each_layer[1:] - each_layer[0], each_layer[0] / 1000)
        phases[phase] = {
            "tokens": tokens[phase],
            "layer_s": np.stack([experts, (each_layer * spread / rate)[1:]], axis=1),
            "experts_share_of_step": experts / each_layer[1:],
        }
    fit = fit_latency(*(phases[phase]["layer_s"][:, 0] for phase in ("prefill", "decode")))
    estimators = {"fitted": fit, "the paper's": load_hardware(settings.hardware).latency}
    for phase, found in phases.items():
        times, found["estimates"] = found["layer_s"][:, 0], {}
        for name, estimator in estimators.items():
            shape = np.array([getattr(estimator, phase)(r) for r in refined])
            scaled = shape * (shape @ times) / (shape @ shape)
            worst = np.abs(scaled / times - 1).max()
            found["estimates"][name] = {"layer_s": scaled, "greatest_relative_error": worst}
    return {"phases": phases, "fitted": fit.model_dump()}


def draw(figure: Any, results: Results) -> None:
    for axes, (phase, found) in zip(panels(figure, 2), results["phases"].items(), strict=True):
        times = 1e3 * np.array(found["layer_s"])
        line(axes, range(len(times)), times, "measured", linestyle="", color="black")
        for name, each in found["estimates"].items():
            axes.plot(1e3 * np.array(each["layer_s"]), label=f"Equation 2, {name}")
        title = "Decode" if phase == "decode" else f"Prefill of {found['tokens']} tokens"
        label(axes, title, "experts refined, r", "a layer's experts (ms)", ylim=(0, None))
