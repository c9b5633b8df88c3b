"""Rounds dense weights and experts for the inputs that a sample of text gave them.

The ridges and the shrinkage below were chosen on held-out prose and code. They grow as a matrix's
tokens become few beside its width, so a rarely reached expert falls back on plain rounding.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from host_ffi import Host
from moejax.errors import InputError
from moejax.resplit.formats import Layout, decode
from moejax.resplit.quantize import quantize
from moejax.resplit.recipe import Recipe
from moejax.resplit.rotation import unrotate
from moejax.resplit.statistics import Inputs, describe_inputs, outer_sum, ridge

Rounded = dict[str, np.ndarray]  # Tiles, by the name of their stored stack.
_BLOCK = 512  # Tokens at a time.


class Moments(NamedTuple):
    """The mean of x xᵀ over some tokens."""

    mean: Float[Array, "N N"]
    tokens: int


class Visits(NamedTuple):
    """The tokens that were routed to one expert, as rows of a layer's inputs."""

    rows: Int[np.ndarray, " n"]
    mixing: Float[np.ndarray, " n"]


@dataclasses.dataclass(frozen=True)
class Rounder:
    host: Host
    recipe: Recipe

    def plain(self, stack: str, weights: np.ndarray) -> Rounded:
        """Rounds without calibration."""
        return self._round(stack, lambda _: (weights, None, None))

    def dense(self, stack: str, weights: np.ndarray, moments: Moments) -> Rounded:
        inputs = _describe(stack, _damp(moments.mean, moments.tokens))
        return self._round(stack, lambda _: (weights, inputs, None))

    def expert(
        self,
        gate_up: np.ndarray,
        down: np.ndarray,
        activation: Callable[[Array], Array],
        x: Float[np.ndarray, "T D"],
        layer: Moments,
        visits: Visits,
        outputs: Float[np.ndarray, "T D"],
    ) -> Rounded:
        """Rounds one expert, and adds its unrounded, mixed output to `outputs`."""
        count, width, inner = len(visits.rows), x.shape[1], down.shape[1]
        if not count:
            return self.plain("gate_up", gate_up) | self.plain("down", down)
        gate_up, down = gate_up.astype(np.float32), down.astype(np.float32)
        own = jnp.zeros((width, width))
        for _, block, shares in _blocks(x, visits):
            own = _add_moments(own, block, shares)
        trust = 0.7 * count / (count + width)
        inputs = _describe("gate_up", _damp(_blend(own, layer.mean, trust), layer.tokens))
        rounded = self._round("gate_up", lambda _: (gate_up, inputs, None))

        layout = self.recipe.layouts("gate_up", 2 * inner, width)["gate_up"]
        base = _unpack(layout, rounded["gate_up"])
        matrices, sums = jax.device_put((gate_up, base, down)), jnp.zeros((3, inner, inner))
        for part, block, shares in _blocks(x, visits):
            sums, true_outputs = _run_expert(activation, *matrices, sums, block, shares)
            mixing = visits.mixing[part, None]
            outputs[visits.rows[part]] += np.asarray(true_outputs)[: len(mixing)] * mixing
        exact, noisy, corrected, energies = _fit_down(matrices[2], sums, 0.6 + 4 * inner / count)

        def problem(stored: str) -> tuple[np.ndarray, Inputs, np.ndarray]:
            weights, moments = (down, exact) if stored == "down_high" else (corrected, noisy)
            return np.asarray(weights), _describe(stored, moments), np.asarray(energies)

        return rounded | self._round("down", problem)

    def _round(
        self,
        stack: str,
        problem: Callable[[str], tuple[np.ndarray, Inputs | None, np.ndarray | None]],
    ) -> Rounded:
        """`problem` gives each stored stack's weights, inputs and energies."""
        rounded: Rounded = {}
        for names, codebook in self.recipe.codebooks(stack).items():
            weights, inputs, energies = problem(names[0])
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


@jax.jit
def _add_moments(total: Array, x: Array, shares: Array) -> Array:
    return total + outer_sum(x * shares[:, None], x)


@jax.jit
def _blend(own: Array, layer: Array, trust: float) -> Array:
    return trust * own + (1 - trust) * layer


@jax.jit
def _damp(moments: Array, tokens: int) -> Array:
    return moments + ridge(moments, 0.5 + len(moments) / tokens)


@jax.jit(static_argnums=0)
def _unpack(layout: Layout, tiles: Array) -> Array:
    return unrotate(decode(layout, tiles), layout.columns)[: layout.rows]


@jax.jit(static_argnums=0)
def _run_expert(
    activation: Callable[[Array], Array],
    gate_up: Array,
    base: Array,
    down: Array,
    sums: Float[Array, "3 I I"],
    x: Array,
    shares: Array,
) -> tuple[Array, Array]:
    """Adds to E[a aᵀ], E[â âᵀ] and E[a âᵀ], where â is what the base makes of the activation a."""
    exact, noisy = activation(x @ gate_up.T), activation(x @ base.T)
    pairs = (exact, exact), (noisy, noisy), (exact, noisy)
    return sums + jnp.stack([outer_sum(a * shares[:, None], b) for a, b in pairs]), exact @ down.T


@jax.jit
def _fit_down(down: Array, sums: Float[Array, "3 I I"], share: float) -> tuple[Array, ...]:
    """Low down only ever sees â, so it aims at the matrix that best maps â to the true output."""
    exact, noisy, cross = sums + ridge(sums[0], share)[None]
    corrected = jax.scipy.linalg.solve(noisy, (down @ cross).T, assume_a="pos").T
    return exact, noisy, corrected, jnp.sum(down @ exact * down, axis=1)
