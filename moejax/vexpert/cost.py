"""What a layer costs with and without slots (§3.2), and so how many it should fill (Equation 5).

A token here is one choice of an expert, so with top-8 routing a model's token counts eight times.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
from jaxtyping import ArrayLike, Float, Int

from moejax.errors import InputError
from moejax.files import read_settings
from moejax.vexpert.placement import Topology

Positive = Annotated[float, pydantic.Field(gt=0)]
NotNegative = Annotated[float, pydantic.Field(ge=0)]


class _Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Link(_Settings):
    """One device's connection, in seconds and bytes a second."""

    latency: NotNegative
    bandwidth: Positive

    def seconds(self, size: Float[ArrayLike, "*B"]) -> Float[np.ndarray, "*B"]:
        size = np.asarray(size)
        return np.where(size > 0, self.latency + size / self.bandwidth, 0)

    @classmethod
    def fit(cls, samples: Sequence[tuple[float, float]]) -> "Link":
        """The line through (bytes, seconds) with the least relative error."""
        import scipy.optimize

        table = np.asarray(samples, float)
        if table.shape[1:] != (2,) or not (np.isfinite(table) & (table > 0)).all():
            raise InputError("a link is fitted to pairs of bytes and seconds, all above zero")
        size, seconds = table.T
        if len(set(size)) < 2:
            raise InputError("a link's samples need at least two sizes")
        terms = np.stack([1 / seconds, size / size.max() / seconds], axis=1)
        (latency, slope), _ = scipy.optimize.nnls(terms, np.ones(len(size)))
        if slope * 1e9 <= latency:
            raise InputError("these times do not grow with size; measure larger transfers")
        return cls(latency=latency, bandwidth=size.max() / slope)


class Gain(_Settings):
    """Equation 4: V slots, evenly divided, raise a balance L by Δ = αL + βV + k."""

    alpha: float
    beta: float
    k: float

    def after(
        self, balance: Float[np.ndarray, "*B"], slots: Int[np.ndarray, "*B"]
    ) -> Float[np.ndarray, "*B"]:
        """L + Δ, which is L without slots, and otherwise between L and 1."""
        raised = np.clip(balance + self.alpha * balance + self.beta * slots + self.k, balance, 1)
        return np.where(slots > 0, raised, balance)

    @classmethod
    def fit(cls, samples: Float[ArrayLike, "samples 3"]) -> "Gain":
        """Least squares over rows of L, V and L + Δ."""
        before, slots, after = np.asarray(samples, float).reshape(-1, 3).T
        terms = np.stack([before, slots, np.ones_like(before)], axis=1)
        (alpha, beta, k), _, rank, _ = np.linalg.lstsq(terms, after - before)
        if rank < 3:
            raise InputError("a gain's samples must differ in both balance and slots")
        return cls(alpha=alpha, beta=beta, k=k)


class CostModel(_Settings):
    """One model on one cluster. The profiles in configs/clusters explain each field."""

    version: Literal[1]
    expert_bytes: pydantic.PositiveInt
    token_bytes: pydantic.PositiveInt
    token_seconds: NotNegative
    compute_bound_tokens: NotNegative
    other_seconds: NotNegative
    contention: NotNegative
    stall_seconds: NotNegative
    batch: Positive | None = None
    per_token: pydantic.PositiveInt | None = None
    refinement: Annotated[float, pydantic.Field(ge=0, le=100)] = 0
    host_link: Link
    exchange: Link
    gain: Gain

    @classmethod
    def load(cls, name: "str | Path | CostModel" = "paper") -> "CostModel":
        """A profile shipped with moejax, or a TOML file."""
        return name if isinstance(name, CostModel) else read_settings(cls, "clusters", name)

    def copy_seconds(self, experts: Int[ArrayLike, "*B"]) -> Float[np.ndarray, "*B"]:
        return np.asarray(experts) * self.host_link.seconds(self.expert_bytes)

    def exchange_bytes(
        self, tokens: Float[ArrayLike, "*B"], devices: int
    ) -> Float[np.ndarray, "*B"]:
        """For so many choices on a device, from and to the others."""
        rows = 1.0
        if self.per_token:
            rows = (devices - 1) * reach(self.per_token, devices) / self.per_token
        return np.asarray(tokens) * (rows * self.token_bytes)

    def layer_seconds(
        self,
        tokens: Float[np.ndarray, "*B"],
        balance: Float[ArrayLike, "*B"],
        slots: Int[ArrayLike, "*B"],
        topology: Topology,
    ) -> Float[np.ndarray, "*B"]:
        """Equation 2, for a mean of `tokens` on a device and the balance that the slots reach.

        Time follows the busiest device, which gives γ₁ = Δ / (L + Δ). So does computing (γ₂ = γ₁),
        but only down to the load at which reading the weights takes longer (γ₂ = 0).
        """
        mean = tokens if self.batch is None else self.batch * (tokens > 0)
        peak = mean / np.asarray(balance)
        least = self.compute_bound_tokens * topology.experts / topology.devices * (tokens > 0)
        return (
            self.other_seconds
            + self.exchange.seconds(self.exchange_bytes(peak, topology.devices))
            + self.token_seconds * np.maximum(peak, least)
            + self.contention * self.copy_seconds(slots)
        )

    def slot_counts(
        self,
        tokens: Float[np.ndarray, " L"],
        balances: Float[np.ndarray, "L options"],
        topology: Topology,
    ) -> Int[np.ndarray, " L"]:
        """Equation 5 for each group, where `balances[l, v]` is what v slots would give layer l.

        A group's layers share its slots in the way that takes least time. Its copies must hide
        behind the group before, which is taken to be perfectly balanced, and so at its quickest.
        """
        options = np.arange(balances.shape[1])
        seconds = self.layer_seconds(tokens[:, None], balances, options, topology)
        # A layer with no load is a dense one, which takes time too.
        busy = np.where(tokens > 0, tokens, tokens.max())
        cover = np.roll(topology.by_group(self.layer_seconds(busy, 1, 0, topology)), 1)
        budgets = topology.by_group(np.full(topology.layers, topology.slots))
        return _share_out(seconds, np.minimum(budgets, cover // self.copy_seconds(1)), topology)


def reach(per_token: int, devices: int) -> float:
    """The share of a device's tokens that another computes for, if choices fall at random."""
    return 1 - (1 - 1 / devices) ** per_token


def _share_out(
    seconds: Float[np.ndarray, "L options"],
    budgets: Float[np.ndarray, " groups"],
    topology: Topology,
) -> Int[np.ndarray, " L"]:
    """A knapsack in each group, by dynamic programming. Ties leave slots empty."""
    groups, size, options = len(budgets), topology.group, np.arange(seconds.shape[1])
    table = np.pad(seconds, [(0, groups * size - len(seconds)), (0, 0)]).reshape(groups, size, -1)
    remaining = np.arange(topology.buffer + 1)[:, None] - options
    best, choices = np.zeros((groups, topology.buffer + 1)), []
    for member in range(size):
        totals = np.where(remaining < 0, np.inf, best[:, remaining] + table[:, member, None])
        best = totals.min(axis=-1)
        choices.append(totals.argmin(axis=-1))
    counts, left = np.zeros((groups, size), int), budgets.astype(int)
    for member in reversed(range(size)):
        counts[:, member] = choices[member][np.arange(groups), left]
        left = left - counts[:, member]
    return counts.ravel()[: len(seconds)]
