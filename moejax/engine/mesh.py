"""The executor of a mesh: it runs steps under the plans that their routing leads to."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from host_ffi.exchange import Link
from moejax.backends.hybrid.slots import DIVIDED, Held, Slots
from moejax.backends.hybrid.weights import place
from moejax.backends.parallel import program
from moejax.backends.parallel.experts import BASE_STACKS
from moejax.distributed import job
from moejax.engine.caches import CacheAllocator
from moejax.engine.executor import Executor, Limits
from moejax.engine.placements import Refined, Replanner, Staged
from moejax.engine.steering import Steering
from moejax.errors import HostError
from moejax.models.backend import Backend
from moejax.models.batch import CHUNKS, Batch, Routing
from moejax.models.cache import STATE_IS_GONE, Cache
from moejax.models.decoder import Decoder
from moejax.umia.base import SKIP, Gate
from moejax.vexpert.placement import Placement, Topology
from moejax.vexpert.planner import Planner
from moejax.vexpert.replay import assign_layers

_MOST_ROWS = 8192  # Every device's buffers have a row for each token of every device.


class MeshExecutor(Executor):
    """Every process must make the same calls in the same order.

    `params` are in host memory, and `files` has the bytes of the stacks that are copied.
    """

    def __init__(
        self,
        backend: Backend,
        link: Link,
        mesh: Mesh,
        params: Decoder,
        planner: Planner,
        files: Mapping[str, np.ndarray],
    ) -> None:
        chunks = CHUNKS[0], *(n for n in CHUNKS[1:] if n * mesh.size <= _MOST_ROWS)
        caches = CacheAllocator(params.architecture, backend.ops, mesh)
        super().__init__(
            backend, place(params, mesh), caches, Limits(chunks, 8, has_decode_loop=False)
        )
        self.mesh, self._link, self._turn = mesh, link, threading.Lock()
        stacks = {name: params.pool.stacks[name] for name in BASE_STACKS}
        count = self._residents(planner.placement).shape[1] if files else 0
        self.slots = Slots(link, stacks, mesh, count, params.location.shape)
        self.params.pool = dataclasses.replace(self.params.pool, held=self.slots.held)
        bases = {
            name: files[name].view(np.uint32).reshape(params.location.size, each.layout.tiles, -1)
            for name, each in stacks.items()
            if name in files
        }
        self.placements = Replanner(planner, _Stager(mesh, planner.topology, bases))
        self._staged: Staged | None = None
        self._adopt()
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
            self._adopt()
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
            self.placements.observe(*self._counts(routing), report.loads.T)
        return hidden, cache, routing

    def replan(self, routing: Routing) -> None:
        with self._turn:
            with job.current().watchdog.waiting():
                counts, refined = self._counts(jax.device_get(routing))
            planner, plan = self.placements.planner, self.placements.current.plan
            _, taken = assign_layers(counts, plan, planner)
            self.placements.upcoming()
            self.placements.observe(counts, refined, taken.sum(axis=-1))
            self._adopt()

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

    def _counts(self, routing: Routing) -> tuple[Int[np.ndarray, "L E"], Refined]:
        """Of the choices that were sent, and what was refined of them. It sums stacked steps."""
        live, (layers, count) = np.asarray(routing.actions != SKIP), self.params.location.shape
        if routing.activation_norms is not None or routing.shares is not None:
            # A late gate skips only after that.
            live = np.broadcast_to(routing.weights.any(axis=-1, keepdims=True), live.shape)
        cells = (routing.experts + count * np.arange(layers)[:, None, None])[live]
        counts, refined = (
            np.bincount(cells, weights, layers * count).reshape(layers, count)
            for weights in (None, np.asarray(routing.amounts)[live])
        )
        return counts, refined

    def _residents(self, plan: Placement) -> Int[np.ndarray, "N slots"]:
        """What each device holds between steps, as `Slots` numbers the experts."""
        resident = np.asarray(plan.resident)
        firsts = np.arange(len(resident))[:, None, None] * self.architecture.experts.count
        return np.concatenate(np.where(resident < 0, -1, resident + firsts), axis=1)

    def _adopt(self) -> None:
        if (staged := self.placements.upcoming()) is not self._staged:
            self._staged, self._wanted = staged, self._residents(staged.plan)
            self.params.pool = dataclasses.replace(self.params.pool, **staged.fields)
        if self.slots.contents.size and self.slots.refill(self._wanted):
            _warn_of_copy("a device's resident experts")


class _Stager:
    """Puts a plan on the devices with its first group's slots, while the step before it runs."""

    def __init__(self, mesh: Mesh, topology: Topology, bases: Mapping[str, np.ndarray]) -> None:
        self._mesh, self._topology, self._bases = mesh, topology, bases
        self._slots, self._first = np.zeros(0), Held(dict)

    def __call__(self, plan: Placement, usually_refined: Refined) -> dict[str, Any]:
        if self._topology.slots and not np.array_equal(
            slots := plan.slots[: self._topology.group], self._slots
        ):
            arrays = {name: self._filled(words, slots) for name, words in self._bases.items()}
            self._slots, self._first = slots, Held(lambda: arrays)
        fields = {"plan": plan, "usually_refined": usually_refined}
        return place(fields, self._mesh) | {"first": self._first}

    def _filled(self, words: np.ndarray, slots: Int[np.ndarray, "group N S"]) -> Array:
        """In the order of `pack_slots`, and otherwise as `empty_buffer`."""
        size = slots.shape[2]

        def of_device(index: Any) -> np.ndarray:
            own = slots[:, (index[0].start or 0) // size]
            matrices = (own + self._topology.experts * np.arange(len(own))[:, None])[own >= 0]
            buffer = np.full((size, *words.shape[1:]), 0xFFFFFFFF, np.uint32)
            buffer[: len(matrices)] = words[matrices]
            return buffer

        shape = self._mesh.size * size, *words.shape[1:]
        return jax.make_array_from_callback(shape, NamedSharding(self._mesh, DIVIDED), of_device)


def _warn_of_copy(target: str) -> None:
    message = f"a copy to {target} failed or was late, so its host computed those experts"
    warnings.warn(message, stacklevel=3)
