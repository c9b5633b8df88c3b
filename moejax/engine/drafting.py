"""Guesses a reply's next tokens from its earlier ones, and decides how many are worth checking.

A draft never changes a token. Each is drawn as it would be without one, and the step's next row
counts only if the draft had that token.
"""

import bisect
import collections
import itertools
import math
import statistics
from collections.abc import Container, Sequence

from moejax.models.architecture import Architecture

DRAFT_STEPS = (4, 8, 16)  # Steps of these sizes check drafts, and so does a prompt's smallest.
LONGEST_DRAFT = DRAFT_STEPS[-1] - 1

# For matches of at least so many tokens, how often the next token agreed too: in Granite's replies
# to MT-Bench's questions, and to requests to rewrite a file. Each reply goes on from these.
_MATCHES = (3, 4, 6, 9, 14, 24, 48)
_CHANCES = (0.55, 0.63, 0.75, 0.82, 0.9, 0.95, 0.98)
_MEMORY = 32  # A chance follows about so many of its last outcomes.
_GRAM = _MATCHES[0]
_PATIENCE = 8  # For each so many tokens since the last draft, a match may be noticed one later.

_ARITHMETIC = 1 / 3  # The share of a lone token's time that a step's other tokens cannot share.
_MARGIN = 1.03  # What a draft must be expected to gain.
_FIRST_USE = 1.15  # A step whose program must first be compiled counts as this much dearer.
_TIMINGS = 5  # The median of so many counts, since one may include compiling or a pause.
_RETRY_STEPS = 128  # After each so many without a draft, a timing that was slow is forgotten.


class Drafter:
    """Follows the place where a sequence's last tokens stood before. `ids` is the caller's list."""

    def __init__(self, ids: list[int]) -> None:
        self._ids, self._chances = ids, list(_CHANCES)
        grams = zip(*(ids[start:-1] for start in range(_GRAM)), strict=False)
        self._ends = dict(zip(map(hash, grams), itertools.count(_GRAM)))  # Of each one's latest.
        self._source = self._matched = 0  # So many tokens before `_source` equal the last ones.
        self._last_draft = len(ids)
        self._look_up()

    def advance(self) -> None:
        """Takes in the last token. It learns from each, whether or not there was a draft."""
        if self._matched:
            agrees, level = self._ids[self._source] == self._ids[-1], _level(self._matched)
            self._chances[level] += (agrees - self._chances[level]) / _MEMORY
            self._source, self._matched = self._source + 1, agrees * (self._matched + 1)
        self._look_up()

    def draft(self, count: int) -> list[int]:
        """Where it overtakes the text, it repeats itself."""
        self._last_draft = len(self._ids)
        following = self._ids[self._source : self._source + count]
        return list(itertools.islice(itertools.cycle(following), count))

    def chances(self, most: int) -> list[float]:
        """For each token of a draft: that it and all before it will be accepted."""
        lengths = range(self._matched, self._matched + most) if self._matched else ()
        each = (self._chances[_level(length)] for length in lengths)
        return list(itertools.accumulate(each, lambda before, own: before * own))

    def tokens_until(self, chance: float) -> float:
        """Before a longer match can be that likely to go on; more if there has long been none."""
        levels = range(_level(self._matched) + 1, len(_MATCHES))
        length = next((_MATCHES[n] for n in levels if self._chances[n] >= chance), math.inf)
        patience = 0 if self._matched else (len(self._ids) - self._last_draft) // _PATIENCE
        return max(length - self._matched, patience)

    def _look_up(self) -> None:
        ids = self._ids
        key = hash(tuple(ids[-_GRAM:]))
        if not self._matched and (source := self._ends.get(key)):
            most = min(source, _MATCHES[-1])
            length = next((n for n in range(most) if ids[source - 1 - n] != ids[-1 - n]), most)
            self._source, self._matched = source, length * (length >= _GRAM)
        self._ends[key] = len(ids)


def _level(matched: int) -> int:
    return bisect.bisect_right(_MATCHES, matched) - 1


