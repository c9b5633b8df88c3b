"""Decides which tokens each step runs. On a mesh no clock has a say, so processes decide alike."""

import collections
import itertools

import numpy as np

from moejax.backends.hybrid.memory import cache_bytes
from moejax.backends.reference import ReferenceBackend
from moejax.engine.decode_loop import RUN_SECONDS
from moejax.engine.executor import CHUNKS, NOT_FINITE, Engine
from moejax.engine.hybrid import HybridEngine
from moejax.engine.pages import PagePool
from moejax.engine.requests import Request, Update
from moejax.engine.runner import Output, Runner
from moejax.engine.sequence import Sequence
from moejax.errors import InputError
from moejax.models.batch import PAGE
from moejax.progress import Progress, quietly
from moejax.umia.base import Gate

MAX_SEQUENCES = 256
_WORTH_WAITING = 16  # A request waits for another to compute this many tokens of its own prompt.


def default_cache_tokens(engine: Engine) -> int:
    if isinstance(engine, HybridEngine):  # What its plan has room for, without that for growing.
        page = cache_bytes(engine.architecture, engine.plan.division, 1)
        return engine.plan.cache_bytes * 2 // 3 // page * PAGE
    # On `reference`, every token reads the whole cache.
    return 4096 if isinstance(engine.backend, ReferenceBackend) else 16384


