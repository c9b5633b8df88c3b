"""The thread that owns the scheduler, and the event loop's side of it."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable, Iterator

from moejax.engine.requests import Request, Update
from moejax.engine.scheduler import Scheduler
from moejax.serving.errors import ApiError, shutting_down

_log = logging.getLogger("uvicorn.error")


class Worker:
    """Its methods are for the event loop. The thread obeys them between steps."""

    def __init__(self, scheduler: Scheduler, max_queue: int) -> None:
        self.scheduler, self._places = scheduler, scheduler.sequences + max_queue
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, asyncio.Queue[Update]] = {}
        self._has_failed = False
        self.closed = asyncio.Event()

    @property
    def queue_length(self) -> int:
        return max(0, len(self._listeners) - len(self.scheduler.running))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()])
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    def close(self) -> None:
        """Ends every request with an error, without waiting for the step in progress."""
        self.closed.set()
        for request, listener in list(self._listeners.items()):
            listener.put_nowait(Update(request, last=True, error=shutting_down()))
            self.cancel(request)

    def check_health(self) -> None:
        if self.closed.is_set():
            raise shutting_down()
        if self._has_failed:
            raise ApiError("the engine has failed; the server's log says why", status=503)

    def check_room(self, count: int) -> None:
        self.check_health()
        if len(self._listeners) + count > self._places:
            raise ApiError("the queue is full; try again later", status=429, code="queue_full")

    @contextlib.contextmanager
    def submitted(self, requests: list[Request]) -> Iterator[asyncio.Queue[Update]]:
        """All are taken or none. Those that have not ended on leaving are cancelled."""
        self.check_room(len(requests))
        updates: asyncio.Queue[Update] = asyncio.Queue()
        for request in requests:
            self._listeners[request] = updates
            self._inbox.put(functools.partial(self.scheduler.add, request))
        try:
            yield updates
        finally:
            for request in requests:
                self.cancel(request)

    def cancel(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._inbox.put(functools.partial(self.scheduler.cancel, request))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while True:
                while self.scheduler.is_idle or not self._inbox.empty():
                    if (command := self._inbox.get()) is None:
                        return
                    command()
                if updates := self.scheduler.step():
                    loop.call_soon_threadsafe(self._deliver, updates)
        except Exception as error:  # Of the scheduler itself: it reports those of steps.
            loop.call_soon_threadsafe(self._fail, error)

    def _deliver(self, updates: list[Update]) -> None:
        for error in {update.error for update in updates if update.error}:
            _log.error("A step failed", exc_info=error)
        for update in updates:
            if listener := self._listeners.get(update.request):
                listener.put_nowait(update)
                if update.last:
                    del self._listeners[update.request]

    def _fail(self, error: Exception) -> None:
        self._has_failed = True
        self._deliver([Update(request, last=True, error=error) for request in self._listeners])
