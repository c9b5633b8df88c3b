"""The engine of a model on the hybrid backend: it spans the devices, and fills their slots."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.backends.hybrid.backend import HybridBackend
from moejax.backends.hybrid.memory import MemoryPlan, cache_bytes, size
from moejax.backends.hybrid.residency import PRIOR_TOKENS, add_uses, choose_slots
from moejax.backends.hybrid.stages import take_turns
from moejax.backends.hybrid.weights import DIVIDED, WHOLE, HybridPool, Loan, fill, partitioning
from moejax.engine.executor import Engine
from moejax.errors import HostError, InputError
from moejax.models.batch import PAGE, Batch, Cache, Routing
from moejax.models.decoder import Decoder, scan_runs
from moejax.umia.base import Gate

_CACHE: Any = Cache(DIVIDED, WHOLE, WHOLE, WHOLE)  # type: ignore[arg-type]


class HybridEngine(Engine):
    """Its slots are empty until `begin_request`. `usage` is each expert's share of the tokens."""

    backend: HybridBackend

    def __init__(
        self,
        backend: HybridBackend,
        params: Decoder,
        plan: MemoryPlan,
        usage: Float[np.ndarray, "L E"] | None = None,
    ) -> None:
        super().__init__(backend, params)
        self.plan, self.chunks = plan, plan.chunks
        self._slot = np.full(self._pool.slot.shape, -1, np.int32)
        self._uses = np.zeros(self._slot.shape) if usage is None else usage * PRIOR_TOKENS
        self._lock, self._loan = threading.Lock(), Loan()
        refill = self._on_devices(
            functools.partial(fill, backend.link), (DIVIDED, WHOLE, DIVIDED), DIVIDED
        )
        self._refill = jax.jit(refill, donate_argnums=0)

    @property
    def params(self) -> Decoder:
        """Refilling slots consumes their arrays, so it waits until nobody keeps this object."""
        with self._lock:
            return self._loan.of(self._params)

    @property
    def _pool(self) -> Any:
        return self._params.layers.mixture.pool

    def forward(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Array, Cache, Routing]:
        division = self.plan.division
        schedule = scan_runs if division.devices == 1 else functools.partial(take_turns, division)
        run = self._on_devices(
            lambda params, *rest: params(self.backend, *rest, schedule),
            (partitioning(params), _CACHE, WHOLE, WHOLE),
            (WHOLE, _CACHE, WHOLE),
        )
        return run(params, cache, batch, gate)

    def head(self, params: Decoder, hidden: Array) -> Array:
        return self._on_devices(super().head, (partitioning(params), WHOLE), WHOLE)(params, hidden)

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        needed = cache_bytes(
            self.architecture, self.plan.division, sequences * -(-capacity // PAGE)
        )
        if needed > (room := self.plan.cache_bytes + self.plan.spare_bytes) * 2 / 3:
            raise InputError(
                f"a cache of {sequences * capacity} tokens needs {size(needed * 1.5)} of the device"
                f" budget, which has {size(room)} for it; raise the cache tokens, or the budget"
            )
        cache = super().new_cache(sequences, capacity)
        # As a step returns it, so that the second step does not compile again.
        shardings = jax.tree.map(functools.partial(jax.NamedSharding, self.backend.mesh), _CACHE)
        return jax.device_put(cache, shardings)

    def note(self, experts: Int[np.ndarray, "L T K"]) -> None:
        with self._lock:
            self._uses = add_uses(self._uses, experts)

    def begin_request(self) -> None:
        spans = self.plan.division.spans(self.architecture.stacks["gate_up"])
        with self._lock:
            if self._loan.is_out:
                return
            slot = choose_slots(self._slot, self._uses, spans, self.plan.slots)
            arriving = (slot >= 0) & (slot != self._slot)
            if not arriving.any():
                return
            location = np.asarray(self._params.layers.mixture.location)
            matrices = np.full((len(spans), self.plan.slots), -1, np.int32)
            for device, span in enumerate(spans):
                matrices[device, slot[span][arriving[span]]] = location[span][arriving[span]]
            handles = {name: self._pool.stacks[name].handle for name in self._pool.held}
            # Should this be interrupted, the slots that it may have touched count as empty.
            self._set_slots(np.where(arriving, -1, slot))
            self._pool.held.update(
                (filled := self._refill(self._pool.held, handles, matrices.ravel()))[0]
            )
            self._raise_for(int(np.max(filled[1])))
            self._set_slots(slot)

    def check(self, cache: Cache) -> None:
        self._raise_for(int(cache.status))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {
            "device": self.backend.mesh.devices[0].device_kind,
            "devices": self.backend.mesh.size,
            "kernels": self.backend.kernels.mode,
            "device_share": self.plan.share,
            "device_bytes": self.plan.device_bytes,
            "long_prompt": self.plan.long_prompt,
        }

    def _raise_for(self, status: int) -> None:
        if status:
            raise HostError(self.backend.link.explain(status))

    def _set_slots(self, slot: np.ndarray) -> None:
        placed = jax.device_put(slot, self._pool.slot.sharding)
        pool: HybridPool = dataclasses.replace(self._pool, slot=placed)
        self._slot, self._params.layers.mixture.pool = slot, pool

    def _on_devices(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        if self.backend.mesh.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self.backend.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
