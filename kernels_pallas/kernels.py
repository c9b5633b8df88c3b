"""One entry for each kernel, which runs compiled for a GPU, interpreted, or as its twin."""

import dataclasses
import importlib
import math
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas import (
    activations,
    attention,
    choosing,
    decoder,
    grouped,
    heads,
    levelling,
    odds,
    recurrences,
    routing,
    sinkhorn,
    vectors,
)
from kernels_pallas.activations import Activation, Inputs, Rounded, unrotated, values_of
from kernels_pallas.blocks import Blocks, Mode
from kernels_pallas.layout import Tiling
from kernels_pallas.products import Product, multiply_plainly
from kernels_pallas.threads import Runner

_RUNNERS = {"pallas": "kernels_pallas.mosaic", "interpret": "kernels_pallas.interpreter"}


@dataclasses.dataclass(frozen=True)
class Kernels:
    """No kernel checks the index of a matrix: one out of range reads other memory.

    The twins of `route`, `level`, the recurrences and `stream_weights` are the model's own, so in
    the mode "twin" a caller runs those instead.
    """

    mode: Mode
    blocks: Blocks

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise ValueError(f"kernels run as {', '.join(get_args(Mode))}, not as {self.mode!r}")

    @property
    def _run(self) -> Runner:
        return importlib.import_module(_RUNNERS[self.mode]).run

    def round(self, x: Inputs) -> Rounded:
        """For packed matrices. What is already rounded in the same rows costs nothing."""
        if isinstance(x, Rounded) and len(x.codes) == math.prod(x.shape[:-1]):
            return x
        return self._round(values_of(x))

    @jax.jit(static_argnums=0)
    def _round(self, x: Array) -> Rounded:
        if self.mode == "twin":
            return activations.round_plainly(x)
        return activations.round_inputs(self._run, x)

    @jax.jit(static_argnums=(0, 4))
    def normalise(
        self,
        gains: Float[Array, "L N"],
        index: Int[Array, ""],
        x: Float[Array, "T N"],
        epsilon: float,
    ) -> tuple[Rounded, Float[Array, " T"]]:
        """RMSNorm, and the norms that the rows had."""
        if self.mode == "twin":
            return activations.normalise_plainly(gains, index, x, epsilon)
        return activations.normalise(self._run, gains, index, x, epsilon)

    @jax.jit(static_argnums=(0, 1))
    def activate(self, activation: Activation, gate_up: Float[Array, "*R 2N"]) -> Rounded:
        if self.mode == "twin":
            return activations.round_plainly(activation(gate_up))
        return activations.activate(self._run, activation, gate_up)

    @jax.jit(static_argnums=(0, 1), static_argnames="distinct")
    def multiply(
        self,
        tiling: Tiling,
        stack: decoder.Stack,
        matrices: Int[Array, "T K"],
        x: Inputs,
        *,
        distinct: int,
    ) -> Float[Array, "T K M"]:
        """Each choice's input, of [T, N] or [T, K, N], times its matrix; zeros if that is -1.

        At most `distinct` different matrices are named.
        """
        job = Product(tiling, stack, matrices.ravel(), self.round(x), distinct, None)
        return self._multiply(job, len(matrices)).reshape(*matrices.shape, -1)

    @jax.jit(static_argnums=(0, 1))
    def multiply_dense(
        self, tiling: Tiling, stack: decoder.Stack, layer: Int[Array, ""], x: Inputs
    ) -> Float[Array, "T *H M"]:
        """Inputs [T, N] times one matrix or, of [T, H, N], head h times matrix `layer · H + h`."""
        count = math.prod(x.shape[1:-1])
        matrices = np.tile(np.arange(count, dtype=np.int32), len(x))
        job = Product(tiling, stack, matrices, self.round(x), count, layer[None])
        return self._multiply(job, len(x)).reshape(*x.shape[:-1], -1)

    def _multiply(self, job: Product, tokens: int) -> Float[Array, "C M"]:
        if self.mode == "twin":
            return multiply_plainly(job)
        if tokens == 1 or len(job.matrices) <= job.distinct:  # Few choices then share a matrix.
            return vectors.multiply(self._run, self.blocks.vector, job)
        return grouped.multiply(self._run, self.blocks.grouped, job)

    @jax.jit(static_argnums=0)
    def multiply_floats(
        self, stack: Float[Array, "L M N"], index: Int[Array, ""], x: Float[Array, "T N"]
    ) -> Float[Array, "T M"]:
        if self.mode == "twin":
            return jnp.matmul(x, stack[index].T, precision="highest")
        return routing.multiply_floats(self._run, stack, index[None], x)

    def can_route(self, router: routing.Router, chosen: int) -> bool:
        """If not, `route` is left to its twin."""
        return self.mode != "twin" and max(chosen, router.groups) <= routing.MOST_CHOSEN

    @jax.jit(static_argnums=(0, 1, 2))
    def route(
        self,
        router: routing.Router,
        chosen: int,
        stack: Float[Array, "L E N"],
        bias: Float[Array, "L E"] | None,
        index: Int[Array, ""],
        x: Inputs,
    ) -> list[Array]:
        """Each token's experts, their weights, and its scale."""
        weights, x = (stack, bias, index[None]), self.round(x)
        return routing.route(self._run, router, chosen, weights, x.values, x.tally)

    @jax.jit(static_argnums=0)
    def store_heads(self, job: heads.Heads, pages: heads.Pages) -> attention.Attending:
        if self.mode == "twin":
            return heads.store_plainly(job, pages)
        return heads.store(self._run, job, pages)

    @jax.jit(static_argnums=0)
    def attend(self, job: attention.Attending) -> tuple[Rounded, attention.Logs]:
        if self.mode == "twin":
            values, logs = attention.attend_plainly(job)
            return activations.round_plainly(values), logs
        return attention.attend(self._run, self.blocks.attention, job)

    @jax.jit(static_argnums=0)
    def list_entries(
        self, job: attention.Attending, chosen: choosing.Chosen
    ) -> attention.Attending:
        """The job in which each token sees only the entries of its sequence that it chose."""
        if self.mode == "twin":
            return choosing.list_plainly(job, chosen)
        return choosing.list_entries(self._run, job, chosen)

    @jax.jit(static_argnums=(0, 3, 4))
    def choose(
        self, job: attention.Attending, weights: Float[Array, "T H"], stride: int, count: int
    ) -> choosing.Chosen:
        """The entries with the highest Σₕ weight · ReLU(query · key), ascending, and then -1."""
        if self.mode == "twin":
            return choosing.choose_plainly(job, weights, stride, count)
        return choosing.choose(self._run, job, weights, stride, count)

    @jax.jit(static_argnums=0)
    def convolve(self, job: recurrences.Recurring, x: Array, taps: Array) -> list[Array]:
        return recurrences.convolve(self._run, job, x, taps)

    @jax.jit(static_argnums=0)
    def delta_rule(
        self, job: recurrences.Recurring, qkv: Array, decay: Array, rate: Array
    ) -> list[Array]:
        return recurrences.delta_rule(self._run, job, qkv, decay, rate)

    @jax.jit(static_argnums=(0, 4, 5))
    def pool(
        self, job: recurrences.Recurring, values: Array, logits: Array, block: int, overlap: bool
    ) -> list[Array]:
        return recurrences.pool(self._run, job, values, logits, block, overlap)

    @jax.jit(static_argnums=(0, 2, 3))
    def stream_weights(self, logits: Array, rounds: int, epsilon: float) -> Array:
        return sinkhorn.stream_weights(self._run, logits, rounds, epsilon)

    @jax.jit(static_argnums=0)
    def level(self, tokens: Array, held: Array, line: Array) -> Array:
        return levelling.level(self._run, tokens, held, line)

    @jax.jit(static_argnums=0)
    def least_kept(
        self, rows: Float[Array, "N V"], top_k: Int[Array, " N"], top_p: Float[Array, " N"]
    ) -> Float[Array, " N"]:
        """The smallest odds of each row that top-k, and then top-p, keep."""
        if self.mode == "twin":
            return odds.least_kept_plainly(rows, top_k, top_p)
        return odds.least_kept(self._run, rows, top_k, top_p)

    def rows(
        self, tiling: Tiling, stack: decoder.Stack, rows: Int[Array, " T"]
    ) -> Float[Array, "T N"]:
        """Some rows of the first matrix, with the rotation undone. So few need no kernel."""
        groups = decoder.decode(tiling, *decoder.rows_of(tiling, stack[0], rows))
        return unrotated(groups, len(rows), tiling.columns)
