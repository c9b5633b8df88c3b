"""Runs the scheduler's steps on an executor, in a small fixed set of shapes."""

import dataclasses
import time
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Real

from moejax.backends.hybrid.memory import planned_entries
from moejax.distributed import job
from moejax.engine.decode_loop import MAX_RUN, LoopInputs, LoopState, stop_table
from moejax.engine.drafting import DRAFT_STEPS, Costs
from moejax.engine.executor import HEAD_SIZES, Executor
from moejax.engine.gate_keys import needs_of_kind, windows_under
from moejax.engine.pools import Copy, Partition
from moejax.engine.requests import Score
from moejax.engine.sampling import Sampling, stacked
from moejax.engine.sequence import Sequence
from moejax.engine.steering import UNSTEERED, Steering
from moejax.models.batch import CHUNKS, Batch
from moejax.models.cache import Cache
from moejax.models.shapes import FIXED, PAGE
from moejax.progress import Progress
from moejax.umia.base import DECODE, Gate

_GREEDY = Sampling().arrays()


class Output(NamedTuple):
    """What follows one position of a sequence."""

    sequence: Sequence
    position: int
    token: int  # The prompt's own or a new one; -1 if the logits are not finite.
    refined: Real[np.ndarray, " L"]
    score: Score | None


@dataclasses.dataclass
class Totals:
    """For each phase: tokens that have run, and experts refined for them in an average layer."""

    tokens: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2, np.int64))
    refined: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2))
    drafted: int = 0  # Tokens of drafts,
    accepted: int = 0  # and those that were right.


