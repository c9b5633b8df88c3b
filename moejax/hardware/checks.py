"""Checks each kernel, and the whole exchange, against the reference on this machine's devices."""

import contextlib
import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from host_ffi import Host, instruction_sets
from host_ffi.exchange import STALLED, Link, host_held
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import CpuOps, cpu_backend, host_devices
from moejax.backends.hybrid.memory import Division
from moejax.backends.hybrid.ops import DeviceOps
from moejax.backends.hybrid.settings import Hybrid
from moejax.backends.reference import ReferenceBackend
from moejax.engine.executor import Executor
from moejax.hardware.cases import CASES, gaussian
from moejax.hardware.random_experts import RandomExperts, run_layer
from moejax.models.architecture import RoutedExperts
from moejax.models.backend import Backend, Ops
from moejax.models.batch import Batch
from moejax.models.mixers.delta_rule import DeltaRule
from moejax.models.shapes import PAGE
from moejax.models.tables import encode_rows, open_table
from moejax.resplit.codebooks import distinct_formats
from moejax.resplit.formats import Format, Layout, Packed
from moejax.resplit.synthetic import random_matrices
from moejax.umia.base import BASE, REFINE, SKIP
from moejax.umia.gates import Top

TWIN = ReferenceBackend(emulate_rounding=True)
# The twin rounds alike, but a near-tie may fall the other way. Rounding itself is a noise of 0.9%,
# which one such tie can bring to an expert's second product, and a whole model to every product.
_KERNEL, _EXPERTS, _WHOLE_MODEL = 0.002, 0.009, 0.08
_MASK = np.arange(3 * 72).reshape(1, 3, 72) % 5 < 2
# Settings, how the gate decides, and the tokens of a step.
_EXCHANGES: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "all of the base held": ({"device_memory": "100%"}, {}, 1),
    "half held, a gate with norms": ({"device_memory": "50%"}, {"norms": True}, 21),
    "half held, a gate of neurons": ({"device_memory": "50%"}, {"neurons": _MASK}, 3),
    "misses fetched": ({"device_memory": "50%", "misses": "fetch"}, {}, 1),
}


class Check(NamedTuple):
    name: str
    limit: float
    error: float | None  # Of the worst row, relative to its norm. None if there is no number.
    failure: str | None = None  # What it raised.

    @property
    def ok(self) -> bool:
        return self.error is not None and self.error <= self.limit


class Trial(NamedTuple):
    name: str
    limit: float
    measure: Callable[[], float | None]

    def run(self) -> Check:
        try:
            return Check(self.name, self.limit, self.measure())
        except RuntimeError as error:  # From the compiler, the driver or the host.
            return Check(self.name, self.limit, None, str(error)[:500])


def relative_error(actual: Any, expected: Any) -> float | None:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-30)
    worst = float(np.max(np.linalg.norm(actual - expected, axis=-1) / sizes))
    return worst if math.isfinite(worst) else None


def trials(settings: Hybrid, kernels: Kernels, host: Host, devices: int) -> Iterator[Trial]:
    """They run on JAX's default device, and the last on all `devices`."""
    partial = functools.partial
    for name, format in distinct_formats().items():
        yield Trial(f"host products, {name} bits", _KERNEL, partial(_host_products, host, format))
        yield Trial(f"device products, {name} bits", _KERNEL, partial(_products, kernels, format))
    yield Trial("device products, unpacked", _KERNEL, partial(_dense_products, kernels))
    yield Trial("top-k and top-p", _KERNEL, partial(_sampling, kernels))
    ops = DeviceOps(kernels, Link(host, settings.deadline), Division(1, 1))
    for tokens in (1, 37):
        for name, case in CASES.items():
            measure = partial(_against_twin, ops, partial(case, tokens))
            yield Trial(f"{name}, {tokens} at once", _KERNEL, measure)
    yield Trial("rows of a table on the host", _KERNEL, partial(_table, ops))
    for name, (changes, gate, tokens) in _EXCHANGES.items():
        changed = dataclasses.replace(settings, **changes)
        yield Trial(f"exchange, {name}", _EXPERTS, partial(_exchange, changed, host, gate, tokens))
    yield Trial("a stalled host ends at the deadline", 0, partial(_stall, settings, host))
    yield Trial("a whole model, cpu", _WHOLE_MODEL, partial(_model, cpu_backend(host), host))
    streaming = dataclasses.replace(settings, device_memory="50%", long_prompt=64, devices=devices)
    name = f"a whole model, hybrid, its prompt streamed, on {devices} of the devices"
    yield Trial(name, _WHOLE_MODEL, partial(_model, streaming, host))


def _on_host() -> Any:
    return jax.default_device(host_devices()[0])


@functools.cache
def _product_case(format: Format) -> tuple[Packed, list[np.ndarray], np.ndarray]:
    """Weights, inputs for decode and for prefill, and their products. No size is a whole block."""
    layout, x = Layout(75, 1200, format), gaussian(37, 1200)
    stack = Packed(random_matrices(layout, 2), layout)
    with _on_host():
        expected = np.asarray(jax.jit(TWIN.ops.linear)(stack, 1, x))
    return stack, [x[:1], x], np.concatenate([expected[:1], expected])


