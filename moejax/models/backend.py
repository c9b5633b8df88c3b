"""The backend protocol: how to multiply, attend and run experts.

Weights reach a backend as whole stacks with an index, never as slices, which XLA would copy.
"""

import abc
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
from jaxtyping import Array, Float, Int

from moejax.models.architecture import Architecture
from moejax.models.batch import Batch, Cache
from moejax.resplit.formats import Layout, Packed
from moejax.umia.base import REFINE

# A stack of matrices [N, outputs, inputs]: packed, float32, or the bits of bfloat16 as uint16.
Weights = Packed | Array
Index = Int[Array, ""] | int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertPool:
    """Every expert's weights, each stack as `Backend.map_experts` returned it.

    Experts that are not split have only `gate_up` and `down`, and refining them changes nothing.
    Refined ones use `down_high`, and either add `gate_up_residual` or use `gate_up_high` instead.
    """

    gate_up: Any
    down: Any
    gate_up_residual: Any = None
    gate_up_high: Any = None
    down_high: Any = None

    @property
    def refinement(self) -> Any:
        return self.gate_up_residual or self.gate_up_high

    @property
    def refinement_bytes(self) -> int:
        """What refining one expert reads."""
        return sum(each.layout.nbytes for each in (self.refinement, self.down_high) if each)


class Choices(NamedTuple):
    """Each token's experts in one layer, where to find them, and what to do with each."""

    location: Int[Array, "L E"]  # An expert's index in the pool's stacks.
    layer: Index
    experts: Int[Array, "T K"]
    actions: Int[Array, "T K"]


class ExpertTask(NamedTuple):
    """One layer's work after routing."""

    choices: Choices
    x: Float[Array, "T D"]
    mixing: Float[Array, "T K"]
    # From the norms of the base activations to the final actions, if the gate needs those.
    regate: Callable[[Float[Array, "T K"]], Int[Array, "T K"]] | None = None
    shared: Callable[[Float[Array, "T D"]], Float[Array, "T D"]] | None = None  # Shared experts.
    # If `regate` only refines the choices whose own norms reach some bounds: those bounds.
    least_norms: Float[Array, "T K"] | None = None


class ExpertResult(NamedTuple):
    mixed: Float[Array, "T D"]
    actions: Int[Array, "T K"]
    norms: Float[Array, "T K"] | None


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def map_experts(self, path: Path, layout: Layout) -> Any:
        """Maps a file of packed matrices, and returns a pytree for an `ExpertPool`."""

    def new_pages(self, architecture: Architecture, count: int) -> Array:
        """Empty pages for a `Cache`."""

    def embed(self, table: Weights, ids: Int[Array, " T"]) -> Float[Array, "T D"]:
        """Rows of a stack of one matrix."""

    def rms_norm(
        self, gains: Float[Array, "L D"], index: Index, x: Float[Array, "T D"], epsilon: float
    ) -> tuple[Float[Array, "T D"], Float[Array, " T"]]:
        """Returns the normalised input, and the norm it had."""

    def linear(self, weights: Weights, index: Index, x: Float[Array, "T N"]) -> Float[Array, "T M"]:
        """Multiplies by one matrix of a stack."""

    def linear_by_head(
        self, weights: Weights, layer: Index, x: Float[Array, "T H N"]
    ) -> Float[Array, "T H M"]:
        """Multiplies head h by matrix `layer · H + h` of a stack."""

    def attend(
        self,
        cache: Cache,
        layer: Index,
        batch: Batch,
        qkv: Float[Array, "T heads_and_kv head_dim"],
        rotary: Float[Array, "T 2 half_dim"],
        scale: float,
        window: Index | None = None,
    ) -> tuple[Float[Array, "T heads value_dim"], Cache]:
        """Applies rotary cosines and sines, stores keys and values, and attends causally.

        A token sees `window` positions, its own included. If the cache has one plane, `qkv` has no
        values: the part of a key that is not turned serves as its value.
        """

    def begin_step(self, pool: ExpertPool, location: Array, cache: Cache, tokens: int) -> Cache:
        """May set the cache's `staging`."""

    def run_experts(
        self, pool: ExpertPool, task: ExpertTask, cache: Cache
    ) -> tuple[ExpertResult, Cache]:
        """Of the cache it changes only `status` and `staging`."""


class InTurn(abc.ABC):
    """Runs experts for a backend that has one side, and so nothing to overlap."""

    def begin_step(self, pool: ExpertPool, location: Array, cache: Cache, tokens: int) -> Cache:
        return cache

    def run_experts(
        self, pool: ExpertPool, task: ExpertTask, cache: Cache
    ) -> tuple[ExpertResult, Cache]:
        choices, x, mixing, regate, shared, _ = task
        started = choices
        if pool.gate_up_high and not regate:
            started = choices._replace(actions=choices.actions * (choices.actions != REFINE))
        gate_up, norms = self.start_experts(pool, started, x, norms=regate is not None)
        if regate and norms is not None:
            choices = choices._replace(actions=regate(norms))
        mixed = self.finish_experts(pool, choices, x, gate_up, mixing)
        return ExpertResult(mixed + shared(x) if shared else mixed, choices.actions, norms), cache

    @abc.abstractmethod
    def start_experts(
        self, pool: ExpertPool, choices: Choices, x: Float[Array, "T D"], *, norms: bool
    ) -> tuple[Float[Array, "T K gate_up"], Float[Array, "T K"] | None]:
        """Base gate and up of the experts not skipped, and if asked the norms of their SwiGLU."""

    @abc.abstractmethod
    def finish_experts(
        self,
        pool: ExpertPool,
        choices: Choices,
        x: Float[Array, "T D"],
        gate_up: Float[Array, "T K gate_up"],
        mixing: Float[Array, "T K"],
    ) -> Float[Array, "T D"]:
        """Refines the experts so marked, applies SwiGLU and down, and mixes."""
