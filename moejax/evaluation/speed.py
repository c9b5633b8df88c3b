"""Prefill and decode rates, measured as llama-bench does: on random tokens, without tokenizing."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from host_ffi import Host
from host_ffi.timing import Stage, read_bandwidth, timed_stages
from moejax.backends.cpu import CpuExperts
from moejax.engine.context import Context
from moejax.engine.requests import Request
from moejax.errors import InputError
from moejax.model import GateLike, Model
from moejax.progress import Progress, quietly
from moejax.prompting import Options


@dataclasses.dataclass(frozen=True)
class Speed:
    """Medians over the repeats."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    mean_refined: float  # In decode.
    prompt_tokens: int
    decoded_tokens: int
    depth: int
    drafted_tokens: int = 0  # In the last decode,
    accepted_tokens: int = 0  # and those that were right.


class Workload:
    """Timed runs of one model and gate. Decoding starts after `depth` tokens of context."""

    def __init__(
        self, model: Model, gate: GateLike, depth: int = 0, draft: str | None = None
    ) -> None:
        self._model, self._gate = model, model.gate(gate)
        self._drafts = bool(Options(1, draft=draft).draft)
        self._context, self._history = model.new_context(gate), self._tokens(max(1, depth))
        self.mean_refined, self.guesses = 0.0, (0, 0)  # Of the last decode: drafted, and accepted.

    def prefill(self, tokens: int) -> Callable[[], Any]:
        """Like `decode`, prepares a run and returns it, to be timed."""
        requests = [Request(self._tokens(tokens), self._gate, max_tokens=0)]
        context = Context.sized_for(self._model.executor, requests)  # It has no prefix to reuse.
        return lambda: list(context.run(requests))

    def decode(self, tokens: int) -> Callable[[], Any]:
        request = Request(self._history, self._gate, 1 + tokens, drafts=self._drafts)
        updates = self._context.run([request])
        next(updates)  # The context, and the token that follows from it.

        def run() -> None:
            steps = [update for _, update in updates]
            self.mean_refined = float(np.mean(np.array([each.refined for each in steps])))
            self.guesses = steps[-1].drafted, steps[-1].accepted

        return run

    def _tokens(self, count: int) -> np.ndarray:
        vocabulary = self._model.architecture.vocabulary
        return self._model.encode(np.random.default_rng(0).integers(vocabulary, size=count))


def seconds(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def measure_speed(
    model: Model,
    gate: GateLike = None,
    *,
    prompt_tokens: int = 512,
    decoded_tokens: int = 128,
    depth: int = 0,
    repeats: int = 5,
    draft: str | None = None,
    progress: Progress = quietly,
) -> Speed:
    """A model with a short context gets fewer tokens. A first, untimed round compiles."""
    context = model.architecture.context
    if depth + 3 > context:
        raise InputError(f"a depth of {depth} leaves no room in the model's context of {context}")
    prompt_tokens = min(prompt_tokens, context)
    decoded_tokens = min(decoded_tokens, context - depth - 2)
    workload, rounds = Workload(model, gate, depth, draft), []
    for done in range(1 + repeats):
        progress("Measuring", done, 1 + repeats)
        prefill = prompt_tokens / seconds(workload.prefill(prompt_tokens))
        rounds.append((prefill, decoded_tokens / seconds(workload.decode(decoded_tokens))))
    progress("Measuring", 1 + repeats, 1 + repeats)
    prefill, decode = map(statistics.median, zip(*rounds[1:], strict=True))
    sizes = prompt_tokens, decoded_tokens, depth
    return Speed(prefill, decode, workload.mean_refined, *sizes, *workload.guesses)


def breakdown(model: Model, run: Callable[[], Any], tokens: int) -> dict[str, Stage]:
    """Each stage's time and bytes for one token of a run, slowest first."""
    _host(model)
    with timed_stages() as stages:
        total = seconds(run)
    rest = total - sum(stage.seconds for stage in stages.values())
    stages["XLA: top-k, gate, residual stream, sampling"] = Stage(rest, 0)
    labels: dict[str, list[str]] = {}
    for name, stack in model.architecture.stacks.items():
        if stack.kind == "dense" and (name != "embedding" or model.architecture.tied_head):
            label = "head" if name == "embedding" else name.replace("__", "/").replace("_", " ")
            labels.setdefault("linear {} {}".format(*stack.shape), []).append(label)
    return {
        ", ".join(labels.get(name, [name])): Stage(time_taken / tokens, bytes_read / tokens)
        for name, (time_taken, bytes_read) in sorted(stages.items(), key=lambda s: -s[1].seconds)
    }


def memory_bandwidth(model: Model) -> float:
    """Bytes a second at which the model's threads can read its experts."""
    return read_bandwidth(
        _host(model), [each.mapping for each in model.params.pool.stacks.values()]
    )


def _host(model: Model) -> Host:
    if not isinstance(experts := model.executor.backend.experts, CpuExperts):
        raise InputError(f"only the cpu backend can be broken down, not {model.backend}")
    return experts.host
