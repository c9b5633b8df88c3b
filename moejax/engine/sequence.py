"""A request's progress."""

import dataclasses
import math
import time
from typing import Any

import numpy as np
from jaxtyping import Int

from moejax.engine.drafting import LONGEST_DRAFT, Drafter
from moejax.engine.executor import Executor
from moejax.engine.gate_keys import gate_key, reads_phase, windows_under
from moejax.engine.pools import Lease, TokenKeys
from moejax.engine.requests import Request, Score, Update
from moejax.engine.sampling import RANDOM
from moejax.engine.steering import UNSTEERED, Steering, Tally
from moejax.errors import InputError
from moejax.models.shapes import PAGE
from moejax.umia.base import DECODE, PREFILL

# A mask that takes longer than this makes its request rest, for so many times as long.
_SLOW_MASK_SECONDS, _REST = 0.003, 5


class Sequence:
    """It can lose its state at any time: running its tokens again gives the same."""

    def __init__(self, request: Request, executor: Executor) -> None:
        architecture, sampling = executor.architecture, request.sampling
        sampling.check(architecture.vocabulary)
        if sampling.seed == RANDOM:
            sampling = dataclasses.replace(sampling, seed=executor.random_seed())
        self.request, self.ids = request, request.prompt.tolist()
        self.gate_key, self.settings = gate_key(request.gate), sampling.arrays()
        self._tally = Tally(
            self.settings, sampling.logit_bias, request.prompt, architecture.vocabulary
        )
        self._matcher = request.grammar and request.grammar.matcher()
        self.settings["steers"] |= self._tally.is_needed or bool(self._matcher)
        self._keyed_by_phase = reads_phase(request.gate, architecture)
        self.lease = Lease(self.gate_key, self.keys, windows_under(request.gate, architecture))
        self.takes_snapshots = False  # Of its fixed-size state, at its lease's marks.
        self.partition = 0  # Of the cache, which a mesh divides among its devices.
        self.turn = 0  # The last step that was its gate's.
        self.rests_until = 0.0  # Until this time of `time.monotonic`, others run without it.
        self.cached: int | None = None  # When it first got pages.
        self.prompt_scores: list[Score] = []
        self.has_ended = self._is_closing = False
        self.seconds = 0.0  # That its last tokens each took, if its gate reads that.
        self._timed: tuple[float, int] | None = None  # When it last had how many tokens.
        self.overran = False  # Whether steps after its end have changed its fixed-size state.
        self.drafter = Drafter(self.ids) if request.drafts else None
        self.draft: list[int] = []  # In a step: guesses at what follows `ids`.
        self.confirmed = 0  # Those of them that have proved right,
        self._rejected_at = math.inf  # and the position of the first that has not.
        self._drafted = self._accepted = 0  # In all steps.

    @property
    def pending(self) -> int:
        """Tokens that are not yet in the cache."""
        return len(self.ids) - self.lease.length

    @property
    def runnable(self) -> int:
        """Those of them that one step may take, since a snapshot falls between two steps."""
        start, marks = self.lease.length, self.lease.marks if self.takes_snapshots else ()
        return min([self.pending, *(mark - start for mark in marks if mark > start)])

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 and len(self.ids) > len(self.request.prompt)

    @property
    def steps_left(self) -> int:
        return 1 if self._is_closing else self.request.length - len(self.ids)

    @property
    def draft_chances(self) -> list[float]:
        """A draft stays within the reply and within the page, so it never needs another entry."""
        room = min(self.steps_left, PAGE - self.lease.length % PAGE) - 1
        return self.drafter.chances(min(room, LONGEST_DRAFT)) if self.drafter else []

    def propose(self, count: int) -> None:
        assert self.drafter
        self.draft = self.drafter.draft(count)
        self._drafted += count

    def awaits(self, position: int) -> bool:
        """Whether what follows this position of the step may still count."""
        return not self.has_ended and position < self._rejected_at

    def end_step(self, end: int) -> int:
        """The step ran up to `end`. Returns how far that was on the sequence's own tokens."""
        own = int(min(end, len(self.ids), self._rejected_at))
        self.draft, self.confirmed, self._rejected_at = [], 0, math.inf
        return own

    @property
    def steering(self) -> Steering:
        """For its next token."""
        if not self.settings["steers"]:
            return UNSTEERED
        return self._tally.steering(self._matcher.allowed if self._matcher else None)

    @property
    def first_output(self) -> int:
        """The first position whose logits are still wanted. It and all after it must run."""
        if (start := self.request.score_from) is None:
            return len(self.ids) - 1
        position = start + len(self.prompt_scores)
        return (position if position < len(self.request.prompt) else len(self.ids)) - 1

    def accept(
        self, position: int, token: int, refined: Int[np.ndarray, " L"], score: Score | None
    ) -> Update | None:
        """Takes what followed a position. A run of steps may have gone on past the end."""
        request = self.request
        if self.has_ended:
            return None
        if position + 1 < len(self.ids):
            assert score is not None
            self.prompt_scores.append(score)
            return None
        scores = self.prompt_scores if len(self.ids) == len(request.prompt) else ()
        if self._is_closing or not request.max_tokens:
            self.has_ended = True
            return self._update(None, refined, None, scores)
        self._append(token)
        self._is_closing = token in request.stops or len(self.ids) == request.length
        self._tally.add(token)
        if self._matcher and not self._is_closing:
            started = time.thread_time()
            try:
                self._matcher.advance(token)
            except InputError as error:
                self.has_ended = True
                return Update(request, last=True, error=error)
            if (seconds := time.thread_time() - started) > _SLOW_MASK_SECONDS:
                self.rests_until = time.monotonic() + _REST * seconds
        self.has_ended = self._is_closing and not request.runs_final_token
        return self._update(token, refined, score, scores)

    def note_time(self, now: float | None) -> None:
        """After a step, or with None when it is set back. Only a reply's tokens are timed."""
        earlier, self._timed, self.seconds = self._timed, None, 0.0
        if now is not None and self.is_decoding:
            self._timed = now, len(self.ids)
            if earlier and len(self.ids) > earlier[1]:
                self.seconds = (now - earlier[0]) / (len(self.ids) - earlier[1])

    def phases(self, start: int, end: int) -> Int[np.ndarray, " T"]:
        return np.where(np.arange(start, end) < len(self.request.prompt), PREFILL, DECODE)

    def keys(self, start: int, end: int) -> TokenKeys:
        keys = 2 * np.array(self.ids[start:end], np.int64)
        return keys + self.phases(start, end) if self._keyed_by_phase else keys

    def _append(self, token: int) -> None:
        if self.confirmed < len(self.draft):
            if self.draft[self.confirmed] == token:
                self.confirmed, self._accepted = self.confirmed + 1, self._accepted + 1
            else:
                self._rejected_at = len(self.ids)
        self.ids.append(token)
        if self.drafter:
            self.drafter.advance()

    def _update(
        self, token: int | None, refined: np.ndarray, score: Score | None, scores: Any
    ) -> Update:
        update = Update(self.request, self.has_ended, token, refined, score, scores)
        return update._replace(
            cached=self.cached or 0, drafted=self._drafted, accepted=self._accepted
        )
