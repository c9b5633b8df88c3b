"""Tunes the scales of rounded weights, with their codes fixed."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from host_ffi import Host
from kernels_pallas.threads import floats
from moejax.resplit.formats import TILE_ROWS, Layout, scales_of, with_scales

_STEPS = 30
# Least squares shrinks a noisy output toward zero. Noise averages out over a token's experts and
# layers, but shrinkage adds up, so it counts this much more.
_BIAS_WEIGHT = 1.5


@functools.partial(jax.jit, static_argnames=("host", "layouts"))
def tune_scales(
    host: Host,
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
    # The variables are relative changes of the scales: [parts * groups, rows], the base's first.
    products = group_products(host, layouts, tiles, weights, moments)
    gram, alignment = products[:-1, :-1], products[-1, :-1]
    parts, groups = len(layouts), layouts[0].groups
    in_base = (jnp.arange(parts * groups) < groups)[:, None]
    curvature = gram * (1 + base_weight * (in_base[:, None] & in_base[None]))
    slope = curvature.sum(axis=0) - alignment * (1 + base_weight * in_base)
    if energies is not None:
        pull = alignment * (_BIAS_WEIGHT / jnp.where(energies > 0, energies, jnp.inf))[None]
        curvature += pull[:, None] * alignment[None]
        slope += pull * (alignment.sum(axis=0) - energies)[None]

    factors = 1 + _minimise(curvature, slope).T.reshape(len(tiles[0]), -1, parts, groups)
    return [
        with_scales(tiles[part], scales_of(layouts[part], tiles[part]) * factors[:, :, part])
        for part in range(parts)
    ]


def group_products(
    host: Host, layouts: Sequence[Layout], tiles: Sequence[Array], weights: Array, moments: Array
) -> Float[Array, "V+1 V+1 R"]:
    """v H wᵀ for each pair of a row's vectors: each part's groups alone, and then its weights."""
    size = len(layouts) * layouts[0].groups + 1
    products = host.call(
        "pair_groups",
        floats(layouts[0].tiles, size, size, TILE_ROWS),
        *(tiles[0], tiles[-1], weights, moments),
        first_format=layouts[0].describe(),
        last_format=layouts[-1].describe(),
        parts=np.int32(len(layouts)),
    )
    return jnp.moveaxis(products, 0, 2).reshape(size, size, -1)


def _minimise(curvature: Float[Array, "V V R"], slope: Float[Array, "V R"]) -> Float[Array, "V R"]:
    """Descends each row's u C uᵀ / 2 + s · u from zero."""
    # Steps divided by the curvature's absolute row sums cannot diverge (Gershgorin).
    bound = jnp.abs(curvature).sum(axis=0)
    rate = jnp.where(bound > 1e-30, 1 / bound, 0)
    optimizer = optax.sgd(1.0, momentum=0.7, nesterov=True)

    def step(_: int, carry: tuple[Array, optax.OptState]) -> tuple[Array, optax.OptState]:
        changes, state = carry
        gradient = (curvature * changes[:, None]).sum(axis=0) + slope
        updates, state = optimizer.update(gradient * rate, state)
        return optax.apply_updates(changes, updates), state

    start = jnp.zeros_like(slope)
    return jax.lax.fori_loop(0, _STEPS, step, (start, optimizer.init(start)))[0]
