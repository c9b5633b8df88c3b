"""Runs the layers on several devices in one program: each device takes its own in turn."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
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
        stream = jax.lax.psum(jnp.where(me == jnp.maximum(stage - 1, 0), flow.stream, 0), AXIS)
        only = stage * division.layers, (stage + (me == stage)) * division.layers
        return walk(kinds, visit, flow._replace(stream=stream), only)

    flow = jax.lax.fori_loop(0, division.devices + 1, turn, flow)
    cache = flow.cache.replace(status=jax.lax.pmax(flow.cache.status, AXIS))
    return flow._replace(cache=cache, records=jax.lax.psum(flow.records, AXIS))
