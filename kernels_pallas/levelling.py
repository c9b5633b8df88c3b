"""Levels the devices' loads in one launch. As XLA's loops, each round would wait for the host.

The twin is moejax.vexpert.division.level, which explains the method. Both make the same moves.
"""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Int

from kernels_pallas.threads import WARP, Launch, Memory, Runner, Thread, Value, words

_FAR = 2**30


def level(
    run: Runner, tokens: Int[Array, "N C"], held: Int[Array, "N C"], line: Int[Array, ""]
) -> Int[Array, "N C"]:
    """`held` is the expert of each copy, or -1, and `line` is where the water line starts."""
    devices, size = len(held), held.size
    # Each expert's copies form a ring, in the order of their places.
    expert = jnp.where(held < 0, -1 - jnp.arange(size).reshape(held.shape), held).ravel()
    order = jnp.argsort(expert, stable=True)
    ordered = expert[order]
    first = jnp.maximum.accumulate(jnp.where(ordered != jnp.roll(ordered, 1), jnp.arange(size), 0))
    is_last = (ordered != jnp.roll(ordered, -1)) | (jnp.arange(size) == size - 1)
    ring = (
        jnp.zeros_like(order).at[order].set(jnp.where(is_last, order[first], jnp.roll(order, -1)))
    )

    def kernel(thread: Thread, *memories: Memory) -> None:
        thread.when(thread.warp == 0, _Levelling(thread, held.shape[1], *memories).run)

    # A mesh of more than some hundred devices would not fit in shared memory, so none is used.
    launch = Launch("level", kernel, (1,), 4, [words(size), words(5, devices)])
    return run(launch, tokens.ravel(), ring, line[None])[0].reshape(held.shape)


_LOAD, _DISTANCE, _NEARER, _TARGET, _AMOUNT = range(5)


class _Levelling:
    """One warp does it all. A lane takes every 32nd device, and writes only that one's words."""

    def __init__(self, thread: Thread, width: int, *memories: Memory) -> None:
        self._thread, self._xp, self._width = thread, thread.xp, width
        self._given, self._ring, self._first_line, self._tokens, self._state = memories
        self._devices = self._state.shape[1]

    def run(self) -> None:
        def begin(device: Value) -> Value:
            def keep(place: Value, load: Value) -> Value:
                self._tokens.store((place,), [count := self._given[place]])
                return load + count

            return self._set(_LOAD, device, self._copies(device, keep, 0))

        start = self._all("max", begin), self._first_line[0]
        self._thread.repeat(lambda state: state[0] > state[1], self._advance, start)

    def _advance(self, carried: tuple[Value, Value]) -> tuple[Value, Value]:
        """From the greatest load and the line, to the next of both."""
        line, xp, state = carried[1], self._xp, self._state
        self._find_distances(line)
        shut = self._all("add", lambda d: xp.where(state[_DISTANCE, d] == _FAR, 1, 0))
        load = self._all("add", lambda d: xp.where(state[_DISTANCE, d] == _FAR, state[_LOAD, d], 0))
        raised = self._quotient(load + xp.maximum(shut, 1) - 1, xp.maximum(shut, 1))

        def give(device: Value) -> Value:
            def compare(place: Value, best: tuple[Value, ...]) -> tuple[Value, ...]:
                onward, target = self._nearest(place)
                offer = xp.where(onward == state[_DISTANCE, device] - 1, self._tokens[place], -1)
                own = offer, place, target
                return tuple(
                    xp.where(offer > best[0], a, b) for a, b in zip(own, best, strict=True)
                )

            offer, source, target = self._copies(device, compare, (0, device * self._width, 0))
            excess = xp.where(raised > line, 0, xp.maximum(state[_LOAD, device] - line, 0))
            amount = self._set(_AMOUNT, device, xp.minimum(excess, offer))
            self._tokens.store((source,), [self._tokens[source] - amount])
            return self._set(_TARGET, device, target)

        def take(device: Value) -> Value:
            def receive(giver: Value, load: Value) -> Value:
                target = state[_TARGET, giver]
                is_own = self._thread.divide(target, self._width)[0] == device
                place = xp.where(is_own, target, device * self._width)
                amount = xp.where(is_own, state[_AMOUNT, giver], 0)
                self._tokens.store((place,), [self._tokens[place] + amount])
                return load + amount

            kept = state[_LOAD, device] - state[_AMOUNT, device]
            return self._set(_LOAD, device, self._thread.loop(0, self._devices, receive, kept))

        self._all("max", give)
        return self._all("max", take), xp.maximum(line, raised)

    def _find_distances(self, line: Value) -> None:
        xp, state = self._xp, self._state

        def relax(device: Value) -> Value:
            def shorten(place: Value, distance: Value) -> Value:
                onward = xp.where(self._tokens[place] > 0, self._nearest(place)[0], _FAR)
                return xp.minimum(distance, onward + 1)

            old = state[_DISTANCE, device]
            return old - self._set(_NEARER, device, self._copies(device, shorten, old))

        def once(_: Value) -> Value:
            gain = self._all("max", relax)
            self._all("max", lambda device: self._set(_DISTANCE, device, state[_NEARER, device]))
            return gain

        self._all(
            "max", lambda d: self._set(_DISTANCE, d, xp.where(state[_LOAD, d] < line, 0, _FAR))
        )
        self._thread.repeat(lambda gain: gain > 0, once, 1)

    def _nearest(self, place: Value) -> tuple[Value, Value]:
        """Among the copies of its expert: the least distance, and the first place with that."""
        xp = self._xp

        def distance(at: Value) -> Value:
            return self._state[_DISTANCE, self._thread.divide(at, self._width)[0]]

        def follow(carried: tuple[Value, ...]) -> tuple[Value, ...]:
            (at, least, best), own = carried, distance(carried[0])
            wins = (own < least) | (own == least) & (at < best)
            return self._ring[at], xp.minimum(least, own), xp.where(wins, at, best)

        start = self._ring[place], distance(place), place
        _, least, best = self._thread.repeat(lambda carried: carried[0] != place, follow, start)
        return least, best

    def _quotient(self, number: Value, divisor: Value) -> Value:
        """By long division, since a thread divides only by constants."""

        def step(done: Value, quotient: Value) -> Value:
            bit = 28 - done
            fits = (number - quotient * divisor) >> bit >= divisor
            return quotient + self._xp.where(fits, 1 << bit, 0)

        return self._thread.loop(0, 29, step, 0)

    def _copies(self, device: Value, body: Callable[[Value, Value], Value], carry: Value) -> Value:
        return self._thread.loop(device * self._width, (device + 1) * self._width, body, carry)

    def _all(self, operation: Literal["add", "max"], body: Callable[[Value], Value]) -> Value:
        """Combines what `body` gives for each device. Afterwards, every lane sees what it wrote."""
        thread = self._thread
        combine = self._xp.add if operation == "add" else self._xp.maximum
        own = thread.loop(thread.lane, self._devices, lambda d, x: combine(x, body(d)), 0, WARP)
        thread.barrier(WARP)
        return thread.across_warp(operation, own)

    def _set(self, row: int, device: Value, value: Value) -> Value:
        self._state.store((row, device), [value])
        return value
