"""What a mesh costs in decode, and what slots save in prefill. Run it with `moejax launch -n N`.

Each setting has a model of its own, and they take turns on the same work. In prefill the routers'
choices are replaced by drawn ones, so that the load has a known balance.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.optimize
from jaxtyping import Int

import moejax
from moejax.distributed import job
from moejax.engine.context import Context
from moejax.engine.requests import Request
from moejax.vexpert.placement import Topology, balance_of

SETTINGS: dict[str, dict[str, Any]] = {
    "no slots": {"policy": "vanilla", "slots": 0},
    "waterfill": {},
    "four slots": {"slots": 4, "cluster": "bases"},
    "vexpert": {"policy": "vexpert"},
    "exact": {"policy": "exact"},
}


def decode_seconds(model: moejax.Model, sequences: int, options: argparse.Namespace) -> float:
    """For a step in which every prompt is decoding."""
    prompts = np.random.default_rng(0).integers(model.architecture.vocabulary, size=(sequences, 1))
    requests = [Request(prompt, model.gate(options.gate), options.tokens) for prompt in prompts]
    own = sequences // model.executor.caches.partitions
    sizes = {"sequences": own, "context": 256, "cache_tokens": 256 * own, "grows": False}
    updates = Context(model.executor, requests[0].gate, **sizes).run(requests)
    times = [time.perf_counter() for index, _ in updates if index == 0]
    return (times[-1] - times[0]) / (len(times) - 1)


def drawn_experts(
    topology: Topology, tokens: int, per_token: int, balance: float
) -> Int[np.ndarray, "L T K"]:
    """Experts differ in popularity, and in each layer one device's are favoured."""
    random, shape = np.random.default_rng(0), (topology.layers, 1, topology.experts)
    favoured = topology.home_of == np.arange(topology.layers)[:, None, None] % topology.devices
    lean, noise = (
        favoured * random.exponential(size=shape),
        random.gumbel(size=(shape[0], tokens, shape[2])),
    )

    def drawn(strength: float) -> np.ndarray:
        return np.argsort(-noise - strength * lean)[..., :per_token].astype(np.int32)

    def excess(strength: float) -> float:
        counts = np.stack([np.bincount(x.ravel(), minlength=shape[2]) for x in drawn(strength)])
        return balance_of(topology.home_loads(counts)).mean() - balance

    return drawn(scipy.optimize.brentq(excess, 0, 50, xtol=0.01) if excess(0) > 0 else 0)


def prefill_seconds(model: Any, experts: np.ndarray, options: argparse.Namespace) -> float:
    """For a step with a prompt on each device, once the plan has had time to follow."""
    devices, count = model.executor.mesh.size, experts.shape[1]
    ids = np.random.default_rng(0).integers(model.architecture.vocabulary, size=count)
    where = np.divmod(np.arange(count, dtype=np.int32), count // devices)
    fields: Any = np.int32(ids), *where, np.zeros(count, np.int32)
    batch = dataclasses.replace(moejax.Batch(*fields), evenly_divided=True, experts=experts)
    cache, gate = model.new_cache(devices, count // devices), model.gate(options.gate)
    while model.describe()["steps"] < 2:
        _, cache, _ = model.executor.run(cache, batch, gate)
    started = time.perf_counter()
    model.executor.run(cache, batch, gate)
    return time.perf_counter() - started


def compare(title: str, runs: dict[str, Callable[[], float]], models: Any, rounds: int) -> None:
    """Rates are relative to the first's. A first, untimed round compiles."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + rounds):
        for name, run in runs.items():
            seconds[name].append(job.gather(run())[0])
    for name, own in seconds.items() if jax.process_index() == 0 else ():
        ratios = np.divide(next(iter(seconds.values())), own)[1:]
        balance = f"; balance {models[name].describe()['balance']:.3f}" if name in models else ""
        print(
            f"{title}, {name}: {statistics.median(own[1:]) * 1e3:.0f} ms a step, a rate of"
            f" {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}){balance}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS)[:3])
    parser.add_argument("--gate", help="default: the store's")
    parser.add_argument("--sequences", type=int, default=8, help="for each device, in decode")
    parser.add_argument("--tokens", type=int, default=16, help="to decode; 0 leaves decode out")
    parser.add_argument("--prompt", type=int, default=128, help="tokens on each device")
    parser.add_argument("--balances", nargs="*", type=float, default=[0.65, 1], help="in prefill")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    mesh = moejax.distributed.init()
    sequences = options.sequences * mesh.size

    def load() -> dict[str, Any]:
        return {n: moejax.load(options.store, mesh=mesh, **SETTINGS[n]) for n in options.settings}

    if options.tokens:
        models, alone = load(), None if jax.process_index() else moejax.load(options.store, "cpu")
        runs = {"one process": lambda: decode_seconds(alone, sequences, options) if alone else 0}
        runs |= {
            n: functools.partial(decode_seconds, m, sequences, options) for n, m in models.items()
        }
        compare("Decode", runs, models, options.rounds)
    for balance in options.balances:
        some = next(iter((models := load()).values()))
        topology, tokens = some.executor.placements.planner.topology, options.prompt * mesh.size
        experts = drawn_experts(topology, tokens, some.architecture.experts.per_token, balance)
        runs = {
            n: functools.partial(prefill_seconds, m, experts, options) for n, m in models.items()
        }
        compare(f"Prefill at a balance of {balance:g}", runs, models, options.rounds)


if __name__ == "__main__":
    main()
