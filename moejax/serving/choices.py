"""One choice of a response: its text and log-probabilities, in the shape of either endpoint."""

import abc
from typing import Any, ClassVar, NamedTuple

from moejax.engine.requests import Score, Update
from moejax.model import Model
from moejax.serving.orders import Order


class Entry(NamedTuple):
    token: int
    score: Score | None  # Nothing predicts a prompt's first token.
    offset: int  # In the choice's text.


class Choice(abc.ABC):
    """It gathers updates, and hands out what has come since it was last asked."""

    prefix: ClassVar[str]  # Of a response's id.
    whole: ClassVar[str]  # What a response is called,
    chunk: ClassVar[str]  # and a piece of a stream.

    def __init__(self, model: Model, order: Order, index: int) -> None:
        self._model, self._body, self.index = model, order.body, index
        self._request, self._echo = order.requests[index], order.echoes[index]
        self.completion = model.completion(self._request, order.body.stop)
        self.finish_reason: str | None = None
        self.prompt_tokens, self.cached_tokens = len(self._request.prompt), 0
        self._has_begun = self._has_spoken = False
        self._text, self._echoed = "", 0
        self._entries: list[Entry] = []

    def add(self, update: Update) -> None:
        completion = self.completion
        if not self._has_begun and self._echo is not None:
            self._add_prompt(update)
        self._has_begun, self.cached_tokens = True, update.cached
        if update.token is not None and update.refined is not None:
            offset = self._echoed + completion.characters
            self._entries.append(Entry(update.token, update.score, offset))
            self._text += completion.push(update.token, update.refined)
        if update.last or completion.stopped:
            self._text += completion.flush()
            self.finish_reason = "stop" if completion.stopped else "length"

    def take(self) -> dict[str, Any]:
        text, entries, self._text, self._entries = self._text, self._entries, "", []
        is_scored = self._request.score_from is not None
        fields = {
            "index": self.index,
            **self._content(text),
            "logprobs": self._logprobs(entries) if is_scored else None,
            "finish_reason": self.finish_reason,
        }
        if self._body.return_token_ids or not self._model.has_tokenizer:
            fields["token_ids"] = [entry.token for entry in entries]
        if self.finish_reason:
            fields["mean_refined"] = self.completion.mean_refined
        self._has_spoken = True
        return fields

    @abc.abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _logprobs(self, entries: list[Entry]) -> dict[str, Any]: ...

    def _add_prompt(self, update: Update) -> None:
        ids, text, offsets = self._request.prompt.tolist(), "", []
        decode = self._model.tokenizer.decoder(special=True) if self._model.has_tokenizer else None
        for token in ids:
            offsets.append(len(text))
            text += decode(token) if decode else ""
        if isinstance(self._echo, str):  # The tokenizer may have put a token before it.
            added = max(0, text.find(self._echo))
            text, offsets = self._echo, [max(0, offset - added) for offset in offsets]
        scores: list[Score | None] = [None] * (len(ids) - len(update.prompt_scores))
        scores += update.prompt_scores
        self._text, self._echoed = text, len(text)
        self._entries = list(map(Entry, ids, scores, offsets))

    def _bytes(self, token: int) -> bytes:
        return self._model.tokenizer.token_bytes(token) if self._model.has_tokenizer else b""

    def _name(self, token: int) -> str:
        try:
            return self._bytes(token).decode() or f"token_id:{token}"
        except UnicodeDecodeError as error:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in error.object)


class TextChoice(Choice):
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _logprobs(self, entries: list[Entry]) -> dict[str, Any]:
        return {
            "tokens": [self._name(entry.token) for entry in entries],
            "token_logprobs": [entry.score and entry.score.logprob for entry in entries],
            "top_logprobs": [score and self._top(token, score) for token, score, _ in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def _top(self, token: int, score: Score) -> dict[str, float]:
        """The token itself is always among them. Others that read like it go by their ids."""
        top, taken = {}, {self._name(token)}
        for other, logprob in (dict(score.likeliest) | {token: score.logprob}).items():
            name = self._name(other)
            top[f"token_id:{other}" if other != token and name in taken else name] = logprob
            taken.add(name)
        return top


class ChatChoice(Choice):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> dict[str, Any]:
        message = {"content": text} if self._has_spoken else {"role": "assistant", "content": text}
        return {"delta" if self._body.stream else "message": message}

    def _logprobs(self, entries: list[Entry]) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": [*self._bytes(token)]}

        return {
            "content": [
                described(token, score.logprob)
                | {"top_logprobs": [described(*each) for each in score.likeliest]}
                for token, score, _ in entries
                if score
            ]
        }
