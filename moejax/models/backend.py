"""What a backend provides: the operations that every token takes, and a way to run experts.

Weights reach it as whole stacks with an index, never as slices, which XLA would copy.
"""

import abc
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from kernels_pallas.activations import Inputs
from kernels_pallas.heads import HeadNorms
from moejax.models.activation import SWIGLU, Activation
from moejax.models.batch import Batch, Index
from moejax.models.cache import LayerState
from moejax.models.head import Marks, SplitHead, likeliest
from moejax.models.neuron_errors import Factors, neuron_errors
from moejax.models.rotary import turn_last_neighbours
from moejax.models.router import Routed, Router, route
from moejax.models.shapes import StateShape
from moejax.models.sinkhorn import stream_weights
from moejax.models.sums import sum_by_halves
from moejax.models.tables import Table
from moejax.umia.base import REFINE, SKIP, Decision

# A stack of matrices [N, outputs, inputs]: packed, float32, or the bits of bfloat16 as uint16.
Weights = Any
EXPERT_STACKS = ("gate_up", "down", "gate_up_residual", "gate_up_high", "down_high", "neurons")
NOTHING = -1e30  # The logarithm of an empty sum.


class Attended(NamedTuple):
    heads: Inputs  # [T, H, value_dim]. Zeros for a token that sees nothing.
    logs: Float[Array, "T H"]  # Of each softmax's sum, and at most `NOTHING` if it is empty.
    pages: Array


