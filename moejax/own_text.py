"""Calibration text that the model writes itself, for users who have none."""

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from moejax.engine.context import Context
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling
from moejax.model import Model
from moejax.models.batch import capacity_for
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


def write_windows(
    model: Model, count: int, size: int, progress: Progress
) -> Int[np.ndarray, "count size"]:
    """Each window is a request and the model's reply; after a stop token comes the next request."""
    requests, gate, sequences = _requests(model, size), model.gate("all"), min(count, _BATCH)
    tokens = sequences * capacity_for(size, 128)
    sizes = {"sequences": sequences, "snapshots": sequences, "cache_tokens": tokens}
    context = Context(model.executor, gate, context=size, grows=False, turns=False, **sizes)
    windows = [list(next(requests)) for _ in range(count)]
    while unfinished := [(n, ids) for n, ids in enumerate(windows) if len(ids) < size]:
        replies = [
            Request(
                np.array(ids),
                gate,
                size - len(ids),
                Sampling(1.0, min_p=0.02, seed=n),
                model.stop_tokens,
            )
            for n, ids in unfinished
        ]
        for index, update in context.run(replies):
            progress("Writing sample text", sum(map(len, windows)), count * size)
            unfinished[index][1].append(update.token or 0)
        for _, ids in unfinished:
            ids += next(requests)[: size - len(ids)]
    progress("Writing sample text", count * size, count * size)
    return np.array(windows, np.int32)


def _requests(model: Model, size: int) -> Iterator[list[int]]:
    """Prompts without end. A model that cannot read them starts from random tokens."""
    generator = np.random.default_rng(0)
    for request, topic in zip(itertools.cycle(_REQUESTS), itertools.cycle(_TOPICS)):
        ids = model.tokenize(request.format(topic), chat=True) if model.has_tokenizer else []
        fits = 0 < len(ids) < size // 2
        yield ids if fits else [int(generator.integers(model.architecture.vocabulary))]
