"""Finds where top-k and top-p cut a row of odds, with no sort and no branch for the host."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.threads import Launch, Memory, Runner, Thread, Value, floats

_WARPS = 16
_BITS = 3  # Of the cut, that one pass finds.
_CUTS = 2**_BITS - 1


def least_kept_plainly(
    odds: Float[Array, "N V"], top_k: Int[Array, " N"], top_p: Float[Array, " N"]
) -> Float[Array, " N"]:
    """The twin. Odds are at most 1, and 0 means that all are kept. So do a k of 0 and a p of 1."""
    ordered, rows = jnp.sort(odds, descending=True), jnp.arange(len(odds))
    by_count = jnp.where((top_k > 0) & (top_k <= odds.shape[1]), ordered[rows, top_k - 1], 0)
    mass = jnp.cumsum(jnp.where(ordered >= by_count[:, None], ordered, 0), axis=1)
    by_mass = ordered[rows, jnp.sum(mass < top_p[:, None] * mass[:, -1:], axis=1)]
    return jnp.where(top_p < 1, by_mass, by_count)


def least_kept(
    run: Runner, odds: Float[Array, "N V"], top_k: Int[Array, " N"], top_p: Float[Array, " N"]
) -> Float[Array, " N"]:
    rows, room = len(odds), floats(_WARPS, _CUTS)
    launch = Launch("least_kept", _kernel, (rows,), _WARPS, [floats(rows)], [room])
    return run(launch, odds, top_k, top_p)[0]


def _kernel(thread: Thread, *memories: Memory) -> None:
    """A program takes a row. Positive floats order as their bits do."""
    (odds, top_k, top_p, results, room), (row,), xp = memories, thread.program, thread.xp
    count = math.gcd(odds.shape[1], 4)

    def totals(weight: Callable[[Value], Value], cuts: list[Value], wanted: Value) -> list[Value]:
        """Of the weights of the odds that reach each cut."""

        def add(column: Value, sums: list[Value]) -> list[Value]:
            for x in odds.load((row, column), count):
                sums = [s + xp.where(x >= c, weight(x), 0) for s, c in zip(sums, cuts, strict=True)]
            return sums

        end, zeros = xp.where(wanted, odds.shape[1], 0), [0.0] * len(cuts)
        sums = thread.loop(thread.index * count, end, add, zeros, thread.threads * count)
        sums = thread.sum_across_program(sums, room)
        thread.barrier(thread.threads)
        return sums

    def highest_cut(weight: Callable[[Value], Value], least: Value, wanted: Value) -> Value:
        def refine(done: Value, bits: Value) -> Value:
            unit = 1 << 30 - _BITS - done
            cuts = [thread.reinterpret(bits + n * unit, np.float32) for n in range(1, _CUTS + 1)]
            return bits + sum(xp.where(t >= least, unit, 0) for t in totals(weight, cuts, True))

        bits = thread.loop(0, xp.where(wanted, 30, 0), refine, 0, _BITS)
        return xp.minimum(thread.reinterpret(bits, np.float32), 1)

    k, p = top_k[row], top_p[row]
    by_count = highest_cut(lambda _: 1.0, k.astype(np.float32), k > 0)
    mass = totals(lambda x: x, [by_count], p < 1)[0]
    by_mass = highest_cut(lambda x: x, p * mass, p < 1)
    results.store((row,), [xp.maximum(by_count, by_mass)], thread.index == 0)
