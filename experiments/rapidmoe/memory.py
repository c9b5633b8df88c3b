"""Table 10 and Figure 12b: where each system keeps its experts, and a device that holds fewer."""

from typing import Any

import numpy as np
from harness.figures import Results, label, line, panels
from harness.run import Run

from rapidmoe.host_work import HostWork, expert_bytes
from rapidmoe.measures import budget


def footprints(experts: int, sizes: dict[str, int]) -> Results:
    """Bytes of experts, by the paper's account: a baseline's host keeps what the device caches."""
    whole, base, refinement = (experts * sizes[kind] for kind in ("whole", "base", "refinement"))
    host = {"KTransformers": whole, "MoE-APEX": whole + base, "RESplit": refinement}
    return {"device_bytes": base, "host_bytes": host, "store_bytes": base + refinement}


def measure(run: Run) -> Results:
    work, settings, paper = HostWork(run), run.settings, run.settings.paper
    architecture, gate = run.inputs.model.architecture, f"umia:{budget(run):g}"
    sweep: Results = {"RESplit": [], "whole experts": []}
    for share in settings.device_shares:
        refined, missed = work.routing(gate, share)
        # A refined miss needs base gate and up, which are two thirds of a base, but not low down.
        base = missed * np.where(refined, 2 / 3, 1)
        sweep["RESplit"].append(work.cost(refinement=refined, base=base))
        _, missed = work.routing(gate, share * work.bytes["base"] / work.bytes["whole"])
        sweep["whole experts"].append(work.cost(whole=missed))
    count = len(architecture.sparse_layers) * architecture.experts.count
    width, inner = paper["expert_shape"]
    theirs = expert_bytes(width, inner, "paper")
    return {
        "memory": {
            "this model": footprints(count, work.bytes),
            "DeepSeek-V3": footprints(paper["experts"], theirs),
        },
        "device_shares": settings.device_shares,
        "sweep": sweep,
    }


def draw(figure: Any, results: Results) -> None:
    *grid, last = panels(figure, 3)
    for axes, (model, each) in zip(grid, results["memory"].items(), strict=True):
        sizes = np.array([*each["host_bytes"].values()]) / 1e9
        axes.bar_label(axes.bar(list(each["host_bytes"]), sizes), fmt="%.3g")
        title = f"{model[0].upper()}{model[1:]}, {each['device_bytes'] / 1e9:.3g} GB on the device"
        axes.margins(y=0.1)
        axes.tick_params(axis="x", labelsize="small")
        label(axes, title, "", "experts on the host (GB)")
    for name, points in results["sweep"].items():
        times = [1e3 * np.array(point["host_seconds"]) for point in points]
        line(last, 100 * np.array(results["device_shares"]), times, name)
    x_label = "device memory (% of all bases)"
    label(last, "This model, decoding", x_label, "the host's time (ms a token)", ylim=(0, None))
