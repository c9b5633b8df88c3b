"""Turns a reply's tokens into text, and ends it at a stop token or a stop string."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from moejax.errors import InputError
from moejax.text.vocabulary import Decoder, Hidden

# A token, or None after the last, and how many experts each layer refined for the token before.
# The counts of drafted and accepted tokens so far may follow.
Step = tuple[int | None, Int[np.ndarray, " L"], *tuple[int, ...]]


def stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(each, str) for each in strings):
        raise InputError("stop must be a string or a list of them")
    return tuple(filter(None, strings))


class _Search:
    """Looks for a string in a stream, in constant time a character (Knuth, Morris and Pratt)."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.matched = 0  # The stream ends with this many of the string's first characters.
        self._fallbacks = [0, 0]  # For each such count, the next smaller one that also holds.

    def take(self, character: str) -> bool:
        """Whether the string is now whole."""
        self.matched = self._after(self.matched, character)
        if self.matched == len(self._fallbacks):
            self._fallbacks.append(self._after(self._fallbacks[-1], character))
        return self.matched == len(self.string)

    def _after(self, matched: int, character: str) -> int:
        while matched and self.string[matched] != character:
            matched = self._fallbacks[matched]
        return matched + (self.string[matched] == character)


class Completion:
    """A reply in the making. Iterating it generates, and yields text in whole characters.

    Text that may be the start of a stop string is held back until that is known. A stop string may
    name a special token that the text leaves out.
    """

    def __init__(
        self,
        stops: Collection[int],
        decode: Callable[[int], str],
        strings: Sequence[str] = (),
        steps: Iterable[Step] = (),
    ) -> None:
        self._stops, self._decode, self._steps = stops, decode, iter(steps)
        self._searches = [_Search(each) for each in strings]
        self._refined: list[np.ndarray] = []
        self._pieces: list[str] = []
        self._held: collections.deque[str] = collections.deque()  # "" for a hidden character.
        self.characters = 0  # Of the text so far, with what is held back.
        self.token_ids: list[int] = []  # Without the stop token.
        self.stopped = False  # By a stop token or string, rather than at the length limit.
        self.stop_string: str | None = None
        self.drafted_tokens = self.accepted_tokens = 0  # Guesses that were checked, and right.

    def __iter__(self) -> Iterator[str]:
        for token, refined, *counts in self._steps:
            self.drafted_tokens, self.accepted_tokens = counts or (0, 0)
            if self._refined:  # A token's text does not wait for its own step.
                self._refined[-1] = refined
            if self.stopped or token is None:
                break
            if piece := self.push(token, refined):
                yield piece
        self._steps = iter(())
        if piece := self.flush():
            yield piece

    def finish(self) -> Self:
        """Generates whatever is left."""
        for _ in self:
            pass
        return self

    def push(self, token: int, refined: Int[np.ndarray, " L"]) -> str:
        """Takes the next token, and returns the text that is now certain."""
        self._refined.append(refined)
        if token in self._stops:
            self.stopped = True
            return self.flush()
        self.token_ids.append(token)
        return self._take(self._decode(token))

    def flush(self) -> str:
        """No more tokens will come. Returns the text that was held back."""
        unfinished = self._decode.finish() if isinstance(self._decode, Decoder) else ""
        text = self._take(unfinished) + self._release(len(self._held))
        self._searches = []
        return text

    @property
    def text(self) -> str:
        self._pieces = ["".join(self._pieces)]
        return self._pieces[0]

    @property
    def length(self) -> int:
        """Tokens generated, a stop token included."""
        return len(self._refined)

    @property
    def refined(self) -> Int[np.ndarray, "steps L"]:
        """Experts refined for each generated token, a stop token included, in each layer."""
        return np.array(self._refined)

    @property
    def mean_refined(self) -> float:
        return float(self.refined.mean()) if self._refined else 0.0

    def _take(self, piece: str) -> str:
        if not isinstance(piece, Hidden):
            characters = piece
            self._held += piece
            self.characters += len(piece)
        elif any(piece.name in each.string for each in self._searches):
            characters = piece.name
            self._held += [""] * len(characters)
        else:
            return ""
        starts, first = [], len(self._held) - len(characters)
        for search in self._searches:
            for end, character in enumerate(characters, first + 1):
                if search.take(character):
                    starts.append((end - len(search.string), search.string))
                    break
        if not starts:
            doubtful = max((each.matched for each in self._searches), default=0)
            return self._release(len(self._held) - doubtful)
        start, self.stop_string = min(starts)
        text = self._release(start)
        self.characters -= sum(map(len, self._held))
        self._held.clear()
        self._searches, self._decode, self.stopped = [], lambda _: "", True
        return text

    def _release(self, count: int) -> str:
        text = "".join([self._held.popleft() for _ in range(count)])
        self._pieces.append(text)
        return text
