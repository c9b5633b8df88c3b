"""Where each of a step's choices goes, and where a device keeps the experts in its slots."""

import jax.numpy as jnp
from jaxtyping import Array, Int


def count_choices(experts: Int[Array, "T K"], work: Int[Array, "T K"], count: int) -> Array:
    """Each expert's load. A choice's `work` is in whole units, and 0 if it is skipped."""
    return jnp.zeros(count, jnp.int32).at[experts].add(work.astype(jnp.int32))


def destinations(
    experts: Int[Array, "T K"],
    work: Int[Array, "T K"],
    earlier: Int[Array, " E"],
    held: Int[Array, "N C"],
    taken: Int[Array, "N C"],
) -> Int[Array, "T K"]:
    """The device of each choice that has work, and -1 for the others.

    An expert's units of work queue up, this device's after `earlier` ones from the devices before
    it. Each copy in `held` takes its number of them from the front, and a choice goes where the
    middle one of its own does.
    """
    count, token, work = len(earlier), jnp.arange(len(experts))[:, None], work.astype(jnp.int32)
    chosen = jnp.zeros((len(experts), count), jnp.int32).at[token, experts].add(work)
    place = earlier[experts] + jnp.cumsum(chosen, axis=0)[token, experts] - (work + 1) // 2
    by_device = jnp.zeros((count, len(held)), jnp.int32)
    by_device = by_device.at[held, jnp.arange(len(held))[:, None]].add(
        jnp.where(held < 0, 0, taken)
    )
    ends = jnp.cumsum(by_device, axis=1)[experts]
    return jnp.where(work > 0, jnp.sum(place[..., None] >= ends, axis=-1), -1)


def pack_slots(
    slots: Int[Array, "L S"], location: Int[Array, "L E"], group: int
) -> tuple[Int[Array, "L S"], Int[Array, "groups S"]]:
    """Packs one device's slots of each group of layers into a buffer of S experts.

    Returns each slot's place in two such buffers, of which even groups use the first, and the
    matrices of the pool that fill each group's. Both are -1 where empty.
    """
    layers, size = slots.shape

    def by_group(table: Array) -> Array:
        padded = jnp.pad(table, [(0, -layers % group), (0, 0)], constant_values=-1)
        return padded.reshape(-1, group * size)

    wanted = by_group(jnp.where(slots < 0, -1, jnp.take_along_axis(location, slots, axis=1)))
    number = jnp.arange(len(wanted))[:, None]
    place = jnp.where(wanted < 0, size, jnp.cumsum(wanted >= 0, axis=1) - 1)
    matrices = jnp.full((len(wanted), size), -1).at[number, place].set(wanted, mode="drop")
    return jnp.where(wanted < 0, -1, place + number % 2 * size).reshape(-1, size)[:layers], matrices


def places_of(
    experts: Int[Array, "T K"], slots: Int[Array, " S"], places: Int[Array, " S"]
) -> Int[Array, "T K"]:
    """The place of each choice's expert, or -1 if it is in no slot."""
    found = jnp.where(experts[..., None] == slots[None, None], places[None, None], -1)
    return found.max(axis=-1, initial=-1)
