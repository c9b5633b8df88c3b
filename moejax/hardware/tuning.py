"""Searches for the kernels' fastest block sizes, one size at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kernels_pallas.attention import Attending
from kernels_pallas.blocks import Blocks
from kernels_pallas.kernels import Kernels
from moejax.hardware.checks import relative_error
from moejax.hardware.measure import median_seconds
from moejax.models.shapes import PAGE
from moejax.progress import Progress
from moejax.resplit.recipe import load_recipe
from moejax.resplit.synthetic import random_matrices

Block = TypeVar("Block", bound=Any)
# A function of the kernels and some arrays, and those arrays.
Workload = tuple[Callable[..., jax.Array], tuple[Any, ...]]
_WORTHWHILE = 0.98  # A smaller gain is probably noise.
_MATRICES, _CALLS = 32, 8


def descend(start: Block, cost: Callable[[Block], float]) -> tuple[Block, float]:
    """Doubles or halves one size at a time while that pays. Also returns the speed-up."""
    cost, best = functools.cache(cost), start
    while cost(found := min(_neighbours(best), key=cost)) < _WORTHWHILE * cost(best):
        best = found
    return best, cost(start) / cost(best)


def _neighbours(block: Block) -> Iterator[Block]:
    for name, size in vars(block).items():
        for changed in (size // 2, size * 2):
            try:
                yield dataclasses.replace(block, **{name: changed})
            except ValueError:
                continue


def tune_blocks(
    kernels: Kernels, width: int, expert_width: int, progress: Progress
) -> tuple[Blocks, dict[str, float]]:
    """The best blocks, and how much faster each kernel is with them than with `kernels.blocks`."""
    workloads, best, speedups = _workloads(width, expert_width), {}, {}
    for done, (name, cases) in enumerate(workloads.items()):
        progress("Tuning", done, len(workloads))
        expected = [_compiled(kernels, run)(*arrays) for run, arrays in cases]
        cost = functools.partial(block_seconds, kernels, name, cases, expected)
        best[name], speedups[name] = descend(getattr(kernels.blocks, name), cost)
    progress("Tuning", len(workloads), len(workloads))
    return Blocks(**best), speedups


def block_seconds(
    kernels: Kernels, name: str, cases: list[Workload], expected: list[jax.Array], block: Any
) -> float:
    """The geometric mean over the cases; infinite if the block does not fit, or changes results."""
    changed = dataclasses.replace(
        kernels, blocks=dataclasses.replace(kernels.blocks, **{name: block})
    )
    runs = [functools.partial(_compiled(changed, run), *arrays) for run, arrays in cases]
    try:
        errors = [relative_error(run(), right) for run, right in zip(runs, expected, strict=True)]
    except jax.errors.JaxRuntimeError:
        return math.inf
    if any(error is None or error > 0.005 for error in errors):
        return math.inf
    return float(np.exp(np.mean(np.log(median_seconds(*runs)))))


def _compiled(kernels: Kernels, run: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(run, kernels))


def _workloads(width: int, expert_width: int) -> dict[str, list[Workload]]:
    """Several calls to a program, so that launching it is a small part of its time."""
    generator, recipe = np.random.default_rng(0), load_recipe("default")

    def product(stack: str, rows: int, columns: int, tokens: int, choices: int) -> Workload:
        layout = recipe.layouts(stack, rows, columns)[stack]
        words = jnp.tile(random_matrices(layout, 1).view(np.uint32), (_MATRICES, 1, 1))
        distinct = _MATRICES if choices > 1 else 1
        matrices = generator.integers(distinct, size=(tokens, choices), dtype=np.int32)

        def run(kernels: Kernels, words: jax.Array, matrices: jax.Array, x: jax.Array) -> jax.Array:
            multiply = functools.partial(kernels.multiply, layout.tiling, words, distinct=distinct)
            shifts, inputs = range(0, _MATRICES, _MATRICES // _CALLS), kernels.round(x)
            return jnp.stack([multiply((matrices + n) % _MATRICES, inputs)[:, 0] for n in shifts])

        x = generator.standard_normal((tokens, columns), np.float32)
        return run, jax.device_put((words, matrices, x))

    def attention(tokens: int) -> Workload:
        count = -(-width // PAGE)
        pages = generator.standard_normal((_CALLS, 4, count, 2, PAGE, 128), np.float32)
        queries = generator.standard_normal((tokens, 4, 8, 128), np.float32) / 11
        position = count * PAGE - 1 - np.arange(tokens)[::-1]
        cache = pages.astype(np.float16), np.zeros(1, np.int32), np.arange(count)[None]
        arrays: list[Any] = [*cache, queries.astype(np.float16), 0 * position, position, 128]
        job = jax.device_put(Attending(*arrays))

        def run(kernels: Kernels, job: Attending) -> jax.Array:
            jobs = (dataclasses.replace(job, layer=job.layer + n) for n in range(_CALLS))
            return jnp.stack([kernels.attend(each)[0].values for each in jobs])

        return run, (job,)

    gate_up, down = ("gate_up", 2 * expert_width, width), ("down", width, expert_width)
    dense = "qkv", width, width
    return {
        "vector": [product(*gate_up, 1, 6), product(*down, 1, 6), product(*dense, 1, 1)],
        "grouped": [product(*gate_up, 128, 8), product(*dense, 8, 1)],
        "attention": [attention(1), attention(PAGE)],
    }
