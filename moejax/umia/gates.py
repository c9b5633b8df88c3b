"""The built-in gates.

Each takes modulators: functions from `Candidates` to a factor, which is a scalar, [T] or [T, K].
Factors multiply, and a larger one refines fewer experts.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moejax.errors import InputError
from moejax.umia.base import (
    BASE,
    DECODE,
    REFINE,
    Candidates,
    Gate,
    GateError,
    as_gate,
    as_pytree,
    measured,
)

Modulator = Callable[[Candidates], Array]


def _factor(modulators: tuple[Modulator, ...], candidates: Candidates) -> Float[Array, "T K"]:
    product = jnp.ones(candidates.weights.shape)
    for modulator in modulators:
        factor = jnp.asarray(modulator(candidates))
        spread = factor[:, None] if factor.ndim == 1 else factor
        sizes = zip(spread.shape, product.shape, strict=False)
        if spread.ndim > 2 or any(size not in (1, whole) for size, whole in sizes):
            raise GateError(
                f"a modulator must return a number, or factors of shape {product.shape[:1]} or"
                f" {product.shape}, not of shape {factor.shape}"
            )
        product *= spread
    return product


def _reads(modulators: tuple[Modulator, ...], candidates: Candidates, **fields: Array) -> bool:
    """Whether the modulators look at any of these fields."""
    traced = jax.make_jaxpr(lambda own: _factor(modulators, candidates.replace(**own)))(
        fields
    ).jaxpr
    return any(each is own for step in traced.eqns for each in step.invars for own in traced.invars)


class Top(Gate):
    """Refines each token's heaviest experts; the others get the action `rest`.

    It refines `level · count / Π modulators` of them, rounded. `count` is a number, one for each
    layer [L], or one for each layer and phase [L, 2] or [1, 2].
    """

    count: ArrayLike
    modulators: tuple[Modulator, ...]
    rest: ArrayLike
    level: ArrayLike

    def __init__(self, count: Any, *modulators: Modulator, rest: ArrayLike = BASE) -> None:
        count = count if isinstance(count, int | float) else jnp.asarray(count, jnp.float32)
        pytrees = tuple(map(as_pytree, modulators))
        vars(self).update(count=count * 1.0, modulators=pytrees, rest=rest, level=1.0)

    def __call__(self, candidates: Candidates) -> Int[Array, "T K"]:
        count = jnp.asarray(self.count)
        if count.ndim > 2 or count.shape[1:] not in [(), (2,)]:
            raise InputError(
                f"counts must have shape [], [layers] or [layers, 2], not {count.shape}"
            )
        if count.ndim:
            count = candidates.at_layer(count)
        if count.ndim:
            count = count[candidates.phase][:, None]
        rank = jnp.arange(candidates.experts.shape[1])[None]
        wanted = self.level * count / _factor(self.modulators, candidates)
        return jnp.where(rank + 0.5 <= wanted, REFINE, self.rest)


class Threshold(Gate):
    """UMIA's rule (RapidMoE, Equation 4): refines expert e when g_e ≥ level · Π modulators."""

    modulators: tuple[Modulator, ...]
    level: ArrayLike

    def __init__(self, *modulators: Modulator, level: ArrayLike = 0.125) -> None:
        vars(self).update(modulators=tuple(map(as_pytree, modulators)), level=level)

    def importance(self, candidates: Candidates) -> Float[Array, "T K"]:
        return candidates.weights

    def scores(self, candidates: Candidates) -> Float[Array, "T K"]:
        """The highest level at which each expert is refined."""
        return self.importance(candidates) / _factor(self.modulators, candidates)

    def __call__(self, candidates: Candidates) -> Bool[Array, "T K"]:
        return self.scores(candidates) >= self.level


class Impact(Threshold):
    """Refines expert e when g_e · c_e · ‖a_e‖ / ‖h‖ ≥ level · Π modulators.

    a_e is its base activation and h the residual stream. The calibrated gain c_e makes the left
    side the square root of the KL that leaving the expert unrefined is expected to cost.
    """

    gains: Float[ArrayLike, "L E"] | None
    needs_norms: ClassVar[bool] = True

    def __init__(
        self, *modulators: Modulator, level: ArrayLike = 0.03, gains: ArrayLike | None = None
    ) -> None:
        super().__init__(*modulators, level=level)
        vars(self).update(gains=gains)

    def importance(self, candidates: Candidates) -> Float[Array, "T K"]:
        assert candidates.activation_norms is not None
        gains = candidates.at_layer(measured(self.gains, "Impact"))[candidates.experts]
        stream = jnp.maximum(candidates.stream_norm[:, None], 1e-30)
        return candidates.weights * gains * candidates.activation_norms / stream

    def norm_thresholds(self, candidates: Candidates) -> Float[Array, "T K"] | None:
        ones = jnp.ones(candidates.weights.shape)
        if type(self) is not Impact or _reads(self.modulators, candidates, activation_norms=ones):
            return None
        for_one = self.scores(candidates.replace(activation_norms=ones))
        return jnp.where(jnp.asarray(self.level) > 0, self.level / for_one, 0)


