"""Compares two backends one half of a layer at a time: a mixer, or a feed-forward block.

Through a whole model, a near-tie of a router soon falls differently, and only a loose bound holds.
So the model runs freely, and its twin is given the model's input for each half. That forces the
twin's routing: it must be equal, and every token's update must agree within the precision.
"""

import contextlib
import functools
import math
from unittest import mock

import jax
import numpy as np

from moejax import Batch
from moejax.models.decoder import Decoder
from moejax.models.layer import Layer

# Sums of at most 256 terms, in any order.
FLOAT32 = 256 * 2.0**-24
# Inputs of products are rounded to int8. The largest of 128 Gaussian values is about 2.8
# deviations, a step is 1/127 of that, and rounding errs by 1/√12 steps. At worst, two backends
# round independently (√2) in both products of a half (√2). This makes 1.3%.
INT8 = 2 * 2.8 / 127 / math.sqrt(12)

_seen = {}  # The stream, by the half that it enters and the position.


def _record(*arrays):
    half, sequence, position, stream = map(np.asarray, arrays)  # JAX must not run in a callback.
    for at, row in zip(position[sequence >= 0].tolist(), stream[sequence >= 0], strict=True):
        _seen[int(half), at] = np.array(row)


@contextlib.contextmanager
def watching(forced=None):
    """Programs that are traced here record their streams, and normalise `forced` in their place."""
    layers, batches = Decoder.layers, []

    def watched_layers(decoder, backend, stream, cache, batch, *rest):
        batches.append(batch)
        return layers(decoder, backend, stream, cache, batch, *rest)

    def watched_norm(layer, norm, stack, x, *rest):
        halves = {"attention_norm": 0, "feed_forward_norm": 1}
        if stack in (halves := halves | {"final_norm": 2 * layer.architecture.depth}):
            half, batch = 2 * layer.number + halves[stack], batches[-1]
            jax.debug.callback(_record, half, batch.sequence, batch.position, x)
            x = x if forced is None else forced[half]
        return norm(layer, stack, x, *rest)

    norms = {
        name: functools.partialmethod(watched_norm, getattr(Layer, name))
        for name in ("norm", "normed_inputs")
    }
    with mock.patch.object(Decoder, "layers", watched_layers):  # noqa: SIM117
        with mock.patch.multiple(Layer, **norms):
            yield


def _streams(depth, tokens):
    jax.effects_barrier()
    halves = range(2 * depth + 1)
    return np.array([[_seen.pop((half, at)) for at in range(tokens)] for half in halves])


@functools.partial(jax.jit, static_argnums=0)
def _forced_step(executor, params, cache, ids, gate, streams):
    with watching(streams):
        return executor.forward(params, cache, Batch.prompt(ids), gate)[2]


def errors_of_watched(twin, ids, gate):
    """For the run that was just watched: each update's relative error, and the twin's routing."""
    depth = twin.architecture.depth
    streams, cache = _streams(depth, len(ids)), twin.new_cache(1, len(ids))
    routing = _forced_step(twin.executor, twin.params, cache, ids, twin.gate(gate), streams)
    updates = np.diff(streams, axis=0), np.diff(_streams(depth, len(ids)), axis=0)
    norm = functools.partial(np.linalg.norm, axis=-1)
    cancelled = 2 * 2.0**-24 * norm(streams[1:])  # An update is a difference of rounded streams.
    return (norm(updates[0] - updates[1]) - cancelled) / norm(updates[1]), jax.device_get(routing)


def layer_errors(model, twin, ids, gate, twin_gate=None):
    """The errors [halves, tokens], and both routings.

    The model must not have run a prompt of this size before, except through this function.
    """
    with watching():
        routing = model.routing(ids, gate)
    errors, expected = errors_of_watched(twin, ids, twin_gate or gate)
    return errors, routing, expected


def assert_layers_agree(model, twin, ids, gate, bound=INT8):
    errors, routing, expected = layer_errors(model, twin, ids, gate)
    np.testing.assert_array_equal(routing.experts, expected.experts)
    np.testing.assert_array_equal(routing.actions, expected.actions)
    np.testing.assert_array_equal(routing.amounts, expected.amounts)
    np.testing.assert_array_less(errors, bound)
    return routing
