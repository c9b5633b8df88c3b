"""The host's refinement call alone, at large models' shapes, on a pool far larger than the cache.

Each call adds the residual to the given base gate and up, applies SwiGLU and multiplies by high
down, for randomly drawn experts. Calls alternate with a measurement of plain read bandwidth.
"""

import argparse
import functools
import os
import statistics
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from host_ffi import Host
from host_ffi.timing import read_bandwidth
from moejax import REFINE
from moejax.backends.cpu import CpuExperts, Mapped
from moejax.evaluation.speed import seconds
from moejax.models.backend import Choices, ExpertPool
from moejax.resplit.formats import Layout
from moejax.resplit.recipe import load_recipe
from moejax.resplit.synthetic import random_matrices

SHAPES = {"DeepSeek-V3": (7168, 2048), "Qwen3-235B": (4096, 1536)}
# Tokens, and experts refined for each.
CASES = [(1, 1), (1, 2), (1, 4), (1, 8), (4, 2), (32, 2), (512, 2)]
generator = np.random.default_rng(0)


def last_level_cache_bytes() -> int:
    """Summed over the machine's caches of the highest level."""
    caches = {}
    for cache in Path("/sys/devices/system/cpu").glob("cpu*/cache/index*"):
        level, cpus, size = (
            (cache / name).read_text().strip() for name in ("level", "shared_cpu_list", "size")
        )
        caches[level, cpus] = int(size.removesuffix("K")) * 1024
    top = max((level for level, _ in caches), default=None)
    return sum(size for (level, _), size in caches.items() if level == top)


def write_stack(backend: CpuExperts, path: Path, layout: Layout, count: int) -> Mapped:
    """One random matrix, repeated: its copies are still different memory."""
    matrix = random_matrices(layout, 1)
    with path.open("wb") as file:
        for _ in range(count):
            matrix.tofile(file)
        os.fsync(file.fileno())
    return backend.open(path, layout)


@jax.jit(static_argnums=0)
def refine(
    backend: CpuExperts, pool: ExpertPool, location: jax.Array, experts: jax.Array, x: jax.Array
) -> jax.Array:
    """One call for each entry of `experts`, each waiting for the one before, as layers do."""

    def layer(carried: jax.Array, chosen: jax.Array) -> tuple[jax.Array, None]:
        choices = Choices(location, 0, chosen, jnp.full_like(chosen, REFINE))
        base = jnp.full((*chosen.shape, pool.gate_up_residual.layout.rows), carried)
        mixed = backend.finish(pool, choices, x, base, jnp.ones(chosen.shape))
        return jnp.tanh(mixed[0, 0]), None

    return jax.lax.scan(layer, jnp.float32(0), experts)[0]


def refine_and_wait(*arguments: object) -> None:
    refine(*arguments).block_until_ready()


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    backend, recipe = CpuExperts(Host.choose(threads=options.threads)), load_recipe(options.recipe)
    width, inner = SHAPES[name]
    residual = recipe.layouts("gate_up", 2 * inner, width)["gate_up_residual"]
    high = recipe.layouts("down", width, inner)["down_high"]
    expert_bytes = residual.nbytes + high.nbytes
    count = max(options.experts, 10 * last_level_cache_bytes() // expert_bytes + 1)
    stacks = [
        write_stack(backend, folder / f"{i}.bin", layout, count)
        for i, layout in enumerate([residual, high])
    ]
    pool = ExpertPool(None, stacks[1], gate_up_residual=stacks[0], down_high=stacks[1])
    print(f"\n{name}: {count} experts, {count * expert_bytes / 1e9:.1f} GB, {backend.host}")
    print("tokens  refined  ms a call   GB/s  share of read bandwidth (range)  GMAC/s")
    for tokens, refined in CASES:
        calls = max(1, count // (tokens * refined))
        # Successive choices walk a shuffled pool, so that no call finds its experts in the cache.
        experts = np.resize(generator.permutation(count), (calls, tokens, refined))
        x = generator.standard_normal((tokens, width), np.float32)
        arguments = jax.device_put((pool, np.arange(count)[None], experts, x))
        read = np.mean([len(np.unique(each)) for each in experts]) * expert_bytes
        times, shares = [], []
        run = functools.partial(refine_and_wait, backend, *arguments)
        run()
        for _ in range(options.rounds):
            bandwidth = read_bandwidth(backend.host, [stack.mapping for stack in stacks])
            times.append(seconds(run) / calls)
            shares.append(read / times[-1] / bandwidth)
        time, products = statistics.median(times), tokens * refined * 3 * width * inner
        share = f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
        print(
            f"{tokens:6}  {refined:7}  {time * 1e3:9.3f}  {read / time / 1e9:5.1f}  {share:31}"
            f"  {products / time / 1e9:6.0f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--experts", type=int, default=128, help="in the pool, at least")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), options)


if __name__ == "__main__":
    main()
