"""One device's view of a step: its own sequences' attention, and any device's tokens' experts.

    route ─ count ─ divide ─ all-to-all ─ a hybrid layer over what arrived ─ all-to-all ─ add

A token is sent once to each device, with the choices that are that device's marked. So a buffer of
one row for each token and device is enough for any routing, and kernels skip what is not marked.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from host_ffi.exchange import Link
from kernels_pallas.activations import values_of
from moejax.backends.cpu import Mapped
from moejax.backends.hybrid.experts import ExpertLayer, Multiplier, Staging
from moejax.backends.hybrid.slots import empty_buffer
from moejax.distributed.job import AXIS
from moejax.models.architecture import LayerKind
from moejax.models.backend import ExpertResult, ExpertTask, LateGate
from moejax.models.batch import Index
from moejax.models.decoder import Flow
from moejax.models.walker import Visit, walk
from moejax.umia.base import SKIP, Decision
from moejax.vexpert.copies import assign
from moejax.vexpert.dispatch import count_choices, destinations, pack_slots, places_of

BASE_STACKS = ("gate_up", "down")


class Copies(NamedTuple):
    """What a device carries from layer to layer."""

    buffers: Staging  # Two groups' slots.
    places: Int[Array, "L S"]
    matrices: Int[Array, "groups S"]
    copy_status: Int[Array, ""]  # Once a copy has failed, the step's slots count as empty.
    loads: Int[Array, " L"]  # Choices that this device was sent.


@dataclasses.dataclass(frozen=True)
class MeshExperts:
    """`Experts`, inside `shard_map`."""

    kernels: Multiplier
    link: Link
    group: int
    late_slots: int  # Slots that are filled from each layer's own routing, and not ahead of it.
    overlap: bool

    open = staticmethod(Mapped.open)

    def begin_step(self, pool: Any, location: Array, tokens: int) -> Copies:
        own = pool.plan.slots[:, jax.lax.axis_index(AXIS)]
        names, size = BASE_STACKS if own.size else (), own.shape[1]
        buffers = {name: empty_buffer(pool.stacks[name].layout, 2 * size) for name in names}
        places, matrices = pack_slots(own, location, self.group) if own.size else (own, own)
        slots = Copies(buffers, places, matrices, jnp.int32(0), jnp.zeros(len(own), jnp.int32))
        if not self.late_slots:
            slots, _ = self._start_copy(pool, slots, jnp.int32(0), jnp.int32(0))
        return slots

    def by_groups(
        self, pool: Any, kinds: Sequence[LayerKind], visit: Visit[Flow], flow: Flow
    ) -> Flow:
        """A `Walk` in which each group waits for its slots, and starts to copy the next's."""
        items: list[tuple[LayerKind | None, int]] = []  # A layer, or None and the next group.
        for number, kind in enumerate(kinds):
            group, place = divmod(sum(each.sparse for each in kinds[:number]), self.group)
            if kind.sparse and not place and not self.late_slots:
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
        (location, layer, experts, actions), slots = task.choices[:4], staging
        me, live = jax.lax.axis_index(AXIS), actions != SKIP
        counts = jax.lax.all_gather(count_choices(experts, live, location.shape[1]), AXIS)
        plan = jax.tree.map(lambda table: table[layer], pool.plan)
        held, taken = assign(counts.sum(0), plan, pool.pooled[layer], late_slots=self.late_slots)
        earlier = (jnp.cumsum(counts, axis=0) - counts)[me]
        target = destinations(experts, live, earlier, held, taken)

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
        swap = _Swaps()
        trips = [_Trip(task, target, len(counts), rows, swap) for rows in halves]
        status, load, results = jnp.int32(0), jnp.int32(0), []
        for trip in trips:
            arrived = trip.arrived
            work = ExpertLayer(self.kernels, self.link, pool, arrived.choices, "host")
            for name, buffer in slots.buffers.items():
                work.add_source(name, buffer, places_of(arrived.choices.experts, own, places))
            result = work.run(arrived)
            assert result.status is not None
            status = jnp.where(status, status, result.status)
            load += jnp.sum(arrived.choices.actions != SKIP)
            results.append(trip.bring_back(result))
        result = jax.tree.map(lambda *each: jnp.concatenate(each), *results)
        if task.shared:
            result = result._replace(mixed=result.mixed + task.shared(task.x))
        return result._replace(status=status), slots._replace(loads=slots.loads.at[layer].set(load))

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


