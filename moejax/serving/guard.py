"""What every request passes before its handler: the key, the limit on its body, and a watch."""

import asyncio
import contextlib
import hashlib
import hmac
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moejax.serving.errors import ApiError
from moejax.serving.settings import BODY_SECONDS, Settings


class Guard:
    """Cancels a handler whose client has gone.

    A handler finds in its request's state the `body`, when it `arrived`, and a `cleanup` stack
    that unwinds however the response ends.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._most_bytes = app, settings.max_body_bytes
        self._key = _hashed(settings.api_key.encode()) if settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, headers = time.perf_counter(), Headers(scope=scope)
        try:
            if scope["path"] != "/health":
                self._authorize(headers)
            body = await self._read(headers, receive)
        except ApiError as error:
            return await error.response()(scope, receive, send)
        if body is None:
            return None
        with contextlib.ExitStack() as cleanup:
            scope["state"] = {"body": body, "arrived": arrived, "cleanup": cleanup}
            handler = asyncio.ensure_future(self._app(scope, _never, send))
            gone = asyncio.ensure_future(receive())
            gone.add_done_callback(lambda _: handler.cancel())
            cleanup.callback(gone.cancel)
            await asyncio.wait([handler])
            return None if handler.cancelled() else handler.result()

    def _authorize(self, headers: Headers) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._key is not None and not (
            hmac.compare_digest(_hashed(given.encode("latin-1")), self._key)
            and scheme.lower() == "bearer"
        ):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client left."""
        body, declared = bytearray(), int(headers.get("content-length", 0))
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while max(declared, len(body)) <= self._most_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return None
                    body += message.get("body", b"")
                    if not message.get("more_body") and len(body) <= self._most_bytes:
                        return bytes(body)
        except TimeoutError:
            raise ApiError(f"the body did not arrive in {BODY_SECONDS} s", status=408) from None
        raise ApiError(
            f"the body is larger than {self._most_bytes} bytes", status=413, code="body_too_large"
        )


def _hashed(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.strip()).digest()


async def _never() -> Message:
    return await asyncio.Future()