def _host_products(host: Host, format: Format) -> float | None:
    stack, inputs, expected = _product_case(format)
    backends = [CpuOps(Host(isa, host.threads)) for isa in instruction_sets()]
    with _on_host():
        found = [backend.linear(stack, 1, jnp.array(x)) for backend in backends for x in inputs]
    return relative_error(np.concatenate(found), np.tile(expected, (len(backends), 1)))


def _products(kernels: Kernels, format: Format) -> float | None:
    stack, inputs, expected = _product_case(format)
    multiply = functools.partial(kernels.multiply, stack.layout.tiling, stack.data.view(np.uint32))
    found = [multiply(np.ones((len(x), 1), np.int32), x, distinct=2)[:, 0] for x in inputs]
    return relative_error(np.concatenate(found), expected)


def _dense_products(kernels: Kernels) -> float | None:
    """For so many tokens that the matrix is unpacked first."""
    stack, (_, x), expected = _product_case(next(iter(distinct_formats().values())))
    words, many = stack.data.view(np.uint32), np.tile(x, (4, 1))
    found = kernels.multiply_dense(stack.layout.tiling, words, np.int32(1), many)
    return relative_error(found, np.tile(expected[1:], (4, 1)))


def _against_twin(ops: Ops, case: Callable[[Ops], Array]) -> float | None:
    with _on_host():
        expected = np.asarray(jax.jit(lambda: case(TWIN.ops))())
    return relative_error(jax.jit(lambda: case(ops))(), expected)


def _table(ops: Ops) -> float | None:
    rows = np.arange(37 * 16, dtype=np.int32).reshape(37, 16) * 7 % 100
    with tempfile.TemporaryDirectory() as folder:
        encode_rows(gaussian(100, 160)).tofile(path := Path(folder, "table"))
        table = open_table(path, 160)
        return relative_error(jax.jit(ops.look_up)(table, rows)[0], table.read(rows))


def _sampling(kernels: Kernels) -> float | None:
    odds = np.exp(-np.abs(3 * gaussian(3, 5000)))
    limits = np.array([40, 0, 900], np.int32), np.array([1, 0.9, 0.5], np.float32)
    twin = dataclasses.replace(kernels, mode="twin")
    return relative_error(*(each.least_kept(odds, *limits)[:, None] for each in (kernels, twin)))


def _small_experts() -> RandomExperts:
    return RandomExperts(200, RoutedExperts(count=6, per_token=3, width=72))


def _layers(
    experts: RandomExperts, executor: Executor, gate: dict[str, Any], tokens: int
) -> list[Any]:
    """One program on three different inputs, since a GPU records it and then replays it."""
    run, results = jax.jit(functools.partial(run_layer, executor.backend, **gate)), []
    for seed in range(3):
        actions = np.resize(np.roll([REFINE, BASE, BASE, SKIP, REFINE], seed), (tokens, 3))
        operands = experts.choose(tokens, seed=seed), actions, np.roll(experts.inputs(tokens), seed)
        results.append(jax.device_get(run(executor.params, *operands)))
    return results


def _exchange(settings: Hybrid, host: Host, gate: dict[str, Any], tokens: int) -> float | None:
    with _small_experts() as experts:
        with _on_host():
            expected = _layers(experts, experts.executor(TWIN, host), gate, tokens)
        found = _layers(experts, experts.executor(settings, host), gate, tokens)
    return relative_error(*([result.mixed for result in each] for each in (found, expected)))


def _stall(settings: Hybrid, host: Host) -> float:
    with _small_experts() as experts:
        hasty = dataclasses.replace(settings, device_memory="0%", deadline=0.05)
        executor = experts.executor(hasty, host)
        with host_held():
            return float(any(each.status != STALLED for each in _layers(experts, executor, {}, 1)))


def _model(backend: Backend | Hybrid, host: Host) -> float | None:
    """With every expert chosen and refined, no near-tie of the router's can part the backends."""

    def logits(executor: Executor) -> np.ndarray:
        ids, step = jnp.arange(PAGE + 3), jax.jit(executor.step)
        rows, cache, _ = step(
            executor.params, executor.caches.new(1, 256), Batch.prompt(ids), Top(3)
        )
        for token in ids[:3, None]:
            row, cache, _ = step(executor.params, cache, Batch.continuing(cache, token), Top(3))
            rows = np.concatenate([rows, row])
        return rows

    depth = max(3, backend.devices if isinstance(backend, Hybrid) else 1)
    shape, recurrent = RoutedExperts(count=3, per_token=3, width=72), DeltaRule(1, 2, 24, 40, 4)
    with RandomExperts(200, shape, depth=depth, first=recurrent) as experts:
        with _on_host():
            expected = logits(experts.executor(TWIN, host))
        with _on_host() if isinstance(backend, Backend) else contextlib.nullcontext():
            return relative_error(logits(experts.executor(backend, host)), expected)
