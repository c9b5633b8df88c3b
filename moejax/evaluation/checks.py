"""Checks each kernel, and the whole exchange, against the reference on this machine's devices."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from host_ffi import Host, instruction_sets
from host_ffi.exchange import STALLED, host_held
from kernels_pallas.kernels import Kernels
from moejax.evaluation.bench_layer import RandomExperts, run_layer
from moejax.models.architecture import RoutedExperts
from moejax.models.batch import Batch
from moejax.resplit.codebooks import distinct_formats
from moejax.resplit.formats import Layout, Packed
from moejax.resplit.synthetic import random_matrices
from moejax.runtime.cpu import CpuBackend
from moejax.runtime.engine import Engine
from moejax.runtime.hybrid.settings import Hybrid
from moejax.runtime.hybrid.weights import tiling
from moejax.runtime.reference import ReferenceBackend
from moejax.umia.base import BASE, REFINE
from moejax.umia.gates import Top

TWIN = ReferenceBackend(emulate_rounding=True)
# The twin rounds alike, but a near-tie may fall the other way. Rounding itself is a noise of 0.9%.
_ONE_PRODUCT, _EXPERTS, _WHOLE_MODEL = 0.002, 0.005, 0.05
# Settings, whether the gate needs norms, and the tokens of a step.
EXCHANGES: dict[str, tuple[dict[str, Any], bool, int]] = {
    "all of the base held": ({"device_memory": "100%"}, False, 1),
    "half held, a gate with norms": ({"device_memory": "50%"}, True, 21),
    "streamed": ({"device_memory": "50%", "long_prompt": 16}, False, 21),
}
# Beside the kernels these are the layers of experts, the stall, and a whole model on two backends.
CHECK_COUNT = len(distinct_formats()) * 2 + len(EXCHANGES) + 3


class Check(NamedTuple):
    name: str
    error: float | None  # Of the worst row, relative to its norm. None if it is not a number.
    limit: float

    @property
    def ok(self) -> bool:
        return self.error is not None and self.error <= self.limit


def relative_error(actual: Any, expected: Any) -> float | None:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    worst = float(np.max(np.linalg.norm(actual - expected, axis=-1) / sizes))
    return worst if math.isfinite(worst) else None


def _on_host() -> Any:
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def check_products(kernels: Kernels, device: jax.Device, threads: int) -> Iterator[Check]:
    """Decode and prefill, for each format, on every instruction set and on the device."""
    x = np.random.default_rng(0).standard_normal((37, 600), np.float32)
    hosts = [CpuBackend(Host(isa, threads)) for isa in instruction_sets()]
    for name, format in distinct_formats().items():
        stack = Packed(random_matrices(layout := Layout(75, 600, format), 2), layout)
        with _on_host():
            expected = np.asarray(jax.jit(TWIN.linear)(stack, 1, x))
            found = [host.linear(stack, 1, jnp.array(x[:n])) for host in hosts for n in (1, len(x))]
        expected = np.concatenate([expected[:1], expected])
        error = relative_error(np.concatenate(found), np.tile(expected, (len(hosts), 1)))
        yield Check(f"host products, {name} bits", error, _ONE_PRODUCT)

        words = jax.device_put(np.asarray(stack.data).view(np.uint32), device)
        multiply = functools.partial(kernels.multiply, tiling(layout), words, distinct=2)
        found = [multiply(np.ones((n, 1), np.int32), x[:n])[:, 0] for n in (1, len(x))]
        error = relative_error(np.concatenate(found), expected)
        yield Check(f"device products, {name} bits", error, _ONE_PRODUCT)


def check_backends(settings: Hybrid, host: Host) -> Iterator[Check]:
    with RandomExperts(200, RoutedExperts(count=6, per_token=3, width=72)) as experts:
        with _on_host():
            reference = experts.engine(TWIN, host)
        for name, (changes, norms, tokens) in EXCHANGES.items():
            engine = experts.engine(dataclasses.replace(settings, **changes), host)
            actions = np.resize([REFINE, BASE, BASE, 0, REFINE], (tokens, 3))
            operands = experts.choose(tokens), actions, experts.inputs(tokens)
            with _on_host():
                expected, _ = _layer(reference, *operands, norms=norms)
            found, _ = _layer(engine, *operands, norms=norms)
            yield Check(f"exchange, {name}", relative_error(found.mixed, expected.mixed), _EXPERTS)

        hasty = dataclasses.replace(settings, device_memory="0%", deadline=0.05)
        engine = experts.engine(hasty, host)
        with host_held():
            stalled = _layer(engine, *operands)[1] == STALLED
        yield Check("a stalled host ends at the deadline", float(not stalled), 0)

    # With every expert chosen, no near-tie of the router's can come between the backends.
    with RandomExperts(200, RoutedExperts(count=3, per_token=3, width=72)) as experts:
        with _on_host():
            expected = _logits(experts.engine(TWIN, host))
            found = _logits(experts.engine(CpuBackend(host), host))
        yield Check("a whole model, cpu", relative_error(found, expected), _WHOLE_MODEL)
        found = _logits(experts.engine(settings, host))
        yield Check("a whole model, hybrid", relative_error(found, expected), _WHOLE_MODEL)


def _layer(engine: Engine, *operands: Any, norms: bool = False) -> Any:
    run = jax.jit(functools.partial(run_layer, engine.backend, norms=norms))
    return jax.device_get(run(engine.params, *operands))


def _logits(engine: Engine) -> np.ndarray:
    """Of a prompt that is longer than a page, and of a decode step after it."""
    ids, step = jnp.arange(131), jax.jit(engine.step)
    prompt, cache, _ = step(engine.params, engine.new_cache(1, 256), Batch.prompt(ids), Top(3))
    token, _, _ = step(engine.params, cache, Batch.continuing(cache, ids[:1]), Top(3))
    return np.concatenate([prompt, token])
