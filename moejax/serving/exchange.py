"""One order, from its place in the queue to the last byte of its response."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable

from moejax.engine.requests import Request, Update
from moejax.serving.apis.base import Writer
from moejax.serving.choices import Choice
from moejax.serving.errors import ApiError
from moejax.serving.metrics import Metrics
from moejax.serving.settings import KEEP_ALIVE_SECONDS
from moejax.serving.worker import Worker

_BATCH = 2**14  # Characters of events, after which other clients have their turn.


class Exchange:
    """Making one submits the requests, and `cleanup` withdraws whatever is left of them.

    `explain` gives what a client is told of a step's failure.
    """

    def __init__(
        self,
        writer: Writer,
        worker: Worker,
        metrics: Metrics,
        explain: Callable[[Exception], ApiError],
        arrived: float,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._writer, self._worker, self._metrics, self._explain = writer, worker, metrics, explain
        self._choices = {choice.request: choice for choice in writer.choices}
        self._arrived, self._unfinished = arrived, len(self._choices)
        self._began: dict[Request, float] = {}
        self._has_failed = False
        self._updates = cleanup.enter_context(worker.submitted(list(self._choices)))
        cleanup.callback(self._count_endings)

    async def whole(self) -> str:
        while self._unfinished:
            self._apply(await self._updates.get())
        # Log-probabilities can be many.
        return await asyncio.to_thread(lambda: json.dumps(self._writer.whole()))

    async def events(self) -> AsyncIterator[str]:
        """Those at hand are sent together."""
        writer, clock = self._writer, asyncio.get_running_loop().time
        ready, due = writer.opening(), clock() + KEEP_ALIVE_SECONDS
        try:
            while self._unfinished:
                if len(ready) > _BATCH or (ready and self._updates.empty()):
                    yield ready
                    await asyncio.sleep(0)
                    ready, due = "", clock() + KEEP_ALIVE_SECONDS
                try:
                    async with asyncio.timeout_at(due):
                        update = await self._updates.get()
                except TimeoutError:
                    ready += writer.keep_alive()
                    continue
                if (choice := self._apply(update)) and update.prompt_scores:
                    ready += await asyncio.to_thread(writer.growth, choice)
                elif choice:
                    ready += writer.growth(choice)
            yield ready + writer.closing()
        except ApiError as error:
            yield ready + writer.failure(error)

    def _apply(self, update: Update) -> Choice | None:
        """Returns the choice that has grown."""
        request, metrics, now = update.request, self._metrics, time.perf_counter()
        if (choice := self._choices[request]).finish_reason:
            return None  # Steps went on past a stop string.
        if update.error:
            self._has_failed = True
            raise self._explain(update.error)
        if request not in self._began:
            self._began[request] = now
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(len(request.prompt))
            metrics.cached_tokens.inc(update.cached)
        metrics.generated_tokens.inc(update.token is not None)
        choice.add(update)
        if choice.finish_reason:
            self._unfinished -= 1
            self._worker.cancel(request)
            if choice.reply.length > 1:
                metrics.per_token.observe((now - self._began[request]) / (choice.reply.length - 1))
        return choice

    def _count_endings(self) -> None:
        otherwise = "error" if self._has_failed else "abandoned"
        for choice in self._choices.values():
            self._metrics.replies.labels(choice.finish_reason or otherwise).inc()
