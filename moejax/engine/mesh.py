"""The engine of a model on a mesh: it runs steps under the plans that their routing leads to."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float, Int

from moejax.backends.hybrid.weights import Loan
from moejax.backends.parallel import program
from moejax.backends.parallel.backend import ParallelBackend
from moejax.backends.parallel.residents import Residents
from moejax.backends.parallel.weights import everywhere
from moejax.distributed import job
from moejax.engine.executor import CHUNKS, Engine
from moejax.engine.placements import Placements
from moejax.engine.requests import Request
from moejax.engine.sampling import Sampling, sample_rows
from moejax.errors import HostError, InputError
from moejax.files import digest
from moejax.models.batch import PAGE, Batch, Cache, Routing
from moejax.models.decoder import Decoder
from moejax.umia.base import SKIP, Gate
from moejax.vexpert.placement import Placement

_MOST_ROWS = 8192


class ParallelEngine(Engine):
    """Every process must make the same calls in the same order."""

    sequences = 8

    def __init__(
        self,
        backend: ParallelBackend,
        mesh: Mesh,
        params: Decoder,
        placements: Placements,
        residents: Residents | None,
    ) -> None:
        super().__init__(backend, params)  # type: ignore[arg-type]
        self.mesh, self.placements, self._residents = mesh, placements, residents
        self.partitions = mesh.size
        self._link, self._plan = backend.link, placements.planner.placement
        self._turn, self._loan = threading.Lock(), Loan()
        # Every device's buffers have a row for each token of every device.
        self.chunks = (CHUNKS[0], *(n for n in CHUNKS[1:] if n * mesh.size <= _MOST_ROWS))
        # One program even outside `jit`, since a copy must end in the program that began it.
        forward = functools.partial(program.forward, backend, mesh)
        self._forward = jax.jit(forward, static_argnums=4, inline=True)
        self.step_program = jax.jit(self._forward, static_argnums=4, donate_argnums=1)
        self._sample = jax.jit(functools.partial(program.by_rows, mesh, self._sample_own))

    def forward(
        self, params: Decoder, cache: Cache, batch: Batch, gate: Gate
    ) -> tuple[Array, Cache, Routing]:
        return self._forward(params, cache, batch, gate)[:3]

    def head(self, params: Decoder, hidden: Array) -> Array:
        return program.by_rows(self.mesh, super().head, params, hidden)

    def logits(self, hidden: Float[np.ndarray, "N D"]) -> Float[np.ndarray, "N V"]:
        with self._turn, job.current().watchdog.waiting():
            return super().logits(hidden)

    def new_cache(self, sequences: int, capacity: int) -> Cache:
        """Sequence s lives on device s mod N."""
        if sequences < 1 or capacity < 1:
            raise InputError("a cache needs at least one sequence and one position")
        length, (place, device) = -(-capacity // PAGE), divmod(np.arange(sequences), self.mesh.size)
        count = (place[-1] + 1) * length
        one = jax.eval_shape(lambda: self.backend.new_pages(self.architecture, count))
        shape = (*one.shape[:2], count * self.mesh.size, *one.shape[3:])
        pages = jnp.zeros(shape, one.dtype, device=NamedSharding(self.mesh, program.CACHE.pages))
        table = (device * count + place * length)[:, None] + np.arange(length)
        rest = table.astype(np.int32), np.zeros(sequences, np.int32), np.int32(0)
        return Cache(pages, *everywhere(rest, self.mesh))

    @property
    def params(self) -> Decoder:
        """Moving resident experts consumes their arrays, so it waits until nobody keeps this."""
        return self._loan.of(self._params)

    def feed(self, cache: Cache, ids: np.ndarray, gate: Gate, **where: Any) -> Iterator[Any]:
        job.require_agreement({"tokens": digest(ids.tolist(), where), "gate": gate_digest(gate)})
        return super().feed(cache, ids, gate, **where)

    def run_chunk(self, cache: Cache, batch: Batch, gate: Gate) -> tuple[Any, Cache, Routing]:
        return self._advance(cache, jax.device_get(batch), gate, None)

    def step_sizes(self, sequences: int) -> list[int]:
        return sorted({sequences, *self.chunks[:2]})

    def decode_sizes(self, sequences: int) -> list[int]:
        """None: the host plans between any two steps."""
        return []

    def run_batch(self, cache: Cache, batch: Batch, gate: Gate) -> tuple[Any, Cache, Routing]:
        return self._advance(cache, batch, gate, len(batch.ids) // self.mesh.size)

    def choose(
        self, hidden: np.ndarray, positions: np.ndarray, settings: dict, *, with_logits: bool
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Each device samples its share of the rows, so logits travel only if they are wanted."""
        with self._turn, job.current().watchdog.waiting():
            tokens = np.asarray(self._sample(self._params, hidden, positions, *settings.values()))
        return tokens, self.logits(hidden) if with_logits else None

    def agree_on(self, requests: Sequence[Request]) -> None:
        gates = {id(each.gate): each.gate for each in requests}.values()
        prompts = [
            (each.prompt.tolist(), each.max_tokens, sorted(each.stops), each.score_from)
            for each in requests
        ]
        job.require_agreement(
            {
                "prompts": digest(prompts),
                "sampling": digest([each.sampling for each in requests]),
                "gate": digest(list(map(gate_digest, gates))),
            }
        )

    def check(self, cache: Cache) -> None:
        if status := int(cache.status):
            raise HostError(self._link.explain(status))

    def _check(self, statuses: Int[np.ndarray, " N"]) -> None:
        """Only the process of a device knows why its host failed, so it tells the others."""
        for index in np.flatnonzero(statuses)[:1]:
            process = self.mesh.devices[index].process_index
            reasons = job.gather(self._link.explain(int(statuses[index])))
            raise HostError(f"in process {process}, {reasons[process]}")

    def describe(self) -> dict[str, Any]:
        topology = self.placements.planner.topology
        shape = {
            "processes": jax.process_count(),
            "devices": topology.devices,
            "nodes": topology.nodes,
        }
        return super().describe() | shape | {"slots": topology.slots} | self.placements.summary()

    def _sample_own(
        self, params: Decoder, hidden: Array, positions: Array, *settings: Array
    ) -> Array:
        named = dict(zip(Sampling().arrays(), settings, strict=True))
        return sample_rows(params.logits(self.backend, hidden), positions, named)

    def _advance(self, cache: Cache, batch: Batch, gate: Gate, most: int | None) -> Any:
        with self._turn:
            self._adopt(self.placements.upcoming())
            with job.current().watchdog.waiting():
                outputs, cache, *rest = self.step_program(self._params, cache, batch, gate, most)
                outputs, (routing, report) = jax.device_get((outputs, rest))
            self._check(report.status)
            for device in np.flatnonzero(report.copy_status):
                warnings.warn(
                    f"a copy to the slots of device {device} failed or was late, so its host"
                    " computed those experts",
                    stacklevel=2,
                )
            self.placements.observe(self._counts(routing), report.loads.T)
        return outputs, cache, routing

    def _counts(self, routing: Routing) -> Int[np.ndarray, "L E"]:
        """Of the choices that were sent. A gate that needs norms skips only after that."""
        live = np.asarray(routing.actions != SKIP)
        if routing.activation_norms is not None:
            live = np.asarray(routing.weights.sum(axis=-1, keepdims=True) > 0).repeat(
                live.shape[-1], -1
            )
        count = self.architecture.experts.count
        return np.stack(
            [
                np.bincount(each[own], minlength=count)
                for each, own in zip(routing.experts, live, strict=True)
            ]
        )

    def _adopt(self, plan: Placement) -> None:
        changes: dict[str, Any] = {}
        if not all(map(np.array_equal, plan, self._plan)):
            self._plan, changes["plan"] = plan, everywhere(plan, self.mesh)
        if self._residents and not self._loan.is_out and self._residents.differ_from(plan.resident):
            self._residents.move(plan.resident)
            changes |= self._residents.arrays()
        if changes:
            self._params = jax.tree.map(lambda leaf: leaf, self._params)
            mixture = self._params.layers.mixture
            mixture.pool = dataclasses.replace(mixture.pool, **changes)


def gate_digest(gate: Gate) -> str:
    return digest(
        type(gate).__name__, [np.asarray(each).tolist() for each in jax.tree.leaves(gate)]
    )
