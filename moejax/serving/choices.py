"""One choice of a response, as it grows, whichever API asked for it."""

from typing import NamedTuple

from moejax.engine.requests import Score, Update
from moejax.prompting import Prepared
from moejax.text.reader import Piece
from moejax.text.tokenizer import Tokenizer


class Entry(NamedTuple):
    token: int
    score: Score | None  # Nothing predicts a prompt's first token.
    offset: int  # In the choice's text.


class Growth(NamedTuple):
    text: str  # As the model wrote it,
    pieces: list[Piece]  # and read as reasoning, answer and calls.
    entries: list[Entry]


class Choice:
    """It gathers updates, and hands out what has come since it was last asked.

    Its text begins with `echo`, which is the prompt as it was given.
    """

    def __init__(
        self,
        index: int,
        prepared: Prepared,
        tokenizer: Tokenizer | None,
        echo: str | list[int] | None = None,
    ) -> None:
        self.index, self.tokenizer, self._echo = index, tokenizer, echo
        self.request, self.reply = prepared.request, prepared.reply()
        self.finish_reason: str | None = None
        self.cached_tokens = self.reasoning_tokens = 0
        self._has_begun, self._echoed = False, 0
        self._text: list[str] = []
        self._pieces: list[Piece] = []
        self._entries: list[Entry] = []

    def add(self, update: Update) -> None:
        reply = self.reply
        if not self._has_begun and self._echo is not None:
            self._add_prompt(update)
        self._has_begun, self.cached_tokens = True, update.cached
        if update.token is not None and update.refined is not None:
            self._entries.append(Entry(update.token, update.score, self._echoed + reply.characters))
            self._text.append(reply.push(update.token, update.refined))
        if update.last or reply.stopped:
            self._text.append(reply.flush())
            self.finish_reason = reply.finish_reason
        self._pieces += (pieces := reply.take())
        if any(piece.reasoning for piece in pieces):
            self.reasoning_tokens = reply.length

    def take(self) -> Growth:
        growth = Growth("".join(self._text), self._pieces, self._entries)
        self._text, self._pieces, self._entries = [], [], []
        return growth

    def _add_prompt(self, update: Update) -> None:
        ids, text, offsets = self.request.prompt.tolist(), "", []
        decode = self.tokenizer.decoder(special=True) if self.tokenizer else None
        for token in ids:
            offsets.append(len(text))
            text += decode(token) if decode else ""
        if isinstance(self._echo, str):  # The tokenizer may have put a token before it.
            added = max(0, text.find(self._echo))
            text, offsets = self._echo, [max(0, offset - added) for offset in offsets]
        scores: list[Score | None] = [None] * (len(ids) - len(update.prompt_scores))
        scores += update.prompt_scores
        self._text, self._echoed = [text], len(text)
        self._entries = list(map(Entry, ids, scores, offsets))
