"""A completion that is also read as reasoning, answer and tool calls."""

import collections
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from moejax.text.completion import Completion, Step
from moejax.text.reader import Piece, Reader
from moejax.text.tools import ToolCall


class Reply(Completion):
    """`text` stays as the model wrote it. Without a reader, all of it is the answer."""

    def __init__(
        self,
        stops: Collection[int],
        decode: Callable[[int], str],
        strings: Sequence[str] = (),
        steps: Iterable[Step] = (),
        reader: Reader | None = None,
    ) -> None:
        super().__init__(stops, decode, strings, steps)
        self._reader, self._read_to = reader, 0
        self.stop_token: int | None = None
        self._parts: list[Piece] = []
        self._untaken: collections.deque[Piece] = collections.deque()

    def push(self, token: int, refined: Int[np.ndarray, " L"]) -> str:
        if token in self._stops:
            self.stop_token = token
        text = super().push(token, refined)
        self._read(is_whole=self.stopped)
        return text

    def flush(self) -> str:
        text = super().flush()
        self._read(is_whole=True)
        return text

    def take(self) -> list[Piece]:
        """The pieces that have come since the last call."""
        return [self._untaken.popleft() for _ in range(len(self._untaken))]

    def pieces(self) -> Iterator[Piece]:
        """Generates the reply, and yields its reasoning, answer and calls as they come."""
        for _ in self:
            yield from self.take()
        yield from self.take()

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self._parts)

    @property
    def answer(self) -> str:
        return "".join(piece.answer for piece in self._parts)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [piece.tool_call for piece in self._parts if piece.tool_call]

    @property
    def finish_reason(self) -> str:
        """Of a finished reply, in OpenAI's words."""
        return "length" if not self.stopped else "tool_calls" if self.tool_calls else "stop"

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next of a conversation's messages."""
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments, id in copy.deepcopy(self.tool_calls)
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        given = {name: part for name, part in parts.items() if part}
        return {"role": "assistant", "content": self.answer, **given}

    def _read(self, *, is_whole: bool) -> None:
        text, self._read_to = self.text[self._read_to :], len(self.text)
        if self._reader is None:
            pieces = [Piece(answer=text)] if text else []
        else:
            pieces = self._reader.feed(text) + (
                self._reader.close(self.stop_token) if is_whole else []
            )
            self.stopped |= self._reader.is_done
        self._parts += pieces
        self._untaken += pieces
