"""OpenAI's completions and chat completions. Their requests need no translation."""

import abc
from typing import ClassVar

from moejax.engine.requests import Score
from moejax.serving.apis.base import Writer, arguments_of, event
from moejax.serving.choices import Choice, Entry, Growth
from moejax.serving.errors import ApiError
from moejax.serving.schema import Generation, Json

_DONE = "data: [DONE]\n\n"


class _ChoicesWriter(Writer):
    """A stream has an event for every token, even one that adds no text."""

    _body: Generation
    objects: ClassVar[tuple[str, str]]  # What a response is called, and a piece of a stream.

    def whole(self) -> Json:
        return self._response([*map(self._take, self.choices)]) | {"usage": self._usage()}

    def opening(self) -> str:
        return ""

    def growth(self, choice: Choice) -> str:
        chunk, options = self._response([self._take(choice)]), self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return event(chunk)

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        is_asked = self._body.stream_options.include_usage
        return event(self._response([]) | {"usage": self._usage()}) + _DONE if is_asked else _DONE

    def failure(self, error: ApiError) -> str:
        return event(error.for_openai) + _DONE

    @abc.abstractmethod
    def _content(self, choice: Choice, growth: Growth) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, entries: list[Entry]) -> Json: ...

    def _response(self, choices: list[Json]) -> Json:
        return {
            "id": self._id,
            "object": self.objects[self._body.stream],
            "created": self._created,
            "model": self._name,
            "choices": choices,
        }

    def _take(self, choice: Choice) -> Json:
        growth, is_scored = choice.take(), choice.request.score_from is not None
        fields = {
            "index": choice.index,
            **self._content(choice, growth),
            "logprobs": self._logprobs(growth.entries) if is_scored else None,
            "finish_reason": choice.finish_reason,
        }
        if self._body.return_token_ids or not choice.tokenizer:
            fields["token_ids"] = [entry.token for entry in growth.entries]
        if choice.finish_reason:
            fields["mean_refined"] = choice.reply.mean_refined
        return fields

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self.choices[:: self._body.n]
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        generated = sum(choice.reply.length for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def _bytes(self, token: int) -> bytes:
        tokenizer = self.choices[0].tokenizer
        return tokenizer.token_bytes(token) if tokenizer else b""

    def _spelled(self, token: int) -> str:
        try:
            return self._bytes(token).decode() or f"token_id:{token}"
        except UnicodeDecodeError as error:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in error.object)


class TextWriter(_ChoicesWriter):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def _content(self, choice: Choice, growth: Growth) -> Json:
        return {"text": growth.text}

    def _logprobs(self, entries: list[Entry]) -> Json:
        return {
            "tokens": [self._spelled(entry.token) for entry in entries],
            "token_logprobs": [entry.score and entry.score.logprob for entry in entries],
            "top_logprobs": [score and self._top(token, score) for token, score, _ in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The token itself is always among them. Others that read like it go by their ids."""
        top, taken = {}, {self._spelled(token)}
        for other, logprob in (dict(score.likeliest) | {token: score.logprob}).items():
            name = self._spelled(other)
            top[f"token_id:{other}" if other != token and name in taken else name] = logprob
            taken.add(name)
        return top


class ChatWriter(_ChoicesWriter):
    prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Generation, choices: list[Choice], name: str) -> None:
        super().__init__(body, choices, name)
        self._calls_sent: dict[Choice, int] = {}  # Of each that has spoken.

    def _content(self, choice: Choice, growth: Growth) -> Json:
        message: Json = {} if choice in self._calls_sent else {"role": "assistant"}
        message["content"] = "".join(piece.answer for piece in growth.pieces)
        if reasoning := "".join(piece.reasoning for piece in growth.pieces):
            message["reasoning_content"] = reasoning
        sent, is_stream = self._calls_sent.get(choice, 0), self._body.stream
        calls = [piece.tool_call for piece in growth.pieces if piece.tool_call]
        for index, call in enumerate(calls, sent):
            function = {"name": call.name, "arguments": arguments_of(call)}
            written = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                {"index": index} | written if is_stream else written
            )
        self._calls_sent[choice] = sent + len(calls)
        if calls and not is_stream:
            message["content"] = message["content"] or None
        return {"delta" if is_stream else "message": message}

    def _logprobs(self, entries: list[Entry]) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelling = {"token": self._spelled(token), "bytes": [*self._bytes(token)]}
            return spelling | {"logprob": logprob}

        return {
            "content": [
                described(token, score.logprob)
                | {"top_logprobs": [described(*each) for each in score.likeliest]}
                for token, score, _ in entries
                if score
            ]
        }
