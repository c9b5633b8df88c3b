"""Runs a list of requests that is known beforehand."""

import heapq
from collections.abc import Iterator, Sequence

from moejax.engine.executor import Engine, capacity_for
from moejax.engine.requests import Request, Update
from moejax.engine.scheduler import Scheduler, default_cache_tokens
from moejax.models.batch import PAGE


class ListRun:
    """Iterating it yields each update with its request's index, and raises the first failure.

    The cache is no larger than these requests can use.
    """

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        engine.agree_on(requests)
        each = -(-len(requests) // engine.partitions)
        sequences = min(engine.sequences, capacity_for(each, 1))
        longest = heapq.nlargest(sequences, (request.length for request in requests))
        together = min(sum(-(-n // PAGE) for n in longest) * PAGE, default_cache_tokens(engine))
        self._scheduler = Scheduler(
            engine,
            sequences=sequences,
            cache_tokens=capacity_for(max(longest[0], together), 1024),
            context=capacity_for(longest[0], 256),
            chunk=engine.chunks[-1],
        )
        self._index = {request: index for index, request in enumerate(requests)}
        for request in requests:
            self._scheduler.add(request)

    def __iter__(self) -> Iterator[tuple[int, Update]]:
        while not self._scheduler.is_idle:
            for update in self._scheduler.step():
                if update.error:
                    raise update.error
                if update.request in self._index:
                    yield self._index[update.request], update

    def drop(self, request: Request) -> None:
        """No more will be heard of it."""
        self._scheduler.cancel(request)
        del self._index[request]