class Neurons(Gate):
    """Refines neuron j of expert e when g_e · c_l · ε_j ≥ level · Π modulators.

    ε_j is the error that the neuron is expected to leave in its expert's output, and c_l is a gain
    for the layer.
    """

    modulators: tuple[Modulator, ...]
    level: ArrayLike
    layer_gains: Float[ArrayLike, " L"] | None
    needs_neurons: ClassVar[bool] = True

    def __init__(
        self, *modulators: Modulator, level: ArrayLike = 0.01, layer_gains: ArrayLike | None = None
    ) -> None:
        pytrees = tuple(map(as_pytree, modulators))
        vars(self).update(modulators=pytrees, level=level, layer_gains=layer_gains)

    def __call__(self, candidates: Candidates) -> Bool[Array, "T K I"]:
        return candidates.neurons_reaching(self._bounds(candidates))

    def norm_thresholds(self, candidates: Candidates) -> Float[Array, "T K"] | None:
        ones = jnp.ones((*candidates.weights.shape, 1))
        reads = _reads(self.modulators, candidates, activations=ones, neuron_errors=ones)
        return None if type(self) is not Neurons or reads else self._bounds(candidates)

    def _bounds(self, candidates: Candidates) -> Float[Array, "T K"]:
        worth = candidates.weights * candidates.at_layer(measured(self.layer_gains, "Neurons"))
        bounds = self.level * _factor(self.modulators, candidates) / worth
        return jnp.where(jnp.asarray(self.level) > 0, bounds, 0)


class _Wrapping(Gate):
    gate: Gate

    @property
    def needs_norms(self) -> bool:  # type: ignore[override]
        return self.gate.needs_norms

    @property
    def needs_neurons(self) -> bool:  # type: ignore[override]
        return self.gate.needs_neurons


class Paced(_Wrapping):
    """Holds the time between a reply's tokens to `target` seconds, by moving `gate`'s level.

    The state is the share of the experts to refine, which sums the relative errors of the time.
    `levels` has the level for each of some evenly spaced shares, from none to all.
    """

    levels: Float[ArrayLike, " n"]
    target: float
    first_share: float = 0.25  # Of prompts too, in which no time is given.
    # The time is known once for each run of up to 32 steps, so much more would overshoot.
    rate: float = 0.04

    def init(self, candidates: Candidates) -> ArrayLike:
        return self.first_share

    def update(self, candidates: Candidates, state: Array) -> tuple[Array, Array]:
        assert candidates.seconds is not None
        seconds, levels = candidates.seconds[0], jnp.asarray(self.levels)
        spare = jnp.where(seconds > 0, jnp.maximum(1 - seconds / self.target, -1), 0)
        share = jnp.clip(state + self.rate * spare, 0, 1)
        level = levels[jnp.round(share * (len(levels) - 1)).astype(jnp.int32)]
        return self.gate.replace(level=level)(candidates), share


class Averaged(_Wrapping):
    """The paper's rule for batches: `gate` sees each rank's weight averaged over the tokens.

    A step's prefill tokens are averaged together, and so are the tokens that are decoded together.
    So a token's result depends on its batch mates, later ones included.
    """

    def __init__(self, gate: Gate | Callable[..., Array]) -> None:
        vars(self).update(gate=as_gate(gate))

    @property
    def level(self) -> ArrayLike:
        return self.gate.level  # type: ignore[attr-defined]

    def replace(self, **changes: Any) -> Self:
        if "level" in changes:
            changes["gate"] = changes.get("gate", self.gate).replace(level=changes.pop("level"))
        return super().replace(**changes)

    def __call__(self, candidates: Candidates) -> Array:
        sequence, position = candidates.sequence, candidates.position
        decoding = candidates.phase == DECODE
        # Teacher forcing puts several decode steps of a sequence in one batch.
        earlier = (sequence[:, None] == sequence[None]) & (position[:, None] > position[None])
        step = jnp.where(decoding, jnp.sum(earlier & decoding[None], axis=1), -1)
        together = (step[:, None] == step[None]) & (sequence >= 0)[None]
        sums = jnp.matmul(together, candidates.weights, precision="highest")
        means = sums / jnp.maximum(together.sum(1, keepdims=True), 1)
        return self.gate(candidates.replace(weights=means))
