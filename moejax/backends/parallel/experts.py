"""One device's view of a step: its own sequences' attention, and any device's tokens' experts.

route ─ count ─ divide ─ all-to-all ─ the experts, over what arrived ─ all-to-all ─ add

A CPU reads every expert from the pool where it is, so its slots need no copies.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from host_ffi.exchange import Link
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import CpuExperts, Mapped
from moejax.backends.hybrid.experts import ExpertLayer, Staging
from moejax.backends.hybrid.slots import empty_buffer
from moejax.backends.parallel.trip import Trip
from moejax.backends.parallel.wire import Wire
from moejax.distributed.job import AXIS
from moejax.models.architecture import LayerKind
from moejax.models.backend import ExpertResult, ExpertTask
from moejax.models.batch import Index
from moejax.models.decoder import Flow
from moejax.models.walker import Visit, walk
from moejax.umia.base import REFINE, SKIP
from moejax.vexpert.copies import assign
from moejax.vexpert.dispatch import count_choices, destinations, pack_slots, places_of
from moejax.vexpert.division import level

BASE_STACKS = ("gate_up", "down")
_UNITS = 8  # Of work in a choice that is not refined, where refinement counts too.


class Copies(NamedTuple):
    """What a device carries from layer to layer."""

    buffers: Staging  # Two groups' slots.
    places: Int[Array, "L S"]
    matrices: Int[Array, "groups S"]
    copy_status: Int[Array, ""]  # Once a copy has failed, the step's slots count as empty.
    loads: Int[Array, " L"]  # Choices that this device was sent, and what refining them added.


@dataclasses.dataclass(frozen=True)
class MeshExperts:
    """`Experts`, inside `shard_map`."""

    kernels: Kernels | None  # None for CPUs.
    link: Link
    group: int
    late_slots: int  # Slots that are filled from each layer's own routing, and not ahead of it.
    overlap: bool
    refinement: float  # What refining a whole expert adds to a choice's load of 1.

    open = staticmethod(Mapped.open)

    def begin_step(self, pool: Any, location: Array, tokens: int) -> Copies:
        own = pool.plan.slots[:, jax.lax.axis_index(AXIS)]
        names, size = BASE_STACKS if own.size and self.kernels else (), own.shape[1]
        buffers = {name: empty_buffer(pool.stacks[name].layout, 2 * size) for name in names}
        places, matrices = pack_slots(own, location, self.group) if own.size else (own, own)
        slots = Copies(buffers, places, matrices, jnp.int32(0), jnp.zeros(len(own), jnp.int32))
        if self.late_slots or not buffers:
            return slots
        # The first group's slots came with the plan, so its copy is of nothing.
        first = pool.first.arrays()
        buffers = {name: each.at[:size].set(first[name]) for name, each in buffers.items()}
        slots = slots._replace(buffers=buffers, matrices=matrices.at[0].set(-1))
        return self._start_copy(pool, slots, jnp.int32(0), jnp.int32(0))[0]

    def by_groups(
        self, pool: Any, kinds: Sequence[LayerKind], visit: Visit[Flow], flow: Flow
    ) -> Flow:
        """A `Walk` in which each group waits for its slots, and starts to copy the next's."""
        items: list[tuple[LayerKind | None, int]] = []  # A layer, or None and the next group.
        for number, kind in enumerate(kinds):
            group, place = divmod(sum(each.sparse for each in kinds[:number]), self.group)
            if kind.sparse and not place and flow.staging.buffers and not self.late_slots:
                items.append((None, group + 1))
            items.append((kind, number))
        numbers = jnp.array([number for _, number in items], jnp.int32)

        def visit_item(kind: LayerKind | None, index: Index, flow: Flow) -> Flow:
            if kind:
                return visit(kind, numbers[index], flow)
            slots = self._finish_copy(flow.staging, flow.stream)
            slots, stream = self._start_copy(pool, slots, numbers[index], flow.stream)
            return flow._replace(stream=stream, staging=slots)

        return walk([kind for kind, _ in items], visit_item, flow)

    def run(self, pool: Any, task: ExpertTask, staging: Copies) -> tuple[ExpertResult, Copies]:
        (location, layer, experts), slots = task.choices[:3], staging
        me, work = jax.lax.axis_index(AXIS), self._work(pool, task)
        counts = jax.lax.all_gather(count_choices(experts, work, location.shape[1]), AXIS)
        plan = jax.tree.map(lambda table: table[layer], pool.plan)
        leveller = self.kernels.level if self.kernels and self.kernels.mode != "twin" else level
        held, taken = assign(
            counts.sum(0), plan, pool.pooled[layer], late_slots=self.late_slots, leveller=leveller
        )
        earlier = (jnp.cumsum(counts, axis=0) - counts)[me]
        target = destinations(experts, work, earlier, held, taken)

        own, places = held[me, plan.resident.shape[1] :], slots.places[layer]
        if self.late_slots:
            wanted = jnp.where(own < 0, -1, location[layer][own])[None]
            slots, _ = self._start_copy(pool, slots._replace(matrices=wanted), jnp.int32(0), own)
            slots = self._finish_copy(slots, own)._replace(matrices=staging.matrices)
            places = jnp.arange(len(own))
        places = jnp.where(slots.copy_status == 0, places, -1)

        asks_source = task.late and not task.late.apart
        middle = len(experts) // 2 if self.overlap and not asks_source else 0
        halves = [slice(middle), slice(middle, None)] if middle else [slice(None)]
        task = task._replace(x=self.kernels.round(task.x)) if self.kernels else task
        # XLA schedules nothing beside a ragged exchange, so halves travel as whole blocks.
        on_gpus = self.kernels is not None and self.kernels.mode == "pallas"
        wire = Wire("rounds" if not on_gpus else "whole" if middle else "ragged")
        trips = [Trip(task, target, tokens, wire) for tokens in halves]
        status, load, results = jnp.int32(0), jnp.int32(0), []
        for trip in trips:
            arrived = trip.arrived
            if self.kernels:
                here = ExpertLayer(self.kernels, self.link, pool, arrived.choices, "host")
                for name, buffer in slots.buffers.items():
                    here.add_source(name, buffer, places_of(arrived.choices.experts, own, places))
                result = here.run(arrived)
                assert result.status is not None
                status = jnp.where(status, status, result.status)
            else:
                result, _ = CpuExperts(self.link.host).run(pool, arrived, None)
            refined = result.actions == REFINE if result.shares is None else result.shares
            load += jnp.sum(arrived.choices.actions != SKIP)
            load += jnp.rint(self.refinement * jnp.sum(refined)).astype(jnp.int32)
            results.append(trip.bring_back(result))
        result = jax.tree.map(lambda *each: jnp.concatenate(each), *results)
        if task.shared:
            result = result._replace(mixed=result.mixed + task.shared(task.x))
        return result._replace(status=status), slots._replace(loads=slots.loads.at[layer].set(load))

    def _work(self, pool: Any, task: ExpertTask) -> Int[Array, "T K"]:
        """A late gate has not decided yet, so each expert counts as it did in recent steps."""
        _, layer, experts, actions = task.choices[:4]
        if not self.refinement:
            return actions != SKIP
        refined = pool.usually_refined[layer][experts] if task.late else actions == REFINE
        units = jnp.rint(_UNITS * (1 + self.refinement * refined)).astype(jnp.int32)
        return jnp.where(actions == SKIP, 0, units)

    def _start_copy(self, pool: Any, slots: Copies, group: Array, x: Array) -> tuple[Copies, Array]:
        """Past the last group nothing is started."""
        buffers = {}
        for name, buffer in slots.buffers.items():
            handle, matrices = (
                pool.stacks[name].handle * (group < len(slots.matrices)),
                slots.matrices[group],
            )
            buffers[name], x = self.link.start_fetch(
                buffer, handle, group % 2 * len(matrices), matrices, x
            )
        return slots._replace(buffers=buffers), x

    def _finish_copy(self, slots: Copies, after: Array) -> Copies:
        buffers, worst = {}, slots.copy_status
        for name, buffer in slots.buffers.items():
            buffers[name], status = self.link.finish_fetch(buffer, after)
            worst = jnp.maximum(worst, status)
        return slots._replace(buffers=buffers, copy_status=worst)
