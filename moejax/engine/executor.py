"""Compiles and calls the few programs that run a model, and holds the weights that they see."""

import functools
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.backends.hybrid.ops import DeviceOps
from moejax.engine.caches import HOST_CACHE_TOKENS, SEQUENCES, CacheAllocator
from moejax.engine.decode_loop import LoopInputs, LoopState, decode_loop
from moejax.engine.sampling import sample_at_once, sample_rows
from moejax.engine.steering import DTYPES, Steering
from moejax.errors import InputError
from moejax.models.backend import Backend
from moejax.models.batch import CHUNKS, Batch, Routing
from moejax.models.cache import MISTAKES, Cache
from moejax.models.decoder import Decoder
from moejax.models.head import Marks
from moejax.umia.base import Gate

HEAD_SIZES = [1, 4, 16]
# For so few sequences, XLA must not divide its operations among its own threads. Waking those takes
# longer than the work, and they then spin on the cores that the kernels' threads need.
_FEW, _UNDIVIDED = 4, {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Limits(NamedTuple):
    """What suits an executor. On a mesh, each is for one device."""

    chunks: tuple[int, ...] = CHUNKS  # The tokens of a step.
    sequences: int = SEQUENCES  # That run at once.
    cache_tokens: int = HOST_CACHE_TOKENS
    # The sequences whose sliding windows, fixed-size state and one snapshot there is room for.
    states: int = 2**31
    has_decode_loop: bool = (
        True  # Whether `decode` may be used. If not, Python runs between any two steps.
    )


class Executor:
    """Its programs belong to one model, so that dropping the model frees them and its weights."""

    def __init__(
        self, backend: Backend, params: Decoder, caches: CacheAllocator, limits: Limits
    ) -> None:
        self.backend, self.params, self.caches, self.limits = backend, params, caches, limits
        self.architecture = params.architecture
        self._run = jax.jit(self.forward, donate_argnums=1)
        self._head = jax.jit(self.head, static_argnums=2)
        self._draw: Callable[..., Array] = self.draw  # On a CPU, all models share its program.
        loop = functools.partial(decode_loop, self.forward, self.head, self.draw)
        self._decode = self._decode_few = jax.jit(loop, donate_argnums=1)
        if backend.name == "cpu":
            self._decode_few = jax.jit(loop, donate_argnums=1, compiler_options=_UNDIVIDED)
        self.sizes_run: set[int] = set()  # Of the steps that schedulers have had compiled.
        self._zeros: dict[tuple[int, Any], Array] = {}

    def forward(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Float[Array, "N D"], Cache, Routing]:
        return params(self.backend, cache, batch, gate)

    def head(
        self,
        params: Decoder,
        hidden: Float[Array, "N D"],
        split: bool = False,
        marks: Marks | None = None,
    ) -> Float[Array, "N V"]:
        """Tokens are drawn from the `split` head's logits, of which the likeliest are exact."""
        return params.logits(self.backend, hidden, split=split, marks=marks)

    def draw(
        self, logits: Float[Array, "N V"], positions: Array, settings: dict, steering: Steering
    ) -> Int[Array, " N"]:
        if isinstance(ops := self.backend.ops, DeviceOps):
            return sample_at_once(ops.kernels.least_kept, logits, positions, settings, steering)
        return sample_rows(logits, positions, settings, steering)

    def step(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate, split: bool = False
    ) -> tuple[Float[Array, "N V"], Cache, Routing]:
        """`forward` and `head`. These four are pure, and the other methods call programs."""
        hidden, cache, routing = self.forward(params, cache.admitting(batch), batch, gate)
        return self.head(params, hidden, split), cache, routing

    def run(self, cache: Cache, batch: Batch, gate: Gate) -> tuple[np.ndarray, Cache, Routing]:
        """`forward`, consuming the cache. The other results are in host memory."""
        hidden, cache, routing = self._run(self.params, cache, batch, gate)
        hidden, routing = jax.device_get((hidden, routing))
        self.check(cache)
        self._observe(routing.experts[:, np.asarray(batch.sequence) >= 0])
        return hidden, cache, routing

    def decode(self, cache: Cache, rows: LoopInputs, gate: Gate) -> LoopState:
        """`decode_loop`, consuming the cache. Tokens and counts are cut to the steps that ran."""
        program = self._decode_few if len(rows.first) <= _FEW else self._decode
        run = program(self.params, cache, rows, gate)
        steps, tokens, refined, experts = map(np.asarray, run[2:6])
        self.check(run.cache)
        self._observe(np.concatenate(experts[:steps, :, rows.first >= 0], axis=1))
        return run._replace(tokens=tokens[1 : steps + 1], refined=refined[:steps])

    def sample(
        self, hidden: np.ndarray, positions: np.ndarray, settings: dict, steering: Steering
    ) -> Int[np.ndarray, " N"]:
        """The split head, and then `draw`."""
        logits = self._head(self.params, hidden, True, steering.marks)
        return np.asarray(self._draw(logits, positions, settings, steering))

    def steering(self, rows: Sequence[Steering]) -> Steering:
        """Stacks them on the device. An array that no row has is zeros, which are already there."""

        def stack(parts: tuple[np.ndarray | None, ...], dtype: Any) -> Array:
            is_unused, key = all(each is None for each in parts), (len(parts), dtype)
            if is_unused and key in self._zeros:
                return self._zeros[key]
            array = np.zeros((len(parts), self.architecture.vocabulary), dtype)
            for row, part in enumerate(parts):
                if part is not None:
                    array[row] = part
            placed = self.caches.place_rows(array)
            return self._zeros.setdefault(key, jnp.asarray(placed)) if is_unused else placed

        return Steering(*map(stack, zip(*rows, strict=True), DTYPES))

    def random_seed(self) -> int:
        return secrets.randbits(64)

    def logits(
        self, hidden: Float[np.ndarray, "N D"], *, split: bool = False
    ) -> Float[np.ndarray, "N V"]:
        size = next((n for n in HEAD_SIZES if n >= len(hidden)), CHUNKS[1])
        logits = np.empty((len(hidden), self.architecture.vocabulary), np.float32)
        padded = np.pad(hidden, [(0, -len(hidden) % size), (0, 0)])
        for start in range(0, len(hidden), size):
            chunk = np.asarray(self._head(self.params, padded[start : start + size], split))
            logits[start : start + size] = chunk[: len(hidden) - start]
        return logits

    def refill_slots(self) -> None:
        """Between requests, a device that holds some of the experts may choose others."""

    def replan(self, routing: Routing) -> None:
        """After a user's own step, a mesh may place its experts anew."""

    def check(self, cache: Cache) -> None:
        """Raises if a step that led to this cache failed."""
        if (status := int(np.asarray(cache.status))) in MISTAKES:
            raise InputError(MISTAKES[status])
        if status:
            raise self._failure(status)

    def describe(self) -> dict[str, Any]:
        """What ran, for a report."""
        bits = self.backend.ops.cache_bits
        return {"backend": self.backend.name} | ({"cache_bits": bits} if bits != 16 else {})

    def _observe(self, experts: Int[np.ndarray, "L T K"]) -> None:
        """Is told of every expert that was chosen."""

    def _failure(self, status: int) -> Exception:
        return InputError(f"the cache has the status {status}, from a step on another backend")
