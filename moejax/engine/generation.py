"""Generates tokens for one sequence, several to a call of the jitted loop."""

import dataclasses
import time
from collections.abc import Collection, Iterator

import jax
import numpy as np
from jaxtyping import Int

from moejax.engine.decode_loop import RUN_SECONDS, run_length, stop_table
from moejax.engine.executor import NOT_FINITE, Engine
from moejax.engine.gate_keys import reads_phase
from moejax.engine.sampling import Sampling, stacked
from moejax.errors import InputError
from moejax.models.batch import Cache
from moejax.umia.base import Gate

# A token, and how many experts each layer refined for it.
Step = tuple[int, Int[np.ndarray, " L"]]


class Context:
    """One sequence's cache under one gate. A prompt that extends the last one reuses it."""

    def __init__(self, engine: Engine, gate: Gate) -> None:
        self._engine, self.gate = engine, gate
        self._cache: Cache | None = None
        self._ids: list[int] = []

    def generate(
        self, prompt: np.ndarray, max_tokens: int, sampling: Sampling, stops: Collection[int]
    ) -> Iterator[Step]:
        """Yields up to `max_tokens` tokens, ending after the first that is in `stops`."""
        engine, ids = self._engine, prompt.tolist()
        engine.begin_request()
        # The last token always runs again, for its logits.
        pairs = zip(self._ids, ids[:-1], strict=False)
        kept = next((i for i, (old, new) in enumerate(pairs) if old != new), None)
        kept = min(len(self._ids), len(ids) - 1) if kept is None else kept
        cache = engine.with_room(self._take_cache(), len(ids))
        cache = dataclasses.replace(cache, lengths=jax.device_put(np.array([kept], np.int32)))
        for chunk in engine.feed(cache, prompt[kept:], self.gate, start=kept):
            hidden, cache, _ = chunk
        settings, stop_ids = stacked([sampling.arrays()]), stop_table([stops])
        position = np.array([len(ids)], np.int32)
        drawn, _ = engine.choose(hidden[-1:], position, settings, with_logits=False)
        run, end = 1, len(ids) + max_tokens
        # Such a gate would treat the reply's tokens differently in a later prompt.
        reusable = len(ids) if reads_phase(self.gate, engine.architecture) else end
        while True:
            # A token is yielded once it has run, with what was refined for it.
            if (first := int(drawn.flat[-1])) < 0:
                raise InputError(NOT_FINITE)
            run, started = 1 if first in stops else min(run, end - len(ids)), time.perf_counter()
            cache = engine.with_room(cache, len(ids) + run)
            cache, drawn, refined, _ = engine.decode(
                cache, np.array([first], np.int32), self.gate, settings, stop_ids, run
            )
            run = run_length(RUN_SECONDS, (time.perf_counter() - started) / len(drawn))
            ids += (tokens := [first, *drawn[:-1, 0].tolist()])
            self._cache, self._ids = cache, ids[:reusable]
            for token, counts in zip(tokens, refined[:, 0], strict=True):
                yield token, counts
                if token in stops:
                    return
            if len(ids) == end:
                return
            if self._cache is not cache:
                raise InputError("a later reply has taken over this context")
            self._take_cache()

    def _take_cache(self) -> Cache | None:
        """A program consumes its cache, so an interrupted one must not leave it here."""
        cache, self._cache, self._ids = self._cache, None, []
        return cache
