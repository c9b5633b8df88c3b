"""The host's latent attention alone, at DeepSeek-V3's widths, beside the same in plain JAX.

Both compute in float32, so a large matrix product in XLA shows what the cores can do.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp

from host_ffi import Host
from moejax.backends.cpu import CpuBackend
from moejax.backends.reference import ReferenceBackend
from moejax.evaluation.speed import seconds
from moejax.models.backend import Backend
from moejax.models.batch import PAGE, Batch, Cache
from moejax.models.families import family_of
from moejax.store.shapes import find_config

CASES = [(1, 512), (1, 4096), (1, 32768), (128, 4096)]  # New tokens, and the context with them.
LAYERS, SIDE = 8, 2048
CONFIG = find_config("deepseek-v3") | {"num_hidden_layers": LAYERS}
MODEL = family_of(CONFIG).architecture(CONFIG)


def layer_timer(backend: Backend, tokens: int, context: int) -> Callable[[], float]:
    attention = MODEL.attention
    caches = [Cache.around(backend.new_pages(MODEL, context // PAGE), 1)]
    batch = Batch.prompt(jnp.zeros(tokens, jnp.int32))
    batch = dataclasses.replace(batch, position=batch.position + context - tokens)
    shape = tokens, attention.heads + 1, attention.head_dim
    inputs = jax.random.normal(jax.random.key(0), shape), attention.rotary(batch.position)

    @jax.jit(donate_argnums=0)
    def run(cache: Cache, batch: Batch, qkv: jax.Array, rotary: jax.Array) -> tuple[Cache, object]:
        def layer(cache: Cache, index: jax.Array) -> tuple[Cache, jax.Array]:
            heads, cache = backend.attend(cache, index, batch, qkv, rotary, attention.scale)
            return cache, heads

        return jax.lax.scan(layer, cache, jnp.arange(LAYERS))

    def step() -> None:
        caches.append(jax.block_until_ready(run(caches.pop(), batch, *inputs))[0])

    return lambda: seconds(step) / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, host, square = parser.parse_args().rounds, Host.choose(), jnp.ones((SIDE, SIDE))
    attention = MODEL.attention
    print(f"{host}\ntokens  context  ms a layer  GMAC/s  of a matrix product  times plain JAX")
    for tokens, context in CASES:
        timers = [layer_timer(b, tokens, context) for b in (CpuBackend(host), ReferenceBackend())]
        timers.append(lambda: seconds(lambda: (square @ square).block_until_ready()))
        times = [[timer() for timer in timers] for _ in range(1 + rounds)][1:]
        pairs = attention.heads * tokens * (context - (tokens - 1) / 2)
        products = pairs * (2 * attention.head_dim - attention.rotary.width)
        rows = [(ours, products / ours * peak / SIDE**3, twin / ours) for ours, twin, peak in times]
        time, share, ratio = map(statistics.median, zip(*rows, strict=True))
        rate = products / time / 1e9
        print(f"{tokens:6} {context:8} {1e3 * time:11.2f} {rate:7.0f} {share:20.0%} {ratio:16.1f}")


if __name__ == "__main__":
    main()