class Costs:
    """What steps take, in units of a lone token's. Timings, if it is given any, correct a model.

    In the model a step reads the dense weights once, and each expert that any of its tokens picks.
    """

    def __init__(
        self, architecture: Architecture, sizes: Sequence[int], compiled: Container[int]
    ) -> None:
        experts, weights = architecture.experts, collections.Counter[str]()
        for stack in architecture.stacks.values():
            if stack.layers != (None,):
                weights[stack.kind] += stack.count * math.prod(stack.shape)
        self._picked = experts.per_token / experts.count
        dense = 2 * weights["dense"]  # They have about twice the bits.
        self._dense = dense / (dense + self._picked * weights["expert"])
        self.sizes = sizes  # Of the steps that may check drafts, ascending.
        self._compiled = compiled
        self._ratios = {size: collections.deque([1.0] * 3, _TIMINGS) for size in sizes}
        self._units = collections.deque[float](maxlen=_TIMINGS)  # Seconds.
        self._plain_steps = 0

    def choose(
        self, offers: Sequence[Sequence[float]], plain_size: int, *, replays: bool
    ) -> list[int]:
        """From each sequence's chances, the lengths that give the most tokens for the step's cost.

        With `replays`, the tokens before one that is rejected must run again.
        """
        count, tokens = len(offers), []
        for index, chances in enumerate(offers):
            for place, (before, chance) in enumerate(itertools.pairwise([1.0, *chances])):
                tokens.append((chance, index, replays * (before - chance) * (place + 1)))
        tokens = sorted(tokens, key=lambda each: -each[0])[: max(self.sizes[-1] - count, 0)]
        plain, ratios = self._model(count, plain_size), self._corrections()
        best, rate, expected, replayed = 0, _MARGIN * count / plain, float(count), 0.0
        for length, (chance, _, again) in enumerate(tokens, 1):
            expected, replayed = expected + chance, replayed + again
            size = next(size for size in ratios if size >= count + length)
            cost = ratios[size] * self._model(count + length, size)
            cost += replayed * (cost - plain) / length
            if expected > rate * cost:
                best, rate = length, expected / cost
        lengths = collections.Counter(index for _, index, _ in tokens[:best])
        return [lengths[index] for index in range(count)]

    def least_chance(self, count: int, plain_size: int) -> float:
        """About how likely a match must be to go on, for a draft to pay among so many sequences."""
        ratios = self._corrections()
        if (size := next((size for size in ratios if size > count), None)) is None:
            return math.inf
        cost = _MARGIN * ratios[size] * self._model(size, size) / self._model(count, plain_size)

        def accepted(percent: int) -> float:
            return sum((percent / 100) ** n for n in range(1, size - count + 1))

        return bisect.bisect(range(100), count * (cost - 1), key=accepted) / 100

    def observe_plain(self, count: int, size: int, steps: int, seconds: float) -> None:
        """`seconds` are those of one step."""
        self._units.append(seconds / self._model(count, size))
        self._plain_steps += steps
        if self._plain_steps >= _RETRY_STEPS:
            self._plain_steps = 0
            for ratios in self._ratios.values():
                if statistics.median(ratios) > 1:
                    ratios.append(1.0)

    def observe_check(self, tokens: int, size: int, seconds: float) -> None:
        if len(self._units) > _TIMINGS // 2:
            expected = statistics.median(self._units) * self._model(tokens, size)
            self._ratios[size].append(seconds / expected)
        self._plain_steps = 0

    def _corrections(self) -> dict[int, float]:
        return {
            size: statistics.median(ratios) * (1 if size in self._compiled else _FIRST_USE)
            for size, ratios in self._ratios.items()
        }

    def _model(self, tokens: int, size: int) -> float:
        """Padding runs through the dense weights alone."""
        experts = (1 - (1 - self._picked) ** tokens) / self._picked
        reading = self._dense + (1 - self._dense) * experts
        return (1 - _ARITHMETIC) * reading + _ARITHMETIC * (tokens + self._dense * (size - tokens))
