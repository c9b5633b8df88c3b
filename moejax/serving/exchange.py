"""One order, from its place in the queue to the last byte of its response."""

import asyncio
import contextlib
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from moejax.engine.requests import Request, Update
from moejax.model import Model
from moejax.serving.choices import Choice
from moejax.serving.errors import ApiError
from moejax.serving.metrics import Metrics
from moejax.serving.orders import Order
from moejax.serving.worker import Worker


class Exchange:
    """Making one submits the order, and `cleanup` withdraws whatever is left of it."""

    def __init__(
        self,
        order: Order,
        kind: type[Choice],
        model: Model,
        name: str,
        worker: Worker,
        metrics: Metrics,
        arrived: float,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._body, self._worker, self._metrics = order.body, worker, metrics
        self._choices = {each: kind(model, order, i) for i, each in enumerate(order.requests)}
        self._arrived, self._unfinished = arrived, len(order.requests)
        self._began: dict[Request, float] = {}
        self._heading = {
            "id": f"{kind.prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk if order.body.stream else kind.whole,
            "created": int(time.time()),
            "model": order.body.model or name,
        }
        self._has_failed = False
        self._updates = cleanup.enter_context(worker.submitted(order.requests))
        cleanup.callback(self._count_endings)

    async def whole(self) -> str:
        while self._unfinished:
            self._apply(await self._updates.get())

        def write() -> str:
            choices = [choice.take() for choice in self._choices.values()]
            return json.dumps(self._heading | {"choices": choices, "usage": self._usage()})

        return await asyncio.to_thread(write)  # Log-probabilities can be many.

    async def events(self) -> AsyncIterator[str]:
        """An event for every token, even one that adds no text. Those at hand are sent together."""
        options, ready = self._body.stream_options, ""
        try:
            while self._unfinished:
                if choice := self._apply(await self._updates.get()):
                    chunk = self._heading | {"choices": [choice.take()]}
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    ready += _event(chunk)
                if ready and self._updates.empty():
                    yield ready
                    ready = ""
            if options.include_usage:
                ready += _event(self._heading | {"choices": [], "usage": self._usage()})
        except ApiError as error:
            ready += _event(error.body)
        yield ready + "data: [DONE]\n\n"

    def _apply(self, update: Update) -> Choice | None:
        """Returns the choice that has grown."""
        request, metrics, now = update.request, self._metrics, time.perf_counter()
        if (choice := self._choices[request]).finish_reason:
            return None  # Steps went on past a stop string.
        if update.error:
            self._has_failed = True
            raise ApiError(f"the model failed: {update.error}", status=500)
        if request not in self._began:
            self._began[request] = now
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(choice.prompt_tokens)
            metrics.cached_tokens.inc(update.cached)
        metrics.generated_tokens.inc(update.token is not None)
        choice.add(update)
        if choice.finish_reason:
            self._unfinished -= 1
            self._worker.cancel(request)
            if choice.completion.length > 1:
                metrics.per_token.observe(
                    (now - self._began[request]) / (choice.completion.length - 1)
                )
        return choice

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        choices = list(self._choices.values())
        prompt = sum(choice.prompt_tokens for choice in choices[:: self._body.n])
        cached = sum(choice.cached_tokens for choice in choices[:: self._body.n])
        generated = sum(choice.completion.length for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _count_endings(self) -> None:
        otherwise = "error" if self._has_failed else "abandoned"
        for choice in self._choices.values():
            self._metrics.replies.labels(choice.finish_reason or otherwise).inc()


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
