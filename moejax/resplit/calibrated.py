"""Rounds dense weights and experts for the inputs that a sample of text gave them.

The ridges and the shrinkage below were chosen on held-out prose and code. They grow as a matrix's
tokens become few beside its width, so a rarely reached expert falls back on plain rounding.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from host_ffi import Host
from moejax.errors import InputError
from moejax.resplit.formats import Layout, decode, join_columns
from moejax.resplit.quantize import quantize
from moejax.resplit.recipe import Recipe
from moejax.resplit.records import RecordLayout, error_factors, make_records
from moejax.resplit.rotation import unrotate
from moejax.resplit.statistics import (
    Inputs,
    coarse_product,
    column_spans,
    describe_inputs,
    outer_sums,
    ridge,
)

Rounded = dict[str, np.ndarray]  # Tiles, by the name of their stored stack.
_BLOCK = 512  # Tokens at a time.
_ENOUGH = 2048  # An expert's statistics use so many of its tokens, or twice its width if more.


class Moments(NamedTuple):
    """The mean of x xᵀ over some tokens."""

    mean: Float[Array, "N N"]
    tokens: int


class Visits(NamedTuple):
    """The tokens that were routed to one expert, as rows of a layer's inputs."""

    rows: Int[np.ndarray, " n"]
    mixing: Float[np.ndarray, " n"]


class Expert(NamedTuple):
    """An expert's weights, a sample of its tokens, and its activations for each block of those."""

    gate_up: Float[Array, "gate_up D"]
    down: Float[Array, "D I"]
    bias: Float[Array, " gate_up"]
    visits: Visits
    activations: list[Float[Array, "block I"]]