class Scheduler:
    """Runs up to `sequences` requests at once, in the order that they were added.

    `context` is the most tokens of one request. While any is decoding, a step has at most `chunk`.
    While all are, steps run for about `run_seconds` before Python does again.
    On a mesh, `sequences` and `cache_tokens` are for each device. One thread may use it.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        sequences: int | None = None,
        cache_tokens: int | None = None,
        context: int | None = None,
        chunk: int = CHUNKS[1],
        run_seconds: float = RUN_SECONDS,
    ) -> None:
        self.sequences = engine.sequences if sequences is None else sequences
        context = context and min(context, engine.architecture.context)
        cache_tokens = cache_tokens or max(default_cache_tokens(engine), context or 0)
        if context and context > cache_tokens:
            raise InputError(f"a context of {context} needs more than {cache_tokens} cache tokens")
        if not 1 <= self.sequences <= MAX_SEQUENCES:
            raise InputError(f"sequences must be from 1 to {MAX_SEQUENCES}, not {sequences}")
        if chunk < CHUNKS[0] or cache_tokens < PAGE:
            raise InputError(f"a chunk needs at least {CHUNKS[0]} tokens, and the cache {PAGE}")
        self.context = context or min(cache_tokens, engine.architecture.context)
        self._engine, self._chunk, self._run_seconds = engine, chunk, run_seconds
        self._runner = Runner(engine, self.sequences, cache_tokens, self.context)
        self._pools = [PagePool(pages) for pages in self._runner.partitions]
        self.pages, self.totals = sum(map(len, self._runner.partitions)), self._runner.totals
        # A request has a sequence from when it nears the head of the queue.
        self.waiting: collections.OrderedDict[Request, Sequence | None] = collections.OrderedDict()
        self.running: dict[Request, Sequence] = {}
        self.preemptions = 0
        self._turn = 0
        self._short_of_pages = False  # Until some are given back.

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    @property
    def held_pages(self) -> int:
        return sum(pool.held for pool in self._pools)

    def warm_up(self, gates: list[Gate], progress: Progress = quietly) -> None:
        """After this, no request under these kinds of gate compiles anything."""
        self._runner.warm_up(gates, progress)

    def add(self, request: Request) -> None:
        if request.length > self.context:
            raise InputError(f"{request.length} tokens are more than the context of {self.context}")
        self.waiting[request] = None

    def cancel(self, request: Request) -> None:
        """Frees its place and its pages, if it has not ended."""
        self.waiting.pop(request, None)
        if sequence := self.running.pop(request, None):
            self._pools[sequence.partition].close(sequence.lease)
        self._short_of_pages = False

    def step(self) -> list[Update]:
        """Runs one batch, for a step or a few. Requests under different gates take turns."""
        self._make_room()
        updates = self._admit()
        if not self.running:
            return updates
        self._turn += 1
        leader = min(self.running.values(), key=lambda each: each.turn)
        group = [each for each in self.running.values() if each.gate_key == leader.gate_key]
        for sequence in group:
            sequence.turn = self._turn
        try:
            counts, outputs = self._run(group, leader.request.gate)
        except Exception as error:  # Whatever the cause, requests under other gates can go on.
            return updates + self._fail(group, error)
        damaged = list(dict.fromkeys(each.sequence for each in outputs if each.token < 0))
        for sequence, position, token, refined, score in outputs:
            if sequence not in damaged and (
                update := sequence.accept(position, token, refined, score)
            ):
                updates.append(update)
        for sequence, count in counts.items():
            start = sequence.lease.length
            keys = sequence.keys(start, min(start + count, len(sequence.ids)))
            self._pools[sequence.partition].record(sequence.lease, keys)
            if sequence.has_ended:
                self.cancel(sequence.request)
        return updates + self._fail(damaged, InputError(NOT_FINITE)) if damaged else updates

    def _run(self, group: list[Sequence], gate: Gate) -> tuple[dict[Sequence, int], list[Output]]:
        """Returns how many tokens of each sequence ran, and what came of them."""
        if self._runner.decode_sizes and all(each.is_decoding for each in group):
            outputs = self._runner.decode(group, gate, self._run_seconds)
            return dict.fromkeys(group, len(outputs) // len(group)), outputs
        counts, size = self._plan(group)
        return counts, list(self._runner.run(counts, gate, size))

    def _make_room(self) -> None:
        """Gives each sequence a page for its next token, if need be from the latest to join."""
        for sequence in list(self.running.values()):
            pool = self._pools[sequence.partition]
            while sequence.request in self.running and not pool.grow(
                sequence.lease, len(sequence.ids)
            ):
                rivals = [s for s in self.running.values() if s.partition == sequence.partition]
                self._requeue(rivals[-1])
                self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.cancel(sequence.request)
        self.waiting[sequence.request] = sequence
        self.waiting.move_to_end(sequence.request, last=False)

    def _admit(self) -> list[Update]:
        """Returns the failures of requests whose gates cannot run."""
        failures, before = [], len(self.running)
        places = 0 if self._short_of_pages else self.sequences * len(self._pools) - before
        for request, sequence in list(itertools.islice(self.waiting.items(), places)):
            try:
                sequence = sequence or Sequence(request, self._engine.architecture)
            except Exception as error:  # A user's gate can raise anything.
                del self.waiting[request]
                failures.append(Update(request, last=True, error=error))
                continue
            self.waiting[request] = sequence
            if not self._should_wait(sequence) and not self._start(sequence):
                self._short_of_pages = True
                break
        if len(self.running) > before:
            self._engine.begin_request()
        return failures

    def _should_wait(self, sequence: Sequence) -> bool:
        """Whether a running request is about to compute enough of this one's prompt."""
        for other in self.running.values() if len(self._pools) == 1 else ():
            end = other.lease.length + _WORTH_WAITING
            if (
                end <= min(sequence.first_output, len(other.ids))
                and other.gate_key == sequence.gate_key
                and np.array_equal(other.keys(0, end), sequence.keys(0, end))
            ):
                return True
        return False

    def _start(self, sequence: Sequence) -> bool:
        loads = collections.Counter(each.partition for each in self.running.values())
        partition = min(range(len(self._pools)), key=loads.__getitem__)
        opened = self._pools[partition].open(
            sequence.gate_key,
            sequence.keys(0, sequence.first_output),
            len(sequence.ids),
            can_copy=len(self._pools) == 1,
        )
        if opened is None:
            return False
        lease, source = opened
        if source is not None:
            self._runner.copy_page(source, lease.pages[lease.length // PAGE])
        sequence.lease, sequence.partition, sequence.turn = lease, partition, self._turn
        sequence.cached = lease.length if sequence.cached is None else sequence.cached
        del self.waiting[sequence.request]
        self.running[sequence.request] = sequence
        return True

    def _plan(self, group: list[Sequence]) -> tuple[dict[Sequence, int], int]:
        """A token of each that is decoding; then prompts, the nearest to their end first."""
        wanted, decoding = [0] * len(self._pools), [0] * len(self._pools)
        for sequence in group:
            wanted[sequence.partition] += sequence.pending
            decoding[sequence.partition] += sequence.is_decoding
        # Experts skip padding, so a step that is half full costs little more than its tokens.
        limit = 2 * max(wanted) - 1
        if any(each.is_decoding for each in self.running.values()):
            limit = min(limit, self._chunk)
        sizes, least = self._runner.sizes, min(max(wanted), max(CHUNKS[0], max(decoding) + 1))
        size = next((n for n in sizes if n >= least), sizes[-1])
        size = max([size, *(n for n in sizes if n <= limit)])
        counts, room = {}, [size] * len(self._pools)
        for sequence in sorted(group, key=lambda each: (not each.is_decoding, each.pending)):
            if count := min(sequence.pending, room[sequence.partition]):
                counts[sequence] = count
                room[sequence.partition] -= count
        return counts, size

    def _fail(self, sequences: list[Sequence], error: Exception) -> list[Update]:
        """The cache may now be gone, or hold NaN, so the other requests run their tokens again."""
        for sequence in sequences:
            self.cancel(sequence.request)
        for sequence in reversed(list(self.running.values())):
            self._requeue(sequence)
        for pool in self._pools:
            pool.forget_all()
        self._runner.clear()
        return [Update(each.request, last=True, error=error) for each in sequences]
