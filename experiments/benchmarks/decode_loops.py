"""The decode loop beside variations of itself, as ratios from alternating runs.

The variations are a user's own `scan`, eight prompts at once, other gates, four times too many
threads, and a busy neighbour.
"""

import argparse
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable

import jax
import numpy as np

import moejax
from host_ffi import available_cores
from moejax.evaluation.speed import Workload, seconds
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder

TOKENS = 128
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell the story of the Hanseatic League.",
    "What is 17 times 23? Show your steps.",
    "Écris un poème sur la mer.",
    "How do I bake sourdough bread?",
    "Compare index funds with bonds.",
    "Describe how vaccines train the immune system.",
]


def own_loop(model: moejax.Model, gate: str) -> Callable[[], float]:
    workload = Workload(model, gate)
    return lambda: TOKENS / seconds(workload.decode(TOKENS))


def users_scan(
    model: moejax.Model, gate: str, prompts: list[str] | list[list[int]]
) -> Callable[[], float]:
    @functools.partial(jax.jit, donate_argnames="cache")
    def decode(params: Decoder, gate: moejax.Gate, cache: Cache, tokens: jax.Array) -> object:
        def body(carry: tuple[Cache, jax.Array], _: None) -> tuple[object, jax.Array]:
            logits, cache, routing = model.step(params, *carry, gate)
            return (cache, logits.argmax(-1)), routing.refined

        return jax.lax.scan(body, (cache, tokens), length=TOKENS)  # type: ignore[arg-type]

    # Without the chat template, whose system prompt would give these runs a longer context.
    ids = [model.encode(prompt, chat=False) for prompt in prompts]

    def rate() -> float:
        logits, cache = model.prefill(model.new_cache(len(ids), 256), ids, gate)
        arguments = model.params, model.gate(gate), cache, logits.argmax(-1).astype(np.int32)
        return len(ids) * TOKENS / seconds(lambda: jax.block_until_ready(decode(*arguments)))

    return rate


def beside_a_neighbour(rate: Callable[[], float]) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            return rate()
        finally:
            neighbour.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a calibrated store")
    parser.add_argument("--gate", default="neurons:2")
    parser.add_argument("--others", nargs="*", default=["all", "neurons:1", "impact:3", "top:2"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model, cores = moejax.load(options.store), available_cores()
    baseline = own_loop(model, options.gate)
    variations: dict[str, Callable[[], float]] = {
        "a user's scan": users_scan(model, options.gate, PROMPTS[:1]),
        "8 prompts, in total": users_scan(model, options.gate, PROMPTS),
        **{gate: own_loop(model, gate) for gate in options.others},
        f"{4 * cores} threads": own_loop(
            moejax.load(options.store, threads=4 * cores), options.gate
        ),
        "one thread": own_loop(moejax.load(options.store, threads=1), options.gate),
        "a busy neighbour": functools.partial(beside_a_neighbour, baseline),
    }
    baseline()
    for name, rate in variations.items():
        rate()
        pairs = [(rate(), baseline()) for _ in range(options.rounds)]
        ratios = [theirs / ours for theirs, ours in pairs]
        print(
            f"{name:20} {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            f" of {statistics.median(ours for _, ours in pairs):.0f} tokens/s",
            flush=True,
        )


if __name__ == "__main__":
    main()
