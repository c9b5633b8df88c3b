"""Runs tokens that are all known beforehand into a cache that the caller holds."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.distributed import job
from moejax.engine.executor import Executor
from moejax.engine.gate_keys import gate_digest
from moejax.errors import InputError
from moejax.files import digest
from moejax.models.architecture import Architecture
from moejax.models.batch import CHUNKS, Batch, Routing, capacity_for
from moejax.models.cache import Cache
from moejax.umia.base import DECODE, PREFILL, Gate


def feed(
    executor: Executor,
    cache: Cache,
    ids: Int[np.ndarray, " T"],
    gate: Gate,
    sequence: int = 0,
    decode_from: int | None = None,
    experts: Int[np.ndarray, "L T K"] | None = None,
    taps: tuple[str, ...] = (),
) -> Iterator[tuple[Float[np.ndarray, "C D"], Cache, Routing]]:
    """Appends tokens to a sequence, in chunks, consuming the cache given.

    Yields each chunk's final hidden states, the cache after it, and its routing.
    """
    start, chunks = int(np.asarray(cache.lengths)[sequence]), executor.limits.chunks
    cache = executor.caches.with_room_for(cache, gate)
    if executor.caches.partitions > 1:
        forced = None if experts is None else experts.tolist()
        tokens = digest(ids.tolist(), sequence, start, decode_from, forced, taps)
        job.require_agreement({"tokens": tokens, "gate": gate_digest(gate)})
    while len(ids):
        # Experts skip padding, so a chunk that is half full costs little more than its tokens.
        size = max((n for n in chunks if n < 2 * len(ids)), default=chunks[0])
        count, position = min(size, len(ids)), np.arange(start, start + size)
        fields = (
            np.pad(ids[:count], (0, size - count)),
            np.where(np.arange(size) < count, sequence, -1),
            position,
            np.where(position >= (np.inf if decode_from is None else decode_from), DECODE, PREFILL),
        )
        batch = dataclasses.replace(Batch(*np.array(fields, np.int32)), taps=taps)
        if experts is not None:
            own: Any = np.pad(experts[:, :count], [(0, 0), (0, size - count), (0, 0)], "edge")
            batch, experts = dataclasses.replace(batch, experts=own), experts[:, count:]
        hidden, cache, routing = executor.run(cache, batch, gate)
        yield hidden[:count], cache, jax.tree.map(operator.itemgetter(np.s_[:, :count]), routing)
        ids, start = ids[count:], start + count


def run_sequence(
    executor: Executor,
    ids: Int[np.ndarray, " T"],
    gate: Gate,
    decode_from: int | None = None,
    experts: Any = None,
) -> tuple[Float[np.ndarray, "T D"], Routing]:
    """The final hidden states and the routing of one whole sequence."""
    hidden, _, routings = zip(*feed_alone(executor, ids, gate, decode_from, experts), strict=True)
    return np.concatenate(hidden), jax.tree.map(lambda *r: np.concatenate(r, 1), *routings)


def feed_alone(
    executor: Executor,
    ids: Int[np.ndarray, " T"],
    gate: Gate,
    decode_from: int | None,
    experts: Any,
    taps: tuple[str, ...] = (),
) -> Iterator[tuple[Float[np.ndarray, "C D"], Cache, Routing]]:
    """`feed`, into a cache of its own. `experts` are as a user gave them."""
    if experts is not None:
        experts = _checked_experts(executor.architecture, experts, len(ids))
    cache = executor.caches.new(1, capacity_for(len(ids), CHUNKS[-1]))
    return feed(executor, cache, ids, gate, 0, decode_from, experts, taps)


def _checked_experts(
    architecture: Architecture, experts: Any, tokens: int
) -> Int[np.ndarray, "L T K"]:
    count = architecture.experts.count
    shape = len(architecture.sparse_layers), tokens, architecture.experts.per_token
    expected = f"experts must be whole numbers of shape [layers with experts, T, K] = {shape}"
    try:
        array = np.asarray(experts)
    except ValueError:
        raise InputError(f"{expected}, not lists of unequal lengths") from None
    if array.shape != shape or array.dtype.kind not in "iu":
        raise InputError(f"{expected}, not {array.dtype} of shape {array.shape}")
    if len(outside := array[(array < 0) | (array >= count)]):
        raise InputError(f"there is no expert {outside[0]}: they run from 0 to {count - 1}")
    return array.astype(np.int32)


def checked_ids(
    architecture: Architecture, ids: Sequence[int] | np.ndarray | Array
) -> Int[np.ndarray, " T"]:
    """Token ids as an array, once they are known to fit the vocabulary and the context."""
    if not len(ids):
        raise InputError("the prompt is empty")
    array, vocabulary = np.asarray(ids), architecture.vocabulary
    huge = array.dtype.kind in "Of" and all(isinstance(token, int) for token in ids)
    if array.ndim != 1 or not (array.dtype.kind in "iu" or huge):
        raise InputError("token ids must be one flat list of whole numbers")
    if len(outside := array[(array < 0) | (array >= vocabulary)]):
        raise InputError(
            f"token id {outside[0]} is outside the vocabulary, which runs from 0 to"
            f" {vocabulary - 1}"
        )
    if len(array) > architecture.context:
        raise InputError(
            f"the prompt has {len(array)} tokens, more than the model's context of"
            f" {architecture.context}"
        )
    return array.astype(np.int32)
