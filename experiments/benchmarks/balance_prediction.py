"""Can an earlier layer's routing, in the same step, choose a layer's copies in time to prefetch?

    python experiments/benchmarks/balance_prediction.py TRACE... --devices 32

A linear map from one layer's choices to another's is fitted by ridge regression on the tokens of
steps at least LAG old. It corrects the counts of the latest such step by how the earlier layer
has changed since. Distance 0 is that step's counts, uncorrected. Every layer fills one slot.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.evaluation.balance import load_traces
from moejax.evaluation.traces import common_experts
from moejax.vexpert.copies import fill_slot, no_copies
from moejax.vexpert.division import divide, level
from moejax.vexpert.placement import Placement, Topology, balance_of
from moejax.vexpert.policies import LAG

TOKENS, STEPS, RIDGE = 1024, 20, 10.0


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, 0, None))
def device_loads(
    counts: Int[Array, " E"], predicted: Float[Array, " E"], homes: Int[Array, "N R"]
) -> Int[Array, " N"]:
    guess = jnp.rint(jnp.maximum(predicted, 0)).astype(jnp.int32)
    copies = fill_slot(no_copies(guess, jnp.ones(len(guess), bool), homes, 1), 0, margin=True)
    plan = Placement(copies.slots, jnp.zeros(copies.slots.shape), True, homes)
    return divide(counts, plan, level).sum(axis=1)


def mean_balance(steps: list[Int[np.ndarray, "T L K"]], topology: Topology, distance: int) -> float:
    layers, experts = topology.layers, topology.experts
    gram = np.tile(RIDGE * np.eye(experts), (layers - distance, 1, 1))
    cross, known, balances = np.zeros_like(gram), np.zeros((layers, experts)), []

    def choices(ids: Int[np.ndarray, "T L K"]) -> Float[np.ndarray, "L T E"]:
        chosen = np.zeros((layers, len(ids), experts), np.float32)
        np.put_along_axis(chosen, ids.swapaxes(0, 1).astype(int), 1, axis=2)
        return chosen

    for step, ids in enumerate(steps):
        if step >= LAG:
            old = choices(steps[step - LAG])
            earlier, known = old[: layers - distance], old.sum(axis=1)
            gram += earlier.mT @ earlier
            cross += earlier.mT @ old[distance:]
        counts, predicted = choices(ids).sum(axis=1), known.astype(float)
        if distance:
            change = (counts - known)[:-distance, None]
            predicted[distance:] += (change @ np.linalg.solve(gram, cross))[:, 0]
        loads = device_loads(counts.astype(np.int32), predicted, topology.homes)
        balances.append(balance_of(np.asarray(loads)).mean())
    return float(np.mean(balances))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--devices", type=int, default=32)
    options = parser.parse_args()
    traces, random = load_traces(options.traces), np.random.default_rng(0)
    workloads = [trace.topk_ids for trace in traces if trace.topk_ids is not None]
    if len(workloads) < len(traces):
        parser.error("prediction needs each token's topk_ids, not counts")
    topology = Topology(traces[0].layers, common_experts(traces), options.devices)
    orders = {
        "drawn": [w[random.choice(len(w), TOKENS, False)] for w in workloads for _ in range(STEPS)],
        "recorded": [w[i * TOKENS :][:TOKENS] for w in workloads for i in range(len(w) // TOKENS)],
    }
    for order, steps in orders.items():
        print(order, *(f"distance {d}: {mean_balance(steps, topology, d):.3f}" for d in range(4)))


if __name__ == "__main__":
    main()
