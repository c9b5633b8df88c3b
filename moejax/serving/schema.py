"""The bodies of requests. A field is honoured, or known to change nothing, or refused."""

import codecs
import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from moejax.serving.errors import ApiError, unsupported
from moejax.serving.settings import MAX_ALTERNATIVES, MAX_STOP_LENGTH, MAX_STOPS
from moejax.text.messages import MAX_DEPTH, MAX_MESSAGES
from moejax.text.schemas import MAX_DEPTH as MAX_SCHEMA_DEPTH

T = TypeVar("T")
Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # Or a million items would be a million errors.
# No value of these bears on a result, wherever they stand.
_LABELS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "include_obfuscation"}
    | {"cache_control", "prompt_cache_key", "promptCacheKey", "prompt_cache_retention"}
    | {"prompt_cache_options", "prompt_cache_breakpoint", "provider_specific_fields"}
)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _unless_minus_one(value: Any) -> Any:
    return None if value == -1 else value


Parts = Annotated[List[T], pydantic.BeforeValidator(_as_parts)]  # A text is one part.
Turns = Annotated[list[T], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    pydantic.BeforeValidator(_listed),
]
Length = Annotated[Annotated[int, Field(ge=1)] | None, pydantic.BeforeValidator(_unless_minus_one)]


class Fields(pydantic.BaseModel, strict=True, allow_inf_nan=False):
    """A field that is null counts as left out."""

    labels: ClassVar[set[str]] = set()  # Besides `_LABELS`.
    # These are not supported, but clients send them with the values that turn them off.
    off: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        with _refusing():
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            is_idle = name in _LABELS or name in cls.labels or value in cls.off.get(name, ())
            if not is_idle and name not in cls.model_fields:
                raise unsupported(f"{name:.80} = {value!r:.80}", name[:80])
        return given


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        param, cause = ".".join(map(str, first["loc"])), first["msg"]
        if "recursion limit" in cause:
            cause += f"; the limit is {MAX_DEPTH} levels, and {MAX_SCHEMA_DEPTH} in a schema"
        raise ApiError(f"{param or 'the body':.200}: {cause:.400}", param[:200] or None) from None


class SamplingFields(Fields):
    """Those of `Sampling`. What a request leaves out comes from the checkpoint."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Json = {}


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Common(SamplingFields):
    """What all the APIs take here, whether or not their makers' servers do."""

    labels = {"client_metadata", "chat_id", "session_id", "request_id", "prediction", "keep_alive"}
    model: Annotated[str, Field(max_length=4096)] = ""
    gate: Annotated[str, Field(max_length=64)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None  # llama.cpp's name.
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: Json = {}

    def translated(self) -> "Generation":
        """The same request, as OpenAI's completions or chat completions would put it."""
        raise NotImplementedError

    def _as_chat(self, **fields: Any) -> "ChatBody":
        common = self.model_dump(include=set(Common.model_fields), exclude_unset=True)
        with _refusing():
            return ChatBody.model_validate(common | fields)


class Generation(Common):
    off = {
        **dict.fromkeys(["min_tokens", "mirostat", "top_a"], (0,)),
        **dict.fromkeys(["best_of", "typical_p", "tfs_z"], (1,)),
        **dict.fromkeys(["skip_special_tokens", "cache_prompt", "include_reasoning"], (True,)),
        **dict.fromkeys(["tools", "functions"], ([],)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        "parallel_tool_calls": (True, False),
        "echo": (False,),
        "suffix": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }
    max_tokens: Annotated[int, Field(ge=-1)] | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stop: Stops = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOPS, fail_fast=True)] = []
    response_format: Json | None = None
    return_token_ids: bool = False

    def translated(self) -> Self:
        return self


class TextBody(Generation):
    prompt: Any  # A union of lists would report an error for each of a million tokens.
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None


class Part(Fields):
    off = {"annotations": ([],)}
    type: Literal["text", "input_text", "output_text"]
    text: str


class Function(Fields):
    labels = {"parsed_arguments"}
    name: str
    arguments: str | Json = ""


class Call(Fields):
    labels = {"index", "extra_content"}
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Fields):
    """Clients hand a reply back with what their libraries have added to it."""

    labels = {"id", "parsed", "reasoning_details"}
    off = {"annotations": ([],), "thinking_blocks": ([],), "images": ([],), "refusal": ("",)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: List[Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        message = self.model_dump(exclude={"content"}, exclude_none=True)
        if self.content is not None or self.role in ("assistant", "tool"):
            message["content"] = "".join(part.text for part in self.content or ())
        return message | {"role": "system"} if self.role == "developer" else message


class ChatBody(Generation):
    messages: Turns[Message]
    max_tokens: Length = None
    max_completion_tokens: Length = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] = 0
    tools: List[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Annotated[str, Field(max_length=64)] | int | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class TokenizeBody(Fields):
    model: str = ""
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Fields):
    model: str = ""
    tokens: List[int]
