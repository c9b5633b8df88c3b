"""From a request's body to what the scheduler is asked for, within the server's limits."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moejax.engine.feeding import checked_ids
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling
from moejax.errors import InputError, TooLongError
from moejax.model import Model
from moejax.serving.errors import ApiError
from moejax.serving.schema import ChatBody, Generation, TextBody
from moejax.serving.settings import MAX_LOGPROBS, Settings
from moejax.store.manifest import is_store, read_manifest
from moejax.umia.base import Gate
from moejax.umia.names import split_gate_name

_TEXT_TOKENS = 16  # OpenAI's default for a completion.


@dataclasses.dataclass(frozen=True)
class Order:
    """There are `body.n` requests for each prompt."""

    body: Generation
    requests: list[Request]
    # What each choice's text begins with: its prompt as it was given, if that is to be echoed.
    echoes: list[str | list[int] | None]


class Desk:
    """Takes orders. It changes no state, so several threads may use it."""

    def __init__(self, model: Model, settings: Settings, context: int) -> None:
        self._model, self._settings, self.context = model, settings, context
        self.name = settings.name or model.folder.name
        self._names = {"", self.name, model.folder.name}
        if is_store(model.folder):
            self._names.add(read_manifest(model.folder).origin.source)
        self._names |= {Path(name).name for name in self._names}
        self.default_gate = model.gate(settings.gate)

    def gate_named_with(self, name: str) -> str | None:
        """The gate in a model's name, as in granite@top:2. Refuses the names of other models."""
        model, _, gate = name.rpartition("@")
        for asked, found in [(name, None), (model or name, gate)]:
            if asked in self._names or Path(asked).absolute() == self._model.folder.absolute():
                return found
        message = f"there is no model {name!r:.200}; this server has {self.name!r}"
        raise ApiError(message, "model", status=404, code="model_not_found")

    def text_order(self, raw: bytes) -> Order:
        body = TextBody.parse(raw)
        given = body.prompt
        is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if is_several else [given]
        self._check_count(len(prompts) * body.n)
        with blaming("prompt"):
            encoded = [self._encode(prompt) for prompt in prompts]
        requests = self._requests(
            body, encoded, body.max_tokens, _TEXT_TOKENS, body.logprobs, body.echo
        )
        echoes = [prompt if body.echo else None for prompt in prompts for _ in range(body.n)]
        return Order(body, requests, echoes)

    def chat_order(self, raw: bytes) -> Order:
        body = ChatBody.parse(raw)
        self._check_count(body.n)
        asked = body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, asked):
            raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        messages = [message.for_template() for message in body.messages]
        with blaming("messages"), self._fitting("these messages", "messages"):
            encoded = self._model.tokenizer.encode_chat(messages, limit=self.context)
            ids = self._checked(encoded, "messages")
        alternatives = body.top_logprobs if body.logprobs else None
        requests = self._requests(body, [ids], asked, self.context, alternatives, False)
        return Order(body, requests, [None] * body.n)

    def _requests(
        self,
        body: Generation,
        prompts: list[np.ndarray],
        asked: int | None,
        default: int,
        alternatives: int | None,
        echo: bool,
    ) -> list[Request]:
        gate, most = self._gate(body), self._settings.max_tokens
        if asked is not None and asked > most:
            raise ApiError(f"max_tokens is {asked}, above this server's {most}", "max_tokens")
        with blaming("stop"):
            stops = self._model.ending_tokens(body.ignore_eos, body.stop) | {*body.stop_token_ids}
        if not all(
            0 <= token < self._model.architecture.vocabulary for token in body.stop_token_ids
        ):
            raise ApiError("a stop token is outside the vocabulary", "stop_token_ids")
        seed = secrets.randbits(64) if body.seed is None else body.seed
        filters = body.temperature, max(body.top_k, 0), body.top_p, body.min_p
        requests = []
        for ids in prompts:
            room = self.context - len(ids)
            length = max(1, min(default, most, room)) if asked is None else asked
            if length > room:
                raise self._too_long(
                    f"{len(ids)} in the prompt and {length} after it", "max_tokens"
                )
            score_from = None if alternatives is None else 1 if echo else len(ids)
            for choice in range(body.n):
                sampling = Sampling(*filters, (seed + choice) % 2**64)
                requests.append(
                    Request(ids, gate, length, sampling, stops, score_from, alternatives or 0)
                )
        scored = sum(each.length - each.score_from for each in requests if each.score_from)
        if scored * (1 + (alternatives or 0)) > MAX_LOGPROBS:
            raise ApiError(f"a response may have at most {MAX_LOGPROBS} logprobs", "logprobs")
        return requests

    def _gate(self, body: Generation) -> Gate:
        named = self.gate_named_with(body.model)
        if named is not None and body.gate not in (None, named):
            raise ApiError("the model's name has another gate", "gate")
        if (name := body.gate if named is None else named) is None:
            return self.default_gate
        with blaming("gate"):
            if not self._model.is_split and split_gate_name(name)[0] not in ("all", "skip"):
                raise InputError(f"gate {name!r} needs split experts, and this model's are whole")
            return self._model.gate(name)

    def _encode(self, prompt: Any) -> np.ndarray:
        if isinstance(prompt, str):
            with self._fitting(f"a prompt of {len(prompt)} characters", "prompt"):
                prompt = self._model.tokenize(prompt, limit=self.context)
        elif not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
            raise InputError("a prompt is text or a list of token ids; give one, or a list of them")
        return self._checked(prompt, "prompt")

    def _checked(self, ids: list[int], param: str) -> np.ndarray:
        if len(ids) > self.context:
            raise self._too_long(f"{len(ids)} in the prompt", param)
        return checked_ids(self._model.architecture, ids)

    @contextlib.contextmanager
    def _fitting(self, what: str, param: str) -> Iterator[None]:
        try:
            yield
        except TooLongError:
            raise self._too_long(what, param) from None

    def _check_count(self, choices: int) -> None:
        if choices > (most := self._settings.sequences + self._settings.max_queue):
            raise ApiError(f"a request may have {most} choices at most, not {choices}", "n")

    def _too_long(self, what: str, param: str) -> ApiError:
        message = f"the maximum context length is {self.context} tokens, too few for {what}"
        return ApiError(message, param, code="context_length_exceeded")


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError(str(error), param) from None
