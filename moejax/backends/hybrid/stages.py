"""Runs the layers on several devices in one program: each device takes its own in turn."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from moejax.backends.hybrid.memory import Division
from moejax.distributed.job import AXIS
from moejax.models.architecture import LayerKind
from moejax.models.decoder import Flow
from moejax.models.walker import Visit, walk


def take_turns(
    division: Division, kinds: Sequence[LayerKind], visit: Visit[Flow], flow: Flow
) -> Flow:
    """A `Walk`, inside `shard_map`. A device whose turn it is not runs its loops zero times."""
    me = jax.lax.axis_index(AXIS)

    def turn(stage: Array, flow: Flow) -> Flow:
        # The stream moves before the turn, not after: XLA ends the process if a collective's first
        # call is kept waiting for long.
        own = jax.tree.map(lambda x: jnp.where(me == jnp.maximum(stage - 1, 0), x, 0), flow.carried)
        only = stage * division.layers, (stage + (me == stage)) * division.layers
        return walk(kinds, visit, flow.with_carried(_summed(own)), only)

    flow = jax.lax.fori_loop(0, division.devices + 1, turn, flow)
    cache = flow.cache.replace(status=jax.lax.pmax(flow.cache.status, AXIS))
    records, tapped = _summed((flow.records, flow.tapped))
    return flow._replace(cache=cache, records=records, tapped=tapped)


def _summed(tree: Any) -> Any:
    """In one collective, so that none can overtake another. Positions are exact in float32."""
    flat, unflatten = ravel_pytree(tree)
    return unflatten(jax.lax.psum(flat, AXIS))
