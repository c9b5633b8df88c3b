"""What a kernel is written against: one thread's view of a GPU, as in CUDA.

A kernel is a function of a `Thread` and of a `Memory` for each array. Its values are single 32-bit
numbers, which may differ between threads. mosaic.py compiles it, and interpreter.py runs it in
NumPy. A *program* is the threads that share memory, and a *warp* is 32 of them, its *lanes*.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeVar

import jax
import numpy as np

WARP = 32
Value = Any  # An int32, a float32 or a boolean, for each thread.
Place = tuple[Value, ...]
Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True)
class Launch:
    """Programs that differ in only the last axis of the grid start together."""

    name: str
    kernel: Callable[..., None]
    grid: tuple[int, ...]
    warps: int  # In a program: a multiple of four.
    results: Sequence[jax.ShapeDtypeStruct]
    shared: Sequence[jax.ShapeDtypeStruct] = ()


class Runner(Protocol):
    def __call__(self, launch: Launch, *inputs: Any, updated: Sequence[Any] = ()) -> list[Any]:
        """The kernel gets the inputs, which are pytrees, the updated, the results and the shared.

        Returns the updated arrays and the results.
        """


class Memory(abc.ABC):
    """An array as 32-bit words: float32 if it has those, and int32 whatever else it has.

    A run of words must be aligned to its length, or to four if that divides it. `offset` is added
    to the last index, and costs no instruction.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.shape = (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize // 4)
        self.dtype = np.dtype(np.float32 if dtype == np.float32 else np.int32)
        self.strides = [int(np.prod(self.shape[axis + 1 :])) for axis in range(len(shape))]

    def __getitem__(self, place: Place | Value) -> Value:
        return self.load(place if isinstance(place, tuple) else (place,), 1)[0]

    @abc.abstractmethod
    def load(self, place: Place, count: int, offset: int = 0) -> list[Value]: ...

    @abc.abstractmethod
    def store(
        self, place: Place, values: Sequence[Value], where: Value = True, offset: int = 0
    ) -> None: ...

    @abc.abstractmethod
    def prefetch(self, place: Place) -> None:
        """Starts to bring the 128 bytes around a word into the L2 cache."""

    @abc.abstractmethod
    def count_arrival(self, place: Place) -> Value:
        """Adds one, and returns what was there. Later arrivals see what this one saw or wrote."""


class Thread(abc.ABC):
    """All lanes of a warp must reach an operation that involves several."""

    xp: Any  # jax.numpy or NumPy.
    program: tuple[Value, ...]  # Its place in the grid.
    index: Value  # Within the program.
    threads: int

    @property
    def lane(self) -> Value:
        return self.index & WARP - 1

    @property
    def warp(self) -> Value:
        return self.index >> 5

    @abc.abstractmethod
    def repeat(
        self, condition: Callable[[Carry], Value], body: Callable[[Carry], Carry], carry: Carry
    ) -> Carry:
        """As `jax.lax.while_loop`."""

    @abc.abstractmethod
    def when(self, condition: Value, body: Callable[[], None]) -> None: ...

    @abc.abstractmethod
    def barrier(self, threads: int) -> None:
        """Waits for the aligned run of so many threads that this one is in."""

    @abc.abstractmethod
    def divide(self, number: Value, divisor: int) -> tuple[Value, Value]:
        """The quotient and remainder of a number that is not negative."""

    @abc.abstractmethod
    def reinterpret(self, value: Value, dtype: Any) -> Value: ...

    @abc.abstractmethod
    def in_register(self, constant: int) -> Value:
        """A constant that the assembler will not load again for each use."""

    @abc.abstractmethod
    def exp2(self, value: Value) -> Value: ...

    @abc.abstractmethod
    def halves(self, low: Value, high: Value) -> Value:
        """Two floats as the float16 halves of a word."""

    @abc.abstractmethod
    def pick_bytes(self, low: Value, high: Value, selectors: Value) -> Value:
        """`prmt`: byte i is the one of eight that nibble i selects, or its sign if bit 3 is set."""

    @abc.abstractmethod
    def shuffle(self, value: Value, lane: Value) -> Value:
        """The value that another lane has."""

    @abc.abstractmethod
    def across_warp(self, operation: Literal["add", "min", "max"], value: Value) -> Value:
        """Of the lanes' integers."""

    @abc.abstractmethod
    def add_product(
        self,
        kinds: Literal["u8.s8", "s8.u8", "f16.f16"],
        sums: Sequence[Value],
        left: Sequence[Value],
        right: Sequence[Value],
    ) -> list[Value]:
        """`mma`: the dot products of 16 left rows with 8 right ones, each row being eight words.

        Lane 4q + s gives word s of left rows q and q + 8, then word s + 4 of both, and words s and
        s + 4 of right row q. It has the sums of left row q with right rows 2s and 2s + 1, and then
        those of left row q + 8.
        """

    def loop(
        self,
        start: Value,
        stop: Value,
        body: Callable[[Value, Carry], Carry],
        carry: Carry,
        step: int = 1,
    ) -> Carry:
        def advance(state: tuple[Value, Carry]) -> tuple[Value, Carry]:
            return state[0] + step, body(*state)

        return self.repeat(lambda state: state[0] < stop, advance, (start, carry))[1]

    def each_lane(
        self, wanted: Value, body: Callable[[Value, Carry], Carry], carry: Carry
    ) -> Carry:
        """The whole warp runs `body` for the number of each lane that wants it, in order."""

        def after(done: Value) -> Value:
            later = wanted & (self.lane > done)
            return self.across_warp("min", self.xp.where(later, self.lane, WARP))

        def advance(state: tuple[Value, Carry]) -> tuple[Value, Carry]:
            return after(state[0]), body(*state)

        return self.repeat(lambda state: state[0] < WARP, advance, (after(-1), carry))[1]

    def combined(
        self, operation: Callable[[Value, Value], Value], value: Value, lanes: int = WARP
    ) -> Value:
        """Of the values in each aligned run of lanes."""
        for bit in range(lanes.bit_length() - 1):
            value = operation(value, self.shuffle(value, self.lane ^ 1 << bit))
        return value

    def sum_across_program(self, values: Sequence[Value], room: Memory) -> list[Value]:
        """`room` is shared memory [warps, values]. A barrier must come before its next use."""
        sums = [self.combined(self.xp.add, value) for value in values]
        room.store((self.warp, 0), sums, self.lane == 0)
        self.barrier(self.threads)
        warps = [room.load((warp, 0), len(values)) for warp in range(self.threads // WARP)]
        return [sum(others, first) for first, *others in zip(*warps, strict=True)]

    def running_sum(self, number: Value, room: Memory) -> tuple[Value, Value]:
        """Of the integers of the program's earlier threads, and of all. `room` is as above."""
        xp, lane, warps, total = self.xp, self.lane, self.threads // WARP, number
        for distance in (1, 2, 4, 8, 16):
            total = total + xp.where(lane >= distance, self.shuffle(total, lane - distance), 0)
        room.store((self.warp, 0), [total], lane == WARP - 1)
        self.barrier(self.threads)
        each = room[xp.minimum(lane, warps - 1), 0]
        earlier, whole = (
            self.across_warp("add", xp.where(lane < end, each, 0)) for end in (self.warp, warps)
        )
        return earlier + total - number, whole


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def words(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def as_word(bits: int) -> int:
    """The int32 that has these bits."""
    return bits - (bits >> 31 << 32)


def in_order(bits: Value) -> Value:
    """From a float's bits to an integer that orders as the float does, and back."""
    return bits ^ (bits >> 31 & 2**31 - 1)


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
