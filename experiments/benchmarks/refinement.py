"""The host's refinement alone, at large models' shapes, on a pool far larger than the cache.

Each call is the job that a GPU gives the host: add the residual to the given base gate and up,
apply SwiGLU, and multiply by high down, for randomly drawn experts and neurons. The cases take
turns with each other, and with a measurement of plain read bandwidth.
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from host_ffi import Host
from host_ffi.exchange import Job, Link
from host_ffi.timing import timed_stages
from moejax import REFINE
from moejax.backends.cpu import cpu_backend, host_stacks
from moejax.engine.executor import Executor
from moejax.hardware.measure import host_bandwidth
from moejax.hardware.random_experts import RandomExperts
from moejax.models.architecture import RoutedExperts
from moejax.models.backend import ExpertPool


class Case(NamedTuple):
    recipe: str
    tokens: int
    experts: int  # For each token.
    worth: float  # The experts' worth of neurons that are refined among them.


SHAPES = {"DeepSeek-V3": (7168, 2048), "Qwen3-235B": (4096, 1536), "Granite": (1024, 512)}
CASES = [
    Case("by-expert", 1, 3, 3),
    Case("default", 1, 3, 3),
    Case("default", 1, 8, 1),
    Case("default", 1, 8, 2),
    Case("by-expert", 512, 3, 3),
    Case("default", 512, 3, 3),
    Case("default", 512, 8, 1),
]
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


@jax.jit(static_argnums=0)
def refine(
    link: Link, pool: ExpertPool, locations: Array, x: Array, experts: Array, masks: Array | None
) -> Array:
    """One job for each entry of `experts`, each waiting for the one before, as layers do."""

    def layer(x: Array, own: tuple[Array, Array | None]) -> tuple[Array, None]:
        chosen, neurons = own
        every = jnp.ones(chosen.shape, bool)
        routing = locations, chosen, every * REFINE, ~every, every * 1.0
        job = Job(*host_stacks(pool), pool.activation.describe(), *routing, neurons, every)
        base = jnp.full((*chosen.shape, pool.gate_up.layout.rows), x[0, 0])
        pending, x = link.submit(job, x, base, every, through=x)
        return x + 1e-3 * jnp.tanh(link.wait(pending, x)[0]), None

    return jax.lax.scan(layer, x, (experts, masks))[0]


def timer(executor: Executor, link: Link, case: Case) -> Callable[[], tuple[float, float]]:
    """It gives the host's seconds and bytes for one call."""
    architecture, params = executor.architecture, executor.params
    count, inner = architecture.experts.count, architecture.experts.width
    shape = max(1, count // (case.tokens * case.experts)), case.tokens, case.experts
    x = generator.standard_normal((case.tokens, architecture.width), np.float32)

    def run() -> tuple[float, float]:
        # Successive choices walk a shuffled pool, so that no call finds its experts in the cache.
        experts, masks = np.resize(generator.permutation(count), shape), None
        if case.worth < case.experts:
            masks = generator.random((*shape, inner)) < case.worth / case.experts
        with timed_stages() as stages:
            refine(link, params.pool, params.location[0], x, experts, masks).block_until_ready()
        return tuple(np.sum(list(stages.values()), axis=0) / len(experts))

    return run


def measure(name: str, options: argparse.Namespace) -> None:
    host, (width, inner) = Host.choose(threads=options.threads), SHAPES[name]
    count = max(options.experts, 20 * last_level_cache_bytes() // (width * inner))
    cases = [case for case in CASES if case.tokens == 1 or not options.decode]
    with contextlib.ExitStack() as stack:
        executors = {
            recipe: stack.enter_context(
                RandomExperts(width, RoutedExperts(count, 8, inner), recipe)
            ).executor(cpu_backend(host), host)
            for recipe in ("default", "by-expert")
        }
        timers = [timer(executors[case.recipe], Link(host, 600), case) for case in cases]
        table = [
            (host_bandwidth(executors["by-expert"], host), [run() for run in timers])
            for _ in range(1 + options.rounds)
        ][1:]
    print(f"\n{name}: {count} experts, {host}")
    print("recipe     tokens  experts  refined  ms a call  of the first (range)  of read bandwidth")
    for index, case in enumerate(cases):
        first = next(n for n, other in enumerate(cases) if other.tokens == case.tokens)
        times = [row[index][0] for _, row in table]
        ratios = [row[index][0] / row[first][0] for _, row in table]
        shares = [row[index][1] / row[index][0] / bandwidth for bandwidth, row in table]
        print(
            f"{case.recipe:9}  {case.tokens:6}  {case.experts:7}  {case.worth:7g}"
            f"  {1e3 * statistics.median(times):9.3f}  {statistics.median(ratios):5.2f}"
            f" ({min(ratios):.2f} to {max(ratios):.2f})  {statistics.median(shares):17.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), metavar="|".join(SHAPES))
    parser.add_argument("--decode", action="store_true", help="only the cases of one token")
    parser.add_argument("--experts", type=int, default=128, help="in the pool, at least")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for name in options.shapes:
        measure(name, options)


if __name__ == "__main__":
    main()
