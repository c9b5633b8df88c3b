"""Products with float32 matrices, and a router's choice of experts in the same launch."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.threads import (
    WARP,
    Launch,
    Memory,
    Runner,
    Thread,
    Value,
    ceil_div,
    floats,
    in_order,
    words,
)

MOST_CHOSEN = WARP  # Of experts, and of their groups.
_WARPS = 4  # Also the most tokens of a program.
_PROGRAMS = 256  # A program takes more rows while there are more than this many.
_TAKEN = -(2**31)  # Below every score's key.
_TINY_SOFTPLUS = -20.0  # Below this, softplus(x) is eˣ in float32.


class Router(Protocol):
    """As moejax.models.router, whose `route` is the twin."""

    @property
    def sigmoid(self) -> bool: ...
    @property
    def steered(self) -> bool: ...
    @property
    def renormalise(self) -> bool: ...
    @property
    def scale(self) -> float: ...
    @property
    def groups(self) -> int: ...
    @property
    def kept_groups(self) -> int: ...


def _launch(
    name: str, kernel: Callable[..., None], tokens: int, rows: int, *results: Any
) -> Launch:
    own = min(tokens, _WARPS)
    tile = own, max(1, min(8, rows * ceil_div(tokens, own) // _PROGRAMS))
    grid = ceil_div(tokens, own), ceil_div(rows, tile[1])
    shared = floats(_WARPS, math.prod(tile)), words(1)
    results = floats(tokens, rows), *results
    return Launch(name, functools.partial(kernel, tile), grid, _WARPS, results, shared)


def multiply_floats(
    run: Runner, stack: Float[Array, "L M N"], index: Int[Array, " 1"], x: Float[Array, "T N"]
) -> Float[Array, "T M"]:
    def kernel(tile: tuple[int, int], thread: Thread, *memories: Memory) -> None:
        _multiply(tile, thread, *memories[:-1])

    return run(_launch("multiply_floats", kernel, len(x), stack.shape[1]), stack, index, x)[0]


def _multiply(tile: tuple[int, int], thread: Thread, *memories: Memory) -> None:
    """The program's first thread stores its tile."""
    (stack, index, x, products, room), xp = memories, thread.xp
    tokens, rows = (
        [xp.minimum(program * size + n, count - 1) for n in range(size)]
        for program, size, count in zip(thread.program, tile, products.shape, strict=True)
    )
    layer, count = index[0], math.gcd(x.shape[1], 4)

    def add(column: Value, sums: list[Value]) -> list[Value]:
        inputs = [x.load((token, column), count) for token in tokens]
        weights = [stack.load((layer, row, column), count) for row in rows]
        pairs = [zip(own, row, strict=True) for own in inputs for row in weights]
        return [sum((a * b for a, b in p), old) for p, old in zip(pairs, sums, strict=True)]

    zeros = [0.0] * math.prod(tile)
    sums = thread.loop(thread.index * count, x.shape[1], add, zeros, thread.threads * count)
    places = [(token, row) for token in tokens for row in rows]
    sums = thread.sum_across_program(sums, room)

    def write() -> None:
        for place, total in zip(places, sums, strict=True):
            products.store(place, [total])

    thread.when(thread.index == 0, write)


def route(
    run: Runner,
    router: Router,
    chosen: int,
    weights: tuple[Float[Array, "L E N"], Float[Array, "L E"] | None, Int[Array, " 1"]],
    x: Float[Array, "T N"],
    zeros: Int[Array, " T"],
) -> list[Array]:
    """Experts, weights and scales. Of the programs that share tokens, the last one chooses."""
    (stack, bias, index), tokens = weights, len(x)

    def kernel(tile: tuple[int, int], thread: Thread, bias: Any, *memories: Memory) -> None:
        stack, index, x, tally, logits, *results, room, arrived = memories
        _multiply(tile, thread, stack, index, x, logits, room)
        first = thread.index == 0
        thread.when(first, lambda: arrived.store((0,), [tally.count_arrival(thread.program[:1])]))
        thread.barrier(thread.threads)
        token = thread.program[0] * tile[0] + thread.warp
        is_last = arrived[0] == ceil_div(logits.shape[1], tile[1]) - 1

        def biased(expert: Value, value: Value) -> Value:
            return value if bias is None else value + bias[index[0], expert]

        def choose() -> None:
            values = _choose(thread, router, chosen, logits, token, biased)
            for result, value in zip(results, values, strict=True):
                result.store((token, thread.lane), [value], thread.lane < result.shape[1])

        thread.when(is_last & (thread.warp < tile[0]) & (token < tokens), choose)

    results = words(tokens, chosen), floats(tokens, chosen), floats(tokens, 1)
    launch = _launch("route", kernel, tokens, stack.shape[1], *results)
    return run(launch, bias, stack, index, x, updated=[zeros])[2:]


