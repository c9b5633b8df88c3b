"""A model's pure step, and the few jitted programs that run prompts and decode with it."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.engine.decode_loop import Decoded, decode_loop
from moejax.engine.requests import Request
from moejax.engine.sampling import sample_rows
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import Backend
from moejax.models.batch import PAGE, Batch, Cache, Routing
from moejax.models.decoder import Decoder
from moejax.umia.base import DECODE, PREFILL, Gate

CHUNKS = (32, 128, 512)  # Prompts run in steps of these sizes, so few programs are compiled.
NOT_FINITE = "the model's logits are not finite: its weights may be damaged"


class Engine:
    """Its programs belong to one model, so that dropping the model frees them and its weights."""

    chunks: tuple[int, ...] = CHUNKS
    partitions = 1  # Of a cache's pages. All of a sequence's are in one.
    sequences = 16  # That the scheduler runs at once in each, by default.

    def __init__(self, backend: Backend, params: Decoder, device: jax.Device | None = None) -> None:
        """`device` is for caches, if it is not JAX's default."""
        self.backend, self._params, self._device = backend, params, device
        self.architecture = params.architecture
        self._layers = jax.jit(self.forward, donate_argnames="cache")
        self._head = jax.jit(self.head)
        self.decode_program = jax.jit(self._decode, donate_argnums=1)

    @property
    def params(self) -> Decoder:
        return self._params

    def forward(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Float[Array, "N D"], Cache, Routing]:
        return params(self.backend, cache, batch, gate)

    def head(self, params: Decoder, hidden: Float[Array, "N D"]) -> Float[Array, "N V"]:
        return params.logits(self.backend, hidden)

    def step(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Float[Array, "N V"], Cache, Routing]:
        hidden, cache, routing = self.forward(params, cache, batch, gate)
        return self.head(params, hidden), cache, routing

    def run_chunk(self, cache: Cache, batch: Batch, gate: Gate) -> tuple[Array, Cache, Routing]:
        return self._layers(self.params, cache, batch, gate)

    def step_sizes(self, sequences: int) -> list[int]:
        """The tokens that the scheduler may give `run_batch`, for each partition."""
        return list(self.chunks)

    def decode_sizes(self, sequences: int) -> list[int]:
        """The sequences that it may give `decode`."""
        return [1 << n for n in range((sequences - 1).bit_length() + 1)]

    def decode(
        self,
        cache: Cache,
        first: Int[np.ndarray, " S"],
        gate: Gate,
        sampling: dict[str, np.ndarray],
        stops: Int[np.ndarray, "S N"],
        limit: int,
    ) -> tuple[Cache, Int[np.ndarray, "steps S"], Int[np.ndarray, "steps S L"], Array]:
        """`decode_loop`. Returns the tokens drawn, the experts refined, and the last logits."""
        run = self.decode_program(self.params, cache, first, gate, sampling, stops, np.int32(limit))
        steps, tokens, refined, experts = map(
            np.asarray, (run.length, run.tokens, run.refined, run.experts)
        )
        self.check(run.cache)
        self.note(np.concatenate(experts[:steps, :, first >= 0], axis=1))
        return run.cache, tokens[1 : steps + 1], refined[:steps], run.logits

    def run_batch(self, cache: Cache, batch: Batch, gate: Gate) -> tuple[Array, Cache, Routing]:
        """As `run_chunk`, for a batch in which no partition has more than its equal share."""
        return self.run_chunk(cache, batch, gate)

    def choose(
        self,
        hidden: Float[np.ndarray, "N D"],
        positions: Int[np.ndarray, " N"],
        settings: dict[str, np.ndarray],
        *,
        with_logits: bool,
    ) -> tuple[Int[np.ndarray, " N"], Float[np.ndarray, "N V"] | None]:
        """The head, and then `sample_rows`."""
        logits = self._head(self.params, hidden)
        tokens = np.asarray(sample_rows(logits, positions, settings))
        return tokens, np.asarray(logits) if with_logits else None

    def copy_page(self, pages: Array, source: int, target: int) -> Array:
        """Consumes `pages`. In a single program, XLA would copy all of them."""
        return _write_pages(pages, _read_page(pages, source), target)

    def agree_on(self, requests: Sequence[Request]) -> None:
        """Raises if other processes, which share the steps, were given other requests."""

    def begin_request(self) -> None:
        """An engine whose device holds some of the experts may now choose others."""

    def note(self, experts: Int[np.ndarray, "L T K"]) -> None:
        """Is told of every expert that a request chose."""

    def check(self, cache: Cache) -> None:
        """Raises if the host failed in a step that led to this cache."""

    def describe(self) -> dict[str, Any]:
        """What ran, for a report."""
        return {"backend": self.backend.name}

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        if sequences < 1 or capacity < 1:
            raise InputError("a cache needs at least one sequence and one position")
        pages = sequences * -(-capacity // PAGE)
        with jax.default_device(self._device or jax.config.values["jax_default_device"]):
            cache = Cache.around(self.backend.new_pages(self.architecture, pages), sequences)
        return jax.device_put(cache, self._device) if self._device else cache

    def with_room(self, cache: Cache | None, length: int) -> Cache:
        """A cache of one sequence that can hold `length` tokens. It grows by doubling."""
        if cache is not None and cache.capacity >= length:
            return cache
        larger = self.new_cache(1, capacity_for(length, 1024))
        if cache is None:
            return larger
        pages = _write_pages(larger.pages, cache.pages, 0)
        return dataclasses.replace(larger, pages=pages, lengths=cache.lengths)

    def feed(
        self,
        cache: Cache,
        ids: Int[np.ndarray, " T"],
        gate: Gate,
        *,
        sequence: int = 0,
        start: int = 0,
        decode_from: int | None = None,
    ) -> Iterator[tuple[Float[np.ndarray, "C D"], Cache, Routing]]:
        """Runs tokens that begin at position `start`, in chunks, consuming the cache given.

        Yields each chunk's final hidden states, the cache after it, and its routing.
        """
        while len(ids):
            # Experts skip padding, so a chunk that is half full costs little more than its tokens.
            size = max((n for n in self.chunks if n < 2 * len(ids)), default=self.chunks[0])
            count, position = min(size, len(ids)), np.arange(start, start + size, dtype=np.int32)
            decoding = position >= (np.inf if decode_from is None else decode_from)
            fields = (
                np.pad(ids[:count], (0, size - count)),
                np.where(np.arange(size) < count, sequence, -1),
                position,
                np.where(decoding, DECODE, PREFILL),
            )
            batch = Batch(*jax.device_put(tuple(field.astype(np.int32) for field in fields)))
            hidden, cache, routing = self.run_chunk(cache, batch, gate)
            routing = jax.tree.map(operator.itemgetter(np.s_[:, :count]), jax.device_get(routing))
            self.check(cache)
            self.note(routing.experts)
            yield np.asarray(hidden)[:count], cache, routing
            ids, start = ids[count:], start + count

    def run(
        self, ids: Int[np.ndarray, " T"], gate: Gate, decode_from: int | None = None
    ) -> tuple[Float[np.ndarray, "T D"], Routing]:
        """The final hidden states and the routing of one whole sequence."""
        cache = self.new_cache(1, capacity_for(len(ids), CHUNKS[-1]))
        hidden, _, routings = zip(
            *self.feed(cache, ids, gate, decode_from=decode_from), strict=True
        )
        return np.concatenate(hidden), jax.tree.map(lambda *r: np.concatenate(r, 1), *routings)

    def logits(self, hidden: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N V"]:
        """Applies the output head."""
        if len(hidden) == 1:
            return np.array(self._head(self.params, hidden))
        size = CHUNKS[1]
        logits = np.empty((len(hidden), self.architecture.vocabulary), np.float32)
        padded = np.pad(hidden, [(0, -len(hidden) % size), (0, 0)])
        for start in range(0, len(hidden), size):
            chunk = np.asarray(self._head(self.params, padded[start : start + size]))
            logits[start : start + size] = chunk[: len(hidden) - start]
        return logits

    def _decode(self, *arguments: Any) -> Decoded:
        return decode_loop(self.step, *arguments)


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


def capacity_for(length: int, least: int) -> int:
    """A power of two, because each capacity is compiled for."""
    return max(least, 1 << (length - 1).bit_length())


@jax.jit
def _read_page(pages: Array, index: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(pages, index, 1, axis=2)


@functools.partial(jax.jit, donate_argnums=0)
def _write_pages(pages: Array, some: Array, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(pages, some, start, axis=2)
