"""The microbenchmark of Appendix B.3: copies from the host, all-to-all, and the two together."""

import concurrent.futures
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from moejax.errors import InputError
from moejax.vexpert.cost import CostModel, Link

SIZES = (2**14, 2**17, 2**20, 2**22, 2**24)


class Timings(NamedTuple):
    """Samples are the bytes that one device receives, and the seconds that took."""

    copies: list[tuple[int, float]]
    exchanges: list[tuple[int, float]]
    contended_exchange: float  # The largest exchange again, while the largest copy runs.
    contended_copy: float


def fit_links(cost: CostModel, timings: Timings) -> CostModel:
    """A cost model with both links and η (Equation 7) replaced by measured ones.

    η is the delay to all-to-all for each second in which both transfers ran.
    """
    delay = max(timings.contended_exchange - max(timings.exchanges)[1], 0)
    overlap = min(timings.contended_copy, timings.contended_exchange)
    links = {"host_link": Link.fit(timings.copies), "exchange": Link.fit(timings.exchanges)}
    return cost.model_copy(update=links | {"contention": delay / overlap})


def time_links(
    devices: Sequence[jax.Device], sizes: Sequence[int] = SIZES, repeats: int = 9
) -> Timings:
    """Median times, with every device busy at once. Each process of a cluster must call it."""
    if len(devices) < 2:
        raise InputError("timing all-to-all needs two devices; on a CPU, set JAX_NUM_CPU_DEVICES")
    mesh, spec = jax.sharding.Mesh(np.array(devices), "devices"), PartitionSpec("devices")
    local = NamedSharding(mesh, spec)
    swap = jax.jit(
        jax.shard_map(
            lambda rows: jax.lax.all_to_all(rows, "devices", 0, 0),
            mesh=mesh,
            in_specs=spec,
            out_specs=spec,
        )
    )

    def transfers(size: int) -> tuple[int, Callable[[], object], Callable[[], object]]:
        count, width = len(devices), -(-size // len(devices))
        # JAX would share an aligned array with a CPU device, and copy nothing.
        source = np.ones(count * width + 1, np.uint8)[1:].reshape(count, width)

        def copy() -> jax.Array:
            return jax.make_array_from_callback((count * count, width), local, lambda _: source)

        rows = copy()
        return source.size, copy, lambda: swap(rows)

    copies, exchanges = [], []
    for size in sorted(sizes):
        size, copy, exchange = transfers(size)
        copies.append((size, statistics.median([_seconds(copy) for _ in range(repeats + 1)][1:])))
        times = [_seconds(exchange) for _ in range(repeats + 1)]
        exchanges.append((size, statistics.median(times[1:])))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        together = [list(pool.map(_seconds, (exchange, copy))) for _ in range(repeats)]
    return Timings(copies, exchanges, *np.median(together, axis=0).tolist())


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start
