"""Sparse attention's choice: scores a sequence's keys, keeps the best, and lists their entries.

Nothing is sorted, and time follows the entries that a sequence has rather than its cache's size.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.attention import Attending
from kernels_pallas.threads import (
    WARP,
    Launch,
    Memory,
    Runner,
    Thread,
    Value,
    ceil_div,
    in_order,
    words,
)

MOST_SCORES = 2**25  # That exist at once. A longer step is scored a few tokens at a time.
_SCORING_WARPS, _WARPS = 4, 16
_RUN = 8  # Neighbouring numbers that a thread takes at once.
_BITS = 2  # Of the cut, that one pass finds.
_CUTS = 2**_BITS - 1
_UNLIMITED = 2**31 - 1

Chosen = Int[Array, "T n"]  # Entries of each token's sequence. A negative one is none.


def choose_plainly(job: Attending, weights: Float[Array, "T H"], stride: int, count: int) -> Chosen:
    """The twin."""
    keys = job.pages[job.layer[0], 0, :, 0][job.page_table[job.sequence]].astype(jnp.float32)
    queries, keys = job.queries[:, 0].astype(jnp.float32), jax.lax.collapse(keys, 1, 3)
    products = jnp.einsum("thd,tcd->thc", queries, keys, precision="highest")
    scores = jnp.einsum("thc,th->tc", jax.nn.relu(products), weights, precision="highest")
    written = jnp.where(job.sequence < 0, 0, (job.position + 1) // stride)[:, None]
    scores = jnp.where(jnp.arange(scores.shape[1])[None] < written, scores, -jnp.inf)
    scores = jnp.pad(scores, [(0, 0), (0, count)], constant_values=-jnp.inf)
    best = jnp.sort(jnp.argsort(-scores, axis=1)[:, :count], axis=1)
    return jnp.where(best < written, best, -1)


def choose(
    run: Runner, job: Attending, weights: Float[Array, "T H"], stride: int, count: int
) -> Chosen:
    rows = 32 if job.pages.shape[5] <= 128 else 16  # Keys that a warp's registers hold.
    programs = ceil_div(job.page_table.shape[1] * job.pages.shape[4], _SCORING_WARPS * rows)
    entries, tokens = programs * _SCORING_WARPS * rows, len(weights)

    def choose_for(own: Any) -> Chosen:
        (queries, sequence, position, weights), size = own, len(own[0])
        part = dataclasses.replace(job, queries=queries, sequence=sequence, position=position)
        kernel, grid = functools.partial(_score, stride, rows), (ceil_div(size, WARP), programs)
        launch = Launch("score_keys", kernel, grid, _SCORING_WARPS, [words(size, entries)])
        [scores] = run(launch, part, weights)
        kernel, room = functools.partial(_keep_best, stride), words(_WARPS, _CUTS)
        launch = Launch("keep_best", kernel, (size,), _WARPS, [words(size, count)], [room])
        return run(launch, scores, sequence, position)[0]

    own = job.queries, job.sequence, job.position, weights
    if (groups := ceil_div(tokens, max(1, MOST_SCORES // entries))) == 1:
        return choose_for(own)
    size = ceil_div(tokens, groups)
    order = np.minimum(np.arange(groups * size), tokens - 1).reshape(groups, size)
    chosen = jax.lax.map(lambda rows: choose_for([each[rows] for each in own]), order)
    return chosen.reshape(-1, count)[:tokens]


def _written(thread: Thread, stride: int, sequence: Value, position: Value) -> Value:
    return thread.divide(thread.xp.where(sequence < 0, 0, position + 1), stride)[0]


def _score(stride: int, rows: int, thread: Thread, job: Any, *memories: Memory) -> None:
    """A warp holds some keys of a sequence, and scores them for those of 32 tokens that are its.

    A score is stored as an integer in the same order.
    """
    (weights, scores), (tokens, _, heads, width), xp = memories, job.queries.shape, thread.xp
    (quad, slot), first_token = thread.divide(thread.lane, 4), thread.program[0] * WARP
    first = (thread.program[1] * _SCORING_WARPS + thread.warp) * rows
    entries, run = [first + n + quad for n in range(0, rows, 8)], min(4, width // 4)
    watched = xp.minimum(first_token + thread.lane, tokens - 1)
    own = job.sequence[watched]
    waits = first < _written(thread, stride, own, job.position[watched])
    waits &= first_token + thread.lane < tokens

    def read(memory: Memory, *row: Value) -> list[Value]:
        """This lane's quarter of a query's or a key's words."""
        offsets = range(0, width, 4 * run)
        return [word for n in offsets for word in memory.load((*row, run * slot), run, n)]

    def key_of(sequence: Value, entry: Value) -> list[Value]:
        column, row = thread.divide(entry, job.pages.shape[4])
        page = job.page_table[sequence, xp.minimum(column, job.page_table.shape[1] - 1)]
        page = xp.maximum(xp.minimum(page, job.pages.shape[2] - 1), 0)
        return read(job.pages, job.layer[0], 0, page, 0, row)

    def score(keys: list[list[Value]], lane: Value, _: None) -> None:
        token = first_token + lane

        def add_heads(head: Value, totals: list[Value]) -> list[Value]:
            query = read(job.queries, token, 0, xp.minimum(head + quad, heads - 1))
            pair, totals = [head + 2 * slot + n for n in (0, 1)], list(totals)
            a, b = (xp.where(h < heads, weights[token, xp.minimum(h, heads - 1)], 0) for h in pair)
            for n in range(0, len(keys), 2):
                sums: list[Value] = [0.0] * 4
                for word in range(0, len(query), 2):
                    left = [key[word + k] for k in (0, 1) for key in keys[n : n + 2]]
                    sums = thread.add_product("f16.f16", sums, left, query[word : word + 2])
                sums = [xp.maximum(each, 0) for each in sums]
                for k in (0, 1):
                    totals[n + k] = totals[n + k] + a * sums[2 * k] + b * sums[2 * k + 1]
            return totals

        totals = thread.loop(0, heads, add_heads, [0.0] * len(keys), 8)  # So that none is -0.
        for entry, total in zip(entries, totals, strict=True):
            bits = thread.reinterpret(thread.combined(xp.add, total, 4), np.int32)
            scores.store((token, entry), [in_order(bits)], slot == 0)

    def after(done: Value) -> Value:
        return thread.across_warp("min", xp.where(waits & (own > done), own, _UNLIMITED))

    def score_sequence(sequence: Value) -> Value:
        keys = [key_of(sequence, entry) for entry in entries]
        thread.each_lane(waits & (own == sequence), functools.partial(score, keys), None)
        return after(sequence)

    thread.repeat(lambda sequence: sequence < _UNLIMITED, score_sequence, after(-1))


