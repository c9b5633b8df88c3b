"""Runs requests through a scheduler in the caller's thread: a reply, a list or a conversation."""

import functools
import heapq
from collections.abc import Iterator, Sequence
from typing import Any, Self

from moejax.distributed import job
from moejax.engine.executor import Executor
from moejax.engine.gate_keys import gate_digest
from moejax.engine.requests import Request, Update
from moejax.engine.scheduler import Scheduler
from moejax.errors import InputError
from moejax.files import digest
from moejax.models.batch import CHUNKS, capacity_for
from moejax.models.shapes import PAGE
from moejax.umia.base import Gate


class Context:
    """It keeps its cache from one `run` to the next, so a prompt that extends another reuses it.

    `sizes` are the scheduler's. By default it has one sequence, whose cache grows as needed.
    """

    def __init__(self, executor: Executor, gate: Gate, **sizes: Any) -> None:
        self._executor, self.gate = executor, gate
        one = {"sequences": 1, "context": executor.architecture.context}
        sizes = one | {"grows": True, "chunk": max(CHUNKS[0], *executor.limits.chunks)} | sizes
        self._new_scheduler = functools.partial(Scheduler, executor, **sizes)
        self._scheduler: Scheduler | None = self._new_scheduler()
        self._index: dict[Request, int] = {}

    @classmethod
    def for_one_reply(cls, executor: Executor, gate: Gate, *, drafts: bool) -> Self:
        """It keeps nothing for a later one. A draft needs room to set fixed-size state aside."""
        return cls(executor, gate, snapshots=int(drafts), turns=False)

    @classmethod
    def sized_for(cls, executor: Executor, requests: Sequence[Request]) -> Self:
        """With a cache no larger than these requests can use together."""
        limits, each = executor.limits, -(-len(requests) // executor.caches.partitions)
        sequences = min(limits.sequences, capacity_for(each, 1))
        longest = heapq.nlargest(sequences, (request.length for request in requests))
        together = capacity_for(sum(-(-n // PAGE) for n in longest) * PAGE)
        return cls(
            executor,
            requests[0].gate,
            sequences=sequences,
            snapshots=sequences * (len(requests) > 1 or requests[0].drafts),
            cache_tokens=max(capacity_for(longest[0]), min(together, limits.cache_tokens)),
            context=capacity_for(longest[0], 256),
            grows=False,
            turns=False,
        )

    def run(self, requests: Sequence[Request]) -> Iterator[tuple[int, Update]]:
        """Yields each update with its request's index, and raises the first failure."""
        if self._executor.caches.partitions > 1:
            _require_agreement(requests)
        scheduler = self._scheduler or self._new_scheduler()
        for unfinished in self._index:
            scheduler.cancel(unfinished)
        self._index = index = {request: number for number, request in enumerate(requests)}
        for request in requests:
            scheduler.add(request)
        while index:
            if self._index is not index:
                raise InputError("a later reply has taken over this context")
            self._scheduler = None  # A step consumes the cache, so an interrupted one leaves none.
            updates, self._scheduler = scheduler.step(), scheduler
            for update in updates:
                if update.error:
                    raise update.error
                if update.request in index:
                    yield (index.pop if update.last else index.__getitem__)(update.request), update

    def drop(self, request: Request) -> None:
        """No more will be heard of it."""
        if self._index.pop(request, None) is not None and self._scheduler:
            self._scheduler.cancel(request)


def _require_agreement(requests: Sequence[Request]) -> None:
    """Raises if other processes, which share the steps, were given other requests."""
    gates = {id(each.gate): each.gate for each in requests}.values()
    prompts = [(r.prompt.tolist(), r.max_tokens, sorted(r.stops), r.score_from) for r in requests]
    facts: dict[str, Any] = {"prompts": prompts, "sampling": [each.sampling for each in requests]}
    facts["grammars"] = [each.grammar and each.grammar.lark for each in requests]
    facts["drafts"] = [each.drafts for each in requests]
    facts["gate"] = list(map(gate_digest, gates))
    job.require_agreement({name: digest(fact) for name, fact in facts.items()})
