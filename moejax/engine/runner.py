"""Runs the scheduler's steps on an engine, in a small fixed set of shapes."""

import dataclasses
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.engine.decode_loop import run_length, stop_table
from moejax.engine.executor import Engine
from moejax.engine.requests import Score
from moejax.engine.sampling import Sampling, stacked
from moejax.engine.sequence import Sequence
from moejax.models.batch import PAGE, Batch, Cache
from moejax.progress import Progress
from moejax.umia.base import DECODE, REFINE, Gate

_GREEDY = Sampling().arrays()
_HEAD_SIZES = [1, 4, 16]


class Output(NamedTuple):
    """What follows one position of a sequence."""

    sequence: Sequence
    position: int
    token: int  # The prompt's own or a new one; -1 if the logits are not finite.
    refined: Int[np.ndarray, " L"]
    score: Score | None


@dataclasses.dataclass
class Totals:
    """For each phase: tokens that have run, and experts refined for them in an average layer."""

    tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2, np.int64))
    refined: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))


class Runner:
    """Owns the cache. `sequences`, `cache_tokens` and step sizes are for each of its partitions."""

    def __init__(self, engine: Engine, sequences: int, cache_tokens: int, context: int) -> None:
        self._engine, self._sequences, self._cache_tokens = engine, sequences, cache_tokens
        self._width = -(-context // PAGE)
        self.sizes = [n for n in engine.step_sizes(sequences) if n < 2 * cache_tokens]
        self.decode_sizes = engine.decode_sizes(sequences)
        self._head_sizes = _HEAD_SIZES if self.decode_sizes else [sequences * engine.partitions]
        self._step_seconds = np.inf  # In the last run of the decode loop.
        self.totals = Totals()
        cache = engine.new_cache(engine.partitions, cache_tokens)
        self._pages, self.partitions = cache.pages, np.asarray(cache.page_table).tolist()

    def clear(self) -> None:
        del self._pages  # There may be no room for two.
        self._pages = self._engine.new_cache(self._engine.partitions, self._cache_tokens).pages

    def copy_page(self, source: int, target: int) -> None:
        self._pages = self._engine.copy_page(self._pages, source, target)

    def warm_up(self, gates: list[Gate], progress: Progress) -> None:
        """Compiles every program that steps under these kinds of gate can need."""
        kinds = {jax.tree.structure(gate): gate for gate in gates}.values()
        shapes: list[tuple[Any, int]] = [(self._forward, size) for size in self.sizes]
        shapes += [(self._decode, size) for size in self.decode_sizes]
        programs = [(run, gate, size) for gate in kinds for run, size in shapes]
        for done, (run, gate, size) in enumerate(programs):
            progress("Warming up", done, len(programs))
            run({}, gate, size)
        hidden = np.zeros((1, self._engine.architecture.width), np.float32)
        for size in self._head_sizes:
            self._choose(hidden, [0], [_GREEDY], size, with_logits=True)
        if self._engine.partitions == 1:
            self.copy_page(0, 0)
        progress("Warming up", len(programs), len(programs))

    def decode(self, sequences: list[Sequence], gate: Gate, seconds: float) -> list[Output]:
        """Steps for about that long, but not past any sequence's last token or last page."""
        limit = run_length(seconds, self._step_seconds)
        for each in sequences:
            room = len(each.lease.pages) * PAGE - each.lease.length
            is_scored = each.request.score_from is not None  # The loop keeps one step's logits.
            limit = min(limit, 1 if is_scored else room, each.request.length - len(each.ids))
        size = next(size for size in self.decode_sizes if size >= len(sequences))
        started = time.perf_counter()
        tokens, refined, logits = self._decode(sequences, gate, size, limit)
        self._step_seconds = (time.perf_counter() - started) / len(tokens)
        return [
            _output(each, each.lease.length + step, token, refined[step, row], logits, row)
            for step, drawn in enumerate(tokens.tolist())
            for row, (each, token) in enumerate(zip(sequences, drawn, strict=False))
        ]

    def run(self, counts: dict[Sequence, int], gate: Gate, size: int) -> Iterator[Output]:
        """One step of `size` tokens, with the next `counts` of some sequences."""
        hidden, refined = self._forward(counts, gate, size)
        wanted: list[tuple[int, Sequence, int]] = []
        row = 0
        for sequence, count in counts.items():
            start = sequence.lease.length
            positions = range(max(start, sequence.first_output), start + count)
            wanted += [(row + position - start, sequence, position) for position in positions]
            row += count
        for first in range(0, len(wanted), self._head_sizes[-1]):
            block = wanted[first : first + self._head_sizes[-1]]
            yield from self._outputs(block, hidden, refined)

    def _forward(
        self, counts: dict[Sequence, int], gate: Gate, size: int
    ) -> tuple[Float[np.ndarray, "T D"], Int[np.ndarray, "L T"]]:
        engine, used = self._engine, 0
        ids, owners, positions, phases = np.zeros((4, size * engine.partitions), np.int32)
        owners[:] = -1
        for index, (sequence, count) in enumerate(counts.items()):
            start, span = sequence.lease.length, slice(used, used + count)
            ids[span], owners[span] = sequence.ids[start : start + count], index
            positions[span] = range(start, start + count)
            phases[span] = sequence.phases(start, start + count)
            used += count
        cache = self._cache(counts, min(size, self._sequences) * engine.partitions)
        batch = Batch(ids, owners, positions, phases)  # type: ignore[arg-type]
        hidden, cache, routing = engine.run_batch(cache, batch, gate)
        self._pages = cache.pages
        engine.check(cache)
        engine.note(np.asarray(routing.experts)[:, :used])
        refined = (np.asarray(routing.actions)[:, :used] == REFINE).sum(axis=-1)
        self.totals.tokens += np.bincount(phases[:used], minlength=2)
        self.totals.refined += np.bincount(phases[:used], refined.mean(axis=0), minlength=2)
        return np.asarray(hidden), refined

    def _decode(
        self, sequences: Collection[Sequence], gate: Gate, size: int, limit: int = 1
    ) -> tuple[Int[np.ndarray, "steps S"], Int[np.ndarray, "steps S L"], Float[Array, "S V"]]:
        padding = size - len(sequences)
        cache, tokens, refined, logits = self._engine.decode(
            self._cache(sequences, size),
            np.array([each.ids[-1] for each in sequences] + [-1] * padding, np.int32),
            gate,
            stacked([each.settings for each in sequences] + [_GREEDY] * padding),
            stop_table([each.request.stops for each in sequences] + [()] * padding),
            limit,
        )
        self._pages = cache.pages
        self.totals.tokens[DECODE] += len(tokens) * len(sequences)
        self.totals.refined[DECODE] += refined.sum() / refined.shape[-1]
        return tokens, refined, logits

    def _cache(self, sequences: Collection[Sequence], rows: int) -> Cache:
        """Its page table has rows for only the sequences of one step."""
        table, lengths = np.zeros((rows, self._width), np.int32), np.zeros(rows, np.int32)
        for row, lease in enumerate(each.lease for each in sequences):
            table[row, : len(lease.pages)], lengths[row] = lease.pages, lease.length
        return Cache(self._pages, table, lengths, np.int32(0))  # type: ignore[arg-type]

    def _outputs(
        self, block: list[tuple[int, Sequence, int]], hidden: np.ndarray, refined: np.ndarray
    ) -> Iterator[Output]:
        rows = [row for row, _, _ in block]
        tokens, logits = self._choose(
            hidden[rows],
            [position + 1 for _, _, position in block],
            [each.settings if at + 1 == len(each.ids) else _GREEDY for _, each, at in block],
            next(size for size in self._head_sizes if size >= len(block)),
            with_logits=any(each.request.score_from is not None for _, each, _ in block),
        )
        for index, (row, sequence, position) in enumerate(block):
            yield _output(sequence, position, int(tokens[index]), refined[:, row], logits, index)

    def _choose(
        self,
        hidden: np.ndarray,
        positions: list[int],
        settings: list[dict[str, np.ndarray]],
        size: int,
        *,
        with_logits: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        padding = size - len(hidden)
        padded = np.zeros((size, hidden.shape[1]), hidden.dtype)
        padded[: len(hidden)] = hidden
        at = np.array(positions + [0] * padding, np.int32)
        return self._engine.choose(
            padded, at, stacked(settings + [_GREEDY] * padding), with_logits=with_logits
        )


def _output(
    sequence: Sequence, position: int, drawn: int, refined: np.ndarray, logits: Any, row: int
) -> Output:
    """`logits` are read only if the token is to be scored."""
    request, score, in_prompt = sequence.request, None, position + 1 < len(sequence.ids)
    token = sequence.ids[position + 1] if drawn >= 0 and in_prompt else drawn
    if token >= 0 and position + 1 >= (request.score_from or np.inf):
        score = Score.of(token, np.asarray(logits)[row], request.alternatives)
    return Output(sequence, position, token, refined, score)
