"""Prefill and decode rates, measured as llama-bench does: on random tokens, from an empty cache."""

import dataclasses
import statistics
import time

import numpy as np

from moejax.errors import InputError
from moejax.progress import Progress, quietly
from moejax.runtime.model import GateLike, Model
from moejax.runtime.sampling import Sampling


@dataclasses.dataclass(frozen=True)
class Speed:
    """Medians over the repeats."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    mean_refined: float
    prompt_tokens: int
    decoded_tokens: int


def _random_tokens(model: Model, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.architecture.vocabulary, size=count)


def prefill_rate(model: Model, gate: GateLike, tokens: int) -> float:
    cache, prompt = model.new_cache(1, tokens), _random_tokens(model, tokens)
    cache.pages.block_until_ready()
    started = time.perf_counter()
    model.prefill(cache, [prompt], gate)
    return tokens / (time.perf_counter() - started)


def decode_rate(model: Model, gate: GateLike, tokens: int, depth: int = 0) -> tuple[float, float]:
    """The rate of the generation loop after `depth` tokens of context, and its mean refined."""
    prompt = _random_tokens(model, max(1, depth))
    context = model.new_context(gate)
    steps = context.generate(model.encode(prompt), 1 + tokens, Sampling(), stops=())
    next(steps)  # The prompt and the first token, which runs alone.
    started = time.perf_counter()
    refined = [counts for _, counts in steps]
    return tokens / (time.perf_counter() - started), float(np.mean(refined))


def measure_speed(
    model: Model,
    gate: GateLike = None,
    *,
    prompt_tokens: int = 512,
    decoded_tokens: int = 128,
    repeats: int = 5,
    progress: Progress = quietly,
) -> Speed:
    """A model with a short context gets fewer tokens. A first, untimed round compiles."""
    if min(prompt_tokens, decoded_tokens, repeats) < 1:
        raise InputError("a benchmark needs at least one token and one repeat")
    context = model.architecture.context
    prompt_tokens, decoded_tokens = min(prompt_tokens, context), min(decoded_tokens, context - 2)
    rounds = []
    for done in range(1 + repeats):
        progress("Measuring", done, 1 + repeats)
        prefill = prefill_rate(model, gate, prompt_tokens)
        rounds.append((prefill, *decode_rate(model, gate, decoded_tokens)))
    progress("Measuring", 1 + repeats, 1 + repeats)
    prefill, decode, refined = map(statistics.median, zip(*rounds[1:], strict=True))
    return Speed(prefill, decode, refined, prompt_tokens, decoded_tokens)
