"""Table 11: UMIA's local (L), spatial (S) and temporal (T) modulators, `impact` and `neurons`.

Every gate is fitted to one budget on the calibration text.
"""

from typing import Any

import numpy as np
from harness.figures import Results, bars, label, panels
from harness.run import Run

from moejax import Averaged, Impact, Neurons, Spatial, Temporal, Threshold, Top
from rapidmoe.measures import KL, budget, swept


def measure(run: Run) -> Results:
    model, settings, count = run.inputs.model, run.settings, budget(run)
    temporal, searched = Temporal(settings.alpha), model.gate(f"umia:{count:g}")
    gates = {
        "S": Top(count, Spatial()),
        "T": Top(count, temporal),
        "S + T": Top(count, Spatial(), temporal),
        "L": Threshold(),
        "L + S": Threshold(Spatial()),
        "L + S + T": Threshold(Spatial(), temporal),
        "L + S + T, α searched": searched,
        "L + √S": Threshold(Spatial(0.5)),
        "L + S, averaged": Averaged(Threshold(Spatial())),
        "impact, equal gains": Impact(gains=np.ones_like(model.calibration.gains)),
        "impact": Impact(),
    }
    if model.has_neurons:
        gates["neurons"] = Neurons()
        gates["neurons + S"] = Neurons(Spatial(0.5))
    chosen: Results = {"fixed count": f"top:{int(count + 0.5)}"}
    chosen |= {name: model.gate(gate) for name, gate in gates.items() if name not in settings.omit}
    found = swept(run, chosen, dict.fromkeys(chosen, "fixed count"), fitted=True)
    return {"gates": found, "searched_alpha": searched.modulators[1].alpha}


def draw(figure: Any, results: Results) -> None:
    (left, right), gates = panels(figure, 2, height=3.8), results["gates"]
    bars(left, {f"{name} ({g['mean_refined']:.2f})": g["kl"] for name, g in gates.items()}, 3)
    label(left, "", KL, "gate (experts refined)")
    bars(right, {name: each["change"] for name, each in gates.items()}, 3)
    right.margins(x=0.3)
    label(right, "", "paired change from a fixed count (nats)", "", yticks=[])
