"""Figure 12a and the offloading baselines: the host's bytes and time for a decoded token.

Every system that caches experts has as many bytes of the device as all the bases take. From the
cached baseline, the ablation adds split routing (S), UMIA (U) and the residual split (R).
"""

from typing import Any

import numpy as np
from harness.figures import Results, bars, label, panels
from harness.run import Run

from rapidmoe.host_work import HostWork
from rapidmoe.measures import budget, counts


def measure(run: Run) -> Results:
    work, [fixed] = HostWork(run), counts(run, [run.settings.fixed_share])
    share_held = work.bytes["base"] / work.bytes["whole"]
    top, missed = work.routing(f"top:{fixed}", share_held)
    umia, _ = work.routing(adaptive := f"umia:{budget(run):g}", share_held)
    systems = {
        "no expert cached": work.cost(whole=np.ones_like(missed)),
        f"MoE-APEX, top:{fixed}": work.cost(whole=missed & top, base=missed & ~top),
        "the most used cached": work.cost(whole=missed),
        f"+ S, top:{fixed}": work.cost(whole=top),
        f"+ U, {adaptive}": work.cost(whole=umia),
        "+ R": work.cost(refinement=umia),
    }
    cache = {"share_held": share_held, "share_missed": missed.mean()}
    return {"systems": systems, "cache": cache, "bytes": work.bytes, "seconds": work.seconds}


def draw(figure: Any, results: Results) -> None:
    (left, right), systems = panels(figure, 2, height=2.8), results["systems"]
    bars(left, {name: [each["host_bytes"] / 1e6, 0] for name, each in systems.items()}, 0)
    label(left, "Counted", "weights that the host reads (MB a token)", "")
    bars(right, {name: 1e3 * np.array(each["host_seconds"]) for name, each in systems.items()}, 1)
    label(right, "Counts × measured times", "the host's time (ms a token)", "", yticks=[])
