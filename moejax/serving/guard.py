"""What every request passes before its handler: the key, the limits on bodies, and a watch."""

import asyncio
import contextlib
import hashlib
import hmac
import time
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moejax.serving.errors import ApiError, shutting_down
from moejax.serving.settings import BODY_SECONDS, MAX_HELD_BYTES, Settings


class Guard:
    """Cancels a handler whose client has gone, or that has not begun to answer when `closed`.

    A handler finds in its request's state the `body`, when it `arrived`, and a `cleanup` stack
    that unwinds however the response ends.
    """

    def __init__(self, app: ASGIApp, settings: Settings, closed: asyncio.Event) -> None:
        self._app, self._most_bytes, self._closed = app, settings.max_body_bytes, closed
        self._key = _hashed(settings.api_key.encode()) if settings.api_key else None
        self._free_bytes = max(MAX_HELD_BYTES, 4 * settings.max_body_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_answered = False

        async def answer(message: Message) -> None:
            nonlocal has_answered
            has_answered = True
            await send(message)

        with contextlib.ExitStack() as cleanup:
            scope["state"] = {"arrived": time.perf_counter(), "cleanup": cleanup}
            cleanup.callback(scope["state"].clear)  # A connection outlives its request.
            handler = asyncio.ensure_future(self._handle(scope, receive, answer, cleanup))
            closed = asyncio.ensure_future(self._closed.wait())
            cleanup.callback(closed.cancel)
            await asyncio.wait([handler, closed], return_when=asyncio.FIRST_COMPLETED)
            if not (handler.done() or has_answered):
                handler.cancel()
                await shutting_down().response(scope)(scope, receive, send)
            await asyncio.wait([handler])
            return None if handler.cancelled() else handler.result()

    async def _handle(
        self, scope: Scope, receive: Receive, send: Send, cleanup: contextlib.ExitStack
    ) -> None:
        headers, handler = Headers(scope=scope), asyncio.current_task()
        try:
            if scope["path"] != "/health":
                self._authorize(headers)
            scope["state"]["body"] = await self._read(headers, receive, cleanup)
        except ApiError as error:
            return await error.response(scope)(scope, receive, send)
        gone = asyncio.ensure_future(receive())
        gone.add_done_callback(lambda _: handler and handler.cancel())
        cleanup.callback(gone.cancel)
        return await self._app(scope, _never, send)

    def _authorize(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if self._key is not None and not any(
            hmac.compare_digest(_hashed(each.encode("latin-1")), self._key) for each in given
        ):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _read(
        self, headers: Headers, receive: Receive, cleanup: contextlib.ExitStack
    ) -> bytearray:
        body, declared = bytearray(), int(headers.get("content-length", 0))
        most = self._most_bytes if "transfer-encoding" in headers else declared
        if most <= self._most_bytes:
            cleanup.enter_context(self._holding(most))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(declared, len(body)) <= self._most_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise asyncio.CancelledError
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= self._most_bytes:
                        cleanup.enter_context(self._holding(len(body) - most))  # Frees the rest.
                        return body
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {BODY_SECONDS} s", status=408) from None
        raise ApiError(
            f"the body is larger than {self._most_bytes} bytes", status=413, code="body_too_large"
        )

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        """A body may take half of what is free, so that large ones leave room for small ones."""
        if 2 * size > self._free_bytes:
            message = "too many large requests are in hand; try again later"
            raise ApiError(message, status=429, code="queue_full")
        self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size


def _hashed(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.strip()).digest()


async def _never() -> Message:
    return await asyncio.Future()
