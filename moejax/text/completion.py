"""Turns a reply's tokens into text, and ends it at a stop token or a stop string."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from moejax.errors import InputError

# A token, or None after the last, and how many experts each layer refined for the token before.
Step = tuple[int | None, Int[np.ndarray, " L"]]


def stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    strings = (stop,) if isinstance(stop, str) else tuple(stop or ())
    if not all(isinstance(each, str) for each in strings):
        raise InputError("stop must be a string or a list of them")
    return tuple(filter(None, strings))


class Completion:
    """A reply in the making. Iterating it generates, and yields text in whole characters.

    Text that may be the start of a stop string is held back until that is known.
    """

    def __init__(
        self,
        stops: Collection[int],
        decode: Callable[[int], str],
        strings: Sequence[str] = (),
        steps: Iterable[Step] = (),
    ) -> None:
        self._stops, self._decode, self._strings, self._steps = stops, decode, strings, iter(steps)
        self._refined: list[np.ndarray] = []
        self._held = ""
        self.text = ""
        self.token_ids: list[int] = []  # Without the stop token.
        self.stopped = False  # By a stop token or string, rather than at the length limit.

    def __iter__(self) -> Iterator[str]:
        for token, refined in self._steps:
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
        text = self._held + self._decode(token)
        if found := [start for each in self._strings if (start := text.find(each)) >= 0]:
            self.stopped, text = True, text[: min(found)]
        end = len(text) if found else self._first_doubtful(text)
        self._held, self.text = text[end:], self.text + text[:end]
        return text[:end]

    def flush(self) -> str:
        """No more tokens will come. Returns the text that was held back."""
        piece, self._held = self._held, ""
        self.text += piece
        return piece

    @property
    def length(self) -> int:
        """Tokens generated, a stop token included."""
        return len(self._refined)

    @property
    def characters(self) -> int:
        """Of the text so far, with what is held back."""
        return len(self.text) + len(self._held)

    @property
    def refined(self) -> Int[np.ndarray, "steps L"]:
        """Experts refined for each generated token, a stop token included, in each layer."""
        return np.array(self._refined)

    @property
    def mean_refined(self) -> float:
        return float(self.refined.mean()) if self._refined else 0.0

    def _first_doubtful(self, text: str) -> int:
        for start in range(len(text) if self._strings else 0):
            tail = text[start:]
            if any(each.startswith(tail) for each in self._strings):
                return start
        return len(text)
