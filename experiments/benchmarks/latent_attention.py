"""The host's latent attention alone, at DeepSeek-V3's widths, beside the same in plain JAX.

Both compute in float32, so a large matrix product in XLA shows what the cores can do.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from host_ffi import Host
from moejax.backends.cpu import cpu_backend
from moejax.backends.reference import ReferenceBackend
from moejax.evaluation.speed import seconds
from moejax.models.backend import Backend
from moejax.models.batch import Batch
from moejax.models.cache import LayerState, empty_cache
from moejax.models.families import family_of
from moejax.models.shapes import UNLIMITED
from moejax.store.shapes import find_config

CASES = [(1, 512), (1, 4096), (1, 32768), (128, 4096)]  # New tokens, and the context with them.
LAYERS, SIDE = 8, 2048
CONFIG = find_config("deepseek-v3") | {"num_hidden_layers": LAYERS}
MODEL = family_of(CONFIG).architecture(CONFIG)
LATENT: Any = MODEL.mixers[0]
[(NAME, STATE)] = MODEL.states.items()
HEAD_DIM = sum(LATENT.states()[NAME].widths)


def layer_timer(backend: Backend, tokens: int, context: int) -> Callable[[], float]:
    cache = empty_cache(MODEL, backend.ops, context)
    caches, table = [cache.arrays[NAME]], cache.tables[UNLIMITED]
    batch = Batch.prompt(jnp.zeros(tokens, jnp.int32))
    batch = dataclasses.replace(batch, position=batch.position + context - tokens)
    shape = tokens, LATENT.heads + 1, HEAD_DIM
    inputs = jax.random.normal(jax.random.key(0), shape), LATENT.rotary(batch.position)

    @jax.jit(donate_argnums=0)
    def run(
        cache: jax.Array, batch: Batch, qkv: jax.Array, rotary: jax.Array
    ) -> tuple[jax.Array, object]:
        def layer(cache: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
            state = LayerState(STATE, cache, table, index)
            heads, _, cache = backend.ops.attend(state, batch, qkv, rotary, LATENT.scale)
            return cache, heads

        return jax.lax.scan(layer, cache, jnp.arange(LAYERS))

    def step() -> None:
        caches.append(jax.block_until_ready(run(caches.pop(), batch, *inputs))[0])

    return lambda: seconds(step) / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, host, square = parser.parse_args().rounds, Host.choose(), jnp.ones((SIDE, SIDE))
    print(f"{host}\ntokens  context  ms a layer  GMAC/s  of a matrix product  times plain JAX")
    for tokens, context in CASES:
        timers = [layer_timer(b, tokens, context) for b in (cpu_backend(host), ReferenceBackend())]
        timers.append(lambda: seconds(lambda: (square @ square).block_until_ready()))
        times = [[timer() for timer in timers] for _ in range(1 + rounds)][1:]
        pairs = LATENT.heads * tokens * (context - (tokens - 1) / 2)
        products = pairs * (2 * HEAD_DIM - LATENT.rotary.width)
        rows = [(ours, products / ours * peak / SIDE**3, twin / ours) for ours, twin, peak in times]
        time, share, ratio = map(statistics.median, zip(*rows, strict=True))
        rate = products / time / 1e9
        print(f"{tokens:6} {context:8} {1e3 * time:11.2f} {rate:7.0f} {share:20.0%} {ratio:16.1f}")


if __name__ == "__main__":
    main()
