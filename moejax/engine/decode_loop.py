"""A bounded run of decode steps as one program, so that Python runs once for several tokens."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moejax.engine.steering import Steering, after_drawing
from moejax.models.batch import Batch, Routing
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder
from moejax.models.head import Marks
from moejax.umia.base import DECODE, Gate

MAX_RUN = 32
RUN_SECONDS = 0.1  # How long a run may keep text, and Ctrl-C, waiting.
_STOPS = 8


class LoopInputs(NamedTuple):
    """What a run is to do."""

    first: Int[np.ndarray, " S"]  # Each sequence's next token. A negative one marks padding.
    sampling: dict[str, np.ndarray]
    steering: Steering
    stops: Int[np.ndarray, "S N"]
    limit: np.int32  # Steps.
    seconds: Any = None  # [S], for a gate that reads the clock.


class LoopState(NamedTuple):
    """The state of the loop, after `length` steps."""

    cache: Cache
    hidden: Float[Array, "S D"]  # Of the last step.
    length: Int[Array, ""]
    tokens: Any  # [MAX_RUN + 1, S]. Step i runs row i, and draws the next.
    refined: Any  # [MAX_RUN, S, L]
    experts: Int[Array, "MAX_RUN L S K"]
    stopped: Bool[Array, ""]


_Carried = tuple[LoopState, Steering]


def decode_loop(
    forward: Callable[[Decoder, Cache, Batch, Gate], tuple[Array, Cache, Routing]],
    head: Callable[[Decoder, Array, bool, Marks], Array],
    draw: Callable[[Array, Array, dict[str, Any], Steering], Array],
    params: Decoder,
    cache: Cache,
    rows: LoopInputs,
    gate: Gate,
) -> LoopState:
    """Runs up to the limit, or until a sequence draws one of its stops."""
    first, sampling, steering, stops, limit, seconds = rows
    architecture, count, live = params.architecture, len(first), first >= 0
    sequences = jnp.where(live, jnp.arange(count, dtype=jnp.int32), -1)
    amount = jnp.float32 if gate.needs_neurons else jnp.int32

    def advance(carried: _Carried) -> _Carried:
        state, steering = carried
        ids = jnp.where(live, state.tokens[state.length], 0)
        where = sequences, state.cache.lengths, jnp.full_like(ids, DECODE)
        batch = Batch(ids, *where, one_each=True, seconds=seconds)
        hidden, cache, routing = forward(params, state.cache, batch, gate)
        drawn = draw(head(params, hidden, True, steering.marks), cache.lengths, sampling, steering)
        state = LoopState(
            cache,
            hidden,
            state.length + 1,
            state.tokens.at[state.length + 1].set(drawn),
            state.refined.at[state.length].set(routing.amounts.sum(axis=-1, dtype=amount).T),
            state.experts.at[state.length].set(routing.experts),
            jnp.any(live[:, None] & (drawn[:, None] == stops)),
        )
        return state, after_drawing(steering, drawn, sampling)

    def goes_on(carried: _Carried) -> Array:
        return (carried[0].length < limit) & ~carried[0].stopped

    layers = len(architecture.sparse_layers)
    state = LoopState(
        cache,
        jnp.zeros((count, architecture.width), jnp.float32),
        jnp.int32(0),
        jnp.zeros((MAX_RUN + 1, count), jnp.int32).at[0].set(first),
        jnp.zeros((MAX_RUN, count, layers), amount),
        jnp.zeros((MAX_RUN, layers, count, architecture.experts.per_token), jnp.int32),
        jnp.bool(False),
    )
    return jax.lax.while_loop(goes_on, advance, (state, steering))[0]


def stop_table(stops: Sequence[Collection[int]]) -> Int[np.ndarray, "S N"]:
    """It has -1, which is what logits that are not finite draw, and only the first few stops.

    So a run may go on past a stop, and its caller must look.
    """
    table = np.full((len(stops), 1 + _STOPS), -1, np.int32)
    for row, own in zip(table, stops, strict=True):
        row[: min(len(own), _STOPS)] = list(itertools.islice(own, _STOPS))
    return table
