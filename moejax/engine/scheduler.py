"""Decides which tokens each step runs. On a mesh no clock has a say, so processes decide alike."""

import collections
import itertools
import math
import time
from collections.abc import Iterable

from moejax.engine.decode_loop import RUN_SECONDS
from moejax.engine.executor import Executor
from moejax.engine.pools import common_length
from moejax.engine.requests import Request, Update
from moejax.engine.runner import Output, Runner
from moejax.engine.sequence import Sequence
from moejax.engine.speculation import plain_steps, propose, settle
from moejax.errors import InputError
from moejax.models.batch import CHUNKS, capacity_for
from moejax.models.shapes import FIXED, PAGE
from moejax.progress import Progress, quietly
from moejax.umia.base import Gate

MAX_SEQUENCES = 256
NOT_FINITE = "the model's logits are not finite: its weights may be damaged"
_WORTH_WAITING = 16  # A request waits for another to compute this many tokens of its own prompt.
_NEIGHBOUR = 128  # Sharing a device with one more request is worth so many cached tokens.
_LEAST_SNAPSHOTS = 5  # A conversation's next turn may need any of so many.
_OPENING = 64  # The tokens with which a template opens a reply, and which it may later rewrite.


class Scheduler:
    """Runs up to `sequences` requests at once, in the order that they were added.

    `context` is the most tokens of one request. While any is decoding, a step has at most `chunk`.
    While all are, steps run for about `run_seconds` before Python does again.
    `snapshots` of fixed-size state are kept for later prompts, by default one for each sequence
    and at least a few. With `turns`, each prompt may come again as the start of a longer one.
    A cache that `grows` is as large as the longest sequence so far needs.
    On a mesh, the counts are for each device. One thread may use it.
    """

    def __init__(
        self,
        executor: Executor,
        *,
        sequences: int | None = None,
        cache_tokens: int | None = None,
        context: int | None = None,
        chunk: int = CHUNKS[1],
        run_seconds: float = RUN_SECONDS,
        snapshots: int | None = None,
        grows: bool = False,
        turns: bool = True,
    ) -> None:
        architecture, limits = executor.architecture, executor.limits
        self.sequences = limits.sequences if sequences is None else sequences
        context = context and min(context, architecture.context)
        cache_tokens = cache_tokens or max(limits.cache_tokens, context or 0)
        if context and context > cache_tokens:
            raise InputError(f"a context of {context} needs more than {cache_tokens} cache tokens")
        if not 1 <= self.sequences <= MAX_SEQUENCES:
            raise InputError(f"sequences must be from 1 to {MAX_SEQUENCES}, not {sequences}")
        if chunk < CHUNKS[0] or cache_tokens < PAGE:
            raise InputError(f"a chunk needs at least {CHUNKS[0]} tokens, and the cache {PAGE}")
        self.context = context or min(cache_tokens, architecture.context)
        self._executor, self._chunk, self._run_seconds = executor, chunk, run_seconds
        if snapshots is None:
            spare = 2 * limits.states - self.sequences
            snapshots = max(self.sequences, min(_LEAST_SNAPSHOTS, spare))
        self._grows, self._turns = grows, turns
        self._has_snapshots = snapshots > 0
        self._runner = Runner(executor, self.sequences, snapshots, self.context)
        self._runner.reserve(0 if grows else cache_tokens)
        self._partitions, self.totals = self._runner.partitions, self._runner.totals
        # A request has a sequence from when it nears the head of the queue.
        self.waiting: collections.OrderedDict[Request, Sequence | None] = collections.OrderedDict()
        self.running: dict[Request, Sequence] = {}
        self.preemptions = 0
        self._turn = 0
        self._cache_is_full = False  # Until entries are given back.

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running)

    @property
    def places(self) -> int:
        return self.sequences * len(self._partitions)

    @property
    def pages(self) -> int:
        return sum(pool.size for each in self._partitions for pool in each.paged)

    @property
    def held_pages(self) -> int:
        return self.pages - sum(len(pool.idle) for each in self._partitions for pool in each.paged)

    def warm_up(
        self, gates: list[Gate], progress: Progress = quietly, *, drafts: bool = False
    ) -> None:
        """After this, no request under these kinds of gate compiles anything."""
        self._runner.warm_up(gates, progress, drafts)

    def add(self, request: Request) -> None:
        if request.length > self.context:
            raise InputError(f"{request.length} tokens are more than the context of {self.context}")
        self.waiting[request] = None

    def cancel(self, request: Request) -> None:
        """Frees its place and its entries, if it has not ended."""
        self.waiting.pop(request, None)
        if sequence := self.running.pop(request, None):
            self._partitions[sequence.partition].close(sequence.lease, keep=not sequence.overran)
        self._cache_is_full = False

    def step(self) -> list[Update]:
        """Runs one batch, for a step or a few. Requests under different gates take turns."""
        self._make_room()
        updates = self._admit()
        if not self.running:
            return updates
        self._turn += 1
        now = time.monotonic() if len(self._partitions) == 1 else math.inf
        rested = [each for each in self.running.values() if each.rests_until <= now]
        ready = rested or self.running.values()
        leader = min(ready, key=lambda each: each.turn)
        group = [each for each in ready if each.gate_key == leader.gate_key]
        for sequence in group:
            sequence.turn = self._turn
        damaged: list[Sequence] = []
        try:
            counts, outputs = self._run(group, leader.request.gate)
            for sequence, position, token, refined, score in outputs:
                if token < 0:
                    sequence.has_ended = True
                    damaged.append(sequence)
                elif update := sequence.accept(position, token, refined, score):
                    updates.append(update)
        except Exception as error:  # Whatever the cause, requests under other gates can go on.
            return updates + self._fail(group, error)
        ends = {each: settle(self._runner, each, count) for each, count in counts.items()}
        for sequence, end in ends.items():
            partition = self._partitions[sequence.partition]
            partition.advance(sequence.lease, end)
            if sequence.takes_snapshots and end in sequence.lease.marks and not sequence.overran:
                self._runner.copy(sequence.partition, partition.snapshot(sequence.lease))
            if sequence.has_ended:
                self.cancel(sequence.request)
        self._runner.note_time(counts, leader.request.gate)
        return updates + self._fail(damaged, InputError(NOT_FINITE)) if damaged else updates

    def _run(
        self, group: list[Sequence], gate: Gate
    ) -> tuple[dict[Sequence, int], Iterable[Output]]:
        """Returns how many tokens of each sequence run, and what comes of them."""
        runner = self._runner
        if all(each.is_decoding for each in group):
            if any(each.drafter for each in group) and (size := propose(runner, group)):
                counts = {each: 1 + len(each.draft) for each in group}
                return counts, runner.run(counts, gate, size)
            if runner.decode_sizes:
                outputs = runner.decode(group, gate, self._run_seconds, plain_steps(runner, group))
                return dict.fromkeys(group, len(outputs) // len(group)), outputs
        counts, size = self._fill_step(group)
        return counts, runner.run(counts, gate, size)

    def _make_room(self) -> None:
        """Gives each sequence entries for its next step, if need be from the latest to join."""
        for sequence in list(self.running.values()):
            partition, length = self._partitions[sequence.partition], len(sequence.ids)
            self._runner.reserve(capacity_for(length) * self._grows)
            while sequence.request in self.running and not partition.extend(sequence.lease, length):
                rivals = [s for s in self.running.values() if s.partition == sequence.partition]
                self._requeue(rivals[-1])
                self.preemptions += 1

    def _requeue(self, sequence: Sequence) -> None:
        self.cancel(sequence.request)
        sequence.note_time(None)
        self.waiting[sequence.request] = sequence
        self.waiting.move_to_end(sequence.request, last=False)

    def _admit(self) -> list[Update]:
        """Returns the failures of requests whose gates cannot run."""
        failures, before = [], len(self.running)
        places = 0 if self._cache_is_full else self.places - before
        for request, sequence in list(itertools.islice(self.waiting.items(), places)):
            try:
                sequence = sequence or Sequence(request, self._executor)
            except Exception as error:  # A user's gate can raise anything.
                del self.waiting[request]
                failures.append(Update(request, last=True, error=error))
                continue
            self.waiting[request] = sequence
            if not self._should_wait(sequence) and not self._start(sequence):
                self._cache_is_full = True
                break
        if len(self.running) > before:
            self._executor.refill_slots()
        return failures

    def _should_wait(self, sequence: Sequence) -> bool:
        """Whether a running request is about to compute enough of this one's prompt."""
        for other in self.running.values() if len(self._partitions) == 1 else ():
            if other.pending > 1 and other.gate_key == sequence.gate_key:
                own = sequence.keys(0, min(sequence.first_output, len(other.ids)))
                common = common_length(own, other.keys(0, len(own)))
                is_marked = other.takes_snapshots and common in other.lease.marks
                if common - other.lease.length >= (1 if is_marked else _WORTH_WAITING):
                    other.lease.marks.add(common)
                    return True
        return False

    def _partitions_for(self, sequence: Sequence) -> list[int]:
        """Those with a free place: the least busy first, unless one has much more of the prompt."""
        if len(self._partitions) == 1:
            return [0]
        loads = collections.Counter(each.partition for each in self.running.values())

        def cost(index: int) -> int:
            known = self._partitions[index].resumes_at(sequence.lease, sequence.first_output)
            return loads[index] * _NEIGHBOUR - known

        return sorted(
            (i for i in range(len(self._partitions)) if loads[i] < self.sequences), key=cost
        )

    def _start(self, sequence: Sequence) -> bool:
        self._runner.reserve(capacity_for(len(sequence.ids)) * self._grows)
        sequence.lease.marks = _likely_forks(sequence.request) if self._turns else set()
        sequence.takes_snapshots = self._has_snapshots and FIXED in sequence.lease.windows
        for index in self._partitions_for(sequence):
            partition = self._partitions[index]
            if opened := partition.open(sequence.lease, sequence.first_output, len(sequence.ids)):
                break
        else:
            return False
        copies, fork = opened
        self._runner.copy(index, *copies)
        sequence.lease.marks.add(fork)  # Where it parts from an earlier prompt, others will.
        sequence.partition, sequence.turn = index, self._turn
        sequence.cached = sequence.lease.length if sequence.cached is None else sequence.cached
        del self.waiting[sequence.request]
        self.running[sequence.request] = sequence
        return True

    def _fill_step(self, group: list[Sequence]) -> tuple[dict[Sequence, int], int]:
        """A token of each that is decoding; then prompts, the nearest to their end first."""
        wanted, decoding = [0] * len(self._partitions), [0] * len(self._partitions)
        for sequence in group:
            wanted[sequence.partition] += sequence.runnable
            decoding[sequence.partition] += sequence.is_decoding
        # Experts skip padding, so a step that is half full costs little more than its tokens.
        limit = 2 * max(wanted) - 1
        if any(each.is_decoding for each in self.running.values()):
            limit = min(limit, self._chunk)
        drafts = any(each.drafter and each.pending > 1 for each in group)
        sizes, least = (
            self._runner.sizes(drafts),
            min(max(wanted), max(CHUNKS[0], max(decoding) + 1)),
        )
        size = next((n for n in sizes if n >= least), sizes[-1])
        size = max([size, *(n for n in sizes if n <= limit)])
        counts, room = {}, [size] * len(self._partitions)
        for sequence in sorted(group, key=lambda each: (not each.is_decoding, each.pending)):
            if count := min(sequence.runnable, room[sequence.partition]):
                counts[sequence] = count
                room[sequence.partition] -= count
        return counts, size

    def _fail(self, sequences: list[Sequence], error: Exception) -> list[Update]:
        """The cache may now be gone, or hold NaN, so the other requests run their tokens again."""
        for sequence in sequences:
            self.cancel(sequence.request)
        for sequence in reversed(list(self.running.values())):
            self._requeue(sequence)
        self._runner.clear()
        return [Update(each.request, last=True, error=error) for each in sequences]


def _likely_forks(request: Request) -> set[int]:
    """A next turn that keeps 95% of the prompt can resume from one of these lengths."""
    length = len(request.prompt)
    margins = [(length, length), (length, _OPENING), (request.question_end or length, _OPENING)]
    return {end - max(1, min(end // 20, most)) for end, most in margins if request.max_tokens}
