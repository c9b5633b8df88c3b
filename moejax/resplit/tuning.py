"""Tunes the scales of rounded weights, with their codes fixed."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from moejax.resplit.formats import Layout, decode, scales_of, with_scales
from moejax.resplit.rotation import GROUP

_STEPS = 30
# Least squares shrinks a noisy output toward zero. Noise averages out over a token's experts and
# layers, but shrinkage adds up, so it counts this much more.
_BIAS_WEIGHT = 1.5


@functools.partial(jax.jit, static_argnames="layouts")
def tune_scales(
    layouts: tuple[Layout, ...],
    tiles: Sequence[Array],
    weights: Float[Array, "R N"],
    moments: Float[Array, "N N"],
    base_weight: float,
    energies: Float[Array, " R"] | None,
) -> list[Array]:
    """Minimises each row's output error e H eᵀ, for the sum of the parts and for the first alone.

    `energies` is each row's true mean squared output. If it is given, the part of the error that
    lies along the true output is penalised more.

    The loss is quadratic in the scales, so one pass over the weights reduces it to a small form.
    """
    rows, parts = len(weights), len(layouts)
    rounded = jnp.stack([decode(*each) for each in zip(layouts, tiles, strict=True)], axis=1)
    grouped = rounded.reshape(rows, parts, -1, GROUP)

    def reduce_group(group: tuple[Array, Array]) -> tuple[Array, Array]:
        pulled = jnp.einsum("rpi,in->rpn", *group, precision="highest")
        pairs = pulled.reshape(rows, parts, 1, -1, GROUP) * grouped[:, None]
        return pairs.sum(axis=-1), (pulled * weights[:, None]).sum(axis=-1)

    by_group = jnp.moveaxis(grouped, 2, 0), moments.reshape(-1, GROUP, len(moments))
    gram, alignment = (jnp.moveaxis(each, 0, 2) for each in jax.lax.map(reduce_group, by_group))
    # The variables are relative changes of the scales: [rows, parts * groups], the base's first.
    size = alignment[0].size
    in_base = (jnp.arange(size) < size // parts)[None]
    gram, alignment = gram.reshape(rows, size, size), alignment.reshape(rows, size)
    curvature = gram * (1 + base_weight * (in_base[:, :, None] & in_base[:, None]))
    slope = curvature.sum(axis=-1) - alignment * (1 + base_weight * in_base)
    if energies is not None:
        pull = alignment * (_BIAS_WEIGHT / jnp.where(energies > 0, energies, jnp.inf))[:, None]
        curvature += pull[:, :, None] * alignment[:, None]
        slope += pull * (alignment.sum(axis=1) - energies)[:, None]

    factors = 1 + _minimise(curvature, slope).reshape(len(tiles[0]), -1, parts, size // parts)
    return [
        with_scales(tiles[part], scales_of(layouts[part], tiles[part]) * factors[:, :, part])
        for part in range(parts)
    ]


def _minimise(curvature: Float[Array, "R V V"], slope: Float[Array, "R V"]) -> Float[Array, "R V"]:
    """Descends each row's u C uᵀ / 2 + s · u from zero."""
    # Steps divided by the curvature's absolute row sums cannot diverge (Gershgorin).
    bound = jnp.abs(curvature).sum(axis=-1)
    rate = jnp.where(bound > 1e-30, 1 / bound, 0)
    optimizer = optax.sgd(1.0, momentum=0.7, nesterov=True)

    def step(_: int, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        changes, state = carry
        gradient = (curvature * changes[:, None]).sum(axis=-1) + slope
        updates, state = optimizer.update(gradient * rate, state)
        return optax.apply_updates(changes, updates), state

    start = jnp.zeros_like(slope)
    return jax.lax.fori_loop(0, _STEPS, step, (start, optimizer.init(start)))[0]
