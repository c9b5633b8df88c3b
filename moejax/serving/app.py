"""The endpoints."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from moejax.errors import InputError
from moejax.model import Model
from moejax.serving.choices import ChatChoice, Choice, TextChoice
from moejax.serving.errors import ApiError
from moejax.serving.exchange import Exchange
from moejax.serving.guard import Guard
from moejax.serving.metrics import Metrics
from moejax.serving.orders import Desk, Order
from moejax.serving.schema import DetokenizeBody, TokenizeBody
from moejax.serving.settings import Settings
from moejax.serving.worker import Worker


def create_app(model: Model, settings: Settings, desk: Desk, worker: Worker) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), Metrics(worker)
    app.add_middleware(Guard, settings=settings)
    if settings.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=settings.origins, allow_methods="*", allow_headers="*"
        )
    for kind in (ApiError, InputError, HTTPException, Exception):
        app.add_exception_handler(kind, _refusal)
    card = {
        "id": desk.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moejax",
        "max_model_len": desk.context,
        "gate": settings.gate or model.default_gate,
        "backend": model.backend,
    }

    async def answer(http: Request, read: Callable[[bytes], Order], kind: type[Choice]) -> Response:
        worker.check_room(1)
        state = http.state
        order = await asyncio.to_thread(read, state.body)
        exchange = Exchange(
            order, kind, model, desk.name, worker, metrics, state.arrived, state.cleanup
        )
        if not order.body.stream:
            return Response(await exchange.whole(), media_type="application/json")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(exchange.events(), headers=headers, media_type="text/event-stream")

    @app.post("/v1/chat/completions")
    async def chat(http: Request) -> Response:
        return await answer(http, desk.chat_order, ChatChoice)

    @app.post("/v1/completions")
    async def complete(http: Request) -> Response:
        return await answer(http, desk.text_order, TextChoice)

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

    _add_tokenizer(app, model)
    return app


def _add_tokenizer(app: FastAPI, model: Model) -> None:
    """With these, lm-eval needs no tokenizer of its own."""

    @app.get("/tokenizer_info")
    def tokenizer_info() -> Response:
        tokenizer, names = model.tokenizer, ("eos_token", "bos_token", "pad_token")
        named = {name: tokenizer.special_tokens.get(name) for name in names}
        return JSONResponse(named | {"chat_template": tokenizer.template})

    @app.post("/tokenize")
    def tokenize(http: Request) -> Response:
        body = TokenizeBody.parse(http.state.body)
        ids = model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return JSONResponse({"tokens": ids, "count": len(ids)})

    @app.post("/detokenize")
    def detokenize(http: Request) -> Response:
        ids = DetokenizeBody.parse(http.state.body).tokens
        if not all(0 <= token < model.architecture.vocabulary for token in ids):
            raise ApiError("a token id is outside the vocabulary", "tokens")
        return JSONResponse({"prompt": model.tokenizer.decode(ids, special=True)})


async def _refusal(http: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        message = f"{http.method} {http.url.path!r:.200}: {error.detail}"
        error = ApiError(message, status=error.status_code)
    elif isinstance(error, InputError):
        error = ApiError(str(error))
    elif not isinstance(error, ApiError):
        error = ApiError("the server failed; its log says why", status=500)
    return error.response()