class _Trip:
    """Some of a device's tokens, on their way to the devices of their experts and back."""

    def __init__(
        self, task: ExpertTask, target: Int[Array, "T K"], devices: int, rows: slice, swap: "_Swaps"
    ) -> None:
        self._task, self._rows, self._swap = task, rows, swap
        self._marks = target[rows][None] == jnp.arange(devices)[:, None, None]
        late, apart = task.late, task.late and task.late.apart
        fields = [values_of(task.x), task.mixing, task.choices.experts, *(apart or ())[:1]]
        copies = [jnp.broadcast_to(f[rows][None], (devices, *f[rows].shape)) for f in fields]
        actions, x, mixing, experts, *bounds = self._swap(
            self._marks * task.choices.actions[rows][None], *copies
        )
        choices = task.choices._replace(experts=experts, actions=actions)
        if late:
            decide: Any = self._ask_source
            if apart:
                decide = functools.partial(apart[1], bounds[0], choices, x)
            late = LateGate(late.by_neuron, decide)
        self.arrived = ExpertTask(choices, x, mixing, late)

    def _ask_source(self, evidence: Float[Array, "NT K *gate_up"]) -> Decision:
        """For a gate that needs to see all of a token's experts."""
        assert self._task.late
        [whole] = self._returned(evidence)
        decision = self._task.late.decide(whole.reshape(-1, *evidence.shape[1:]))
        fields, structure = jax.tree.flatten(decision)
        marked = [self._marks[..., None] * jnp.atleast_3d(field)[None] for field in fields]
        swapped = self._swap(*(jax.lax.collapse(each, 2) for each in marked))
        shaped = (each.reshape(-1, *f.shape[1:]) for each, f in zip(swapped, fields, strict=True))
        return jax.tree.unflatten(structure, shaped)

    def bring_back(self, result: ExpertResult) -> ExpertResult:
        if not self._task.late:
            actions = self._task.choices.actions[self._rows]
            return ExpertResult(self._returned(result.mixed)[0], actions, None)
        fields, structure = jax.tree.flatten(result._replace(status=None))
        return jax.tree.unflatten(structure, self._returned(*fields))

    def _returned(self, *fields: Array) -> list[Array]:
        """Each field's sum over the devices, back where its tokens came from."""
        shape = *self._marks.shape[:2], -1
        swapped = self._swap(*(field.reshape(shape) for field in fields))
        return [field.reshape(shape).sum(axis=0, dtype=field.dtype) for field in swapped]


class _Swaps:
    """A layer's all-to-alls. Each carries a number from the last, which fixes their order."""

    def __init__(self) -> None:
        self._last = jnp.float32(0)

    def __call__(self, *fields: Array) -> list[Array]:
        """From arrays [devices, T, n] to [devices · T, n] of each, by sender."""
        link = jnp.full((*fields[0].shape[:2], 1), self._last)
        packed = jnp.concatenate([*(field.astype(jnp.float32) for field in fields), link], axis=-1)
        arrived = jax.lax.collapse(jax.lax.all_to_all(packed, AXIS, 0, 0), 0, 2)
        self._last = arrived[0, 0]
        ends = list(itertools.accumulate(field.shape[-1] for field in fields))
        parts = jnp.split(arrived, ends, axis=-1)[:-1]
        return [part.astype(field.dtype) for part, field in zip(parts, fields, strict=True)]