def _choose(
    thread: Thread,
    router: Router,
    chosen: int,
    logits: Memory,
    token: Value,
    biased: Callable[[Value, Value], Value],
) -> tuple[Value, Value, Value]:
    """By one warp. Lane r returns the expert of rank r, its weight, and the token's scale."""
    xp, count, is_chosen = thread.xp, logits.shape[1], thread.lane < chosen
    numbers = [first + thread.lane for first in range(0, count, WARP)]
    exist, safe = [n < count for n in numbers], [xp.minimum(n, count - 1) for n in numbers]
    scores = [biased(expert, _score(xp, router, logits[token, expert])) for expert in safe]
    keys = [_key(thread, score, there) for score, there in zip(scores, exist, strict=True)]
    if router.kept_groups < router.groups:
        groups = [thread.divide(expert, count // router.groups)[0] for expert in safe]
        keys = _within_best_groups(thread, router, keys, groups)
    expert, _ = _take_best(thread, keys, chosen)
    best = logits[token, expert]
    if router.steered:
        order, _ = _take_best(thread, [_key(thread, best, is_chosen)], chosen)
        expert, best = thread.shuffle(expert, order), thread.shuffle(best, order)
        best = _log_of_score(xp, router, best)
    else:
        best = biased(expert, best)
    largest = thread.shuffle(best, 0)
    weight = xp.where(is_chosen, xp.exp(best - largest), 0)
    total = thread.combined(xp.add, weight)
    if router.renormalise:
        share = 1.0
    elif router.steered:
        share = total * xp.exp(largest)
    else:
        terms = [
            xp.where(there, xp.exp(x - largest), 0) for x, there in zip(scores, exist, strict=True)
        ]
        share = total / thread.combined(xp.add, sum(terms))
    return expert, weight / total, share * router.scale


def _score(xp: Any, router: Router, logit: Value) -> Value:
    if not router.steered:
        return logit
    return 1 / (1 + xp.exp(-logit)) if router.sigmoid else xp.sqrt(_softplus(xp, logit))


def _log_of_score(xp: Any, router: Router, logit: Value) -> Value:
    if router.sigmoid:
        return -_softplus(xp, -logit)
    return xp.where(logit < _TINY_SOFTPLUS, logit, xp.log(_softplus(xp, logit))) / 2


def _softplus(xp: Any, x: Value) -> Value:
    """The quotient makes up for what rounding 1 + small lost."""
    small = xp.exp(xp.minimum(x, -x))
    rounded = 1 + small
    return xp.maximum(x, 0) + small * xp.where(rounded == 1, 1, xp.log(rounded) / (rounded - 1))


def _within_best_groups(
    thread: Thread, router: Router, keys: list[Value], groups: list[Value]
) -> list[Value]:
    xp = thread.xp

    def add_merit(group: Value, merit: Value) -> Value:
        members = [xp.where(g == group, key, _TAKEN) for g, key in zip(groups, keys, strict=True)]
        _, best = _take_best(thread, members, 1 + router.steered)
        best = thread.reinterpret(in_order(best), np.float32)
        total = sum(thread.shuffle(best, rank) for rank in range(1 + router.steered))
        return xp.where(thread.lane == group, total, merit)

    merit = thread.loop(0, router.groups, add_merit, 0.0)
    merits = [_key(thread, merit, thread.lane < router.groups)]
    best, _ = _take_best(thread, merits, router.kept_groups)
    kept = thread.across_warp("add", xp.where(thread.lane < router.kept_groups, 1 << best, 0))
    return [xp.where(kept >> g & 1 != 0, key, _TAKEN) for g, key in zip(groups, keys, strict=True)]


def _take_best(thread: Thread, keys: list[Value], count: int) -> tuple[Value, Value]:
    """Lane r gets the number and the key of rank r. Lane l has numbers l, l + 32 and so on."""
    xp, numbers = thread.xp, [WARP * n + thread.lane for n in range(len(keys))]

    def take(rank: Value, state: Any) -> Any:
        pairs, is_own = list(zip(state[0], numbers, strict=True)), thread.lane == rank
        best = thread.across_warp("max", functools.reduce(xp.maximum, state[0]))
        holders = [xp.where(key == best, number, 2**31 - 1) for key, number in pairs]
        first = thread.across_warp("min", functools.reduce(xp.minimum, holders))
        rest = [xp.where(number == first, _TAKEN, key) for key, number in pairs]
        return rest, xp.where(is_own, first, state[1]), xp.where(is_own, best, state[2])

    return thread.loop(0, count, take, (keys, 0, 0))[1:]


def _key(thread: Thread, score: Value, exists: Value) -> Value:
    """An integer that orders as the score does."""
    key = thread.xp.maximum(in_order(thread.reinterpret(score, np.int32)), _TAKEN + 1)
    return thread.xp.where(exists, key, _TAKEN)
