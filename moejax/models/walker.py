"""Runs a list of layers as nested loops over its repeats, so a program does not grow with depth."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from moejax.models.batch import Index

Carry = TypeVar("Carry")
Visit = Callable[[Any, Index, Carry], Carry]  # Is given an item's kind, and its place in the list.
_LONGEST_PERIOD = 64


def walk(
    kinds: Sequence[Any],
    visit: Visit[Carry],
    carry: Carry,
    only: tuple[Index, Index] | None = None,
    first: Index = 0,
) -> Carry:
    """Visits each item in turn or, with `only`, those from its start and before its end.

    Places count from `first`. Without `only` the loops are scans, which can be differentiated.
    """

    def repeat(period: Sequence[Any], start: Index, count: Index, carry: Carry) -> Carry:
        place = start + count * len(period)
        if len(period) == 1:
            return visit(period[0], place, carry)
        return walk(period, visit, carry, only, place)

    while kinds:
        length, repeats = _longest_repeat(kinds)
        body = functools.partial(repeat, kinds[:length], first)
        if only:
            offsets = only[0] - first, only[1] - first + length - 1
            low, high = (jnp.clip(n // length, 0, repeats).astype(jnp.int32) for n in offsets)
            carry = jax.lax.fori_loop(low, high, body, carry)
        else:
            carry = jax.lax.fori_loop(0, repeats, body, carry) if repeats > 1 else body(0, carry)
        kinds, first = kinds[length * repeats :], first + length * repeats
    return carry


def _longest_repeat(kinds: Sequence[Any]) -> tuple[int, int]:
    """The length of the period that covers most of the list's start, and how often it is there."""
    best = 1, 1
    for length in range(1, min(len(kinds) // 2, _LONGEST_PERIOD) + 1):
        breaks = (n for n in range(length, len(kinds)) if kinds[n] != kinds[n - length])
        repeats = next(breaks, len(kinds)) // length
        if repeats > 1 and length * repeats > best[0] * best[1]:
            best = length, repeats
    return best
