"""Measures the host's kernels, for `plan`. Weights come from memory, as a large model's do."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from host_ffi.timing import timed_stages
from moejax.engine.executor import Executor
from moejax.evaluation.speed import seconds
from moejax.hardware.measure import median_seconds
from moejax.hardware.processors import BITS, TOKENS, padded_weights, record_bytes
from moejax.hardware.random_experts import RandomExperts, repeated
from moejax.hardware.work import Work, layer_work
from moejax.models.architecture import GroupedQuery, Latent, RoutedExperts
from moejax.models.backend import Ops
from moejax.models.batch import CHUNKS, Batch
from moejax.models.cache import empty_cache
from moejax.models.layer import Layer
from moejax.models.mixers import Mixer
from moejax.models.mixers.delta_rule import DeltaRule
from moejax.models.rotary import Rotary
from moejax.resplit.codebooks import codebooks
from moejax.resplit.formats import Layout, Packed
from moejax.resplit.recipe import load_recipe
from moejax.store.manifest import stored_layouts
from moejax.store.synthetic import plain_architecture, random_dense
from moejax.umia.base import REFINE, SKIP

_ROUNDS, _MATRICES, _CALLS = 3, 64, 200
_SHARE = 1 / 4  # Of the neurons, when they are scattered.
_FILLER = 0x3C  # As a code or as both bytes of a scale, it is nothing unusual.
_RECORD_STAGES = "residual gate and up", "high down"


def kernel_rates(experts: RandomExperts, executor: Executor) -> Iterator[dict[str, Any]]:
    """The fields of `KernelRates`, as they are measured on the `cpu` backend."""
    ops, width = executor.backend.ops, experts.architecture.width
    for bits in BITS:
        layout = Layout(experts.architecture.experts.width, width, _format(bits))
        yield {f"products_per_s_{bits}_bits": _packed(ops, layout)}
    for name, share in [("scattered", _SHARE), ("whole", 1)]:
        yield {f"{name}_bytes_per_s": [_records(experts, executor, n, share) for n in TOKENS]}
    yield {"float_products_per_s": _floats(ops, experts.inputs(CHUNKS[-1]))}
    yield _mixers(ops, width)
    yield {"call_s": _call(ops)}


def _format(bits: int) -> Any:
    return codebooks()[str(bits)].formats[0]


def _packed(ops: Ops, layout: Layout) -> list[float]:
    """Products a second, for each number of tokens. Each run has matrices of its own."""
    count = _MATRICES * 6 // sum(layout.tiling.half_bits)
    stack = Packed(jnp.full((count, layout.tiles, layout.tile_bytes), _FILLER, jnp.uint8), layout)

    @jax.jit
    def run(stack: Packed, indices: Array, x: Array) -> Array:
        return jax.lax.map(lambda index: ops.linear(stack, index, x)[0, 0], indices)

    parts = np.split(np.arange(count), np.array([4, 6, 7]) * count // 8)
    inputs = [jnp.ones((tokens, layout.columns)) for tokens in TOKENS]
    cases = zip(parts, inputs, strict=True)
    times = median_seconds(*(functools.partial(run, stack, *case) for case in cases))
    products = np.multiply(TOKENS, [len(part) for part in parts]) * padded_weights(layout)
    return (products / times).tolist()


def _records(experts: RandomExperts, executor: Executor, picks: int, share: float) -> float:
    """Bytes a second, counted for each of the tokens that pick a record."""
    shape = experts.architecture.experts
    tokens = 1 if picks == 1 else round(picks / share)
    layers = shape.count // shape.per_token if picks == 1 else 1
    active = min(shape.per_token, max(256 // tokens, 2))
    chosen = np.arange(layers * shape.per_token, dtype=np.int32).reshape(layers, 1, -1)
    actions = np.tile(np.where(np.arange(shape.per_token) < active, REFINE, SKIP), (tokens, 1))
    marks = np.random.default_rng(0).random((*actions.shape, shape.width)) < share
    operands = chosen.repeat(tokens, axis=1), actions, experts.inputs(tokens), marks
    stages = _stages(functools.partial(repeated(executor), *jax.device_put(operands)))
    read = layers * marks[:, :active].sum() / shape.width * record_bytes(experts.layouts["neurons"])
    return float(read / sum(stages.get(name, 0) for name in _RECORD_STAGES))


def _floats(ops: Ops, x: np.ndarray) -> float:
    stack = jnp.ones((1, 128, x.shape[1]))
    [time] = median_seconds(functools.partial(jax.jit(ops.linear), stack, 0, jnp.asarray(x)))
    return len(x) * stack.size / time


def _mixers(ops: Ops, width: int) -> dict[str, float]:
    """From a prompt through each of three kinds, with as many heads as suit the width."""
    heads, rotary = 8 * max(width // 1792, 1), Rotary(64, 1e4)
    mixers: list[Mixer] = [
        GroupedQuery(heads, heads // 8, 128, 0.1, rotary, norms="head", gated=True),
        Latent(heads, 512, 256, 128, 128, 0.1, rotary),
        DeltaRule(heads // 2, heads, 128, 128, 4),
    ]
    works, runs = zip(*(_prompt(ops, mixer) for mixer in mixers), strict=True)
    work = Work(*np.sum(works, axis=0).tolist())
    stages = {name: sum(each.get(name, 0) for each in runs) for run in runs for name in run}
    attending, recurring = stages.pop("attention"), stages.pop("delta rule")
    rest = sum(time for name, time in stages.items() if not name.startswith(("linear", "router")))
    return {
        "attention_products_per_s": work.attention_products / attending,
        "recurrent_values_per_s": work.recurrent_values / recurring,
        "values_per_s": work.values / rest,
    }


def _prompt(ops: Ops, mixer: Mixer) -> tuple[Work, dict[str, float]]:
    plain, tokens = plain_architecture(128, RoutedExperts(1, 1, 16), 1), CHUNKS[-1]
    architecture = dataclasses.replace(plain, mixers=(mixer,))
    weights = random_dense(architecture, stored_layouts(architecture, load_recipe("default")))

    @jax.jit
    def run(weights: Any, x: Array) -> Array:
        layer, batch = Layer(architecture, ops, weights), Batch.prompt(jnp.zeros(tokens, int))
        cache = empty_cache(architecture, ops, tokens)
        return mixer(layer, x, cache, batch, mixer.prepare(batch))[0]

    x = np.random.default_rng(0).standard_normal((tokens, plain.width), np.float32)
    stages = _stages(functools.partial(run, *jax.device_put((weights, x))))
    return layer_work(architecture, 0, tokens, 0), stages


def _call(ops: Ops) -> float:
    """A norm and a product that is just large enough for all threads, and a sum."""
    layout = Layout(1024, 128, _format(6))
    stack = Packed(jnp.full((1, layout.tiles, layout.tile_bytes), _FILLER, jnp.uint8), layout)

    @jax.jit
    def run(stack: Packed, x: Array) -> Array:
        def step(_: Array, x: Array) -> Array:
            normed, _ = ops.rms_norm(jnp.ones_like(x), 0, x, 1e-6)
            return x + jnp.tanh(ops.linear(stack, 0, normed)[:, :128])

        return jax.lax.fori_loop(0, _CALLS, step, x)

    return median_seconds(functools.partial(run, stack, jnp.ones((1, 128))))[0] / _CALLS


def _stages(run: Callable[[], Any]) -> dict[str, float]:
    """The median seconds of each kernel's stage, and of XLA's own work."""
    jax.block_until_ready(run())
    rounds = []
    for _ in range(_ROUNDS):
        with timed_stages() as stages:
            total = seconds(lambda: jax.block_until_ready(run()))
        times = {name: stage.seconds for name, stage in stages.items()}
        rounds.append(times | {"XLA": total - sum(times.values())})
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
