"""Table 8 and Figures 8 and 12b on the paper's machine and models, as `moejax.plan` estimates them.

Nothing runs. The baseline has whole 4-bit experts, of which the GPUs cache as many as fit.
"""

from typing import Any

import numpy as np
from harness.figures import Results, label, panels
from harness.run import Run

import moejax
from moejax import InputError
from moejax.umia.latency import fit_latency
from rapidmoe.host_work import WHOLE


def estimate(settings: Any, model: str) -> Results:
    def plan(recipe: str, refined: list[int], share: float | None = None) -> Results:
        memory, gates = None if share is None else f"{share:%}", [f"top:{r}" for r in refined]
        found = moejax.plan(
            model, settings.hardware, recipe=recipe, gates=gates, devices=gpus, device_memory=memory
        )
        if share is None and not found.estimates:
            raise InputError(f"{model} on {settings.hardware}: {found.notes[0]}")
        return found.footprint._asdict() | {
            "rates": [e._asdict() for e in found.estimates.values()]
        }

    paper = settings.paper.get(model) if settings.hardware == "paper" else None
    gpus = paper and paper["gpus"]
    by_refined = plan(settings.recipe, list(range(settings.most_refined + 1)))["rates"]
    prefill = [1 / each["prefill_tokens_per_s"] for each in by_refined]
    sweep = [plan(settings.recipe, [settings.refined], share) for share in settings.device_shares]
    split = plan(settings.recipe, [settings.refined])
    return {
        "baseline": plan(WHOLE, [0]),
        "RESplit": split,
        "layer_s_by_refined": (decode := [each["decode_layer_s"] for each in by_refined]),
        "fitted": fit_latency(prefill, decode).model_dump(),
        "sweep": [*(each for each in sweep if each["rates"]), split],
        "paper": paper,
    }


def measure(run: Run) -> Results:
    models = {model: estimate(run.settings, model) for model in run.settings.models}
    return {"models": models, "backend": {"backend": "plan"}}


def draw(figure: Any, results: Results) -> None:
    (first, second, third), models = panels(figure, 3), results["models"]
    places = np.arange(len(models))
    for shift, system, color in [(-0.2, "baseline", "gray"), (0.2, "RESplit", "C2")]:
        ours = [each[system]["rates"][0]["decode_tokens_per_s"] for each in models.values()]
        theirs = [
            each["paper"]["decode"][system] if each["paper"] else np.nan for each in models.values()
        ]
        first.bar(places + shift, ours, 0.4, color=color, label=system)
        first.plot(places + shift, theirs, "kD", label="the paper's" * (shift > 0))
    first.set_xticks(places, list(models))
    first.margins(y=0.3)
    for name, each in models.items():
        second.plot(1e3 * np.array(each["layer_s_by_refined"]), "o-", label=name)
        rates = [point["rates"][0]["decode_tokens_per_s"] for point in each["sweep"]]
        third.plot([100 * point["base_share"] for point in each["sweep"]], rates, "o-", label=name)
    label(first, "Estimated", "", "decode rate (tokens/s)")
    label(second, "Estimated", "experts refined, r", "a layer, in decode (ms)", ylim=(0, None))
    label(third, "Estimated", "bases on the GPUs (%)", "decode rate (tokens/s)", ylim=(0, None))
