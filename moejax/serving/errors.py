"""Refusals, in the shape of the API that was called."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import Scope

TOO_LONG = "context_length_exceeded"
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @property
    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": self.message} | details}

    @property
    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # It has no codes. Agents look for these words, and then shorten the conversation.
        message = "prompt is too long: " * (self.code == TOO_LONG) + self.message
        return {"type": "error", "error": {"type": kind, "message": message}}

    def response(self, scope: Scope) -> JSONResponse:
        is_anthropic = "/v1/messages" in scope["path"] or "anthropic-version" in Headers(
            scope=scope
        )
        body = self.for_anthropic if is_anthropic else self.for_openai
        return JSONResponse(body, self.status, _HEADERS.get(self.status))


def unsupported(what: str, param: str) -> ApiError:
    return ApiError(f"{what} is not supported", param, code="unsupported_parameter")


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503, code="server_shutting_down")
