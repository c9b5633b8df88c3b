"""The executor of a mesh: it runs steps under the plans that their routing leads to."""

import dataclasses
import functools
import threading
import warnings
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from host_ffi.exchange import Link
from moejax.backends.hybrid.slots import Slots
from moejax.backends.hybrid.weights import place
from moejax.backends.parallel import program
from moejax.backends.parallel.experts import BASE_STACKS
from moejax.distributed import job
from moejax.engine.caches import CacheAllocator
from moejax.engine.executor import Executor, Limits
from moejax.engine.placements import Replanner
from moejax.engine.steering import Steering
from moejax.errors import HostError
from moejax.models.backend import Backend
from moejax.models.batch import CHUNKS, Batch, Routing
from moejax.models.cache import STATE_IS_GONE, Cache
from moejax.models.decoder import Decoder
from moejax.umia.base import SKIP, Gate
from moejax.vexpert.placement import Placement
from moejax.vexpert.planner import Planner

_MOST_ROWS = 8192  # Every device's buffers have a row for each token of every device.


class MeshExecutor(Executor):
    """Every process must make the same calls in the same order. `params` are in host memory."""

    def __init__(
        self, backend: Backend, link: Link, mesh: Mesh, params: Decoder, planner: Planner
    ) -> None:
        chunks = CHUNKS[0], *(n for n in CHUNKS[1:] if n * mesh.size <= _MOST_ROWS)
        caches = CacheAllocator(params.architecture, backend.ops, mesh)
        super().__init__(
            backend, place(params, mesh), caches, Limits(chunks, 8, has_decode_loop=False)
        )
        self.mesh, self.placements, self._link = mesh, Replanner(planner), link
        self._placement, self._turn = planner.placement, threading.Lock()
        stacks = {name: params.pool.stacks[name] for name in BASE_STACKS}
        count = self._residents(self._placement).shape[1]
        self.slots = Slots(link, stacks, mesh, count, params.location.shape)
        self.params.pool = dataclasses.replace(self.params.pool, held=self.slots.held)
        self._adopt(self._placement)
        # One program even outside `jit`, since a copy must end in the program that began it.
        self._forward = jax.jit(functools.partial(program.forward, backend, mesh), inline=True)
        self._run = jax.jit(self._forward, donate_argnums=1)
        self._sample = jax.jit(functools.partial(program.by_rows, mesh, self._sample_own))

    def forward(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Array, Cache, Routing]:
        return self._forward(params, cache, batch, gate)[:3]

    def head(
        self, params: Decoder, hidden: Array, split: bool = False, marks: Array | None = None
    ) -> Array:
        head = super().head
        return program.by_rows(
            self.mesh, lambda p, x, m: head(p, x, split, m), params, hidden, marks
        )

    def run(self, cache: Cache, batch: Batch, gate: Gate) -> tuple[np.ndarray, Cache, Routing]:
        with self._turn:
            self._adopt(self.placements.upcoming())
            with job.current().watchdog.waiting():
                hidden, cache, *rest = self._run(self.params, cache, batch, gate)
                hidden, (routing, report) = jax.device_get((hidden, rest))
            for index in np.flatnonzero(report.status % STATE_IS_GONE)[:1]:
                # Only the process of a device knows why its host failed, so it tells the others.
                process = self.mesh.devices[index].process_index
                reasons = job.gather(self._link.explain(int(report.status[index])))
                raise HostError(f"in process {process}, {reasons[process]}")
            self.check(cache)
            for device in np.flatnonzero(report.copy_status):
                _warn_of_copy(f"the slots of device {device}")
            self.placements.observe(self._counts(routing), report.loads.T)
        return hidden, cache, routing

    def sample(
        self, hidden: np.ndarray, positions: np.ndarray, settings: dict, steering: Steering
    ) -> np.ndarray:
        """Each device samples its share of the rows, so no logits travel."""
        with self._turn, job.current().watchdog.waiting():
            return np.asarray(self._sample(self.params, hidden, positions, settings, steering))

    def random_seed(self) -> int:
        return job.gather(super().random_seed())[0]

    def logits(
        self, hidden: Float[np.ndarray, "N D"], *, split: bool = False
    ) -> Float[np.ndarray, "N V"]:
        with self._turn, job.current().watchdog.waiting():
            return super().logits(hidden, split=split)

    def describe(self) -> dict[str, Any]:
        topology = self.placements.planner.topology
        shape = {name: getattr(topology, name) for name in ("devices", "nodes", "slots")}
        shape = {"processes": jax.process_count()} | shape
        return super().describe() | shape | self.placements.summary()

    def _failure(self, status: int) -> Exception:
        return HostError(self._link.explain(status))

    def _sample_own(
        self, params: Decoder, hidden: Array, at: Array, settings: dict, steering: Steering
    ) -> Array:
        return self.draw(super().head(params, hidden, True, steering.marks), at, settings, steering)

    def _counts(self, routing: Routing) -> Int[np.ndarray, "L E"]:
        """Of the choices that were sent. A late gate skips only after that."""
        live, count = np.asarray(routing.actions != SKIP), self.architecture.experts.count
        if routing.activation_norms is not None or routing.shares is not None:
            live = np.broadcast_to(routing.weights.any(axis=-1, keepdims=True), live.shape)
        layers = zip(routing.experts, live, strict=True)
        return np.stack([np.bincount(each[own], minlength=count) for each, own in layers])

    def _residents(self, plan: Placement) -> Int[np.ndarray, "N slots"]:
        """What each device holds between steps, as `Slots` numbers the experts."""
        resident = np.asarray(plan.resident)
        firsts = np.arange(len(resident))[:, None, None] * self.architecture.experts.count
        return np.concatenate(np.where(resident < 0, -1, resident + firsts), axis=1)

    def _adopt(self, plan: Placement) -> None:
        if not all(map(np.array_equal, plan, self._placement)):
            self._placement = plan
            self.params.pool = dataclasses.replace(self.params.pool, plan=place(plan, self.mesh))
        if self.slots.refill(self._residents(plan)):
            _warn_of_copy("a device's resident experts")


def _warn_of_copy(target: str) -> None:
    message = f"a copy to {target} failed or was late, so its host computed those experts"
    warnings.warn(message, stacklevel=3)
