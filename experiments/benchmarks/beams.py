"""Beam search beside as many independent sequences, as ratios from alternating runs.

The search is that of examples/beam_search.py. The independent sequences decode greedily under the
same kind of `scan`, from prompts with different endings.
"""

import argparse
import functools
import runpy
import statistics
from pathlib import Path
from typing import Any

import jax
import numpy as np

import moejax
from moejax.evaluation.speed import seconds
from moejax.models.cache import Cache
from moejax.models.shapes import PAGE

search = runpy.run_path(str(Path(__file__).parents[2] / "examples/beam_search.py"))["search"]
_OWN = 16  # The tokens in which the independent sequences' prompts differ.


@functools.partial(jax.jit, static_argnames=("model", "steps"), donate_argnames="cache")
def greedy(
    model: moejax.Model, params: Any, gate: Any, cache: Cache, logits: Any, steps: int
) -> Any:
    def extend(carry: tuple[Cache, jax.Array], _: None) -> tuple[Any, None]:
        logits, cache, _routing = model.step(params, carry[0], carry[1].argmax(-1), gate)
        return (cache, logits), None

    return jax.lax.scan(extend, (cache, logits), length=steps)[0]


def compare(model: moejax.Model, ids: np.ndarray, options: argparse.Namespace) -> str:
    """The common part of the prompts runs once. Each independent sequence then has a copy of it."""
    width, steps, gate = options.width, options.steps, model.gate(options.gate)
    common, endings = ids[: -width * _OWN], list(ids[-width * _OWN :].reshape(width, -1))
    capacity = -(-(len(common) + _OWN + steps) // PAGE) * PAGE
    _, one = model.prefill(model.new_cache(1, capacity), [common], gate)
    arrays = {name: np.concatenate([each] * width, axis=2) for name, each in one.arrays.items()}
    apart = model.new_cache(width, capacity)
    apart = apart.replace(arrays=jax.device_put(arrays), lengths=one.lengths.repeat(width))
    all_logits, apart = model.prefill(apart, endings, gate)
    logits, one = model.prefill(one, endings[:1], gate)
    no_stops = np.zeros(0, np.int32)

    def timed(run: Any, cache: Cache, *rest: Any) -> float:
        cache = jax.block_until_ready(jax.tree.map(jax.numpy.copy, cache))
        return seconds(lambda: jax.block_until_ready(run(model, model.params, gate, cache, *rest)))

    forked = model.fork(one, [0] * width)
    pairs = [
        (timed(search, forked, logits, no_stops, steps), timed(greedy, apart, all_logits, steps))
        for _ in range(1 + options.rounds)
    ][1:]
    ratios = [theirs / ours for ours, theirs in pairs]
    return (
        f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        f" of {width * steps / statistics.median(theirs for _, theirs in pairs):.0f} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("text", type=Path)
    parser.add_argument("--contexts", type=int, nargs="+", default=[112, 2032])
    parser.add_argument("--gate", default="neurons:2")
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model, text = moejax.load(options.store), options.text.read_text(encoding="utf-8-sig")
    for context in options.contexts:
        [ids] = model.windows(text, 1, context + (options.width - 1) * _OWN)
        print(f"{context:6} tokens of context: {compare(model, ids, options)}", flush=True)


if __name__ == "__main__":
    main()