def run_expert(
    host: Host,
    gate_up: np.ndarray,
    down: np.ndarray,
    bias: np.ndarray,
    activation: Callable[[Array], Array],
    x: Float[np.ndarray, "T D"],
    visits: Visits,
    mixed: Float[np.ndarray, "T D"],
) -> Expert:
    """Adds the unrounded, mixed output to `mixed`."""
    widened = functools.partial(jnp.asarray, dtype=jnp.float32)
    order = np.random.default_rng(0).permutation(len(visits.rows))
    visits = Visits(*(each[order] for each in visits))
    kept = -(-max(_ENOUGH, 2 * x.shape[1]) // _BLOCK) * _BLOCK
    sample = Visits(*(each[:kept] for each in visits))
    expert = Expert(widened(gate_up), widened(down), widened(bias), sample, [])
    for part, block, _ in _blocks(x, visits):
        exact, outputs = _run(host, activation, expert.gate_up, expert.down, expert.bias, block)
        if part.start < kept:
            expert.activations.append(exact)
        mixing = visits.mixing[part, None]
        mixed[visits.rows[part]] += np.asarray(outputs)[: len(mixing)] * mixing
    return expert


def describe_spans(stack: str, moments: Sequence[Moments]) -> list[Inputs]:
    """Consumes the moments of each of a dense matrix's `column_spans`."""
    return [_describe(stack, _damp(*each)) for each in moments]


@dataclasses.dataclass(frozen=True)
class Rounder:
    host: Host
    recipe: Recipe

    def plain(self, stack: str, weights: np.ndarray) -> Rounded:
        """Rounds without calibration."""
        return self._round(stack, lambda _: (weights, None, None))

    def plain_expert(self, gate_up: np.ndarray, down: np.ndarray) -> Rounded:
        return self._stored(self.plain("gate_up", gate_up) | self.plain("down", down), down)

    def dense(self, stack: str, weights: np.ndarray, spans: Sequence[Inputs]) -> Rounded:
        """`weights` may be any whole tiles of the matrix."""
        [codebook] = self.recipe.codebooks(stack).values()
        parts = []
        for columns, inputs in zip(column_spans(weights.shape[1]), spans, strict=True):
            [tiles] = quantize(self.host, weights[:, columns], codebook, inputs)
            parts.append((self.recipe.layouts(stack, *weights[:, columns].shape)[stack], tiles))
        return {stack: join_columns(self.recipe.layouts(stack, *weights.shape)[stack], parts)}

    def expert(
        self,
        expert: Expert,
        activation: Callable[[Array], Array],
        x: Float[np.ndarray, "T D"],
        layer: Moments,
    ) -> Rounded:
        gate_up, down, visits = np.asarray(expert.gate_up), np.asarray(expert.down), expert.visits
        count, inner = len(visits.rows), down.shape[1]
        if not count:
            return self.plain_expert(gate_up, down)
        inputs = _describe("gate_up", _blended(self.host, x, visits, layer))
        rounded = self._round("gate_up", lambda _: (gate_up, inputs, None))

        layout = self.recipe.layouts("gate_up", *gate_up.shape)["gate_up"]
        base, sums = _unpack(layout, rounded["gate_up"]), jnp.zeros((3, inner, inner))
        for (_, block, shares), exact in zip(_blocks(x, visits), expert.activations, strict=True):
            sums = _add_activations(
                self.host, activation, sums, base, expert.bias, exact, block, shares
            )
        exact, noisy, corrected, energies = _fit_down(expert.down, sums, 0.6 + 4 * inner / count)

        def problem(stored: str) -> tuple[np.ndarray, Inputs | None, np.ndarray | None]:
            if self._is_columns(stored):  # Any few may be used, so none can make up for another.
                return down, None, None
            weights, moments = (down, exact) if stored == "down_high" else (corrected, noisy)
            return np.asarray(weights), _describe(stored, moments), np.asarray(energies)

        return self._stored(rounded | self._round("down", problem), down)

    def _is_columns(self, stored: str) -> bool:
        return stored == "down_high" and self.recipe.has_records

    def _stored(self, rounded: Rounded, down: np.ndarray) -> Rounded:
        """An expert's rounded matrices, as the store has them."""
        layouts = self.recipe.expert_layouts(*down.shape)
        if not isinstance(records := layouts.get("neurons"), RecordLayout):
            return rounded
        residual, columns = rounded.pop("gate_up_residual"), rounded.pop("down_high")
        factors = error_factors(
            records, layouts["down"], residual, rounded["down"], np.asarray(down, np.float32)
        )
        return rounded | {
            "neurons": make_records(records, residual, columns),
            "error_factors": np.asarray(factors).astype(jnp.bfloat16).view(np.uint16),
        }

    def _round(
        self,
        stack: str,
        problem: Callable[[str], tuple[np.ndarray, Inputs | None, np.ndarray | None]],
    ) -> Rounded:
        """`problem` gives each stored stack's weights, inputs and energies."""
        rounded: Rounded = {}
        for names, codebook in self.recipe.codebooks(stack).items():
            weights, inputs, energies = problem(names[0])
            weights = weights.T if self._is_columns(names[0]) else weights
            if names == ("gate_up_residual",):  # It is rounded after its base, and not with it.
                base = self.recipe.layouts(stack, *weights.shape)[stack]
                weights = weights.astype(np.float32) - np.asarray(_unpack(base, rounded[stack]))
            rounded.update(
                zip(names, quantize(self.host, weights, codebook, inputs, energies), strict=True)
            )
        return rounded


def _blocks(x: np.ndarray, visits: Visits) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Equal blocks of an expert's inputs, with each one's share of its mixing weight."""
    shares = visits.mixing / max(visits.mixing.sum(), 1e-30)
    for start in range(0, len(shares), _BLOCK):
        part = slice(start, start + _BLOCK)
        padding = (0, _BLOCK - len(shares[part]))
        yield part, x[np.pad(visits.rows[part], padding)], np.pad(shares[part], padding)


def _blended(host: Host, x: np.ndarray, visits: Visits, layer: Moments) -> Array:
    """The moments of an expert's inputs, shrunk toward the layer's and damped."""
    count, own = len(visits.rows), jnp.zeros_like(layer.mean)
    for _, block, shares in _blocks(x, visits):
        own = add_moments(host, own, block, shares)
    return _damp(_blend(own, layer.mean, 0.7 * count / (count + len(own))), layer.tokens)


def _describe(stack: str, moments: Array) -> Inputs:
    inputs = describe_inputs(moments)
    if not np.isfinite(inputs.feedback).all():
        raise not_finite(stack)
    return inputs


def not_finite(stack: str) -> InputError:
    return InputError(
        f"the calibration statistics of {stack} are not finite: the model overflows on this text;"
        " use other text, or convert without calibration"
    )


@jax.jit(static_argnums=0, donate_argnums=1)
def add_moments(host: Host, total: Array, x: Array, shares: Array) -> Array:
    return total + outer_sums(host, shares, (x, x))[0]


@jax.jit(donate_argnums=0)
def _blend(own: Array, layer: Array, trust: float) -> Array:
    return trust * own + (1 - trust) * layer


@jax.jit(donate_argnums=0)
def _damp(moments: Array, tokens: int) -> Array:
    return moments + ridge(moments, 0.5 + len(moments) / tokens)


@jax.jit(static_argnums=0)
def _unpack(layout: Layout, tiles: Array) -> Array:
    return unrotate(decode(layout, tiles), layout.columns)[: layout.rows]


@jax.jit(static_argnums=(0, 1))
def _run(
    host: Host,
    activation: Callable[[Array], Array],
    gate_up: Array,
    down: Array,
    bias: Array,
    x: Array,
) -> tuple[Array, Array]:
    exact = activation(coarse_product(host, x, gate_up) + bias[None])
    return exact, coarse_product(host, exact, down)


@jax.jit(static_argnums=(0, 1), donate_argnums=2)
def _add_activations(
    host: Host,
    activation: Callable[[Array], Array],
    sums: Float[Array, "3 I I"],
    base: Array,
    bias: Array,
    exact: Array,
    x: Array,
    shares: Array,
) -> Array:
    """Adds to E[a aᵀ], E[â âᵀ] and E[a âᵀ], where â is what the base makes of the activation a."""
    noisy = activation(coarse_product(host, x, base) + bias[None])
    pairs = (exact, exact), (noisy, noisy), (exact, noisy)
    return sums + jnp.stack(outer_sums(host, shares, *pairs))


@jax.jit
def _fit_down(down: Array, sums: Float[Array, "3 I I"], share: float) -> tuple[Array, ...]:
    """Low down only ever sees â, so it aims at the matrix that best maps â to the true output."""
    exact, noisy, cross = sums + ridge(sums[0], share)[None]
    corrected = jax.scipy.linalg.solve(noisy, (down @ cross).T, assume_a="pos").T
    return exact, noisy, corrected, jnp.sum(down @ exact * down, axis=1)
