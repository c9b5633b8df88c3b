"""Some of a device's tokens, on their way to the devices of their experts and back.

A token goes once to each device that has any of its choices, with those marked. Inputs that the
kernels have rounded travel as their codes, and the sums then return as bfloat16.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import Rounded, carried, restored, values_of
from moejax.backends.parallel.wire import Wire
from moejax.distributed.job import AXIS
from moejax.models.backend import ExpertResult, ExpertTask, LateGate
from moejax.umia.base import Decision


class Trip:
    """`target` is each choice's device, or -1. `arrived` has a block of rows from each device."""

    def __init__(
        self, task: ExpertTask, target: Int[Array, "T K"], tokens: slice, wire: Wire
    ) -> None:
        self._task, self._tokens, self._wire, target = task, tokens, wire, target[tokens]
        devices, count = jnp.arange(jax.lax.axis_size(AXIS))[:, None], len(target)
        goes = (target[None] == devices[..., None]).any(axis=2)
        # Each token's row in each block, and each row's token. Both are `count` for none.
        self._rows = jnp.where(goes, jnp.cumsum(goes, axis=1) - 1, count)
        sources = jnp.full(goes.shape, count)
        self._sources = sources.at[devices, self._rows].set(jnp.arange(count)[None], mode="drop")
        self._marks = self._spread(target + 1) == devices[..., None] + 1
        self._traffic = wire.announce(goes.sum(axis=1, dtype=jnp.int32), *target.shape)

        late, apart = task.late, task.late and task.late.apart
        self._is_narrow = isinstance(task.x, Rounded)
        x = carried(task.x) if self._is_narrow else task.x
        fields = [task.choices.actions, x, task.mixing, task.choices.experts, *(apart or ())[:1]]
        actions, *rest = (self._spread(field[tokens]) for field in fields)
        actions, x, mixing, experts, *bounds = self._sent(self._marks * actions, *rest)
        x = restored(x, task.x.shape[1]) if self._is_narrow else x
        choices = task.choices._replace(experts=experts, actions=actions)
        if late:
            decide: Any = self._ask_source
            if apart:
                decide = functools.partial(apart[1], bounds[0], choices, values_of(x))
            late = LateGate(late.by_neuron, decide)
        self.arrived = ExpertTask(choices, x, mixing, late)

    def bring_back(self, result: ExpertResult) -> ExpertResult:
        mixed = result.mixed.astype(jnp.bfloat16) if self._is_narrow else result.mixed
        if not self._task.late:
            actions = self._task.choices.actions[self._tokens]
            return ExpertResult(self._returned(mixed)[0], actions, None)
        fields, structure = jax.tree.flatten(result._replace(mixed=mixed, status=None))
        return jax.tree.unflatten(structure, self._returned(*fields))

    def _ask_source(self, evidence: Float[Array, "NT K *gate_up"]) -> Decision:
        """For a gate that needs to see all of a token's experts."""
        assert self._task.late
        [whole] = self._returned(evidence)
        decision = self._task.late.decide(whole.reshape(-1, *evidence.shape[1:]))
        fields, structure = jax.tree.flatten(decision)
        marked = [self._marks[..., None] * self._spread(jnp.atleast_3d(f)) for f in fields]
        sent = self._sent(*(jax.lax.collapse(each, 2) for each in marked))
        shaped = (each.reshape(-1, *f.shape[1:]) for each, f in zip(sent, fields, strict=True))
        return jax.tree.unflatten(structure, shaped)

    def _spread(self, field: Array) -> Array:
        """From [T, ...] to blocks [N, T, ...], whose unused rows are zeros."""
        return jnp.take(field, self._sources, axis=0, fill_value=0)

    def _sent(self, *blocks: Array) -> list[Array]:
        return [jax.lax.collapse(each, 0, 2) for each in self._wire.swap(self._traffic, *blocks)]

    def _returned(self, *fields: Array) -> list[Array]:
        """Each field's sum over the devices, back where its tokens came from."""
        blocks = (field.reshape(*self._rows.shape, -1) for field in fields)
        sums = []
        for each in self._wire.swap(self._traffic.back, *blocks):
            own = jnp.take_along_axis(each, self._rows[..., None], axis=1, fill_value=0)
            sums.append(own.sum(axis=0, dtype=jnp.float32 if own.itemsize == 2 else own.dtype))
        return sums
