"""OpenAI's Responses API. Nothing is stored, so each request brings the whole conversation."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import itertools
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from moejax.serving.apis.base import Block, BlockWriter, calling, event, function_tool, joined
from moejax.serving.choices import Choice
from moejax.serving.errors import ApiError, unsupported
from moejax.serving.schema import ChatBody, Common, Fields, Json, Length, List, Parts, Turns

# Codex offers this by default. OpenAI's servers run it, so here the model is not told of it.
_WEB_SEARCH = ("web_search", "web_search_preview")


class Text(Fields):
    labels = {"annotations", "logprobs", "parsed"}
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Item(Fields):
    labels = {"id", "status", "phase"}


class Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts[Text]

    def translated(self) -> Json:
        return {"role": self.role, "content": _text(self.content)}


class Thought(Item):
    labels = Item.labels | {"encrypted_content"}  # Only OpenAI can read it.
    type: Literal["reasoning"]
    content: Parts[Text] = []
    summary: Parts[Text] = []

    def translated(self) -> Json:
        return {"role": "assistant", "reasoning_content": _text(self.content or self.summary)}


class Call(Item):
    labels = Item.labels | {"parsed_arguments"}
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def translated(self) -> Json:
        return calling(self.call_id, _full_name(self.namespace, self.name), self.arguments)


class Result(Item):
    labels = Item.labels | {"name", "namespace"}
    type: Literal["function_call_output"]
    call_id: str
    output: Parts[Text]

    def translated(self) -> Json:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _text(self.output)}


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


AnyItem = Annotated[
    Message | Thought | Call | Result, Field(discriminator="type"), pydantic.BeforeValidator(_typed)
]


class Reasoning(Fields):
    labels = {"summary", "generate_summary"}  # The reasoning itself comes back.
    off = {"context": ("auto",), "mode": ("standard",)}
    effort: Annotated[str, Field(max_length=64)] | None = None


class TextOptions(Fields):
    off = {"verbosity": ("medium",)}
    format: Json = {"type": "text"}


class ResponsesBody(Common):
    labels = Common.labels | {"max_tool_calls"}  # It counts those that the server runs.
    off = {"background": (False,), "truncation": ("disabled",), "top_logprobs": (0,)}
    input: Annotated[Turns[AnyItem], pydantic.BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Length = None
    tools: List[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: List[str] = []
    previous_response_id: str | None = None

    def translated(self) -> ChatBody:
        if self.previous_response_id:
            message = "previous_response_id: nothing is stored; send every item in input"
            raise ApiError(message, "previous_response_id", code="unsupported_parameter")
        if (logprobs := "message.output_text.logprobs") in self.include:
            raise unsupported(f"including {logprobs}", "include")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return self._as_chat(
            messages=joined([*system, *(item.translated() for item in self.input)]),
            max_tokens=self.max_output_tokens,
            tools=[_as_chat_tool(*each) for each in self.functions()],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            response_format=self.text.format,
        )

    def functions(self) -> list[tuple[str | None, Json]]:
        """Each with its namespace."""
        found: list[tuple[str | None, Any]] = []
        for tool in self.tools:
            if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
                found += [(str(tool.get("name")), each) for each in tool["tools"]]
            elif tool.get("type") not in _WEB_SEARCH:
                found.append((None, tool))
        for _, tool in found:
            if (kind := tool.get("type") if isinstance(tool, dict) else None) != "function":
                raise unsupported(f"a tool of the type {kind!r:.80}", "tools")
            if not isinstance(tool.get("name"), str):
                raise ApiError("each function needs a name", "tools")
        return found


def _text(parts: list[Text]) -> str:
    return "\n\n".join(part.text for part in parts)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _as_chat_tool(namespace: str | None, tool: Json) -> Json:
    rest = {key: tool.get(key) for key in ("description", "parameters", "strict")}
    return function_tool(name=_full_name(namespace, tool["name"]), **rest)


class ResponsesWriter(BlockWriter):
    _body: ResponsesBody
    prefix = "resp_"

    def __init__(self, body: ResponsesBody, choices: list[Choice], name: str) -> None:
        super().__init__(body, choices, name)
        self._numbers = itertools.count()
        self._items: list[Json] = []  # Those that are closed.
        self._spaced = {
            _full_name(namespace, tool["name"]): {"name": tool["name"], "namespace": namespace}
            for namespace, tool in body.functions()
            if namespace
        }

    def opening(self) -> str:
        return self._event("response.created", response=self._response()) + self.keep_alive()

    def keep_alive(self) -> str:
        """Codex takes a stream with only comments for a dead one."""
        return self._event("response.in_progress", response=self._response())

    def closing(self) -> str:
        response = self._response()
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": error.message}
        failed = self._response() | {"status": "failed", "error": cause}
        said = self._event("error", **cause, param=None, **error.for_openai)
        return said + self._event("response.failed", response=failed)

    def _response(self) -> Json:
        choice, body = self._choice, self._body
        status = self._status() if choice.finish_reason else "in_progress"
        prompt, generated = len(choice.request.prompt), choice.reply.length
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": choice.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": prompt + generated,
        }
        echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "reasoning", "text"}
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": self._items,
            "usage": usage if choice.finish_reason else None,
            "store": False,
            "temperature": choice.request.sampling.temperature,
            "top_p": choice.request.sampling.top_p,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            **body.model_dump(include=echoed),
        }

    def _status(self) -> str:
        return "incomplete" if self._choice.finish_reason == "length" else "completed"

    def _opened(self, block: Block) -> str:
        events = self._item_event("added", self._item(block, "in_progress"))
        if not block.call:
            events += self._part_event(block, "content_part.added", part=_part(block))
        return events

    def _grew(self, block: Block, text: str) -> str:
        return self._text_event(block, "delta", delta=text)

    def _closed(self, block: Block, *, is_last: bool) -> str:
        item = self._item(block, self._status() if is_last and not block.call else "completed")
        if block.call:
            events = self._text_event(block, "done", name=item["name"], arguments=block.text)
        else:
            events = self._text_event(block, "done", text=block.text)
            events += self._part_event(block, "content_part.done", part=_part(block))
        self._items.append(item)
        return events + self._item_event("done", item)

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": _item_id(block), "status": status}
        if call := block.call:
            named = {"name": call.name, "call_id": call.id} | self._spaced.get(call.name, {})
            return {"type": "function_call", **item, **named, "arguments": block.text}
        content = [_part(block)] if block.texts else []
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> str:
        if block.kind == "answer":
            return self._part_event(block, f"output_text.{stage}", **fields, logprobs=[])
        kind = "function_call_arguments" if block.call else "reasoning_text"
        return self._part_event(block, f"{kind}.{stage}", **fields)

    def _part_event(self, block: Block, kind: str, **fields: Any) -> str:
        place = {"item_id": _item_id(block), "output_index": len(self._blocks) - 1}
        place |= {} if block.call else {"content_index": 0}
        return self._event(f"response.{kind}", **place, **fields)

    def _item_event(self, stage: str, item: Json) -> str:
        index = len(self._blocks) - 1
        return self._event(f"response.output_item.{stage}", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> str:
        return event({"type": kind, "sequence_number": next(self._numbers), **fields})


def _item_id(block: Block) -> str:
    return {"reasoning": "rs_", "answer": "msg_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
