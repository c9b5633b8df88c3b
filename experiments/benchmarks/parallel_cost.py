"""What slots and replanning cost a decode step. Run it with `moejax launch -n N`.

Each policy has a model of its own, and they take turns on the same random prompts.
"""

import argparse
import statistics
import time
from typing import Any

import jax
import numpy as np

import moejax
from moejax.engine.context import Context
from moejax.engine.requests import Request


def step_seconds(model: Any, prompts: list[np.ndarray], tokens: int, gate: str) -> float:
    """The median over the steps in which every prompt is decoding."""
    requests = [Request(prompt, model.gate(gate), tokens) for prompt in prompts]
    updates = Context.sized_for(model.executor, requests).run(requests)
    times = [time.perf_counter() for index, _ in updates if index == 0]
    return float(np.median(np.diff(times)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--policies", nargs="+", default=["vexpert", "waterfill", "exact"])
    parser.add_argument("--gate", default="top:3")
    parser.add_argument("--sequences", type=int, default=8, help="for each device")
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    mesh = moejax.distributed.init()
    settings: dict[str, dict[str, Any]] = {"no slots": {"policy": "vanilla", "slots": 0}}
    settings |= {policy: {"policy": policy} for policy in options.policies}
    models = {
        name: moejax.load(options.store, mesh=mesh, **each) for name, each in settings.items()
    }
    vocabulary = models["no slots"].architecture.vocabulary
    prompts = list(
        np.random.default_rng(0).integers(vocabulary, size=(options.sequences * mesh.size, 1))
    )
    rounds = [
        {
            name: step_seconds(model, prompts, options.tokens, options.gate)
            for name, model in models.items()
        }
        for _ in range(options.rounds)
    ]
    for name, model in models.items() if jax.process_index() == 0 else ():
        ratios, load = [each[name] / each["no slots"] for each in rounds], model.describe()
        print(
            f"{name:10} {statistics.median(each[name] for each in rounds) * 1e3:6.1f} ms a step,"
            f" {statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f});"
            f" balance {load['balance']:.3f}; planning {load['planning_s'] * 1e3:.2f} ms,"
            f" of which waited for {load['waiting_for_plan_s'] * 1e3:.2f} ms"
        )


if __name__ == "__main__":
    main()
