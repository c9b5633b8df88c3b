"""Causal attention over a paged float16 cache, of which it reads only what is visible.

A warp takes some queries of one key-value head through every n-th block of positions, its *part*.
Heads wider than 128 are cut into slices, for a team of warps. A second launch joins the parts.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float16, Int

from kernels_pallas.activations import Read, Rounded, round_made
from kernels_pallas.blocks import AttentionBlock
from kernels_pallas.threads import (
    WARP,
    Launch,
    Memory,
    Runner,
    Thread,
    Value,
    ceil_div,
    floats,
    power_of_two,
)

PADDING, MISFIT = -1, -2  # Sequences of tokens that yield zeros, and NaN.
_FEW_TOKENS = 16  # Up to this many are probably of different sequences, and share no warp.
_SLICE = 128
_MOST_PARTS = 64
_NONE = 2**31 - 1
_LOWEST = -1e30
_LOG2_E = math.log2(math.e)


def kernel_width(width: int) -> int:
    """The next that the kernel can take."""
    return max(16, power_of_two(width))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Attending:
    """A page has a plane of keys and one of values, each padded to its `kernel_width`.

    For latent attention it has one plane, whose entries are a value followed by a rotary part, and
    the two together are the key.

    If entries are `listed`, each token is a sequence of its own, whose table names single entries,
    as page · rows + row. Its position is that of the last of them, or -1 if it has none.
    """

    pages: Float16[Array, "L kv_heads pages planes page entry"]
    layer: Int[Array, " 1"]
    page_table: Int[Array, "S P"]
    queries: Float16[Array, "T kv_heads sharing entry"]  # Already scaled.
    sequence: Int[Array, " T"]
    position: Int[Array, " T"]
    width: int = dataclasses.field(metadata={"static": True})  # Of a value, without padding.
    window: int = dataclasses.field(default=_NONE, metadata={"static": True})
    listed: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def rows(self) -> tuple[int, ...]:
        """The results as the next product takes them: latent heads have a matrix each."""
        tokens, kv_heads, sharing, _ = self.queries.shape
        heads = kv_heads * sharing
        latent = self.pages.shape[3] == 1
        return (tokens, heads, self.width) if latent else (tokens, heads * self.width)


Logs = Float[Array, "T heads"]  # Of each softmax's sum, and `_LOWEST` if it is empty.


def attend_plainly(job: Attending) -> tuple[Float[Array, "*rows"], Logs]:
    """The twin. Every token scores every position of every sequence, and masks the rest."""
    pages = job.pages[job.layer[0]]
    if job.listed:
        pages = jax.lax.collapse(pages.swapaxes(2, 3), 1, 3)[:, :, :, None]
    entries = pages[:, job.page_table].astype(jnp.float32)
    keys, values = (
        entries[:, :, :, i].reshape(len(entries), -1, entries.shape[-1]) for i in (0, -1)
    )
    sequence, position = divmod(jnp.arange(keys.shape[1]), keys.shape[1] // len(job.page_table))
    age = job.position[:, None] - position[None]
    visible = (sequence[None] == job.sequence[:, None]) & (age >= 0) & (age < job.window)
    values = jnp.where(visible.any(axis=0)[None, :, None], values[..., : job.width], 0)
    queries = job.queries.astype(jnp.float32)
    scores = jnp.einsum("thgd,hcd->thgc", queries, keys, precision="highest")
    weights = jax.nn.softmax(scores, where=visible[:, None, None])
    heads = jnp.einsum("thgc,hcd->thgd", weights, values, precision="highest")
    heads = jnp.where(job.sequence[:, None, None, None] == MISFIT, jnp.nan, heads)
    logs = jax.nn.logsumexp(scores, axis=3, where=visible[:, None, None])
    return heads.reshape(job.rows), jnp.maximum(logs, _LOWEST).reshape(len(logs), -1)


class _Division(NamedTuple):
    tiles: int  # Of 16 rows, which are a token's query heads and then the next token's.
    taken: int  # Rows that a warp uses.
    blocks: int  # Of rows.
    positions: int  # In a step.
    slices: int
    ahead: int  # Steps by which the L2 cache is filled.


def attend(run: Runner, block: AttentionBlock, job: Attending) -> tuple[Rounded, Logs]:
    (tokens, kv_heads, sharing, _), width = job.queries.shape, kernel_width(job.width)
    slices, narrow = ceil_div(width, _SLICE), width < _SLICE
    few = tokens <= _FEW_TOKENS or job.listed
    warps = max(block.warps, 4, slices)
    # Registers limit the rows and the positions.
    tiles = 2 if narrow and not few and block.queries >= 32 * warps else 1
    taken, positions = min(16, sharing) if few else 16 * tiles, min(block.positions, 32)
    blocks, teams = ceil_div(tokens * sharing, taken), warps // slices
    steps = ceil_div(job.page_table.shape[1] * (1 if job.listed else job.pages.shape[4]), positions)
    parts = max(1, min(block.programs * teams // (blocks * kv_heads), steps, _MOST_PARTS))
    division = _Division(tiles, taken, blocks, positions, slices, block.stages - 1)
    launch = Launch(
        "attend",
        functools.partial(_kernel, division),
        (ceil_div(kv_heads * parts * blocks, teams),),
        warps,
        [floats(parts, tokens, kv_heads * sharing, n) for n in (width, 1)],
        [floats(positions // 8, warps * WARP, 4)],
    )
    source = functools.partial(_joined, job.width, positions, len(job.rows) == 3)
    values, logs = run(launch, job)
    heads, _ = round_made(run, "join", job.rows, source, values, logs, job.sequence, job.position)
    # These are left to XLA, which drops them for a model that does not read them.
    counted = (job.sequence >= 0)[None, :, None] & (logs[..., 0] > _LOWEST)
    logs = jax.nn.logsumexp(logs[..., 0] / _LOG2_E, axis=0, where=counted)
    return heads, jnp.maximum(logs, _LOWEST)


class _Row(NamedTuple):
    token: Value
    member: Value  # Among the query heads that share a key.
    sequence: Value
    position: Value


def _kernel(division: _Division, thread: Thread, job: Any, *memories: Memory) -> None:
    (values, logs, room), xp = memories, thread.xp
    (tokens, kv_heads, sharing, _), parts = job.queries.shape, values.shape[0]
    team, piece = thread.divide(thread.warp, division.slices)
    teams = thread.threads // WARP // division.slices
    rest, block = thread.divide(thread.program[0] * teams + team, division.blocks)
    (head, part), (quad, slot) = thread.divide(rest, parts), thread.divide(thread.lane, 4)

    def row(number: Value) -> _Row:
        token, member = thread.divide(block * division.taken + number, sharing)
        live = (number < division.taken) & (token < tokens) & (head < kv_heads)
        token = xp.minimum(token, tokens - 1)
        return _Row(
            token, member, xp.where(live, job.sequence[token], PADDING), job.position[token]
        )

    rows = [row(quad + 8 * n) for n in range(2 * division.tiles)]
    warp = _Warp(thread, division, job, room, rows, xp.minimum(head, kv_heads - 1), piece)

    def least(values: list[Value]) -> Value:
        return thread.across_warp("min", functools.reduce(xp.minimum, values))

    def after(done: Value) -> Value:
        return least([xp.where(row.sequence > done, row.sequence, _NONE) for row in rows])

    def add_sequence(sequence: Value) -> Value:
        own = [row.sequence == sequence for row in rows]
        first, negated_last = (
            least(
                [xp.where(o, sign * row.position, _NONE) for o, row in zip(own, rows, strict=True)]
            )
            for sign in (1, -1)
        )
        span = xp.maximum(first - (job.window - 1), 0), -negated_last
        for row, wanted, sums in zip(
            rows, own, warp.sums(sequence, span, part, parts), strict=True
        ):
            total = thread.combined(xp.add, sums.total, 4)
            place = part, row.token, head * sharing + row.member
            log = xp.where(total == 0, _LOWEST, sums.maximum + xp.log(total) * _LOG2_E)
            logs.store((*place, 0), [log], wanted & (slot == 0) & (piece == 0))
            inverse, count = xp.where(total == 0, 0, 1 / total), 4 * warp.run
            for n in range(0, len(sums.values), count):
                scaled = [value * inverse for value in sums.values[n : n + count]]
                values.store((*place, 2 * warp.first + count * slot), scaled, wanted, 4 * n)
        return after(sequence)

    thread.repeat(lambda sequence: sequence < _NONE, add_sequence, after(PADDING))


class _Sums(NamedTuple):
    """A lane's share of one row's running softmax. Scores are to the base 2."""

    maximum: Value
    total: Value
    values: list[Value]


class _Warp:
    """The operands of `mma` come straight from global memory, 16 bytes to a load.

    That is possible because the order of a sum's terms is free, and so is that of the columns.
    """

    def __init__(
        self,
        thread: Thread,
        division: _Division,
        job: Any,
        room: Memory,
        rows: list[_Row],
        head: Value,
        piece: Value,
    ) -> None:
        self._thread, self._division, self._job, self._room = thread, division, job, room
        self._rows, self._head, self._layer = rows, head, job.layer[0]
        self._quad, self._slot = thread.divide(thread.lane, 4)
        width = kernel_width(job.width) // 2
        self._words, rotary = width // division.slices, job.pages.shape[5] - width
        self.first, self.run = piece * self._words, min(4, self._words // 8)
        # A team divides a key's rotary part too, as far as it goes.
        share = max(8, rotary // division.slices)
        self._spans = [(self.first, self._words)]
        self._spans += [(width + (piece * share & rotary - 1), share)] if rotary else []
        self._queries = [self._read(job.queries, (r.token, head, r.member)) for r in rows]
        for own in self._queries if 0 < rotary < share * division.slices else ():
            tail = own[self._words // 4 :]
            own[self._words // 4 :] = [thread.xp.where(piece * share < rotary, w, 0) for w in tail]

    def sums(
        self, sequence: Value, span: tuple[Value, Value], part: Value, parts: int
    ) -> list[_Sums]:
        """Over this part of a sequence's positions, from the span's first to its last."""
        thread, job, xp, size = self._thread, self._job, self._thread.xp, self._division.positions
        count, planes, rows = job.pages.shape[2:5]

        def page_of(position: Value) -> Value:
            page = job.page_table[sequence, thread.divide(position, rows)[0]]
            return xp.maximum(xp.minimum(page, count - 1), 0)

        def locate(page: Value, plane: int, position: Value) -> tuple[Value, ...]:
            """What lies outside the span may be anything, so its nearest entry is read instead."""
            position = xp.maximum(xp.minimum(position, span[1]), span[0])
            if job.listed:
                page, position = thread.divide(job.page_table[sequence, position], rows)
            return self._layer, self._head, page, plane, position & rows - 1

        def add_step(start: Value, sums: list[_Sums]) -> list[_Sums]:
            if self._division.ahead:
                later = start + self._division.ahead * parts * size + (thread.lane & size - 1)
                page = None if job.listed else page_of(xp.minimum(later, span[1]))
                for plane in range(planes):
                    self._prefetch(locate(page, plane, later))
            page = None if job.listed else page_of(start)
            keys = [locate(page, 0, start + n + self._quad) for n in range(0, size, 8)]
            own = [start + n + 2 * self._slot + e for n in range(0, size, 8) for e in (0, 1)]
            steps = [
                self._soften(row, sequence, own, scores, old)
                for row, scores, old in zip(self._rows, self._scores(keys), sums, strict=True)
            ]
            return self._add_values(steps, [locate(page, planes - 1, each) for each in own])

        first = thread.divide(span[0], size)[0]
        first += thread.divide(part + parts - thread.divide(first, parts)[1], parts)[1]
        empty = _Sums(_LOWEST, 0.0, [0.0] * (self._words // 2))
        return thread.loop(
            first * size, span[1] + 1, add_step, [empty] * len(self._rows), parts * size
        )

    def _read(self, memory: Memory, row: tuple[Value, ...]) -> list[Value]:
        """This lane's quarter of a query's or a key's words."""
        return [
            word
            for first, words in self._spans
            for count in [min(4, words // 4)]
            for offset in range(0, words, 4 * count)
            for word in memory.load((*row, first + count * self._slot), count, offset)
        ]

    def _prefetch(self, entry: tuple[Value, ...]) -> None:
        for first, words in self._spans:
            for offset in range(0, words, 32):
                self._job.pages.prefetch((*entry, first + offset))

    def _scores(self, keys: list[tuple[Value, ...]]) -> list[list[Value]]:
        """For each row, those of two positions in every eight."""
        thread, scores = self._thread, [[] for _ in self._rows]  # type: Thread, list[list[Value]]
        for place in keys:
            key = self._read(self._job.pages, place)
            for n in range(0, len(scores), 2):
                sums: list[Value] = [0.0] * 4
                for word in range(0, len(key), 2):
                    left = [query[word + k] for k in (0, 1) for query in self._queries[n : n + 2]]
                    sums = thread.add_product("f16.f16", sums, left, key[word : word + 2])
                scores[n] += sums[:2]
                scores[n + 1] += sums[2:]
        return scores if self._division.slices == 1 else self._summed_over_team(*scores)

    def _summed_over_team(self, upper: list[Value], lower: list[Value]) -> list[list[Value]]:
        thread, size, own = self._thread, self._division.slices * WARP, upper + lower
        for n in range(0, len(own), 4):
            self._room.store((n // 4, thread.index, 0), own[n : n + 4])
        thread.barrier(size)
        first, totals = (thread.index & -size) + thread.lane, []
        for n in range(len(own) // 4):
            warps = [self._room.load((n, first + offset, 0), 4) for offset in range(0, size, WARP)]
            totals += [sum(others, one) for one, *others in zip(*warps, strict=True)]
        thread.barrier(size)
        return [totals[: len(upper)], totals[len(upper) :]]

    def _soften(
        self, row: _Row, sequence: Value, positions: list[Value], scores: list[Value], old: _Sums
    ) -> tuple[list[Value], _Sums]:
        """A row's weights as pairs of float16, and its sums before their values are added."""
        thread, xp, window = self._thread, self._thread.xp, self._job.window
        last = xp.where(row.sequence == sequence, row.position, -1)
        seen = [
            (p <= last) & (last - p < window) if window < _NONE else p <= last for p in positions
        ]
        scores = [xp.where(s, x * _LOG2_E, -np.inf) for s, x in zip(seen, scores, strict=True)]
        raised = thread.combined(xp.maximum, functools.reduce(xp.maximum, scores, old.maximum), 4)
        weights = [thread.exp2(score - raised) for score in scores]
        kept = thread.exp2(old.maximum - raised)
        pairs = list(map(thread.halves, weights[::2], weights[1::2]))
        return pairs, _Sums(raised, sum(weights, old.total * kept), [v * kept for v in old.values])

    def _add_values(
        self, steps: list[tuple[list[Value], _Sums]], entries: list[tuple[Value, ...]]
    ) -> list[_Sums]:
        """Quad q reads a run of words in every eight runs, so lane s gets runs 2s and 2s + 1."""
        thread, run, (weights, sums) = self._thread, self.run, zip(*steps, strict=True)
        for step in range(0, len(entries), 4):
            for offset in range(0, self._words, 8 * run):
                column = self.first + run * self._quad
                four = [self._job.pages.load((*e, column), run, offset) for e in entries[step:][:4]]
                for n in range(2 * run):
                    a, b, c, d = (each[n // 2] for each in four)
                    halves = 0x7632 if n % 2 else 0x5410
                    right = thread.pick_bytes(a, b, halves), thread.pick_bytes(c, d, halves)
                    two = slice(offset // 2 + n, offset // 2 + 4 * run, 2 * run)
                    for row in range(0, len(sums), 2):
                        upper, lower = sums[row].values, sums[row + 1].values
                        left = [each[step // 2 + k] for k in (0, 1) for each in weights[row:][:2]]
                        new = thread.add_product("f16.f16", upper[two] + lower[two], left, right)
                        upper[two], lower[two] = new[:2], new[2:]
        return list(sums)


def _joined(
    width: int, step: int, by_head: bool, thread: Thread, row: Value, *memories: Memory
) -> Read:
    """The mean of the parts' values, weighted by their totals."""
    (values, logs, sequences, positions), xp = memories, thread.xp
    token, first_head = thread.divide(row, values.shape[2]) if by_head else (row, 0)
    sequence, at_once = sequences[token], min(values.shape[0], 4)
    steps = thread.divide(xp.maximum(positions[token], 0), step)[0] + 1
    used = xp.where(sequence < 0, 0, xp.minimum(steps, values.shape[0]))

    def add(first: Value, column: Value, sums: _Sums) -> _Sums:
        head, column = thread.divide(column, width)
        places = [
            (xp.minimum(first + n, used - 1), token, first_head + head) for n in range(at_once)
        ]
        own = [xp.where(first + n < used, logs[(*p, 0)], -np.inf) for n, p in enumerate(places)]
        raised = functools.reduce(xp.maximum, own, sums.maximum)
        kept, *weights = (thread.exp2(each - raised) for each in (sums.maximum, *own))
        terms = [w * values[(*p, column)] for w, p in zip(weights, places, strict=True)]
        return _Sums(raised, sum(weights, sums.total * kept), [sum(terms, sums.values[0] * kept)])

    def read(columns: list[Value]) -> list[Value]:
        def add_all(first: Value, sums: list[_Sums]) -> list[_Sums]:
            return [add(first, *each) for each in zip(columns, sums, strict=True)]

        sums = thread.loop(0, used, add_all, [_Sums(_LOWEST, 0.0, [0.0])] * len(columns), at_once)
        # A misfit's is 0 / 0.
        return [xp.where(sequence == PADDING, 0, each.values[0] / each.total) for each in sums]

    return read
