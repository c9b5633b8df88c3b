"""The host's attention alone, at real models' widths, beside the same in plain JAX.

A large float32 matrix product in XLA shows what the cores can do without integers.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from host_ffi import Host
from moejax.backends.cpu import cpu_backend
from moejax.backends.reference import ReferenceBackend
from moejax.evaluation.speed import seconds
from moejax.models.backend import Backend
from moejax.models.batch import Batch
from moejax.models.cache import LayerState
from moejax.models.shapes import PAGE, Pages


class Kind(NamedTuple):
    heads: int
    pages: Pages
    turned: int
    chosen: int = 0  # The most entries that a token sees, unless it sees all,
    block: int = 1  # in runs of so many.


KINDS = {
    "deepseek-v3": Kind(128, Pages(1, 1, (512, 64)), 64),
    "glm-5": Kind(64, Pages(1, 1, (512, 64)), 64, 2048),
    "qwen3.8": Kind(24, Pages(2, 2, (256,)), 64, 2048, 4),
    "gemma-4": Kind(16, Pages(2, 2, (512,)), 512),
}
CASES = [(1, 512), (1, 4096), (1, 32768), (128, 4096)]  # New tokens, and the context with them.
LAYERS, SIDE = 8, 2048


def random_choice(kind: Kind, positions: np.ndarray) -> np.ndarray:
    lists, generator = np.full((len(positions), kind.chosen), -1), np.random.default_rng(0)
    for own, position in zip(lists, positions, strict=True):
        blocks = generator.permutation((position + 1) // kind.block)[: kind.chosen // kind.block]
        entries = np.add.outer(np.sort(blocks) * kind.block, np.arange(kind.block)).ravel()
        own[: len(entries)] = entries
    return lists


def layer_timer(backend: Backend, kind: Kind, tokens: int, context: int) -> Callable[[], float]:
    pages, entry, table = kind.pages, backend.ops.entry(kind.pages), jnp.arange(context // PAGE)
    caches = [jnp.zeros((LAYERS, pages.heads, len(table), *entry.shape), entry.dtype)]
    positions = np.arange(context - tokens, context)
    batch = dataclasses.replace(
        Batch.prompt(jnp.zeros(tokens, jnp.int32)), position=jnp.array(positions)
    )
    shape = tokens, kind.heads + pages.planes * pages.heads, sum(pages.widths)
    qkv, rotary = (
        jax.random.normal(jax.random.key(0), shape),
        jnp.ones((tokens, 2, kind.turned // 2)),
    )
    chosen = jnp.array(random_choice(kind, positions)) if kind.chosen else None

    @jax.jit(donate_argnums=0)
    def run(
        cache: jax.Array, batch: Batch, qkv: jax.Array, chosen: jax.Array | None
    ) -> tuple[jax.Array, object]:
        def layer(cache: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
            state = LayerState(pages, cache, table[None], index)
            heads, _, cache = backend.ops.attend(state, batch, qkv, rotary, 0.04, chosen)
            return cache, heads[..., 0]

        return jax.lax.scan(layer, cache, jnp.arange(LAYERS))

    def step() -> None:
        caches.append(jax.block_until_ready(run(caches.pop(), batch, qkv, chosen))[0])

    return lambda: seconds(step) / LAYERS


def multiplications(kind: Kind, tokens: int, context: int) -> float:
    seen = np.minimum(np.arange(context - tokens, context) + 1, kind.chosen or context).sum()
    return seen * kind.heads * (2 * sum(kind.pages.widths) - kind.turned * (kind.pages.planes == 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=KINDS, default="deepseek-v3")
    parser.add_argument("--rounds", type=int, default=5)
    options, host, square = parser.parse_args(), Host.choose(), jnp.ones((SIDE, SIDE))
    kind, backends = KINDS[options.model], (cpu_backend(host), ReferenceBackend())
    print(f"{host}\ntokens  context  ms a layer  GMAC/s  of a matrix product  times plain JAX")
    for tokens, context in CASES:
        timers = [layer_timer(backend, kind, tokens, context) for backend in backends]
        timers.append(lambda: seconds(lambda: (square @ square).block_until_ready()))
        times = [[timer() for timer in timers] for _ in range(1 + options.rounds)][1:]
        products = multiplications(kind, tokens, context)
        rows = [(ours, products / ours * peak / SIDE**3, twin / ours) for ours, twin, peak in times]
        time, share, ratio = map(statistics.median, zip(*rows, strict=True))
        rate = products / time / 1e9
        print(f"{tokens:6} {context:8} {1e3 * time:11.2f} {rate:7.0f} {share:20.0%} {ratio:16.1f}")


if __name__ == "__main__":
    main()
