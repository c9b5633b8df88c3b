"""Runs that take turns, and the programs with which the decode kernel is compared."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kernels_pallas.kernels import Kernels
from moejax.resplit.formats import Layout, decode
from moejax.resplit.rotation import unrotate
from moejax.resplit.synthetic import random_matrices


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - started, result


def in_turns(runs: Mapping[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """What each run returns for each round's number, but for a first round that compiles.

    Every other round goes backwards, so that no run always follows the same one.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(1 + rounds):
        for name in reversed(seconds) if number % 2 else seconds:
            seconds[name].append(runs[name](number))
    return {name: each[1:] for name, each in seconds.items()}


def speedup(own: Sequence[float], other: Sequence[float]) -> float:
    """From seconds. Dividing within each round cancels a drift in the machine's speed."""
    return statistics.median(theirs / ours for ours, theirs in zip(own, other, strict=True))


class DecodeProducts:
    """One token's product with `chosen` matrices, in three ways.

    Each way goes through copies of the matrices that take at least `least_bytes`, so that no
    cache can serve it.
    """

    def __init__(
        self, kernels: Kernels, layout: Layout, chosen: int, least_bytes: int, *, one_input: bool
    ) -> None:
        """All the matrices take `one_input`, as gate and up do, or else each its own."""
        tiles, self.nbytes = random_matrices(layout, chosen), chosen * layout.nbytes
        copies = math.ceil(least_bytes / self.nbytes)
        stack = jnp.tile(tiles.view(np.uint32), (copies, 1, 1))
        shape = (1, layout.columns) if one_input else (1, chosen, layout.columns)
        x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))

        @jax.jit
        def unpack(tiles: Array) -> Array:
            weights = unrotate(decode(layout, tiles), layout.columns)
            return weights[: layout.rows].astype(jnp.bfloat16)

        plain = jnp.stack([unpack(each) for each in tiles])
        plains = [jnp.copy(plain) for _ in range(math.ceil(least_bytes / plain.nbytes))]

        def kernel(stack: Array, x: Any) -> list[Array]:
            places = np.arange(len(stack), dtype=np.int32).reshape(copies, 1, chosen)
            return [
                kernels.multiply(layout.tiling, stack, each, x, distinct=len(stack))
                for each in places
            ]

        def bfloat16(plains: list[Array], x: Array) -> list[Array]:
            product = "kmn,tn->tkm" if one_input else "kmn,tkn->tkm"
            return [jnp.einsum(product, each, x) for each in plains]

        def reads(stack: Array) -> Array:
            return jnp.sum(stack, dtype=jnp.uint32)

        # Each way's program, its operands, and the number of products that it stands for.
        self._ways: dict[str, tuple[Callable[..., Any], tuple[Any, ...], int]] = {
            "kernel": (jax.jit(kernel), (stack, kernels.round(x)), copies),
            "reads": (jax.jit(reads), (stack,), copies),
            "bfloat16": (jax.jit(bfloat16), (plains, x.astype(jnp.bfloat16)), len(plains)),
        }

    def results(self, way: str) -> Any:
        program, operands, _ = self._ways[way]
        return program(*operands)

    def runs(self, calls: int) -> dict[str, Callable[[int], float]]:
        """Each returns one product's seconds. Calls queue up, so no device waits for Python."""

        def run(way: str, _: int) -> float:
            seconds = timed(lambda: [self.results(way) for _ in range(calls)])[0]
            return seconds / (calls * self._ways[way][2])

        return {way: functools.partial(run, way) for way in self._ways}