class Ops(Protocol):
    """Products, norms and each mixer's kernel. Those that take a state return its new array.

    The last few are steps that a backend may fuse. What they make for `linear` may then be in a
    form of the backend's own, which is why it is called `Inputs`; `values_of` gives the array.
    """

    is_exact: ClassVar[bool] = False  # Whether a token's results have the same bits in any batch.
    cache_bits: int = 16  # For each value of the key-value cache.

    def entry(self, state: StateShape) -> jax.ShapeDtypeStruct:
        """How one head's page, or its fixed-size value, is laid out."""

    def own(self, state: LayerState) -> LayerState:
        """With the layer's place in this device's part of the array."""
        return state

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An array of a new cache."""
        return jnp.zeros(shape, dtype)

    def copy_entries(
        self, array: Array, sources: Int[Array, " M"], targets: Int[Array, " M"], count: Index
    ) -> Array:
        """Makes the first `count` of these copies within an array of a cache, in place."""

        def copy(n: Array, array: Array) -> Array:
            entry = jax.lax.dynamic_slice_in_dim(array, sources[n], 1, axis=2)
            return jax.lax.dynamic_update_slice_in_dim(array, entry, targets[n], axis=2)

        return jax.lax.fori_loop(0, count, copy, array)

    def embed(self, table: Weights, ids: Int[Array, " T"]) -> Float[Array, "T D"]:
        """Rows of a stack of one matrix."""

    def rms_norm(
        self, gains: Float[Array, "L D"], index: Index, x: Float[Array, "T D"], epsilon: float
    ) -> tuple[Float[Array, "T D"], Float[Array, " T"]]:
        """Returns the normalised input, and the norm it had."""

    def linear(self, weights: Weights, index: Index, x: Inputs) -> Float[Array, "T *H M"]:
        """Multiplies by one matrix of a stack or, with heads, head h by matrix `index · H + h`."""

    def attend(
        self,
        state: LayerState,
        batch: Batch,
        qkv: Float[Array, "T heads_and_kv head_dim"],
        rotary: Float[Array, "T 2 half_dim"],
        scale: float,
        chosen: Int[Array, "T n"] | None = None,
    ) -> Attended:
        """Applies rotary cosines and sines, stores keys and values, and attends causally.

        If the pages have one plane, `qkv` has no values: the part of a key that is not turned
        serves as its value. With `chosen`, a token sees just those entries of its sequence. They
        are distinct and already written, and a negative one is none. Pages with a stride need it.
        A layer passes it in every step or in none, so a backend may lay out its pages to suit.
        """

    def choose(
        self,
        state: LayerState,
        batch: Batch,
        keys: Float[Array, "T d"],
        queries: Float[Array, "T H d"],
        weights: Float[Array, "T H"],
        count: int,
    ) -> tuple[Int[Array, "T count"], Array]:
        """Stores the keys, and finds the entries with the highest Σₕ weight · ReLU(query · key).

        Those compete that the token or an earlier one wrote, and of equals the earlier wins. The
        result is in ascending order, and then -1 if there are too few.
        """

    def pool(
        self,
        state: LayerState,
        batch: Batch,
        values: Float[Array, "T C"],
        logits: Float[Array, "T C"],
        block: int,
        overlap: bool,
    ) -> tuple[Float[Array, "T C_or_half"], Array]:
        """Each channel's mean of the values, under a softmax of the logits, in the block so far.

        With `overlap`, the second half of the channels is the result, and its softmax also covers
        the first half of the block before. The state has the highest logits, the sums of the
        weights, and the sums of the weighted values.
        """

    def look_up(
        self, table: Table, rows: Int[Array, "T n"]
    ) -> tuple[Float[Array, "T n columns"], Int[Array, ""] | None]:
        """Also returns the status, if it was a job for the host."""

    def convolve(
        self, state: LayerState, batch: Batch, x: Float[Array, "T C"], taps: Float[Array, "n C"]
    ) -> tuple[Float[Array, "T C"], Array]:
        """SiLU of a causal convolution on each channel. The state is the last n - 1 inputs."""

    def delta_rule(
        self,
        state: LayerState,
        batch: Batch,
        qkv: Float[Array, "T C"],
        decay: Float[Array, "T H 1_or_key_dim"],
        rate: Float[Array, "T H"],
    ) -> tuple[Float[Array, "T H value_dim"], Array]:
        """The recurrence of `DeltaRule`, one token after another."""

    def normed_inputs(
        self, gains: Float[Array, "L D"], index: Index, x: Float[Array, "T D"], epsilon: float
    ) -> tuple[Inputs, Float[Array, " T"]]:
        return self.rms_norm(gains, index, x, epsilon)

    def activate(self, activation: Activation, gate_up: Float[Array, "T gate_up"]) -> Inputs:
        return activation(gate_up)

    def turn_last_neighbours(self, heads: Array, rotary: Array) -> Array:
        return turn_last_neighbours(heads, rotary)

    def stream_weights(self, logits: Array, rounds: int, epsilon: float) -> Array:
        return stream_weights(logits, rounds, epsilon)

    def route(
        self, router: Router, chosen: int, stack: Array, bias: Array | None, index: Index, x: Inputs
    ) -> Routed:
        logits = self.linear(stack, index, x)
        return route(router, logits, None if bias is None else bias[index], chosen)

    def choose_neurons(
        self,
        activation: Activation,
        factors: Factors,
        layer: Index,
        experts: Int[Array, "T K"],
        x: Float[Array, "T D"],
        gate_up: Float[Array, "T K gate_up"],
        bounds: Float[Array, "T K"],
    ) -> tuple[Bool[Array, "T K I"], Int[Array, "T K"]]:
        """Marks the neurons whose expected errors reach their choice's bound, and counts them."""
        errors = neuron_errors(
            activation, factors, layer, experts, jnp.linalg.norm(x, axis=1), gate_up
        )
        return (marks := errors >= bounds[..., None]), marks.sum(axis=2, dtype=jnp.int32)

    def likely_logits(
        self,
        head: SplitHead,
        offsets: Float[Array, "N 1"],
        x: Float[Array, "N D"],
        marks: Marks | None = None,
    ) -> Float[Array, "N V"]:
        """The whole head's products for the likeliest rows, and else the base's plus an offset."""
        rough = self.linear(head.base, 0, x)
        return jnp.where(likeliest(rough, marks), self.linear(head.whole, 0, x), rough + offsets)

    def attend_normed(
        self,
        norms: HeadNorms | None,
        state: LayerState,
        batch: Batch,
        qkv: Float[Array, "T heads_and_kv head_dim"],
        rotary: Float[Array, "T 2 half_dim"],
        scale: float,
        chosen: Int[Array, "T n"] | None = None,
    ) -> Attended:
        if norms:
            parts = jnp.split(qkv, [qkv.shape[1] - n * state.shape.heads for n in (2, 1)], axis=1)
            for n, gains in enumerate(norms.gains):
                rows = jax.lax.collapse(parts[n], 0, 2)
                rows, _ = self.rms_norm(gains, norms.index, rows, norms.epsilon)
                parts[n] = rows.reshape(parts[n].shape)
            qkv = jnp.concatenate(parts, axis=1)
        return self.attend(state, batch, qkv, rotary, scale, chosen)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertPool:
    """Every expert's weights, each stack as `Experts.open` returned it.

    Experts that are not split have only `gate_up` and `down`, and refining them changes nothing.
    Refined ones use `down_high`, and either add `gate_up_residual` or use `gate_up_high` instead.
    A pool with `neurons` has the residual and high down there, and can refine single neurons.
    """

    gate_up: Any
    down: Any
    gate_up_residual: Any = None
    gate_up_high: Any = None
    down_high: Any = None
    neurons: Any = None
    activation: Activation = dataclasses.field(default=SWIGLU, metadata={"static": True})

    @property
    def stacks(self) -> dict[str, Any]:
        return {name: each for name in EXPERT_STACKS if (each := getattr(self, name)) is not None}

    @property
    def refinement(self) -> Any:
        return self.gate_up_residual or self.gate_up_high or self.neurons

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
    neurons: Bool[Array, "T K I"] | None = None  # Those to refine, unless it is whole experts.
    biases: Float[Array, "L*E gate_up"] | None = None  # Of every expert's gate and up.

    @property
    def bias(self) -> Float[Array, "T K gate_up"] | None:
        if self.biases is None:
            return None
        own = self.biases[self.layer * self.location.shape[1] + self.experts]
        return jnp.where((self.actions != SKIP)[..., None], own, 0)


