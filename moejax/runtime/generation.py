"""Generates tokens for one sequence, several to a call of the jitted loop."""

import dataclasses
import time
from collections.abc import Collection, Iterator

import jax
import numpy as np
from jaxtyping import Int

from moejax.errors import InputError
from moejax.models.batch import Cache
from moejax.runtime.engine import MAX_RUN, NOT_FINITE, Engine
from moejax.runtime.gate_keys import reads_phase
from moejax.runtime.sampling import Sampling
from moejax.umia.base import Gate

_RUN_SECONDS = 0.1  # How long the jitted loop may keep text, and Ctrl-C, waiting.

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
        logits = engine.logits(hidden[-1:])[0]

        settings, stop_ids = sampling.arrays(), np.array([-1, *sorted(stops)], np.int32)
        run, end = 1, len(ids) + max_tokens
        # Such a gate would treat the reply's tokens differently in a later prompt.
        reusable = len(ids) if reads_phase(self.gate, engine.architecture) else end
        while True:
            if not np.isfinite(logits).all():
                raise InputError(NOT_FINITE)
            run, started = min(run, end - len(ids)), time.perf_counter()
            cache = engine.with_room(cache, len(ids) + run)
            cache, *results = engine.decode(
                engine.params, cache, logits, self.gate, settings, stop_ids, np.int32(run)
            )
            logits, tokens, refined, experts, count, stopped = map(np.asarray, results)
            engine.check(cache)
            engine.note(experts[:count].swapaxes(0, 1))
            run = int(np.clip(_RUN_SECONDS * count / (time.perf_counter() - started), 1, MAX_RUN))
            ids += tokens[:count].tolist()
            self._cache, self._ids = cache, ids[:reusable]
            yield from zip(tokens[:count].tolist(), refined, strict=False)
            if stopped or len(ids) == end:
                return
            if self._cache is not cache:
                raise InputError("a later reply has taken over this context")
            self._take_cache()

    def _take_cache(self) -> Cache | None:
        """A program consumes its cache, so an interrupted one must not leave it here."""
        cache, self._cache, self._ids = self._cache, None, []
        return cache
