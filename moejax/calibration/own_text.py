"""Calibration text that the model writes itself, for users who have none."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from moejax.engine.sampling import Sampling, sample
from moejax.model import Model
from moejax.models.batch import Cache
from moejax.models.decoder import Decoder
from moejax.progress import Progress

_REQUESTS = (
    "Write a long encyclopedia article about {}.",
    "Write a complete, commented Python module for a project about {}.",
    "Pose three maths problems about {}, and solve them step by step.",
    "Write a short story, with dialogue, that involves {}.",
    "Write a detailed news report on {}, with names, dates and figures.",
    "Write a C or JavaScript program, with tests and a JSON configuration, about {}.",
    "Explain {} at length in German, then in Spanish, then in Chinese.",
    "Write a biography of someone who is remembered for {}.",
)
_TOPICS = (
    "railways",
    "a naval battle",
    "cell biology",
    "banking and trade",
    "a television series",
    "football",
    "tropical storms",
    "databases",
    "medieval poetry",
    "elections",
    "astronomy",
    "a pop album",
    "medicine",
)
_BATCH = 32
_SAMPLING = Sampling(temperature=1.0, min_p=0.02)


def write_windows(
    model: Model, count: int, size: int, progress: Progress
) -> Int[np.ndarray, "count size"]:
    """Each window is a request and the model's reply; after a stop token comes the next request."""
    requests, settings = _requests(model, size), jax.device_put(_SAMPLING.arrays())

    @jax.jit(donate_argnames="cache")
    def advance(params: Decoder, cache: Cache, ids: Array, draws: Array) -> tuple[Cache, Array]:
        logits, cache, _ = model.step(params, cache, ids, "all")
        return cache, jax.lax.map(lambda row: sample(row[0], row[1], settings), (logits, draws))

    windows = np.zeros((count, size), np.int32)
    for first in range(0, count, _BATCH):
        batch = windows[first : first + _BATCH]
        cache, pending = model.new_cache(len(batch), size), [list(next(requests)) for _ in batch]
        for position in range(size):
            progress("Writing calibration text", first * size + position * len(batch), count * size)
            batch[:, position] = [queue.pop(0) for queue in pending]
            draws = jnp.asarray((first + np.arange(len(batch))) * size + position)
            cache, tokens = advance(model.params, cache, jnp.array(batch[:, position]), draws)
            for queue, token in zip(pending, tokens.tolist(), strict=True):
                if not queue:
                    queue += [token, *next(requests)] if token in model.stop_tokens else [token]
    progress("Writing calibration text", count * size, count * size)
    return windows


def _requests(model: Model, size: int) -> Iterator[list[int]]:
    """Prompts without end. A model that cannot read them starts from random tokens."""
    generator = np.random.default_rng(0)
    for request, topic in zip(itertools.cycle(_REQUESTS), itertools.cycle(_TOPICS)):
        ids = model.tokenize(request.format(topic), chat=True) if model.has_tokenizer else []
        fits = 0 < len(ids) < size // 2
        yield ids if fits else [int(generator.integers(model.architecture.vocabulary))]
