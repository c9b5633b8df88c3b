"""A record of routing, and the steps that a replay makes of it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float, Int

from moejax.errors import InputError
from moejax.vexpert.division import MAX_TOKENS
from moejax.vexpert.placement import MAX_SIZE, require_whole

MAX_VALUES = 2**27  # Of the counts of one replay: steps x layers x experts.
MAX_STEP = 2**20  # Tokens.
MAX_CHOICES = MAX_TOKENS // MAX_STEP
Order = Literal["drawn", "recorded"]


class Trace:
    """One workload: each token's experts [T, L, K], or counts [steps, L, E] or [L, E]."""

    topk_ids: Int[np.ndarray, "T L K"] | None = None
    counts: Float[np.ndarray, "steps L E"]

    def __init__(
        self, topk_ids: Any = None, counts: Any = None, experts: int | None = None, name: str = ""
    ) -> None:
        if (topk_ids is None) == (counts is None):
            raise InputError("a trace has either topk_ids or counts")
        self.name, self.sized = name or "the trace", experts is not None or topk_ids is None
        if topk_ids is None:
            table = numbers("logical_count", counts, "[steps, layers, experts]", (2, 3))
            if table.max() > 2**53:
                raise InputError(f"logical_count has {table.max()}, above the limit of 2^53")
            self.counts = table.reshape(-1, *table.shape[-2:])
            self.layers, self.experts = table.shape[-2:]
        else:
            self.topk_ids = numbers("topk_ids", topk_ids, "[tokens, layers, choices]", (3,))
            if self.topk_ids.dtype.kind == "f" and (self.topk_ids % 1).any():
                raise InputError("topk_ids must be whole numbers")
            require_whole("a token's number of experts", self.topk_ids.shape[2], 1, MAX_CHOICES)
            self.layers, highest = self.topk_ids.shape[1], int(self.topk_ids.max())
            self.experts = highest + 1 if experts is None else experts
        require_whole("the number of layers", self.layers, 1, MAX_SIZE)
        require_whole("the number of experts", self.experts, 1, MAX_SIZE)
        if topk_ids is not None and highest >= self.experts:
            raise InputError(f"topk_ids names expert {highest}, but there are {self.experts}")

    def total(self, experts: int) -> Float[np.ndarray, "L E"]:
        if self.topk_ids is None:
            return self.counts.sum(axis=0, dtype=float)
        return count_tokens(self.topk_ids, experts).astype(float)

    def drawn(
        self, experts: int, steps: int, tokens: int, top_k: int, random: np.random.Generator
    ) -> list[Int[np.ndarray, "L E"]]:
        """Steps of random tokens. From counts, each of a token's `top_k` choices is drawn alone."""
        if (ids := self.topk_ids) is not None:
            if tokens * ids[0].size > MAX_TOKENS:
                raise InputError(
                    f"a step is above the limit of {MAX_TOKENS:,} choices of an expert"
                )
            rows = (random.choice(len(ids), tokens, tokens > len(ids)) for _ in range(steps))
            return [count_tokens(ids[chosen], experts) for chosen in rows]
        total = self.total(experts)
        sums = total.sum(axis=1, keepdims=True)
        odds = np.divide(total, sums, out=np.zeros_like(total), where=sums > 0)
        return [random.multinomial(tokens * top_k * (sums[:, 0] > 0), odds) for _ in range(steps)]

    def recorded(self, experts: int, tokens: int) -> list[Int[np.ndarray, "L E"]]:
        """Whole steps of consecutive tokens, or the steps whose counts were recorded."""
        if (ids := self.topk_ids) is not None:
            starts = range(0, self.recorded_steps(tokens) * tokens, tokens)
            return [count_tokens(ids[start : start + tokens], experts) for start in starts]
        return [_within_limit(step.astype(float)) for step in self.counts]

    def recorded_steps(self, tokens: int) -> int:
        return len(self.counts) if self.topk_ids is None else max(len(self.topk_ids) // tokens, 1)


def count_tokens(ids: Int[np.ndarray, "T L K"], experts: int) -> Int[np.ndarray, "L E"]:
    layers = np.moveaxis(ids, 1, 0)
    return np.stack([np.bincount(row.ravel().astype(int), minlength=experts) for row in layers])


def common_experts(traces: Sequence[Trace], experts: int | None = None) -> int:
    """The number of experts of the model that all the traces come from."""
    if not traces:
        raise InputError("give at least one trace")
    if experts is None:
        experts = max(trace.experts for trace in traces)
    require_whole("experts", experts, 1, MAX_SIZE)
    for trace in traces:
        if trace.layers != traces[0].layers:
            raise InputError(
                f"{trace.name} has {trace.layers} layers, and {traces[0].name} {traces[0].layers}"
            )
        if trace.experts > experts or (trace.sized and trace.experts != experts):
            raise InputError(f"{trace.name} has {trace.experts} experts, not {experts}")
    return experts


def make_steps(
    traces: Sequence[Trace],
    *,
    experts: int | None = None,
    order: Order = "drawn",
    steps: int = 20,
    tokens: int = 1024,
    top_k: int = 8,
    seed: int = 0,
) -> Int[np.ndarray, "steps L E"]:
    """The counts of every step of a replay, one trace after another."""
    experts = common_experts(traces, experts)
    if order not in ("drawn", "recorded"):
        raise InputError(f"the order is drawn or recorded, not {order!r}")
    require_whole("steps", steps, 1, MAX_STEP)
    require_whole("tokens", tokens, 1, MAX_STEP)
    require_whole("top-k", top_k, 1, MAX_CHOICES)
    require_whole("seed", seed, 0, 2**63 - 1)
    length = sum(steps if order == "drawn" else trace.recorded_steps(tokens) for trace in traces)
    if length * traces[0].layers * experts > MAX_VALUES:
        raise InputError(
            f"{length:,} steps of this model are above the limit of {MAX_VALUES:,} counts"
        )
    random, counts = np.random.default_rng(seed), []
    for trace in traces:
        if order == "drawn":
            counts += trace.drawn(experts, steps, tokens, top_k, random)
        else:
            counts += trace.recorded(experts, tokens)
    return np.stack(counts)


def _within_limit(step: Float[np.ndarray, "L E"]) -> Int[np.ndarray, "L E"]:
    """Whole counts, scaled down if a dump has summed more tokens than one step can have."""
    room = MAX_TOKENS - step.shape[1]
    return np.rint(step * (room / max(step.sum(axis=1).max(), room))).astype(int)


def numbers(name: str, value: Any, shape: str, ranks: tuple[int, ...]) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{name} is ragged: its rows differ in length") from None
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold only numbers")
    if array.ndim not in ranks or not array.size:
        raise InputError(f"{name} must have the shape {shape}, not {list(array.shape)}")
    if not 0 <= array.min() <= array.max() < np.inf:
        where = np.unravel_index(np.argmin(np.isfinite(array) & (array >= 0)), array.shape)
        fault = "negative" if array[where] < 0 else "not finite"
        raise InputError(f"{name}{list(map(int, where))} is {fault} ({array[where]})")
    return array