Rule = Callable[[Array, Choices, Array, Array], Decision]


class LateGate(NamedTuple):
    """A gate that decides once base gate and up have run."""

    by_neuron: bool  # It then takes those themselves, and otherwise the activations' norms.
    decide: Callable[[Array], Decision]
    # If its rule holds for each choice apart, given a number: those numbers, and that rule. It
    # takes them, some choices with their inputs, and what `decide` would take for those.
    apart: tuple[Float[Array, "T K"], Rule] | None = None

    @classmethod
    def forced(cls, decision: Decision) -> "LateGate":
        return cls(decision.neurons is not None, lambda _: decision)


class ExpertTask(NamedTuple):
    """One layer's work after routing."""

    choices: Choices
    x: Inputs  # [T, D]
    mixing: Float[Array, "T K"]
    late: LateGate | None = None
    shared: Callable[[Inputs], Float[Array, "T D"]] | None = None  # Shared experts.


class ExpertResult(NamedTuple):
    mixed: Float[Array, "T D"]
    actions: Int[Array, "T K"]
    norms: Float[Array, "T K"] | None
    status: Int[Array, ""] | None = None  # Of the jobs that it gave the host.
    shares: Float[Array, "T K"] | None = None  # Of each choice's neurons, if the gate chose those.


class Experts(Protocol):
    """Where experts are, and running them. `staging` goes from layer to layer within a step."""

    def open(self, path: Path, layout: Any) -> Any:
        """Maps a file of matrices or of records, and returns a pytree for an `ExpertPool`."""

    def begin_step(self, pool: Any, location: Int[Array, "L E"], tokens: int) -> Any:
        """Begins a step, and returns its staging."""

    def run(self, pool: Any, task: ExpertTask, staging: Any) -> tuple[ExpertResult, Any]: ...


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    ops: Ops
    experts: Experts


class SingleProcessorExperts(abc.ABC):
    """`Experts` for a backend that has one processor, and so nothing to overlap."""

    def begin_step(self, pool: ExpertPool, location: Array, tokens: int) -> None:
        return None

    def run(self, pool: ExpertPool, task: ExpertTask, staging: None) -> tuple[ExpertResult, None]:
        choices, x, mixing, late, shared = task
        started, shares = choices, None
        if pool.gate_up_high and not late:
            started = choices._replace(actions=choices.actions * (choices.actions != REFINE))
        bias, needs_norms = choices.bias, bool(late and not late.by_neuron)
        gate_up, norms = self.start(pool, started, x, norms=needs_norms and bias is None)
        if bias is not None:
            gate_up += bias
            if needs_norms:
                norms = jnp.sqrt(sum_by_halves(pool.activation(gate_up) ** 2))[..., 0]
        if late:
            actions, neurons, shares = late.decide(gate_up if norms is None else norms)
            choices = choices._replace(actions=actions, neurons=neurons)
            if pool.gate_up_high:
                replaced = (actions == REFINE)[..., None]
                gate_up = jnp.where(replaced, 0 if bias is None else bias, gate_up)
        mixed = self.finish(pool, choices, x, gate_up, mixing)
        mixed = mixed + shared(x) if shared else mixed
        return ExpertResult(mixed, choices.actions, norms, None, shares), None

    @abc.abstractmethod
    def start(
        self, pool: ExpertPool, choices: Choices, x: Float[Array, "T D"], *, norms: bool
    ) -> tuple[Float[Array, "T K gate_up"], Float[Array, "T K"] | None]:
        """Base gate and up of the experts not skipped, and if asked their activations' norms."""

    @abc.abstractmethod
    def finish(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array, mixing: Array
    ) -> Float[Array, "T D"]:
        """Adds the refinement of the experts so marked, applies the rest, and mixes."""
