"""How long planning takes, with validation, when every layer must be planned anew.

python experiments/benchmarks/balance_speed.py
"""

import time

import numpy as np

from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import Topology
from moejax.vexpert.planner import Planner

LAYERS, TOKENS = 58, 2048  # Tokens for each device.
SKEWS = (0.5, 1.0, 2.0)  # The standard deviation of the logarithm of an expert's load.
SIZES = ((256, 64, 25), (2560, 640, 3))  # Experts, devices and repeats.


def milliseconds(policy: str, topology: Topology, skew: float, seed: int) -> float:
    """Of the plan that follows a change of workload."""
    random = np.random.default_rng(seed)
    odds = random.lognormal(0, skew, (2, LAYERS, topology.experts))
    old, new = random.multinomial(TOKENS * topology.devices, odds / odds.sum(-1, keepdims=True))
    planner = Planner(policy, topology, CostModel.load(), strict=True)
    before = planner.observe(old)
    start = time.perf_counter()
    after = planner.observe(new)
    elapsed = time.perf_counter() - start
    if all(map(np.array_equal, before, after)):
        raise RuntimeError(f"{policy} kept its plan, so no planning was timed")
    return elapsed * 1e3


def main() -> None:
    print("experts devices policy: median (greatest) ms at skews", *SKEWS)
    for experts, devices, repeats in SIZES:
        topology = Topology(LAYERS, experts, devices)
        for policy in ("vexpert:1", "waterfill"):
            times = [[milliseconds(policy, topology, s, n) for n in range(repeats)] for s in SKEWS]
            print(experts, devices, policy, *(f"{np.median(t):.1f} ({max(t):.1f})" for t in times))


if __name__ == "__main__":
    main()
