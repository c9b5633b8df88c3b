"""The thread that owns the scheduler, and the event loop's side of it."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Iterator

from moejax.distributed import job
from moejax.engine.requests import Request, Update
from moejax.serving.errors import ApiError, shutting_down
from moejax.serving.relay import Command, Relay
from moejax.serving.settings import PARTING_SECONDS

_log = logging.getLogger("uvicorn.error")
_IDLE_SECONDS = 0.25  # So often, a job's idle processes find out whether all are still there.


class Worker:
    """Its methods are for the event loop. The thread obeys them between steps."""

    def __init__(self, relay: Relay, max_queue: int) -> None:
        self._relay, self.scheduler = relay, relay.scheduler
        self._places = self.scheduler.places + max_queue
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._listeners: dict[Request, asyncio.Queue[Update]] = {}
        self._has_failed = False
        self.closed = asyncio.Event()

    @property
    def queue_length(self) -> int:
        return max(0, len(self._listeners) - len(self.scheduler.running))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        loop, watchdog = asyncio.get_running_loop(), job.current().watchdog

        def farewell(reason: str) -> None:
            error = ApiError(f"the server is ending, because {reason}", status=503)
            loop.call_soon_threadsafe(self._fail, error)
            time.sleep(PARTING_SECONDS)

        (thread := threading.Thread(target=self._run, args=[loop])).start()
        watchdog.farewell = farewell
        try:
            yield
        finally:
            self._inbox.put(Command("stop"))
            thread.join()
            watchdog.farewell = None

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
            self._inbox.put(Command("add", request))
        try:
            yield updates
        finally:
            for request in requests:
                self.cancel(request)

    def cancel(self, request: Request) -> None:
        if self._listeners.pop(request, None):
            self._inbox.put(Command("cancel", request))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while (updates := self._relay.step(self._commands())) is not None:
                if updates:
                    loop.call_soon_threadsafe(self._deliver, updates)
        except Exception as error:  # Of the scheduler itself: it reports those of steps.
            loop.call_soon_threadsafe(self._fail, error)

    def _commands(self) -> list[Command]:
        commands = []
        with contextlib.suppress(queue.Empty):
            if self.scheduler.is_idle:
                patience = _IDLE_SECONDS if self._relay.is_shared else None
                commands.append(self._inbox.get(timeout=patience))
            while True:
                commands.append(self._inbox.get_nowait())
        return commands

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
