"""Measures bandwidths, the exchange and a layer's latency, on random experts."""

import functools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from host_ffi import Host
from host_ffi.exchange import Job
from host_ffi.memory import memory_limit
from host_ffi.timing import read_bandwidth
from moejax.engine.executor import Executor
from moejax.engine.hybrid import free_bytes
from moejax.errors import HostError
from moejax.evaluation.speed import seconds
from moejax.files import cache_folder
from moejax.hardware.random_experts import RandomExperts, repeated
from moejax.umia.base import BASE, REFINE, SKIP
from moejax.umia.latency import Capacity, LatencyModel, fit_latency

_ROUNDS, _LAYERS, _PREFILL_TOKENS, _EXCHANGES = 3, 16, 32, 200
_PRODUCT_TOKENS = 256


def own_profile_path() -> Path:
    return cache_folder() / "hardware.toml"


def own_capacity() -> Capacity:
    gpus = jax.local_devices() if jax.default_backend() == "gpu" else []
    free = min(map(free_bytes, gpus), default=0)
    return Capacity(memory_bytes=memory_limit(), gpus=len(gpus), gpu_bytes=free)


def median_seconds(*runs: Callable[[], Any]) -> list[float]:
    """Of each run, taken in turns, after a round that compiles them."""
    rounds = [
        [seconds(lambda run=run: jax.block_until_ready(run())) for run in runs]  # type: ignore[misc]
        for _ in range(1 + _ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def host_bandwidth(executor: Executor, host: Host) -> float:
    pool = executor.params.pool
    mappings = [stack.mapping for stack in (pool.refinement, pool.down_high) if stack]
    return statistics.median(read_bandwidth(host, mappings) for _ in range(_ROUNDS))


def products_per_second(experts: RandomExperts, executor: Executor, *, on_device: bool) -> float:
    """In a step that is long enough to be bound by arithmetic."""
    architecture, tokens = experts.architecture, _PRODUCT_TOKENS
    chosen, x = jax.device_put((experts.choose(1, tokens), experts.inputs(tokens)))
    # Beside a GPU, the host's only work is to refine, which takes as many products as a base.
    action = REFINE if executor.backend.name == "hybrid" and not on_device else BASE
    actions = jnp.full(chosen.shape[1:], action)
    [time] = median_seconds(functools.partial(repeated(executor), chosen, actions, x))
    return chosen.size * 3 * architecture.width * architecture.experts.width / time


def measure_layer(
    experts: RandomExperts, executor: Executor
) -> tuple[LatencyModel, dict[str, Any]]:
    """Times a layer with each number of experts refined, and fits (σ, η, r*) to that."""
    per_token = experts.architecture.experts.per_token
    layer_seconds = functools.partial(_layer_seconds, experts, executor)
    curve = [np.where(np.arange(per_token) < r, REFINE, BASE) for r in range(per_token + 1)]
    host_side = np.where(curve[2] == REFINE, REFINE, SKIP)
    *decode, host_alone = layer_seconds(1, _LAYERS, [(each, None) for each in (*curve, host_side)])
    prefill = layer_seconds(_PREFILL_TOKENS, 1, [(each, None) for each in curve])
    figures: dict[str, Any] = {"decode_layer_s": decode, "prefill_layer_s": prefill}
    if executor.backend.name == "hybrid":
        # The host's side alone still has the base product and the exchange that start it.
        figures["layer_over_slower_side"] = decode[2] / max(decode[0], host_alone)
    return fit_latency(prefill, decode), figures


def measure_neurons(experts: RandomExperts, executor: Executor) -> LatencyModel:
    """As `measure_layer`, with each number of experts' worth of neurons scattered over them all."""
    shape = experts.architecture.experts
    every, noise = np.full(shape.per_token, REFINE), np.random.default_rng(0).random

    def curve(tokens: int, layers: int) -> list[float]:
        ranks = noise((tokens, shape.per_token, shape.width)) * shape.per_token
        cases = [(every, ranks < r) for r in range(shape.per_token + 1)]
        return _layer_seconds(experts, executor, tokens, layers, cases)

    return fit_latency(curve(_PREFILL_TOKENS, 1), curve(1, _LAYERS))


def _layer_seconds(
    experts: RandomExperts,
    executor: Executor,
    tokens: int,
    layers: int,
    cases: Sequence[tuple[np.ndarray, np.ndarray | None]],
) -> list[float]:
    """A case has every token's actions, and perhaps the neurons to refine."""
    chosen, x = jax.device_put((experts.choose(layers, tokens), experts.inputs(tokens)))
    run = functools.partial(repeated(executor), chosen)
    placed = jax.device_put([(np.tile(actions, (tokens, 1)), x, mask) for actions, mask in cases])
    times = median_seconds(*(functools.partial(run, *each) for each in placed))
    return [time / layers for time in times]


def exchange_seconds(executor: Any) -> float:
    """A submit and its wait, with a token's input and no expert to compute."""
    link, shape = executor.setup.link, (1, executor.architecture.experts.per_token)

    @jax.jit
    def run(params: Any, x: Array) -> Array:
        pool, nothing = params.pool, jnp.zeros(shape, jnp.int32)
        stacks = [(each.handle, each.layout.describe()) for each in (pool.gate_up, pool.down)]
        job = Job(
            [*stacks, None, None],
            False,
            pool.activation.describe(),
            nothing[0],
            nothing,
            nothing,
            nothing > 0,
            nothing * 1.0,
        )

        def exchange(_: Array, x: Array) -> Array:
            pending, x = link.submit(job, x, through=x, even_if_empty=True)
            reply, status = link.wait(pending, x)
            return jnp.where(status == 0, x + reply, jnp.nan)

        return jax.lax.fori_loop(0, _EXCHANGES, exchange, x, unroll=10)

    once = functools.partial(
        run, executor.params, np.ones((1, executor.architecture.width), np.float32)
    )
    [time] = median_seconds(once)
    if not np.isfinite(once()).all():
        raise HostError("an empty exchange failed")
    return time / _EXCHANGES


def device_bandwidths(experts: RandomExperts, executor: Any) -> dict[str, float]:
    """Bytes a second of plain reads, of the decode kernel, and of fetches from the pool."""
    pool, setup = executor.params.pool, executor.setup
    held, layout = pool.held.arrays()["gate_up"], pool.gate_up.layout
    chosen = jnp.asarray(experts.choose(_LAYERS, 1))

    @jax.jit
    def read(stack: Array) -> Array:
        # Each pass depends on the last, so that none can be left out.
        def add(_: Array, total: Array) -> Array:
            return jnp.sum(stack ^ total, dtype=jnp.uint32)

        return jax.lax.fori_loop(0, _LAYERS, add, jnp.uint32(0), unroll=True)

    @jax.jit
    def multiply(stack: Array, chosen: Array, x: Any) -> list[Array]:
        call = functools.partial(setup.kernels.multiply, layout.tiling, stack, distinct=len(stack))
        return [call(matrices, x) for matrices in chosen]

    @jax.jit
    def fetch(handle: Array) -> Any:
        every = jnp.arange(len(held))
        started = setup.link.start_fetch(jnp.zeros_like(held), handle, 0, every, every)
        return setup.link.finish_fetch(*started)[1]

    reading, multiplying, fetching = median_seconds(
        functools.partial(read, held),
        functools.partial(multiply, held, chosen, setup.kernels.round(experts.inputs(1))),
        functools.partial(fetch, pool.gate_up.handle),
    )
    return {
        "device_bytes_per_s": _LAYERS * held.nbytes / reading,
        "decode_kernel_bytes_per_s": chosen.size * layout.nbytes / multiplying,
        "upload_bytes_per_s": held.nbytes / fetching,
        "device_products_per_s": products_per_second(experts, executor, on_device=True),
    }
