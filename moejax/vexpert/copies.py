"""Choosing copies for water-filling: ahead of a step from an estimate, or inside it.

Shapes: E experts, N devices, R resident experts and S slots on a device, C = R + S.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from moejax.vexpert.division import MAX_TOKENS, Leveller, divide, held_experts, level, mean_load
from moejax.vexpert.placement import EMPTY, Placement


class Copies(NamedTuple):
    """One layer's slots so far, and a division of its tokens that they allow."""

    homes: Int[Array, "N R"]
    pooled: Bool[Array, "N R"]
    kept: Int[Array, "N R"]
    slots: Int[Array, "N S"]
    given: Int[Array, "N S"]

    @property
    def loads(self) -> Int[Array, "*L N"]:
        return self.kept.sum(axis=-1) + self.given.sum(axis=-1)


def no_copies(
    counts: Int[Array, " E"], pooled: Bool[Array, " E"], homes: Int[Array, "N R"], width: int
) -> Copies:
    slots = jnp.full((len(homes), width), EMPTY, jnp.int32)
    kept = jnp.where(homes < 0, 0, jnp.asarray(counts, jnp.int32)[homes])
    return Copies(homes, jnp.asarray(pooled)[homes], kept, slots, jnp.zeros_like(slots))


def fill_slot(copies: Copies, slot: Int[Array, ""] | int, *, margin: bool) -> Copies:
    """Fills one slot of every device, in the manner of Walker's alias table.

    The lightest device that is still waiting takes enough of one expert to reach the mean. The
    donor is another waiting device, so it may fall below the mean and be topped up in its turn.
    Among donors whose expert is large enough, the lightest goes first. That links the devices
    into one tree, along which a step's surplus can flow anywhere.

    With `margin`, for a load that is only an estimate, a donor should keep a quarter of the mean
    load of that expert, and may itself be as far below the mean. Tokens can then move both ways.
    """
    devices = len(copies.homes)
    device = jnp.arange(devices)
    load = copies.loads
    mean = -(-load.sum() // devices)
    spare = mean // 4 if margin else 0
    movable = jnp.where(copies.pooled, copies.kept, 0)
    never = 2 * MAX_TOKENS

    def lightest(load: Array, among: Array) -> Array:
        """On a CPU, two plain minima take half as long as one `argmin`."""
        load = jnp.where(among, load, never)
        return jnp.where(load == load.min(), device, devices).min()

    def serve(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        load, waiting, movable, largest, offered, picks = state
        taker = lightest(load, waiting)
        need = jnp.maximum(mean - load[taker], 0)
        fresh = (offered[:, None] != copies.slots[taker][None]).all(axis=1)
        merit = jnp.minimum(largest, need + spare) + never * (waiting & (load > mean - spare))
        merit = jnp.where((largest > 0) & fresh & (device != taker), merit, -1)
        donor = lightest(load, merit == merit.max())
        found = merit[donor] >= 0
        amount = jnp.where(found, jnp.minimum(need, largest[donor]), 0)
        left = movable[donor].at[movable[donor].argmax()].add(-amount)
        pick = jnp.stack([jnp.where(found, offered[donor], EMPTY), amount])
        return (
            load + amount * (device == taker) - amount * (device == donor),
            waiting & (device != taker),
            movable.at[donor].set(left),
            largest.at[donor].set(left.max()),
            offered.at[donor].set(copies.homes[donor, left.argmax()]),
            picks.at[taker].set(pick),
        )

    offered = copies.homes[device, movable.argmax(axis=1)]
    picks = jnp.zeros((devices, 2), jnp.int32)
    state = (load, jnp.ones(devices, bool), movable, movable.max(axis=1), offered, picks)
    _, _, movable, _, _, picks = jax.lax.fori_loop(0, devices, serve, state)
    return copies._replace(
        kept=jnp.where(copies.pooled, movable, copies.kept),
        slots=copies.slots.at[:, slot].set(picks[:, 0]),
        given=copies.given.at[:, slot].set(picks[:, 1]),
    )


@functools.partial(jax.jit, static_argnames=("late_slots", "leveller"))
def assign(
    counts: Int[Array, " E"],
    plan: Placement,
    pooled: Bool[Array, " E"],
    *,
    late_slots: int,
    leveller: Leveller = level,
) -> tuple[Int[Array, "N C"], Int[Array, "N C"]]:
    """The expert of each copy in one layer of one step, and the tokens that the copy takes.

    `plan` and `pooled` are that layer's rows, and `counts` is summed over all devices. With
    `late_slots` (the policy `exact`), that many slots are chosen here, in place of the plan's.
    """
    if not late_slots:
        return held_experts(plan), divide(counts, plan, leveller)
    copies = no_copies(counts, pooled, plan.resident, plan.slots.shape[-1])
    copies = jax.lax.fori_loop(
        0, late_slots, lambda slot, copies: fill_slot(copies, slot, margin=False), copies
    )
    held = held_experts(plan._replace(slots=copies.slots))
    tokens = jnp.concatenate([copies.kept, copies.given], axis=1)
    tokens = leveller(tokens, held, mean_load(tokens))
    needed = jnp.where(tokens[:, plan.resident.shape[-1] :] > 0, copies.slots, EMPTY)
    return held_experts(plan._replace(slots=needed)), tokens
