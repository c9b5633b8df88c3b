"""The endpoints."""

import asyncio
import concurrent.futures
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from moejax.errors import InputError
from moejax.model import Model
from moejax.serving.apis.base import Writer
from moejax.serving.apis.completions import ChatWriter, TextWriter
from moejax.serving.apis.messages import CountBody, MessagesBody, MessagesWriter
from moejax.serving.apis.responses import ResponsesBody, ResponsesWriter
from moejax.serving.errors import ApiError
from moejax.serving.exchange import Exchange
from moejax.serving.guard import Guard
from moejax.serving.metrics import Metrics
from moejax.serving.orders import Desk
from moejax.serving.schema import ChatBody, Common, DetokenizeBody, Json, TextBody, TokenizeBody
from moejax.serving.settings import Settings
from moejax.serving.worker import Worker

T = TypeVar("T")
_APIS: dict[str, tuple[type[Common], type[Writer]]] = {
    "/v1/chat/completions": (ChatBody, ChatWriter),
    "/v1/completions": (TextBody, TextWriter),
    "/v1/messages": (MessagesBody, MessagesWriter),
    "/v1/responses": (ResponsesBody, ResponsesWriter),
}


def create_app(model: Model, settings: Settings, desk: Desk, worker: Worker) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(worker, model.describe)
    app.add_middleware(Guard, settings=settings, closed=worker.closed)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods="*", allow_headers="*"
        )

    async def refuse(http: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{http.method} {http.url.path!r:.200}: {error.detail}"
            error = ApiError(message, status=error.status_code)
        return desk.explain(error).response(http.scope)

    for kind in (ApiError, InputError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    # Reading a body takes many times its size in memory, so only a few are read at once.
    readers = concurrent.futures.ThreadPoolExecutor(2)

    async def answer(http: Request) -> Response:
        worker.check_room(1)
        state, (body_type, writer_type) = http.state, _APIS[http.scope["route"].path]

        def read(raw: bytearray) -> tuple[Writer, bool]:
            body = body_type.parse(raw)
            return writer_type(body, desk.order(body.translated()), desk.name), body.stream

        writer, is_stream = await _in(readers, read, state.body)
        explain = functools.partial(desk.explain, status=500)
        exchange = Exchange(writer, worker, metrics, explain, state.arrived, state.cleanup)
        if not is_stream:
            return Response(await exchange.whole(), media_type="application/json")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(exchange.events(), headers=headers, media_type="text/event-stream")

    for path in _APIS:
        app.post(path)(answer)
    card = _card(model, settings, desk)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        desk.gate_named_with(name)
        return JSONResponse(card)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        worker.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        text = prometheus.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    _add_tokenizer(app, model, desk)
    return app


def _card(model: Model, settings: Settings, desk: Desk) -> Json:
    gate: Any = settings.gate or model.default_gate
    return {
        "id": desk.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moejax",
        "max_model_len": desk.context,
        "gate": gate if isinstance(gate, str) else getattr(gate, "__name__", type(gate).__name__),
        "backend": model.backend,
    }


def _add_tokenizer(app: FastAPI, model: Model, desk: Desk) -> None:
    """These take turns in a thread of their own, so that no reply waits for them."""
    thread = concurrent.futures.ThreadPoolExecutor(1)

    def route(path: str) -> Callable[[Callable[[bytearray], Json]], None]:
        def add(work: Callable[[bytearray], Json]) -> None:
            @app.post(path)
            async def answer(http: Request) -> Response:
                return await _in(thread, lambda raw: JSONResponse(work(raw)), http.state.body)

        return add

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        tokenizer, names = model.tokenizer, ("eos_token", "bos_token", "pad_token")
        named = {name: tokenizer.special_tokens.get(name) for name in names}
        return JSONResponse(named | {"chat_template": tokenizer.template})

    @route("/tokenize")
    def tokenize(raw: bytearray) -> Json:
        body = TokenizeBody.parse(raw)
        ids = desk.tokenize(body.prompt, body.add_special_tokens)
        return {"tokens": ids, "count": len(ids)}

    @route("/detokenize")
    def detokenize(raw: bytearray) -> Json:
        return {"prompt": desk.detokenize(DetokenizeBody.parse(raw).tokens)}

    @route("/v1/messages/count_tokens")
    def count_tokens(raw: bytearray) -> Json:
        return {"input_tokens": desk.count(CountBody.parse(raw).translated())}


async def _in(
    threads: concurrent.futures.Executor, work: Callable[[bytearray], T], raw: bytearray
) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, work, raw)
