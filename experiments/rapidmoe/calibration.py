"""Table 7: how much β, the threshold and the result depend on the calibration text and its size.

The weights stay as they are. β and the gains are measured anew on each text, against the store
with every expert refined, and compared with the store's own calibration.
"""

from typing import Any

import numpy as np
from harness.figures import Results, bars, label, log_axis, panels
from harness.run import Run

from moejax import Gate, Impact, Model, Sensitivity, Spatial, Threshold, fit
from rapidmoe.measures import KL, budget, swept


def sensitivity(model: Model, windows: np.ndarray) -> Results:
    measured = Sensitivity(model, windows, reference=model)
    return {"layer_kl": measured.layer_kl, "gains": measured.gains}


def level(model: Model, gate: Gate, text: str, budget: float, windows: int) -> float:
    return float(fit(model, gate, text, budget, windows=windows).level)


def measure(run: Run) -> Results:
    model, settings = run.inputs.model, run.settings
    texts, own = run.inputs.texts("calibration"), model.calibration
    cases = {"the store's": (next(iter(texts.values())), own.layer_kl, own.gains)}
    for name, text in texts.items():
        for count in settings.sample_windows:
            windows = model.windows(text, count, settings.sample_size, spread=True)
            found = run.saved.once(sensitivity, model, windows)
            layer_kl, gains = (np.array(found[key], np.float32) for key in ("layer_kl", "gains"))
            cases[f"{name}, {windows.size} tokens"] = text, layer_kl, gains
    rows: Results = {}
    fitted: Results = {}
    for name, (text, layer_kl, gains) in cases.items():
        beta, own_beta = (1 / each / np.mean(1 / each) for each in (layer_kl, own.layer_kl))
        rows[name] = {"beta": beta, "beta_variation": np.mean(np.abs(beta - own_beta))}
        gates = {"umia": Threshold(Spatial(layer_kl=layer_kl)), "impact": Impact(gains=gains)}
        for kind, unfitted in gates.items():
            case = model, unfitted, text, budget(run), settings.fit_windows
            fitted[f"{kind}: {name}"] = unfitted.replace(level=run.saved.once(level, *case))
    against = {key: f"{key.partition(':')[0]}: the store's" for key in fitted}
    for key, scores in swept(run, fitted, against).items():
        kind, _, name = key.partition(": ")
        rows[name][kind] = scores | {"level": fitted[key].level}
    return {"calibrations": rows}


def draw(figure: Any, results: Results) -> None:
    (left, right), rows = panels(figure, 2, height=3.8), results["calibrations"]
    figure.set_figwidth(11)
    for name, row in rows.items():
        left.plot(row["beta"], ".-", label=name)
    log_axis(left, "y")
    lowest = min(min(row["beta"]) for row in rows.values())
    label(left, "", "layer", "β (larger refines fewer)", ylim=(lowest / 4, None))  # For the legend.
    divergences = {
        f"{kind}: {name} ({row[kind]['mean_refined']:.2f})": row[kind]["kl"]
        for kind in ("umia", "impact")
        for name, row in rows.items()
    }
    bars(right, divergences, 3)
    label(right, "", KL, "gate: text (experts refined)")
    right.tick_params(labelsize="small")
