"""Runs the scheduler's steps on an engine, in a small fixed set of shapes."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from moejax.models.batch import PAGE, Batch, Cache
from moejax.progress import Progress
from moejax.runtime.engine import CHUNKS, Engine
from moejax.runtime.sampling import Sampling
from moejax.runtime.scheduler.requests import Score
from moejax.runtime.scheduler.sequence import Sequence
from moejax.umia.base import REFINE, Gate

_GREEDY = Sampling().arrays()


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
        most = max(CHUNKS[0], 2 * sequences - 1)
        self._head_sizes = [n * engine.partitions for n in self.sizes if n <= most]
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
        steps = [(gate, size) for gate in kinds for size in self.sizes]
        for done, (gate, size) in enumerate(steps):
            progress("Warming up", done, len(steps))
            hidden, _ = self._forward({}, gate, size)
        for size in self._head_sizes:
            self._choose(hidden[:1], [0], [_GREEDY], size, with_logits=True)
        if self._engine.partitions == 1:
            self.copy_page(0, 0)
        progress("Warming up", len(steps), len(steps))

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
        """The step's page table has rows for only the sequences that are in it."""
        engine, used = self._engine, 0
        rows = min(size, self._sequences) * engine.partitions
        table = np.zeros((rows, self._width), np.int32)
        ids, owners, positions, phases = np.zeros((4, size * engine.partitions), np.int32)
        owners[:] = -1
        for index, (sequence, count) in enumerate(counts.items()):
            start, span = sequence.lease.length, slice(used, used + count)
            table[index, : len(sequence.lease.pages)] = sequence.lease.pages
            ids[span], owners[span] = sequence.ids[start : start + count], index
            positions[span] = range(start, start + count)
            phases[span] = sequence.phases(start, start + count)
            used += count
        cache = Cache(self._pages, table, np.zeros(rows, np.int32), np.int32(0))  # type: ignore[arg-type]
        batch = Batch(ids, owners, positions, phases)  # type: ignore[arg-type]
        hidden, cache, routing = engine.run_batch(cache, batch, gate)
        self._pages = cache.pages
        engine.check(cache)
        engine.note(np.asarray(routing.experts)[:, :used])
        refined = (np.asarray(routing.actions)[:, :used] == REFINE).sum(axis=-1)
        self.totals.tokens += np.bincount(phases[:used], minlength=2)
        self.totals.refined += np.bincount(phases[:used], refined.mean(axis=0), minlength=2)
        return np.asarray(hidden), refined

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
            token, request, score = int(tokens[index]), sequence.request, None
            if token >= 0 and position + 1 < len(sequence.ids):
                token = sequence.ids[position + 1]
            if token >= 0 and logits is not None and position + 1 >= (request.score_from or np.inf):
                score = Score.of(token, logits[index], request.alternatives)
            yield Output(sequence, position, token, refined[:, row], score)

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
        settings = settings + [_GREEDY] * padding
        stacked = {name: np.array([each[name] for each in settings]) for name in _GREEDY}
        at = np.array(positions + [0] * padding, np.int32)
        return self._engine.choose(padded, at, stacked, with_logits=with_logits)
