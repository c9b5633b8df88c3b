"""Gates with state beside stateless ones that refine as much, as ratios from alternating runs."""

import argparse
import statistics
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

import moejax
from moejax.evaluation.speed import Workload, seconds

DEPTH = 32


class Budgeted(moejax.Gate):
    """Moves the level of `Neurons` toward a budget."""

    neurons: moejax.Neurons
    budget: float
    needs_neurons = True

    def init(self, candidates: moejax.Candidates) -> Any:
        return self.neurons.level

    def update(self, candidates: moejax.Candidates, level: Array) -> tuple[Array, Array]:
        mask = self.neurons.replace(level=level)(candidates)
        spent = candidates.count(mask).sum() / mask.shape[2]
        return mask, level * jnp.exp(0.1 * (spent / self.budget - 1))


class Surprised(moejax.Gate):
    """Refines the experts whose logits are furthest above their running means."""

    count: int

    def init(self, candidates: moejax.Candidates) -> Any:
        return candidates.router_logits

    def update(self, candidates: moejax.Candidates, means: Array) -> tuple[Array, Array]:
        assert candidates.router_logits is not None
        change = candidates.router_logits - means
        own = jnp.take_along_axis(change, candidates.experts, axis=1) + 1e-3 * candidates.weights
        rank = jnp.sum(own[:, None] > own[..., None], axis=2)
        return rank < self.count, means + 0.1 * change


def matching(model: moejax.Model, neurons: Any, tokens: int) -> Budgeted:
    """Moves the budget toward that at which so short a run refines as much as `neurons`."""

    def refined(gate: moejax.Gate) -> float:
        (workload := Workload(model, gate, DEPTH)).decode(tokens)()
        return workload.mean_refined

    gate = Budgeted(neurons, wanted := refined(neurons))
    for _ in range(2):
        gate = gate.replace(budget=gate.budget * wanted / refined(gate))
    return gate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--budget", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=8, help="decoded in each run")
    parser.add_argument("--rounds", type=int, default=64)
    parser.add_argument("--prompt-tokens", type=int, default=128)
    options = parser.parse_args()
    model = moejax.load(options.store)
    neurons: Any = model.gate(f"neurons:{options.budget}")
    pairs: list[tuple[Any, Any]] = [
        (f"neurons:{options.budget}", matching(model, neurons, options.tokens)),
        (f"top:{options.budget}", Surprised(options.budget)),
    ]
    for stateless, stateful in pairs:
        pair = [Workload(model, gate, DEPTH) for gate in (stateless, stateful)]
        for phase, tokens, rounds in [
            (Workload.decode, options.tokens, options.rounds),
            (Workload.prefill, options.prompt_tokens, max(2, options.rounds // 8)),
        ]:
            times = [[seconds(phase(each, tokens)) for each in pair] for _ in range(1 + rounds)][1:]
            low, middle, high = statistics.quantiles([old / new for old, new in times])
            rate = tokens / statistics.median(old for old, _ in times)
            print(
                f"{type(stateful).__name__}, {phase.__name__}: {middle:.3f}x (quartiles {low:.3f}"
                f" and {high:.3f}) of {stateless}'s {rate:.0f} tokens/s"
            )
        print(f"  in decode it refines {pair[1].mean_refined:.2f} for {pair[0].mean_refined:.2f}")


if __name__ == "__main__":
    main()