def _keep_best(stride: int, thread: Thread, *memories: Memory) -> None:
    """A program takes a token. It raises a cut until no more than enough scores reach it."""
    (scores, sequence, position, chosen, room), (token,), xp = memories, thread.program, thread.xp
    written, count = _written(thread, stride, sequence[token], position[token]), chosen.shape[1]

    def read(start: Value) -> list[tuple[Value, Value, Value]]:
        """This thread's entries, their scores, and whether they exist."""
        first = start + thread.index * _RUN
        own = scores.load((token, xp.minimum(first, scores.shape[1] - _RUN)), _RUN)
        return [(first + n, score, first + n < written) for n, score in enumerate(own)]

    def refine(state: tuple[Value, ...]) -> tuple[Value, ...]:
        shift, cut, reaching, above = state
        cuts = [cut + n * (1 << shift) for n in range(1, _CUTS + 1)]

        def add(start: Value, sums: list[Value]) -> list[Value]:
            for _, score, exists in read(start):
                reach = [xp.where(exists & (score >= each), 1, 0) for each in cuts]
                sums = [old + new for old, new in zip(sums, reach, strict=True)]
            return sums

        sums = thread.loop(0, written, add, [0] * _CUTS, thread.threads * _RUN)
        sums = thread.sum_across_program(sums, room)
        thread.barrier(thread.threads)
        for each, total in zip(cuts, sums, strict=True):
            enough = total >= count
            cut, reaching = xp.where(enough, each, cut), xp.where(enough, total, reaching)
            above = xp.where(enough, above, xp.maximum(above, total))
        return shift - _BITS, cut, reaching, above

    start = 32 - _BITS, -(2**31), written, 0
    _, cut, reaching, above = thread.repeat(lambda s: (s[0] >= 0) & (s[2] > count), refine, start)
    ties = xp.where(reaching > count, count - above, count)  # That may be kept.

    def keep(start: Value, before: tuple[Value, Value]) -> tuple[Value, Value]:
        """Scores above the cut are counted in a word's low half, and those at it in the high."""
        own = read(start)
        marks = [xp.where(e & (s >= cut), xp.where(s > cut, 1, 1 << 16), 0) for _, s, e in own]
        earlier, total = thread.running_sum(sum(marks), room)
        thread.barrier(thread.threads)
        for (entry, _, _), mark in zip(own, marks, strict=True):
            higher, equal = before[0] + (earlier & 0xFFFF), before[1] + (earlier >> 16)
            is_kept = (mark == 1) | (mark > 1) & (equal < ties)
            chosen.store((token, higher + xp.minimum(equal, ties)), [entry], is_kept)
            earlier = earlier + mark
        return before[0] + (total & 0xFFFF), before[1] + (total >> 16)

    def clear(place: Value, _: None) -> None:
        chosen.store((token, place), [-1])

    thread.loop(0, written, keep, (0, 0), thread.threads * _RUN)
    thread.loop(written + thread.index, count, clear, None, thread.threads)


