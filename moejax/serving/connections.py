"""uvicorn's server, made to drop clients that do not read, and to tell those that it cuts off."""

import asyncio
import socket
import time
from collections.abc import Callable

import uvicorn

from moejax.serving.settings import PARTING_SECONDS, UNREAD_SECONDS

_TICK = 0.1


class Connections(uvicorn.Server):
    """`cut_off` makes every request end with an error. It is called when the `grace` is over."""

    def __init__(self, config: uvicorn.Config, grace: float, cut_off: Callable[[], None]) -> None:
        super().__init__(config)
        self._grace, self._cut_off = grace, cut_off
        # For each connection: the bytes that wait to be sent, and since when none have left.
        self._unsent: dict[asyncio.Transport, tuple[int, float]] = {}

    async def on_tick(self, counter: int) -> bool:
        self._drop_unread(UNREAD_SECONDS)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        began, finishing = time.monotonic(), asyncio.create_task(super().shutdown(sockets))
        await self._wait(lambda: finishing.done() or time.monotonic() > began + self._grace)
        self._cut_off()
        state, deadline = self.server_state, time.monotonic() + PARTING_SECONDS
        await self._wait(lambda: not state.connections or time.monotonic() > deadline)
        for connection in list(state.connections):
            connection.transport.abort()
        await finishing

    async def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            self._drop_unread(PARTING_SECONDS)
            await asyncio.sleep(_TICK)

    def _drop_unread(self, patience: float) -> None:
        now, earlier, self._unsent = time.monotonic(), self._unsent, {}
        for transport in [connection.transport for connection in self.server_state.connections]:
            if waiting := transport.get_write_buffer_size():
                before, since = earlier.get(transport, (0, now))
                if waiting < before:
                    since = now
                elif now - since > patience:
                    transport.abort()
                self._unsent[transport] = waiting, since
