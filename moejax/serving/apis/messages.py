"""Anthropic's Messages API."""

# ruff: noqa: RUF012 (pydantic copies defaults)

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from moejax.serving.apis.base import Block, BlockWriter, calling, event, function_tool, joined
from moejax.serving.errors import ApiError
from moejax.serving.schema import ChatBody, Common, Fields, Json, List, Parts, Stops, Turns

# Claude Code begins its system prompt so. It is no instruction, and may differ in each request.
_BILLING = "x-anthropic-billing-header:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Text(Fields):
    labels = {"citations", "parsed_output"}
    type: Literal["text"]
    text: str


class Thought(Fields):
    labels = {"signature", "data"}  # Only Anthropic can read these.
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    off = {"caller": ({"type": "direct"},)}
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolReference(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    def spelled(self, unseen: dict[str, Json]) -> str:
        """The first reference to a tool has its definition."""
        tool = unseen.pop(self.tool_name, None)
        return json.dumps(tool["function"], ensure_ascii=False) if tool else self.tool_name


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Parts[Annotated[Text | ToolReference, Field(discriminator="type")]] = []
    is_error: bool = False


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Parts[Annotated[Text | Thought | ToolUse | ToolResult, Field(discriminator="type")]]

    def translated(self, unseen: dict[str, Json]) -> Iterator[Json]:
        """A message for each block."""
        for block in self.content or [Text(type="text", text="")]:
            if isinstance(block, Text):
                yield {"role": self.role, "content": block.text}
            elif self.role != (owner := "user" if isinstance(block, ToolResult) else "assistant"):
                raise ApiError(f"a {block.type} block belongs in the {owner}'s turn", "messages")
            elif isinstance(block, Thought):
                yield {"role": "assistant", "reasoning_content": block.thinking}
            elif isinstance(block, ToolUse):
                yield calling(block.id, block.name, block.input)
            else:
                texts = (
                    p.text if isinstance(p, Text) else p.spelled(unseen) for p in block.content
                )
                content = "Error: " * block.is_error + "\n\n".join(texts)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class Tool(Fields):
    labels = {"eager_input_streaming"}
    off = {"type": ("custom",), "allowed_callers": (["direct"],)}
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: List[Json] | None = None
    strict: bool | None = None
    defer_loading: bool = False  # The model learns of it from a `ToolReference`.

    def translated(self) -> Json:
        tool = function_tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            examples=self.input_examples,
            strict=self.strict,
        )
        return tool | {"defer_loading": True} if self.defer_loading else tool


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> str | Json:
        named = {"type": "function", "function": {"name": self.name}}
        return named if self.type == "tool" else "required" if self.type == "any" else self.type


class Thinking(Fields):
    labels = {"budget_tokens", "display"}
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputConfig(Fields):
    effort: Annotated[str, Field(max_length=64)] | None = None
    format: Json | None = None


class CountBody(Common):
    labels = Common.labels | {"speed", "inference_geo"}
    off = {
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
        "mcp_servers": ([],),
    }
    messages: Turns[Message]
    system: Parts[Text] = []
    max_tokens: Annotated[int, Field(ge=1)] = 1
    stop_sequences: Stops = []
    tools: List[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None  # The earlier place of `output_config.format`.

    def translated(self) -> ChatBody:
        system = [part.text for part in self.system if not part.text.startswith(_BILLING)]
        parts: list[Json] = [{"role": "system", "content": text} for text in system if text]
        referred = self._referred_tools()
        tools = [t.translated() for t in self.tools if not t.defer_loading or t.name in referred]
        unseen = {tool["function"]["name"]: tool for tool in tools}
        parts += [part for message in self.messages for part in message.translated(unseen)]
        messages = joined(parts)
        if is_begun := messages[-1]["role"] == "assistant" and len(messages) > 1:
            is_begun = any(messages[-1][key] for key in messages[-1].keys() - {"role"})
            messages = messages if is_begun else messages[:-1]
        names = ("enable_thinking", "thinking")  # Templates read one or the other.
        switch = dict.fromkeys(names, self.thinking.type != "disabled") if self.thinking else {}
        return self._as_chat(
            messages=messages,
            continue_final_message=is_begun,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=tools,
            tool_choice=self.tool_choice.translated(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=switch | self.chat_template_kwargs,
            reasoning_effort=self.output_config.effort,
            response_format=self.output_config.format or self.output_format,
        )

    def _referred_tools(self) -> set[str]:
        blocks = (block for message in self.messages for block in message.content)
        parts = (part for each in blocks if isinstance(each, ToolResult) for part in each.content)
        return {part.tool_name for part in parts if isinstance(part, ToolReference)}


class MessagesBody(CountBody):
    max_tokens: Annotated[int, Field(ge=1)]


class MessagesWriter(BlockWriter):
    prefix = "msg_"

    def opening(self) -> str:
        return event({"type": "message_start", "message": self._response()})

    def keep_alive(self) -> str:
        return event({"type": "ping"})

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return event(delta) + event({"type": "message_stop"})

    def failure(self, error: ApiError) -> str:
        return event(error.for_anthropic)

    def _response(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._name,
            "content": [_content(block, is_whole=True) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason, string = self._choice.finish_reason, self._stop_sequence()
        if reason == "stop" and string:
            return {"stop_reason": "stop_sequence", "stop_sequence": string}
        return {"stop_reason": reason and _STOP_REASONS[reason], "stop_sequence": None}

    def _stop_sequence(self) -> str | None:
        """One that names a special token ends a reply as that token."""
        reply, tokenizer = self._choice.reply, self._choice.tokenizer
        if tokenizer and reply.stop_token is not None:
            named = {tokenizer.control_token(each): each for each in self._body.stop_sequences}
            return named.get(reply.stop_token)
        return reply.stop_string

    def _usage(self) -> Json:
        choice = self._choice
        return {
            "input_tokens": len(choice.request.prompt) - choice.cached_tokens,
            "cache_read_input_tokens": choice.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.reply.length,
        }

    def _opened(self, block: Block) -> str:
        return self._event("start", content_block=_content(block, is_whole=False))

    def _grew(self, block: Block, text: str) -> str:
        kind, key = {
            "reasoning": ("thinking_delta", "thinking"),
            "answer": ("text_delta", "text"),
            "call": ("input_json_delta", "partial_json"),
        }[block.kind]
        return self._event("delta", delta={"type": kind, key: text})

    def _closed(self, block: Block, *, is_last: bool) -> str:
        signed = self._event("delta", delta={"type": "signature_delta", "signature": block.id})
        return signed * (block.kind == "reasoning") + self._event("stop")

    def _event(self, stage: str, **fields: Any) -> str:
        return event({"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields})


def _content(block: Block, *, is_whole: bool) -> Json:
    """A signature proves nothing here, but clients drop a thought that has none."""
    if call := block.call:
        arguments = call.arguments if is_whole else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id * is_whole}
    return {"type": "text", "text": block.text}
