"""Table 10 and Figure 12b: where each system keeps its experts, and a device that holds fewer."""

from pathlib import Path
from typing import Any

import numpy as np
from harness.figures import Results, label, line, panels
from harness.run import Run

import moejax
from rapidmoe.host_work import WHOLE, HostWork
from rapidmoe.measures import budget


def footprints(model: str | Path, recipe: str) -> Results:
    """Bytes of experts, by the paper's account: a baseline's host keeps what the device caches."""
    split, unsplit = (moejax.plan(model, "paper", recipe=r).footprint for r in (recipe, WHOLE))
    whole, base, refinement = unsplit.base_bytes, split.base_bytes, split.refinement_bytes
    host = {"KTransformers": whole, "MoE-APEX": whole + base, "RESplit": refinement}
    return {"device_bytes": base, "host_bytes": host, "store_bytes": base + refinement}


def measure(run: Run) -> Results:
    work, settings, gate = HostWork(run), run.settings, f"umia:{budget(run):g}"
    sweep: Results = {"RESplit": [], "whole experts": []}
    for share in settings.device_shares:
        refined, missed = work.routing(gate, share)
        # A refined miss needs base gate and up, which are two thirds of a base, but not low down.
        base = missed * np.where(refined, 2 / 3, 1)
        sweep["RESplit"].append(work.cost(refinement=refined, base=base))
        _, missed = work.routing(gate, share * work.bytes["base"] / work.bytes["whole"])
        sweep["whole experts"].append(work.cost(whole=missed))
    return {
        "memory": {
            "this model": footprints(run.inputs.model.folder, settings.recipe),
            settings.large_model: footprints(settings.large_model, "paper"),
        },
        "device_shares": settings.device_shares,
        "sweep": sweep,
    }


def draw(figure: Any, results: Results) -> None:
    *grid, last = panels(figure, 3)
    for axes, (model, each) in zip(grid, results["memory"].items(), strict=True):
        sizes = np.array([*each["host_bytes"].values()]) / 1e9
        axes.bar_label(axes.bar(list(each["host_bytes"]), sizes), fmt="%.3g")
        title = f"{model}: {each['device_bytes'] / 1e9:.3g} GB on the device"
        axes.margins(y=0.1)
        axes.tick_params(axis="x", labelsize="small")
        label(axes, title, "", "experts on the host (GB)")
    for name, points in results["sweep"].items():
        times = [1e3 * np.array(point["host_seconds"]) for point in points]
        line(last, 100 * np.array(results["device_shares"]), times, name)
    x_label = "device memory (% of all bases)"
    label(last, "this model, decoding", x_label, "the host's time (ms a token)", ylim=(0, None))
