"""Divides a reply's text, as it comes, into reasoning, answer and tool calls."""

from collections.abc import Mapping
from typing import NamedTuple

import regex

from moejax.files import digest
from moejax.text.dialect import Dialect
from moejax.text.tools import Schema, ToolCall


class Piece(NamedTuple):
    """Exactly one of these is given."""

    reasoning: str = ""
    answer: str = ""
    tool_call: ToolCall | None = None


class Reader:
    """However the text is cut, its pieces join to the same parts.

    A call comes whole, since one that turns out malformed is part of the answer. Reasoning opens
    only at the start or right after another mark, so an answer may speak of `<think>`. The white
    space between a mark and either end of the reasoning or the answer is dropped.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Schema],
        *,
        thinking: bool = False,
        continuing: bool = False,
        parallel: bool = True,
        salt: str = "",
    ) -> None:
        """`tools` has each one's parameters, and `salt` makes the calls' ids."""
        self._dialect, self._tools, self._parallel, self._salt = dialect, tools, parallel, salt
        self._thinking = thinking
        self._after_mark = thinking and not continuing
        self._may_think = not continuing
        self._has_text = {thinking: continuing, not thinking: False}  # Of reasoning, and answer.
        self._unread = self._space = ""
        self._in_call, self._call_count = False, 0
        self.is_done = False  # It has the one call that was allowed.

    def feed(self, text: str) -> list[Piece]:
        self._unread += text
        calls = self._dialect.calls
        may_end = self._thinking or (calls and (calls.closing or "}")[-1] in text)
        if self._in_call and not may_end:
            return []
        return self._read(is_whole=False)

    def close(self, stop_token: int | None = None) -> list[Piece]:
        """No more will come. `stop_token` ended the reply, unless it was cut off."""
        tokenizer = self._dialect.tokenizer
        ending = None if stop_token is None else tokenizer.decode([stop_token], special=True)
        pieces = self._read(is_whole=True, ending=ending)
        if self._space and not (self._after_mark or self._thinking):
            pieces.append(Piece(answer=self._space))
        self._space = ""
        return pieces

    def _read(self, *, is_whole: bool, ending: str | None = None) -> list[Piece]:
        pieces: list[Piece] = []
        text, at, dialect = self._unread, 0, self._dialect
        self._in_call = False
        upcoming: dict[regex.Pattern, regex.Match | None] = {}  # So that no text is searched twice.
        while at < len(text) and not self.is_done:
            for pattern in (watched := self._watched()):
                known = upcoming.get(pattern)
                if pattern not in upcoming or (known and known.start() < at):
                    matches = pattern.finditer(text, at, partial=not is_whole)
                    upcoming[pattern] = next((each for each in matches if each[0]), None)
            marks = [found for pattern in watched if (found := upcoming[pattern])]
            mark = min(marks, key=lambda each: (each.start(), not each.partial), default=None)
            start = mark.start() if mark else len(text)
            pieces += self._text(text[at:start])
            at = start
            if mark and mark.re not in self._watched():
                continue
            if not mark or mark.partial:
                break
            if mark.re is not dialect.call_opening:
                if self._thinking or mark.re is dialect.thought_opening:
                    self._thinking, self._space = not self._thinking, ""
                at, self._after_mark, self._may_think = mark.end(), True, True
                continue
            closing = upcoming[dialect.thought_closing] if self._thinking else None
            is_draft = bool(closing and not closing.partial)
            if not is_draft and (block := self._block(text, at, is_whole, ending)):
                pieces += self._calls(block[0])
                at = block[1]
            elif is_whole or is_draft:
                pieces += self._text(text[at : mark.end()])
                at = mark.end()
            else:
                self._in_call = True
                break
        self._unread = "" if self.is_done else text[at:]
        return pieces

    def _watched(self) -> list[regex.Pattern]:
        dialect = self._dialect
        calls = [dialect.call_opening] * bool(self._tools)
        if self._thinking:
            return [dialect.thought_closing, *calls]
        return [*[dialect.thought_opening] * self._may_think, *calls, dialect.silent]

    def _block(
        self, text: str, start: int, is_whole: bool, ending: str | None
    ) -> tuple[list[ToolCall], int] | None:
        """A call inside reasoning counts only if the model stops without closing that."""
        known, own = self._dialect.calls, self._dialect.own
        if self._thinking and ending is None:
            return None
        if known and (block := known.read(text, start, self._tools, is_whole=is_whole)):
            return block
        return own.read(text, start, self._tools, ending) if own and is_whole else None

    def _text(self, text: str) -> list[Piece]:
        """White space waits for what follows it."""
        if not (kept := text.rstrip()):
            self._space += text
            return []
        kept, self._space = self._space + kept, text[len(kept) :]
        if self._after_mark and not self._has_text[self._thinking]:
            kept = regex.sub(r"\A(?:\s*\n|\s+)", "", kept)  # A first line keeps its indentation.
        self._has_text[self._thinking], self._after_mark, self._may_think = True, False, False
        return [Piece(reasoning=kept) if self._thinking else Piece(answer=kept)]

    def _calls(self, calls: list[ToolCall]) -> list[Piece]:
        if self._thinking:
            self._thinking, self._space = False, ""
        self._after_mark = self._may_think = True
        self.is_done = not self._parallel
        return [Piece(tool_call=self._named(call)) for call in calls[: 1 if self.is_done else None]]

    def _named(self, call: ToolCall) -> ToolCall:
        """Ids are not random: a template may write them, and a job's processes must agree."""
        self._call_count += 1
        return call._replace(id=f"call_{digest(self._salt, self._call_count, call)}")
