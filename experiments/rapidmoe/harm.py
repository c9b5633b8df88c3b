"""Figure 5: the harm of skipping experts, or of not refining them, by rank, by layer and by phase.

Harm is KL from the same store with every expert refined. A window's first half is the prompt, and
its second half, which is scored, is teacher-forced decode.
"""

from typing import Any

import numpy as np
from harness.figures import Results, label, line, log_axis, panels
from harness.run import Run
from jaxtyping import Array, ArrayLike, Int

from moejax import BASE, DECODE, PREFILL, REFINE, SKIP, Candidates, Gate
from rapidmoe.measures import counts, swept

ACTIONS = {"skipped": SKIP, "unrefined": BASE}
EVERY = slice(None)


class Table(Gate):
    actions: Int[ArrayLike, "L phases K"]

    def __call__(self, candidates: Candidates) -> Int[Array, "T K"]:
        return candidates.at_layer(self.actions)[candidates.phase]


def measure(run: Run) -> Results:
    model, settings = run.inputs.model, run.settings
    layers, ranks = len(model.architecture.sparse_layers), model.architecture.experts.per_token
    gates: dict[str, Gate] = {}
    scores: Results = {}

    def harm(action: int, layer: Any = EVERY, phase: Any = EVERY, rank: Any = EVERY) -> Results:
        """What it returns is filled in below, when all gates are scored together."""
        table = np.full((layers, 2, ranks), REFINE, np.int32)
        table[layer, phase, rank] = action
        gates[name := str(len(gates))] = Table(table)
        return scores.setdefault(name, {})

    groups = np.array_split(np.arange(layers), min(settings.layer_groups, layers))
    kept, pair = counts(run, settings.kept_shares), max(1, ranks // 4)
    routing = model.routing(model.windows(run.inputs.text(), 1, settings.size)[0], "all")
    results: Results = {
        "weights": routing.weights.mean(axis=(0, 1)),
        "by_rank": {n: [harm(a, rank=r) for r in range(ranks)] for n, a in ACTIONS.items()},
        "without_heaviest": harm(SKIP, rank=slice(pair)),
        "without_lightest": harm(SKIP, rank=slice(-pair, None)),
        "layers": [f"{group[0]}–{group[-1]}" for group in groups],
        "by_layer": {
            "lighter half skipped": [harm(SKIP, g, rank=slice(ranks // 2, None)) for g in groups],
            "all unrefined": [harm(BASE, group) for group in groups],
        },
        "kept": kept,
        "by_phase": {
            f"{name} in {when}": [harm(action, phase=phase, rank=slice(r, None)) for r in kept]
            for name, action in ACTIONS.items()
            for when, phase in {"prefill": PREFILL, "decode": DECODE}.items()
        },
    }
    for name, found in swept(run, gates, phase="decode", reference=model).items():
        scores[name].update(found)
    results["without_heaviest"]["experts"] = results["without_lightest"]["experts"] = pair
    return results


def draw(figure: Any, results: Results) -> None:
    ranks = list(range(1, len(results["weights"]) + 1))
    plots = [
        ("by_rank", ranks, "One rank, in every layer", "rank by the router's weight"),
        ("by_layer", results["layers"], "Some layers", "layers"),
        ("by_phase", results["kept"], "One phase", "experts kept refined"),
    ]
    for axes, (name, x, title, x_label) in zip(panels(figure, 3, height=3.8), plots, strict=True):
        for case, points in results[name].items():
            style = {
                "color": f"C{int('unrefined' in case)}",
                "ls": "--" if "prefill" in case else "-",
            }
            line(axes, x, [point["kl"] for point in points], case, **style)
        log_axis(axes, "y")
        label(axes, title, x_label, "KL from every expert refined (nats)", xticks=x)
        axes.tick_params(labelsize="small")