class Runner:
    """Owns the cache. Its counts of sequences, snapshots and tokens are for each partition."""

    def __init__(self, executor: Executor, sequences: int, snapshots: int, context: int) -> None:
        self._executor, self._sequences, self._snapshots = executor, sequences, snapshots
        self._context, self._tokens, self.totals = context, 0, Totals()
        limits, count = executor.limits, executor.caches.partitions
        self._chunks = list(limits.chunks)
        if (
            not limits.has_decode_loop
        ):  # Decode steps run here too. A long step would hold up other replies.
            self._chunks = sorted({sequences, *limits.chunks[: 2 if sequences > 1 else None]})
        windows = sorted({FIXED, *executor.architecture.windows})  # A gate may bring the first.
        self.partitions = [Partition(windows, self._chunks[-1]) for _ in range(count)]
        self.decode_sizes = [
            1 << n for n in range((sequences - 1).bit_length() + 1) if limits.has_decode_loop
        ]
        self._head_sizes = HEAD_SIZES if limits.has_decode_loop else [sequences * count]
        self._step_seconds = np.inf  # In the last run of the decode loop.
        self._arrays: dict[str, jax.Array] = {}
        self.costs = Costs(executor.architecture, (*DRAFT_STEPS, CHUNKS[0]), executor.sizes_run)

    def sizes(self, drafts: bool) -> list[int]:
        """The tokens that a step may have."""
        sizes = {*self._chunks, *self.costs.sizes} if drafts else self._chunks
        return sorted(n for n in sizes if n < 2 * self._tokens)

    def plain_size(self, count: int) -> int:
        """Of a step in which so many sequences of a partition decode, with no draft."""
        return next(size for size in self.decode_sizes or self._chunks if size >= count)

    def reserve(self, tokens: int) -> None:
        """Enlarges the cache, if it is for fewer."""
        if tokens > self._tokens:
            architecture, step = self._executor.architecture, self._chunks[-1]
            windows = min(max(self._sequences, self._snapshots), self._executor.limits.states)
            entries = planned_entries(architecture, tokens, windows, step)
            entries[FIXED] = self._sequences + self._snapshots
            self._arrays = self._executor.caches.allocate(entries, tokens, self._arrays)
            self._tokens = tokens
            for partition in self.partitions:
                partition.enlarge(entries)

    def clear(self) -> None:
        """No sequence may hold an entry."""
        for partition in self.partitions:
            partition.forget_all()
        tokens, self._tokens, self._arrays = self._tokens, 0, {}  # There may be no room for two.
        self.reserve(tokens)

    def copy(self, partition: int, *copies: Copy) -> None:
        for copy in copies:
            self._executor.caches.copy(self._arrays, partition, *copy)

    def note_time(self, sequences: Collection[Sequence], gate: Gate) -> None:
        """After a step. On a mesh all processes take the first one's clock, so they agree."""
        if self._is_timed(gate):
            now = time.perf_counter()
            now = job.gather(now)[0] if len(self.partitions) > 1 else now
            for sequence in sequences:
                sequence.note_time(now)

    def warm_up(self, gates: list[Gate], progress: Progress, drafts: bool) -> None:
        """Compiles every program that steps under these kinds of gate can need."""
        kinds = {jax.tree.structure(gate): gate for gate in gates}.values()
        shapes: list[tuple[Any, int]] = [(self._forward, size) for size in self.sizes(drafts)]
        shapes += [(self._decode, size) for size in self.decode_sizes]
        programs = [(run, gate, size) for gate in kinds for run, size in shapes]
        for done, (run, gate, size) in enumerate(programs):
            progress("Warming up", done, len(programs))
            run({}, gate, size)
        hidden = np.zeros((1, self._executor.architecture.width), np.float32)
        for size in self._head_sizes:
            self._choose(hidden, [0], [None], size)
            self._executor.logits(np.repeat(hidden, size, axis=0))
        self.copy(0, *((window, 0, 0) for window in self.partitions[0].pools))
        progress("Warming up", len(programs), len(programs))

    def decode(
        self, sequences: list[Sequence], gate: Gate, seconds: float, steps: float
    ) -> list[Output]:
        """Steps for about that long, but not past any sequence's last token or its page's end."""
        limit = int(max(1, min(seconds / self._step_seconds, steps, MAX_RUN)))
        for each in sequences:
            # The loop keeps only its last step's state, and has one mask of a grammar.
            needs_python = each.request.score_from is not None or each.request.grammar
            room = 1 if needs_python else PAGE - each.lease.length % PAGE
            limit = min(limit, room, each.steps_left)
        size = self.plain_size(len(sequences))
        started = time.perf_counter()
        run = self._decode(sequences, gate, size, limit)
        self._step_seconds = (time.perf_counter() - started) / len(run.tokens)
        self.costs.observe_plain(len(sequences), size, len(run.tokens), self._step_seconds)
        logits = self._scored_logits(sequences, run.hidden)
        return [
            _output(each, each.lease.length + step, token, run.refined[step, row], logits, row)
            for step, drawn in enumerate(run.tokens.tolist())
            for row, (each, token) in enumerate(zip(sequences, drawn, strict=False))
        ]

    def run(self, counts: dict[Sequence, int], gate: Gate, size: int) -> Iterator[Output]:
        """One step of `size` tokens, with the next `counts` of some sequences, drafts included.

        The caller must give each output to its sequence before it asks for the next.
        """
        started, checks_drafts = time.perf_counter(), any(each.draft for each in counts)
        hidden, refined = self._forward(counts, gate, size)
        wanted: list[tuple[int, Sequence, int]] = []
        row = 0
        for sequence, count in counts.items():
            start = sequence.lease.length
            positions = range(max(start, sequence.first_output), start + count)
            wanted += [(row + position - start, sequence, position) for position in positions]
            row += count
        while wanted := [(row, each, at) for row, each, at in wanted if each.awaits(at)]:
            # Penalties and grammars follow the tokens, so under those a draft's rows take turns.
            ready = [
                (row, each, at)
                for row, each, at in wanted
                if at < len(each.ids) or not each.settings["steers"]
            ]
            half_full = (n for n in self._head_sizes if n < 2 * len(ready))
            block = ready[: max(half_full, default=self._head_sizes[0])]
            yield from self._outputs(block, hidden, refined)
            done = {row for row, _, _ in block}
            wanted = [each for each in wanted if each[0] not in done]
        if checks_drafts and self.decode_sizes:
            self.costs.observe_check(sum(counts.values()), size, time.perf_counter() - started)

    def _forward(
        self, counts: dict[Sequence, int], gate: Gate, size: int
    ) -> tuple[Float[np.ndarray, "T D"], Real[np.ndarray, "L T"]]:
        partitions, used = len(self.partitions), 0
        ids, owners, positions, phases = np.zeros((4, size * partitions), np.int32)
        owners[:] = -1
        for index, (sequence, count) in enumerate(counts.items()):
            start, span = sequence.lease.length, slice(used, used + count)
            ids[span], owners[span] = sequence.ids[start : start + count] + sequence.draft, index
            positions[span] = range(start, start + count)
            phases[span] = sequence.phases(start, start + count)
            used += count
        cache = self._cache(counts, min(size, self._sequences) * partitions, gate)
        batch = Batch(ids, owners, positions, phases, evenly_divided=True)  # type: ignore[arg-type]
        if (seconds := self._seconds(counts, len(cache.lengths), gate)) is not None:
            batch = dataclasses.replace(batch, seconds=seconds[owners])
        hidden, cache, routing = self._executor.run(cache, batch, gate)
        self._executor.sizes_run.add(size)
        self._arrays |= cache.arrays
        refined = routing.amounts[:, :used].sum(axis=-1)
        self.totals.tokens += np.bincount(phases[:used], minlength=2)
        self.totals.refined += np.bincount(phases[:used], refined.mean(axis=0), minlength=2)
        return hidden, refined  # type: ignore[return-value]

    def _decode(
        self, sequences: Collection[Sequence], gate: Gate, size: int, limit: int = 1
    ) -> LoopState:
        padding = size - len(sequences)
        rows = LoopInputs(
            np.array([each.ids[-1] for each in sequences] + [-1] * padding, np.int32),
            *self._settings([*sequences, *[None] * padding]),
            stop_table([each.request.stops for each in sequences] + [()] * padding),
            np.int32(limit),
            self._seconds(sequences, size, gate),
        )
        run = self._executor.decode(self._cache(sequences, size, gate), rows, gate)
        self._arrays |= run.cache.arrays
        self.totals.tokens[DECODE] += len(run.tokens) * len(sequences)
        self.totals.refined[DECODE] += run.refined.sum() / run.refined.shape[-1]
        return run

    def _is_timed(self, gate: Gate) -> bool:
        return "seconds" in needs_of_kind(gate, self._executor.architecture).fields

    def _seconds(self, sequences: Collection[Sequence], rows: int, gate: Gate) -> Any:
        own = [each.seconds for each in sequences] + [0.0] * (rows - len(sequences))
        return np.array(own, np.float32) if self._is_timed(gate) else None

    def _cache(self, sequences: Collection[Sequence], rows: int, gate: Gate) -> Cache:
        """It has rows for only the sequences of one step, and no state of other kinds of gate."""
        architecture, caches = self._executor.architecture, self._executor.caches
        names = list(architecture.states)
        if name := caches.name_for(gate):
            names.append(name)
            if name not in self._arrays:
                self._arrays[name] = caches.zeros(name, self._sequences + self._snapshots)
        pages, pools = -(-min(self._context, self._tokens) // PAGE), self.partitions[0].pools
        windows = windows_under(gate, architecture)
        tables: Any = {w: np.zeros((rows, 1 if w == FIXED else pages), np.int32) for w in windows}
        lengths: Any = np.zeros(rows, np.int32)
        for row, sequence in enumerate(sequences):
            lengths[row] = sequence.lease.length
            for window, entries in sequence.lease.entries.items():
                tables[window][row, : len(entries)] = np.maximum(entries, 0)
                tables[window][row] += sequence.partition * pools[window].size
        arrays = {name: self._arrays[name] for name in names}
        return Cache(arrays, tables, lengths, np.int32(0), pages * PAGE)  # type: ignore[arg-type]

    def _outputs(
        self, block: list[tuple[int, Sequence, int]], hidden: np.ndarray, refined: np.ndarray
    ) -> Iterator[Output]:
        rows = [row for row, _, _ in block]
        tokens = self._choose(
            hidden[rows],
            [position + 1 for _, _, position in block],
            [each if at + 1 >= len(each.ids) else None for _, each, at in block],
            next(size for size in self._head_sizes if size >= len(block)),
        )
        logits = self._scored_logits([each for _, each, _ in block], hidden[rows])
        for index, (row, sequence, position) in enumerate(block):
            if sequence.awaits(position):
                yield _output(
                    sequence, position, int(tokens[index]), refined[:, row], logits, index
                )

    def _choose(
        self,
        hidden: np.ndarray,
        positions: list[int],
        sequences: list[Sequence | None],
        size: int,
    ) -> np.ndarray:
        padding = size - len(hidden)
        padded = np.zeros((size, hidden.shape[1]), hidden.dtype)
        padded[: len(hidden)] = hidden
        at = np.array(positions + [0] * padding, np.int32)
        return self._executor.sample(padded, at, *self._settings(sequences + [None] * padding))

    def _settings(self, rows: list[Sequence | None]) -> tuple[dict[str, np.ndarray], Steering]:
        """A row without a sequence is greedy."""
        steering = self._executor.steering([each.steering if each else UNSTEERED for each in rows])
        return stacked([each.settings if each else _GREEDY for each in rows]), steering

    def _scored_logits(self, sequences: list[Sequence], hidden: Any) -> np.ndarray | None:
        """From the whole head, if any of the sequences wants scores."""
        is_scored = any(each.request.score_from is not None for each in sequences)
        return self._executor.logits(np.asarray(hidden)) if is_scored else None


def _output(
    sequence: Sequence, position: int, drawn: int, refined: np.ndarray, logits: Any, row: int
) -> Output:
    """`logits` are read only if the token is to be scored."""
    request, score, in_prompt = sequence.request, None, position + 1 < len(sequence.ids)
    token = sequence.ids[position + 1] if drawn >= 0 and in_prompt else drawn
    if token >= 0 and position + 1 >= (request.score_from or np.inf):
        score = Score.of(token, logits[row], request.alternatives)
    return Output(sequence, position, token, refined, score)
