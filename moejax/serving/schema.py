"""The bodies of requests. A field is honoured, or known to change nothing, or refused."""

import codecs
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from moejax.serving.errors import ApiError
from moejax.serving.settings import MAX_ALTERNATIVES, MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOPS

# No value of these bears on a result.
_LABELS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    | {"prompt_cache_retention", "parallel_tool_calls", "include_obfuscation", "cache_control"}
)
# These are not supported, but many clients send them with the values that turn them off.
_OFF: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "best_of": (1,),
    "min_tokens": (0,),
    "echo": (False,),
    "suffix": ("",),
    "skip_special_tokens": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "tool_calls": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "annotations": ([],),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Fields(pydantic.BaseModel, strict=True, extra="allow", allow_inf_nan=False):
    """A field that is null counts as left out."""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))
            raise ApiError(f"{param or 'the body'}: {first['msg']}", param or None) from None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            if not (name in cls.model_fields or name in _LABELS or value in _OFF.get(name, ())):
                message = f"{name:.80} = {value!r:.80} is not supported"
                raise ApiError(message, name[:80], code="unsupported_parameter")
        return given


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Fields):
    model: Annotated[str, Field(max_length=4096)] = ""
    gate: Annotated[str, Field(max_length=64)] | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1)] = 1
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS, fail_fast=True),
        pydantic.BeforeValidator(_listed),
    ] = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False


class TextBody(Generation):
    prompt: Any  # A union of lists would report an error for each of a million tokens.
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None


class Part(Fields):
    type: Literal["text"]
    text: str


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Part], Field(fail_fast=True), pydantic.BeforeValidator(_as_parts)]
    name: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        rest = self.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
        return {"role": role, "content": "".join(part.text for part in self.content)} | rest


class ChatBody(Generation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] = 0


class TokenizeBody(Fields):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    model: str = ""
    tokens: Annotated[list[int], Field(fail_fast=True)]
