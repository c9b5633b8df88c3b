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
from moejax.models.decoder import Decoder, Halves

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
    """Programs that are traced here record their streams, and go on from `forced` instead."""
    batches = []

    def watched(stream, half):
        jax.debug.callback(_record, half, batches[-1].sequence, batches[-1].position, stream)
        return stream if forced is None else forced[half]

    def watched_half(halves, run, first, kind, number, flow):
        batches.append(halves.batch)
        stream = watched(flow.stream, 2 * number + first)
        return run(halves, kind, number, flow._replace(stream=stream))

    def watched_end(decoder, backend, stream, final=Decoder.final):
        return final(decoder, backend, watched(stream, 2 * decoder.architecture.depth))

    halves = {
        name: functools.partialmethod(watched_half, getattr(Halves, name), first)
        for first, name in enumerate(["mix", "feed_forward"])
    }
    with mock.patch.object(Decoder, "final", watched_end), mock.patch.multiple(Halves, **halves):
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
    updates = np.diff(streams, axis=0), _streams(depth, len(ids))[1:] - streams[:-1]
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
