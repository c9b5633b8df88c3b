"""Runs the layers on several devices in one program: each device takes its own in turn."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from moejax.backends.hybrid.memory import Division
from moejax.backends.hybrid.weights import AXIS
from moejax.models.architecture import Run
from moejax.models.batch import Routing
from moejax.models.decoder import RunLayer, State

Progress = tuple[State, Routing]


def take_turns(division: Division, layer: RunLayer, runs: list[Run], state: State) -> Progress:
    """A `Schedule`, inside `shard_map`. A device whose turn it is not runs its loops zero times."""
    sparse = [run for run in runs if run.sparse]
    # Traced once, though it is needed for its shapes too.
    bodies = {run: jax.jit(functools.partial(layer, run), inline=True) for run in runs}
    _, shapes = jax.eval_shape(bodies[sparse[0]], state, jnp.int32(0))
    count = sum(run.length for run in sparse)
    blank = jax.tree.map(lambda each: jnp.zeros((count, *each.shape), each.dtype), shapes)

    def advance(run: Run, offset: Array, progress: Progress) -> Progress:
        state, routing = bodies[run](progress[0], offset)
        if routing is None:
            return state, progress[1]
        index = run.first_of_kind + offset
        return state, jax.tree.map(
            lambda every, one: every.at[index].set(one), progress[1], routing
        )

    def turn(stage: Array, progress: Progress) -> Progress:
        (stream, cache), routing = progress
        # The stream moves before the turn, not after: XLA ends the process if a collective's first
        # call is kept waiting for long.
        stream = jax.lax.psum(jnp.where(me == jnp.maximum(stage - 1, 0), stream, 0), AXIS)
        progress = (stream, cache), routing
        for run in runs:
            first, end = (
                jnp.clip(each * division.layers - run.first, 0, run.length).astype(jnp.int32)
                for each in (stage, stage + (me == stage))
            )
            progress = jax.lax.fori_loop(first, end, functools.partial(advance, run), progress)
        return progress

    me = jax.lax.axis_index(AXIS)
    (stream, cache), routing = jax.lax.fori_loop(0, division.devices + 1, turn, (state, blank))
    cache = dataclasses.replace(cache, status=jax.lax.pmax(cache.status, AXIS))
    return (stream, cache), jax.lax.psum(routing, AXIS)