def _listed(job: Attending, table: Array, sequence: Array, last: Array) -> Attending:
    fields: dict[str, Any] = {"page_table": table, "sequence": sequence, "position": last}
    return dataclasses.replace(job, **fields, window=_UNLIMITED, listed=True)


def list_plainly(job: Attending, chosen: Chosen) -> Attending:
    """The twin."""
    (count, _, rows), tokens = job.pages.shape[2:5], jnp.arange(len(chosen))
    exists = (chosen >= 0) & (chosen < job.page_table.shape[1] * rows)
    exists &= job.sequence[:, None] >= 0
    pages = job.page_table[job.sequence[:, None], chosen // rows].clip(0, count - 1)
    table = (pages * rows + chosen % rows)[tokens[:, None], jnp.argsort(~exists, axis=1)]
    sequence = jnp.where(job.sequence < 0, job.sequence, tokens)
    return _listed(job, table, sequence, exists.sum(axis=1) - 1)


def list_entries(run: Runner, job: Attending, chosen: Chosen) -> Attending:
    """A program takes a token. What follows the last entry in a table is left unwritten."""
    (tokens, width), (count, _, rows) = chosen.shape, job.pages.shape[2:5]
    run_length = min(_RUN, ceil_div(width, _WARPS * WARP))

    def kernel(thread: Thread, *memories: Memory) -> None:
        page_table, sequences, chosen, table, checked, last, room = memories
        (token,), xp = thread.program, thread.xp
        sequence, most = sequences[token], page_table.shape[1] * rows

        def add(start: Value, before: Value) -> Value:
            places = [start + thread.index * run_length + n for n in range(run_length)]
            own = [xp.where(n < width, chosen[token, xp.minimum(n, width - 1)], -1) for n in places]
            marks = [xp.where((entry >= 0) & (entry < most), 1, 0) for entry in own]
            earlier, total = thread.running_sum(sum(marks), room)
            thread.barrier(thread.threads)
            for entry, mark in zip(own, marks, strict=True):
                column, row = thread.divide(entry * mark, rows)
                page = xp.maximum(xp.minimum(page_table[sequence, column], count - 1), 0)
                table.store((token, before + earlier), [page * rows + row], mark == 1)
                earlier = earlier + mark
            return before + total

        total = thread.loop(
            0, xp.where(sequence < 0, 0, width), add, 0, thread.threads * run_length
        )
        checked.store((token,), [xp.where(sequence < 0, sequence, token)], thread.index == 0)
        last.store((token,), [total - 1], thread.index == 0)

    results = words(tokens, width), words(tokens), words(tokens)
    launch = Launch("list_entries", kernel, (tokens,), _WARPS, results, [words(_WARPS, 1)])
    return _listed(job, *run(launch, job.page_table, job.sequence, chosen))
