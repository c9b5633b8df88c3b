"""Dividing one layer's tokens among the copies of their experts, inside a jitted step.

All sums are of integers, so that every device, and a replay, reaches the same answer.
Shapes: E experts, N devices, and C copies on a device: its resident experts, then its slots.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from moejax.vexpert.placement import Placement

MAX_TOKENS = 2**28  # Of one layer in one step.
_WHOLE = 2**15  # A share of 1, in fixed point. Its square fits in 32 bits.
_FAR = 2**30

Leveller = Callable[[Array, Array, Array], Array]  # `level`, or a GPU's kernel for it.


def held_experts(plan: Placement) -> Int[Array, "*L N C"]:
    """The expert of every copy, or -1."""
    return jnp.concatenate([plan.resident, plan.slots], axis=-1)


def divide(counts: Int[Array, " E"], plan: Placement, leveller: Leveller) -> Int[Array, "N C"]:
    """The tokens that each copy takes, under one layer of a checked plan."""
    tokens = by_shares(jnp.asarray(counts, jnp.int32), plan)
    return leveller(tokens, held_experts(plan), jnp.where(plan.waterfill, mean_load(tokens), _FAR))


def mean_load(tokens: Int[Array, "N C"]) -> Int[Array, ""]:
    return -(-tokens.sum() // len(tokens))


def by_shares(counts: Int[Array, " E"], plan: Placement) -> Int[Array, "N C"]:
    """Whole tokens in proportion to the shares. An expert's copies take exactly its count."""
    experts, held = len(counts), held_experts(plan)
    expert = jnp.where(held < 0, experts, held)  # Empty places get an extra expert, with no load.
    residents, slots = jnp.split(expert, [plan.resident.shape[-1]], axis=-1)

    def total(values: Array, where: Array) -> Array:
        return jnp.zeros(experts + 1, jnp.int32).at[where].add(values)

    given = (jnp.asarray(plan.shares) * _WHOLE).astype(jnp.int32)
    rest = jnp.maximum(_WHOLE - total(given, slots), 0)
    kept = rest // jnp.maximum(total(jnp.int32(1), residents), 1)
    weight = jnp.where(held < 0, 0, jnp.concatenate([kept[residents], given], axis=-1))

    # Round the running total over each expert's copies, so that no token is lost to rounding.
    order = jnp.argsort(expert.ravel(), stable=True)
    sums = total(weight, expert)
    owner, part = expert.ravel()[order], weight.ravel()[order]
    end = jnp.cumsum(part) - (jnp.cumsum(sums) - sums)[owner]
    whole = jnp.maximum(sums, 1)[owner]
    quotient, remainder = jnp.divmod(jnp.append(counts, 0)[owner], whole)

    def up_to(point: Array) -> Array:
        return quotient * point + (remainder * point + whole // 2) // whole

    taken = up_to(end) - up_to(end - part)
    return jnp.zeros_like(taken).at[order].set(taken).reshape(held.shape)


def level(
    tokens: Int[Array, "N C"], held: Int[Array, "N C"], line: Int[Array, ""]
) -> Int[Array, "N C"]:
    """Moves tokens among copies until the busiest device has the fewest possible.

    This is a maximum flow. Devices above a water line pass their excess along shortest paths to
    devices below it. If some excess has no such path, the devices without one can only trade among
    themselves, so the line rises to their mean. A `line` that starts above all moves nothing.
    """
    (devices, width), experts = held.shape, held.size
    expert = jnp.where(held < 0, experts, held)
    device, place = jnp.arange(devices), jnp.arange(held.size).reshape(held.shape)

    def least(values: Array) -> Array:
        """For each copy, the least value among its expert's copies."""
        values = jnp.broadcast_to(values, held.shape)
        return jnp.full(experts + 1, _FAR).at[expert].min(values)[expert]

    def distances(tokens: Array, line: Array) -> tuple[Array, Array]:
        """Moves from each device to one with room; and from each copy, less the first move."""

        def relax(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            distance = state[0]
            onward = jnp.where(tokens > 0, least(distance[:, None]), _FAR)
            nearer = jnp.minimum(distance, onward.min(axis=1) + 1)
            return nearer, onward, (nearer < distance).any()

        start = jnp.where(tokens.sum(axis=1) < line, 0, _FAR).astype(jnp.int32)
        state = (start, jnp.zeros_like(tokens), jnp.bool(True))
        return jax.lax.while_loop(lambda state: state[2], relax, state)[:2]

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, line = state
        load = tokens.sum(axis=1)
        distance, onward = distances(tokens, line)
        shut = distance == _FAR
        raised = -(-jnp.where(shut, load, 0).sum() // jnp.maximum(shut.sum(), 1))

        source = jnp.where(onward == distance[:, None] - 1, tokens, -1).argmax(axis=1)
        nearest = distance[:, None] == least(distance[:, None])
        target = least(jnp.where(nearest, place, _FAR))[device, source]
        amount = jnp.where(raised > line, 0, jnp.clip(load - line, 0, tokens[device, source]))
        moved = tokens.at[device, source].add(-amount)
        return moved.at[target // width, target % width].add(amount), jnp.maximum(line, raised)

    return jax.lax.while_loop(lambda s: s[0].sum(axis=1).max() > s[1], advance, (tokens, line))[0]
