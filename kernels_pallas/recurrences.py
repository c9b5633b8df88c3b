"""Recurrences over fixed-size state. Their twins, in moejax.backends.recurrence, say what they do.

A warp keeps a piece of one sequence's state in registers, and takes that sequence's tokens in turn.
Each function returns the new state, and then the outputs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.threads import (
    WARP,
    Carry,
    Launch,
    Memory,
    Place,
    Runner,
    Thread,
    Value,
    ceil_div,
    floats,
)

_WARPS = 4
_NOTHING = -1e30  # The highest of no logits.
_KEY_LANES, _COLUMN_LANES, _COLUMNS = 8, 4, 2  # How a warp divides a strip of a matrix.

Values = list[Value]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurring:
    state: Float[Array, "L heads entries rows columns"]
    layer: Int[Array, " 1"]
    table: Int[Array, "S 1"]  # Each sequence's entry.
    sequence: Int[Array, " T"]  # Negative for padding, which yields zeros.
    position: Int[Array, " T"]  # At 0 the state is cleared. A token that has no entry yields NaN.


class _Piece(NamedTuple):
    """What a thread has of the state and of a token's outputs, in runs of `run` neighbours."""

    head: Value
    places: list[tuple[Value, Value, Value]]  # Each run's row and column, and whether it exists.
    run: int
    output: Place  # Of one run, after the token.
    yields: Value  # Whether this thread writes that.
    advance: Callable[[Value, Value, Values], tuple[Values, Values]]  # From a token and a position.


def convolve(
    run: Runner, job: Recurring, x: Float[Array, "T C"], taps: Float[Array, "n C"]
) -> list[Array]:
    """A thread takes a channel."""
    count, channels = taps.shape

    def piece(thread: Thread, number: Value, x: Memory, taps: Memory) -> _Piece:
        channel, exists = thread.xp.minimum(number, channels - 1), number < channels
        weights = taps.load((channel, 0), count)

        def advance(token: Value, _: Value, earlier: Values) -> tuple[Values, Values]:
            inputs = [*earlier, x[token, channel]]
            total = _dot(inputs, weights)
            return inputs[1:], [total / (1 + thread.xp.exp(-total))]

        places = [(row, channel, exists) for row in range(count - 1)]
        return _Piece(0, places, 1, (channel,), exists, advance)

    # Taps are a slice of a stack. If nothing else were done to it, its copy would end a CUDA graph.
    return _launch(run, "convolve", piece, channels, x.shape, job, x, taps.T)


def pool(
    run: Runner,
    job: Recurring,
    values: Float[Array, "T C"],
    logits: Float[Array, "T C"],
    block: int,
    overlap: bool,
) -> list[Array]:
    """A thread takes a channel or, with `overlap`, one of each half."""
    width = values.shape[1] // (1 + overlap)

    def piece(thread: Thread, number: Value, values: Memory, logits: Memory) -> _Piece:
        xp, exists = thread.xp, number < width
        channels = [xp.minimum(number, width - 1) + half * width for half in range(1 + overlap)]

        def advance(token: Value, position: Value, sums: Values) -> tuple[Values, Values]:
            empty, opens = [_NOTHING, 0.0, 0.0], thread.divide(position, block)[1] == 0
            handed = _either(xp, position == 0, empty, sums[:3]) if overlap else []
            sums, new = _either(xp, opens, empty + handed, sums), []
            for half, channel in enumerate(channels):
                (peak, total, mixed), logit = sums[3 * half :][:3], logits[token, channel]
                highest = xp.maximum(peak, logit)
                kept, added = xp.exp(peak - highest), xp.exp(logit - highest)
                new += [
                    highest,
                    total * kept + added,
                    mixed * kept + values[token, channel] * added,
                ]
            return new, [new[-1] / new[-2]]

        places = [(row, channel, exists) for channel in channels for row in range(3)]
        return _Piece(0, places, 1, (channels[0],), exists, advance)

    return _launch(run, "pool", piece, width, (len(values), width), job, values, logits)


