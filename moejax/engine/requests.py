"""What the scheduler is asked for, and what it answers."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from moejax.engine.sampling import Sampling
from moejax.umia.base import Gate

if TYPE_CHECKING:
    from moejax.text.grammar import Grammar

_GREEDY = Sampling()


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """Its ids are in the vocabulary. With `max_tokens` 0, it only scores its prompt."""

    prompt: Int[np.ndarray, " T"]
    gate: Gate
    max_tokens: int
    sampling: Sampling = _GREEDY
    stops: Collection[int] = ()
    # Tokens from this position on get a `Score`, in the prompt and in the reply. At least 1.
    score_from: int | None = None
    alternatives: int = 1
    runs_final_token: bool = (
        False  # Its last token runs too, and an update without a token follows.
    )
    grammar: "Grammar | None" = None  # Its stop tokens join `stops`, since nothing can follow them.
    # The prompt's length when its last question was new. The next one may rewrite what follows.
    question_end: int | None = None
    drafts: bool = False  # Whether steps may check guesses at its next tokens, which changes none.

    def __post_init__(self) -> None:
        if self.grammar:
            object.__setattr__(self, "stops", self.grammar.vocabulary.stops.union(self.stops))

    @property
    def length(self) -> int:
        return len(self.prompt) + self.max_tokens


class Score(NamedTuple):
    """A token's log-probability under the model, before any temperature or filter."""

    logprob: float
    likeliest: list[tuple[int, float]]  # Tokens with theirs, best first.

    @classmethod
    def of(cls, token: int, logits: Float[np.ndarray, " V"], alternatives: int) -> "Score":
        shifted = logits - logits.max()
        total = math.log(np.exp(shifted).sum(dtype=np.float64))
        if (count := min(alternatives, len(logits))) <= 1:
            best = [int(logits.argmax())][:count]
        else:
            best = np.argpartition(logits, -count)[-count:].tolist()
            best.sort(key=lambda each: (-logits[each], each))
        return cls(float(shifted[token]) - total, [(i, float(shifted[i]) - total) for i in best])


class Update(NamedTuple):
    """A request's next token, or its end without one."""

    request: Request
    last: bool
    token: int | None = None
    refined: Int[np.ndarray, " L"] | None = None  # In the step that led to the token.
    score: Score | None = None
    prompt_scores: Sequence[Score] = ()  # They come with the first update.
    cached: int = 0  # Tokens of the prompt that did not have to run.
    error: Exception | None = None
    drafted: int = 0  # Tokens of drafts so far,
    accepted: int = 0  # and those that were right.
