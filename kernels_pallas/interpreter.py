"""Runs a kernel in NumPy, all threads in step: each value is an array [programs, threads].

It raises where a GPU would silently go wrong: at an index out of range, a misaligned run of words,
a warp that has split before an operation of all its lanes, or a race in shared memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kernels_pallas import instructions
from kernels_pallas.threads import WARP, Carry, Launch, Memory, Place, Thread, Value

_UNWRITTEN = 0x7FC07E00  # Not a number, as float32 and as float16, and too large for an index.


def run(launch: Launch, *inputs: Any, updated: Sequence[Any] = ()) -> list[Any]:
    """A `Runner`."""

    def interpret(inputs: Any, updated: Any) -> list[np.ndarray]:
        thread = _Thread(launch)
        read = jax.tree.map(lambda each: _Memory(thread, np.ascontiguousarray(each)), inputs)
        written = [np.array(each) for each in updated]
        written += [_unwritten(each.shape, each.dtype) for each in launch.results]
        shared = [_Shared(thread, each) for each in launch.shared]
        with np.errstate(all="ignore"):
            launch.kernel(thread, *read, *(_Memory(thread, each) for each in written), *shared)
        return written

    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (*updated, *launch.results)]
    return jax.pure_callback(interpret, shapes, inputs, updated)


def _unwritten(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    array = np.empty(shape, dtype)
    array.view(np.int32)[...] = _UNWRITTEN
    return array


class _Memory(Memory):
    def __init__(self, thread: "_Thread", array: np.ndarray) -> None:
        super().__init__(array.shape, array.dtype)
        self._thread, self._words = thread, array.view(self.dtype).reshape(-1)

    def load(self, place: Place, count: int, offset: int = 0) -> list[Value]:
        active = self._thread.active
        values = np.zeros((count, *active.shape), self.dtype)
        values[:, active] = self._words[self._locate(place, count, offset, active, False)]
        return list(values)

    def store(
        self, place: Place, values: Sequence[Value], where: Value = True, offset: int = 0
    ) -> None:
        active = self._thread.active & where
        own = np.array([self._thread.spread(value)[active] for value in values])
        self._words[self._locate(place, len(values), offset, active, True)] = own

    def prefetch(self, place: Place) -> None:
        self.load(place, 1)

    def count_arrival(self, place: Place) -> Value:
        active, before = self._thread.active, []
        for word in self._locate(place, 1, 0, active, True)[0]:
            before.append(self._words[word])
            self._words[word] += 1
        found = np.zeros(active.shape, np.int32)
        found[active] = before
        return found

    def _locate(
        self, place: Place, count: int, offset: int, active: np.ndarray, writes: bool
    ) -> np.ndarray:
        """The words [count, active threads]."""
        first, beyond = np.int64(offset), [0] * (len(place) - 1) + [offset + count - 1]
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            index = self._thread.spread(place[axis])[active].astype(np.int64)
            if np.any((index < 0) | (index + beyond[axis] >= size)):
                raise IndexError(f"an index on axis {axis} of {self.shape} is out of range")
            first = first + index * stride
        if np.any(first % math.gcd(count, 4)):
            raise IndexError(f"a run of {count} words of {self.shape} is misaligned")
        return np.add.outer(np.arange(count), first)


class _Shared(_Memory):
    """For each word, it keeps when it was last read and written, and by what range of threads."""

    def __init__(self, thread: "_Thread", kind: jax.ShapeDtypeStruct) -> None:
        super().__init__(thread, _unwritten(kind.shape, kind.dtype))
        self._size, self._words = kind.size, np.tile(self._words, len(thread.active))
        self._reads, self._writes = (np.full((3, len(self._words)), -1) for _ in range(2))

    def _locate(
        self, place: Place, count: int, offset: int, active: np.ndarray, writes: bool
    ) -> np.ndarray:
        programs, threads = np.nonzero(active)
        found = super()._locate(place, count, offset, active, writes) + programs[None] * self._size
        words, threads = found.ravel(), np.tile(threads, count)
        for earlier in (self._writes, self._reads) if writes else (self._writes,):
            time, lowest, highest = earlier[:, words]
            differing = (threads ^ lowest) | (threads ^ highest)
            ordered = (time < 0) | (differing == 0)
            for span, passed in self._thread.barriers.items():
                ordered |= (differing < span) & (time < passed)
            if not ordered.all():
                raise RuntimeError(
                    "two threads use a word of shared memory with no barrier between"
                )
        if writes:
            self._reads[:, words] = -1
        time, lowest, highest = self._writes if writes else self._reads
        fresh = writes | (time[words] < 0)
        lowest[words[fresh]] = highest[words[fresh]] = threads[fresh]
        time[words] = self._thread.time
        np.minimum.at(lowest, words, threads)
        np.maximum.at(highest, words, threads)
        return found


class _Thread(Thread):
    xp = np

    def __init__(self, launch: Launch) -> None:
        places = np.indices(launch.grid, np.int32).reshape(len(launch.grid), -1, 1)
        self.program, self.threads = tuple(places), launch.warps * WARP
        self.index = np.arange(self.threads, dtype=np.int32)[None]
        self.active = np.ones((places.shape[1], self.threads), bool)
        self.time = 0  # Counts barriers.
        self.barriers: dict[int, int] = {}  # When each number of threads last met.

    def spread(self, value: Value) -> np.ndarray:
        value = np.asarray(value)
        dtype = np.float32 if value.dtype.kind == "f" else np.int32
        return np.broadcast_to(value.astype(dtype, copy=False), self.active.shape)

    def repeat(
        self, condition: Callable[[Carry], Value], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        outer, carry = self.active, jax.tree.map(self.spread, carry)
        while (active := self.active & condition(carry)).any():
            self.active = active
            carry = jax.tree.map(
                lambda new, old: np.where(self.active, self.spread(new), old), body(carry), carry
            )
        self.active = outer
        return carry

    def when(self, condition: Value, body: Callable[[], None]) -> None:
        outer, self.active = self.active, self.active & condition
        body()
        self.active = outer

    def barrier(self, threads: int) -> None:
        self._together(threads)
        self.time += 1
        self.barriers[threads] = self.time

    def divide(self, number: Value, divisor: int) -> tuple[Value, Value]:
        return divmod(number, divisor)

    def reinterpret(self, value: Value, dtype: Any) -> Value:
        return self.spread(value).view(dtype)

    def in_register(self, constant: int) -> Value:
        return np.int32(constant)

    def exp2(self, value: Value) -> Value:
        return np.exp2(value)

    def halves(self, low: Value, high: Value) -> Value:
        return instructions.halves(self.spread(low), self.spread(high))

    def pick_bytes(self, low: Value, high: Value, selectors: Value) -> Value:
        return instructions.pick_bytes(*map(self.spread, (low, high, selectors)))

    def shuffle(self, value: Value, lane: Value) -> Value:
        self._together(WARP)
        return instructions.shuffle(self.spread(value), self.spread(lane))

    def across_warp(self, operation: str, value: Value) -> Value:
        self._together(WARP)
        return instructions.across_warp(operation, self.spread(value))

    def add_product(
        self, kinds: str, sums: Sequence[Value], left: Sequence[Value], right: Sequence[Value]
    ) -> list[Value]:
        self._together(WARP)
        operands = ([self.spread(value) for value in each] for each in (sums, left, right))
        return instructions.add_product(kinds, *operands)

    def _together(self, threads: int) -> None:
        runs = self.active.reshape(-1, threads)
        if np.any(runs != runs[:, :1]):
            raise RuntimeError(f"only some of {threads} threads reach an operation of them all")