def delta_rule(
    run: Runner,
    job: Recurring,
    qkv: Float[Array, "T C"],
    decay: Float[Array, "T H 1_or_key_dim"],
    rate: Float[Array, "T H"],
) -> list[Array]:
    """A warp takes a strip of a head's columns, since each column changes by itself."""
    (tokens, heads), (key_dim, value_dim) = rate.shape, job.state.shape[3:]
    keys = (qkv.shape[1] - heads * value_dim) // 2
    rows, columns = math.gcd(key_dim, qkv.shape[1], 4), math.gcd(value_dim, _COLUMNS)
    strips = ceil_div(value_dim, _COLUMN_LANES * columns)

    def piece(thread: Thread, number: Value, qkv: Memory, decay: Memory, rate: Memory) -> _Piece:
        xp, (key_lane, column_lane) = thread.xp, thread.divide(thread.lane, _COLUMN_LANES)
        head, strip = thread.divide(number >> 5, strips)
        column = (strip * _COLUMN_LANES + column_lane) * columns
        exists = (head < heads) & (column < value_dim)
        head, column = xp.minimum(head, heads - 1), xp.minimum(column, value_dim - columns)
        key_head = thread.divide(head, heads * key_dim // keys)[0]
        wanted = [first + key_lane * rows for first in range(0, key_dim, _KEY_LANES * rows)]
        firsts, is_whole = wanted, key_dim % (_KEY_LANES * rows) == 0
        if not is_whole:
            firsts = [xp.minimum(first, key_dim - rows) for first in wanted]

        def of_rows(memory: Memory, place: Place, start: Value) -> Values:
            """Zeros past the last row."""
            return [
                value if is_whole else xp.where(asked < key_dim, value, 0)
                for asked, first in zip(wanted, firsts, strict=True)
                for value in memory.load((*place, start + first), rows)
            ]

        def total(left: Values, right: Values) -> Value:
            value = _dot(left, right)
            for bit in (4, 8, 16):
                value = value + thread.shuffle(value, thread.lane ^ bit)
            return value

        def advance(token: Value, _: Value, matrix: Values) -> tuple[Values, Values]:
            query, key = (of_rows(qkv, (token,), n + key_head * key_dim) for n in (0, keys))
            values = qkv.load((token, 2 * keys + head * value_dim + column), columns)
            by_channel = decay.shape[2] > 1
            kept = (
                of_rows(decay, (token, head), 0)
                if by_channel
                else [decay[token, head, 0]] * len(key)
            )
            of_query, of_key = (1 / xp.sqrt(total(each, each) + 1e-6) for each in (query, key))
            new, outputs = list(matrix), []
            for n, value in enumerate(values):
                own = [x * factor for x, factor in zip(matrix[n::columns], kept, strict=True)]
                change = (value - total(own, key) * of_key) * (rate[token, head] * of_key)
                new[n::columns] = own = [x + k * change for x, k in zip(own, key, strict=True)]
                outputs.append(total(own, query) * (of_query * key_dim**-0.5))
            return new, outputs

        places = [
            (first + n, column, exists & (asked < key_dim))
            for asked, first in zip(wanted, firsts, strict=True)
            for n in range(rows)
        ]
        return _Piece(head, places, columns, (head, column), exists & (key_lane == 0), advance)

    threads, shape = heads * strips * WARP, (tokens, heads, value_dim)
    return _launch(run, "delta_rule", piece, threads, shape, job, qkv, decay, rate)


def _launch(
    run: Runner,
    name: str,
    piece: Callable[..., _Piece],
    threads: int,
    outputs: tuple[int, ...],
    job: Recurring,
    *inputs: Array,
) -> list[Array]:
    """Each sequence has `threads`, and so do the tokens that belong to none."""
    grid = len(job.table) + 1, ceil_div(threads, _WARPS * WARP)
    launch = Launch(name, functools.partial(_kernel, piece), grid, _WARPS, [floats(*outputs)])
    nothing: Any = None
    return run(launch, dataclasses.replace(job, state=nothing), inputs, updated=[job.state])


def _kernel(
    make: Callable[..., _Piece], thread: Thread, job: Any, inputs: Any, *memories: Memory
) -> None:
    (state, outputs), (sequence, program), xp = memories, thread.program, thread.xp
    (sequences, _), (tokens,) = job.table.shape, job.sequence.shape
    piece = make(thread, program * thread.threads + thread.index, *inputs)
    entry = job.table[xp.minimum(sequence, sequences - 1), 0]
    has_state = (sequence < sequences) & (entry >= 0) & (entry < state.shape[2])

    def is_own(first: Value) -> Value:
        """Each lane looks at one of the 32 tokens from there on."""
        token = xp.minimum(first + thread.lane, tokens - 1)
        named = job.sequence[token]
        fits = (named >= 0) & (named < sequences) & (job.position[token] >= 0)
        return (xp.where(fits, named, sequences) == sequence) & (first + thread.lane < tokens)

    def each_token(body: Callable[[Value, Carry], Carry], carry: Carry) -> Carry:
        def take_run(first: Value, carry: Carry) -> Carry:
            return thread.each_lane(is_own(first), lambda lane, c: body(first + lane, c), carry)

        return thread.loop(0, tokens, take_run, carry, WARP)

    def advance(token: Value, values: Values) -> Values:
        position = job.position[token]
        values = _either(xp, position == 0, [0.0] * len(values), values)
        values, made = piece.advance(token, position, values)
        outputs.store((token, *piece.output), made, piece.yields)
        return values

    def run_sequence() -> None:
        corner, run = (job.layer[0], piece.head, entry), piece.run
        values = [x for *place, _ in piece.places for x in state.load((*corner, *place), run)]
        values = each_token(advance, values)
        for n, (*place, exists) in enumerate(piece.places):
            state.store((*corner, *place), values[n * run :][:run], exists)

    def leave_blank(token: Value, _: None) -> None:
        blank = xp.where(job.sequence[token] < 0, 0.0, np.nan)
        outputs.store((token, *piece.output), [blank] * piece.run, piece.yields)

    found = thread.loop(0, tokens, lambda first, n: xp.where(is_own(first), 1, n), 0, WARP)
    thread.when(has_state & (thread.across_warp("max", found) > 0), run_sequence)
    thread.when(~has_state, lambda: each_token(leave_blank, None))


def _dot(left: Values, right: Values) -> Value:
    first, *others = (a * b for a, b in zip(left, right, strict=True))
    return sum(others, first)


def _either(xp: Any, condition: Value, these: Values, others: Values) -> Values:
    return [xp.where(condition, a, b) for a, b in zip(these, others, strict=True)]
