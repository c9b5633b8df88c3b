"""Starts and stops a server."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator
from typing import Any

import jax
import uvicorn

from moejax.distributed import job
from moejax.engine.gate_keys import gate_digest
from moejax.engine.scheduler import Scheduler
from moejax.errors import InputError
from moejax.model import Model
from moejax.progress import Progress, quietly
from moejax.serving.app import create_app
from moejax.serving.connections import Connections
from moejax.serving.orders import Desk
from moejax.serving.relay import Relay
from moejax.serving.settings import Settings
from moejax.serving.worker import Worker
from moejax.store.saved_gates import read_gates


def bind(settings: Settings) -> socket.socket:
    """Takes the address. Connections are refused until a server runs on it.

    Only the first process of a job listens, so the others get a socket without an address.
    """
    if job.current().watchdog.is_running and jax.process_index():
        return socket.socket()
    with contextlib.ExitStack() as failure:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                settings.host, settings.port, type=socket.SOCK_STREAM
            )[0]
            listener = failure.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            # Or the system would take megabytes of a stream before it showed that nobody reads.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
        failure.pop_all()
    return listener


class Server:
    """Making one compiles every program that a request can need."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        listener: socket.socket,
        progress: Progress = quietly,
    ) -> None:
        if jax.process_count() > 1 and model.executor.caches.partitions == 1:
            raise InputError("in a job of several processes, a server's model needs their mesh")
        scheduler = Scheduler(
            model.executor,
            sequences=settings.sequences,
            cache_tokens=settings.cache_tokens,
            context=settings.context,
            chunk=settings.chunk,
            run_seconds=settings.run_seconds,
        )
        desk = Desk(model, settings, scheduler.context)
        _ = model.stop_tokens  # Reads the tokenizer now, and fails now if it cannot.
        others = ["all", "impact:1", "umia:1"] if model.is_calibrated else ["all"]
        others += ["neurons:1"] * model.has_neurons
        others += read_gates(model.folder)
        gates = [desk.default_gate, *map(model.gate, others)]
        names = "sequences", "chunk", "cache_tokens", "context", "draft"
        shared = {name: repr(getattr(settings, name)) for name in names}
        job.require_agreement(shared | {"gates": " ".join(map(gate_digest, gates))})
        scheduler.warm_up(gates, progress, drafts=bool(settings.draft))
        self._relay = Relay(model, scheduler, desk.default_gate)
        self._worker, self._listener = Worker(self._relay, settings.max_queue), listener
        config = uvicorn.Config(
            create_app(model, settings, desk, self._worker),
            lifespan="off",
            ws="none",
            log_config=None,  # Its own would close the handlers of a program that calls `running`.
            log_level="warning",
            timeout_keep_alive=75,  # Longer than clients', so that they close first.
        )
        self._uvicorn = Connections(config, settings.grace, self._worker.close)
        if not jax.process_index():
            listener.listen(config.backlog)
        host, port = job.gather(listener.getsockname()[:2])[0]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Serves until `stop` or, in the main thread, a signal. Requests in hand then finish.

        A job's other processes run its steps for as long as the first one serves.
        """
        if jax.process_index():
            return self._relay.follow()

        async def serve() -> None:
            with self._worker.running():
                await self._uvicorn.serve([self._listener])

        return asyncio.run(serve())

    def stop(self) -> None:
        self._uvicorn.should_exit = True


@contextlib.contextmanager
def running(model: Model, port: int = 0, **options: Any) -> Iterator[str]:
    """Serves a loaded model from a thread, on a free port unless given one. Yields its URL."""
    settings = Settings(port=port, **options)
    with bind(settings) as listener:
        server = Server(model, settings, listener)
        (thread := threading.Thread(target=server.run)).start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join()
