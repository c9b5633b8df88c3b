"""Rotates inputs and rounds them to int8, with a scale for each row and group, as hosts do.

The same launch can first make the inputs: by a norm, by an activation, or from attention's parts.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.decoder import COLUMN_ORDER, WORDS, first_column
from kernels_pallas.layout import GROUP, SIGNS, rotation
from kernels_pallas.threads import (
    WARP,
    Launch,
    Memory,
    Runner,
    Thread,
    Value,
    as_word,
    ceil_div,
    floats,
    words,
)

ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))
_WARPS = 4
_PROGRAMS = 512  # A row's groups are divided among programs until there are about this many.
_NEGLIGIBLE = 1e-30

Read = Callable[[list[Value]], list[Value]]  # From some columns of a row to their values.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounded:
    """R rows of inputs, ready for packed matrices. A group of zeros follows each row's G groups."""

    values: Float[Array, "*R N"]
    codes: Int[Array, "R G+1 32"]  # Four int8 to a word, in the decoder's `COLUMN_ORDER`.
    factors: Int[Array, "R G+1 2"]  # The bits of the scale, and the sum of the codes.
    tally: Int[Array, " R"]  # Zeros, so that the router's kernel needs no launch to clear its own.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def reshape(self, *shape: int) -> "Rounded":
        """The codes keep their rows, and serve again once the values have those too."""
        return dataclasses.replace(self, values=self.values.reshape(shape))


Inputs = Any  # Of a product: an array [*R, N], or `Rounded`.


def values_of(x: Inputs) -> Float[Array, "*R N"]:
    return x.values if isinstance(x, Rounded) else x


class Activation(Protocol):
    def __call__(self, gate_up: Array) -> Array: ...

    def describe(self) -> Float[np.ndarray, " 4"]:
        """The constants of g · sigmoid(slope · g + cubic · g³) · (u + offset), and the limit."""


def round_plainly(x: Float[Array, "*R N"]) -> Rounded:
    """The twin."""
    rows = jnp.pad(x.reshape(-1, x.shape[-1]), [(0, 0), (0, -x.shape[-1] % GROUP + GROUP)])
    groups = rows.reshape(len(rows), -1, GROUP)
    rotated = jnp.einsum("rgi,ij->rgj", groups, rotation()[:, COLUMN_ORDER], precision="highest")
    step = jnp.max(jnp.abs(rotated), axis=2, keepdims=True) / 127
    codes = jnp.round(rotated / jnp.where(step > 0, step, 1)).astype(jnp.int8)
    factors = [step.view(jnp.int32), codes.sum(axis=2, keepdims=True, dtype=jnp.int32)]
    tally = jnp.zeros(len(rows), jnp.int32)
    return Rounded(x, codes.view(jnp.int32), jnp.concatenate(factors, axis=2), tally)


def stood_for(x: Rounded) -> Float[Array, "R padded"]:
    """The rotated inputs that the codes and scales stand for, in the columns' own order."""
    codes = x.codes[:, :-1].view(jnp.int8)[..., np.argsort(COLUMN_ORDER)]
    return (codes.astype(jnp.float32) * x.factors[:, :-1, :1].view(jnp.float32)).reshape(
        len(codes), -1
    )


def carried(x: Rounded) -> Int[Array, "R words"]:
    """All that another device needs of these rows, in about a byte for each value."""
    return jnp.concatenate([x.codes, x.factors], axis=2)[:, :-1].reshape(len(x.codes), -1)


def restored(words: Int[Array, "R words"], width: int) -> Rounded:
    """From `carried`. Its values are those that the codes stand for, and round to them again."""
    groups = jnp.pad(words.reshape(len(words), -1, WORDS + 2), [(0, 0), (0, 1), (0, 0)])
    x = Rounded(words, groups[..., :WORDS], groups[..., WORDS:], jnp.zeros(len(words), jnp.int32))
    return dataclasses.replace(x, values=unrotated(stood_for(x), len(words), width))


def unrotated(groups: Array, rows: int, width: int) -> Float[Array, "rows width"]:
    """Undoes the rotation of each group, and drops the padding."""
    plain = jnp.matmul(groups.reshape(-1, GROUP), rotation().T, precision="highest")
    return plain.reshape(rows, -1)[:, :width]


def round_made(
    run: Runner,
    name: str,
    shape: tuple[int, ...],
    source: Callable[..., Read],
    *inputs: Any,
    results: tuple[jax.ShapeDtypeStruct, ...] = (),
    shared: tuple[jax.ShapeDtypeStruct, ...] = (),
) -> tuple[Rounded, list[Array]]:
    """Rounds the rows that `source(thread, row, *inputs, *results, *shared)` makes."""
    rows, width = math.prod(shape[:-1]), shape[-1]
    groups = ceil_div(width, GROUP) + 1
    parts = min(ceil_div(groups, _WARPS), ceil_div(_PROGRAMS, rows))
    own = floats(rows, width), words(rows, groups, WORDS), words(rows, groups, 2), words(rows)
    kernel = functools.partial(_kernel, source, parts)
    launch = Launch(name, kernel, (parts, rows), _WARPS, own + results, shared)
    values, codes, factors, tally, *rest = run(launch, inputs)
    return Rounded(values.reshape(shape), codes, factors, tally), rest


def _kernel(
    source: Callable[..., Read], parts: int, thread: Thread, inputs: Any, *memories: Memory
) -> None:
    """A warp takes a group, and each lane the four columns of one word."""
    (values, codes, factors, tally, *others), (part, row), xp = memories, thread.program, thread.xp
    read, width = source(thread, row, *inputs, *others), values.shape[1]
    places = [first_column(thread.lane) + int(later) for later in COLUMN_ORDER[:4]]
    tally.store((row,), [0], (part == 0) & (thread.index == 0))

    def round_group(group: Value, _: None) -> None:
        columns = [group * GROUP + place for place in places]
        own = read([xp.minimum(column, width - 1) for column in columns])
        for column, value in zip(columns, own, strict=True):
            values.store((row, column), [value], column < width)
        own = [xp.where(c < width, value, 0) for c, value in zip(columns, own, strict=True)]
        own = _rotated(thread, places, own)
        # Sizes order as their bits do, and NaN comes last, so it reaches the scale.
        sizes = [thread.reinterpret(value, np.int32) & 2**31 - 1 for value in own]
        peak = thread.across_warp("max", functools.reduce(xp.maximum, sizes))
        peak = thread.reinterpret(peak, np.float32)
        inverse = xp.where(peak > _NEGLIGIBLE, 127 / peak, 0)
        rounded = [thread.reinterpret(v * inverse + ROUNDER, np.int32) - ROUNDER_BITS for v in own]
        word = sum((code & 255) << 8 * byte for byte, code in enumerate(rounded))
        codes.store((row, group, thread.lane), [word])
        scale = thread.reinterpret(peak * (GROUP**-0.5 / 127), np.int32)
        total = thread.across_warp("add", sum(rounded))
        factors.store((row, group, 0), [scale, total], thread.lane == 0)

    thread.loop(part * _WARPS + thread.warp, codes.shape[1], round_group, None, parts * _WARPS)


def _rotated(thread: Thread, places: list[Value], values: list[Value]) -> list[Value]:
    """Times √128. Two bits of a column's number lie within a lane, and five are the lane's."""
    xp, signs = thread.xp, [as_word(SIGNS >> 32 * n & 2**32 - 1) for n in range(4)]
    a, b, c, d = (
        xp.where(xp.where(place < 64, *signs[n // 2 :: 2]) >> (place & 31) & 1 != 0, -value, value)
        for n, (place, value) in enumerate(zip(places, values, strict=True))
    )
    a, b, c, d = a + b, a - b, c + d, c - d
    values = [a + c, b + d, a - c, b - d]
    for bit in (1, 2, 4, 8, 16):
        upper, partner = thread.lane & bit != 0, thread.lane ^ bit
        values = [thread.shuffle(v, partner) + xp.where(upper, -v, v) for v in values]
    return values


def round_inputs(run: Runner, x: Float[Array, "*R N"]) -> Rounded:
    def source(thread: Thread, row: Value, x: Memory) -> Read:
        return lambda columns: [x[row, column] for column in columns]

    return round_made(run, "round", x.shape, source, x.reshape(-1, x.shape[-1]))[0]


def normalise_plainly(
    gains: Float[Array, "L N"], index: Array, x: Float[Array, "R N"], epsilon: float
) -> tuple[Rounded, Float[Array, " R"]]:
    """The twin."""
    squares = jnp.sum(x * x, axis=1, keepdims=True)
    normalised = x * jax.lax.rsqrt(squares / x.shape[1] + epsilon) * gains[index][None]
    return round_plainly(normalised), jnp.sqrt(squares[:, 0])


def normalise(
    run: Runner, gains: Float[Array, "L N"], index: Array, x: Float[Array, "R N"], epsilon: float
) -> tuple[Rounded, Float[Array, " R"]]:
    """RMSNorm. Also returns the norms that the rows had."""
    width, count = x.shape[1], math.gcd(x.shape[1], 4)

    def source(thread: Thread, row: Value, *memories: Memory) -> Read:
        (gains, index, x, norms, room), xp, squares = memories, thread.xp, 0.0
        for first in range(0, width, _WARPS * WARP * count):
            column = first + thread.index * count
            own = x.load((row, xp.minimum(column, width - count)), count)
            squares += xp.where(column < width, sum(value * value for value in own), 0)
        [squares] = thread.sum_across_program([squares], room)
        norms.store((row,), [xp.sqrt(squares)], (thread.program[0] == 0) & (thread.index == 0))
        inverse, layer = 1 / xp.sqrt(squares / width + epsilon), index[0]
        return lambda columns: [x[row, c] * inverse * gains[layer, c] for c in columns]

    extra: dict[str, Any] = {"results": (floats(len(x)),), "shared": (floats(_WARPS, 1),)}
    rounded, [norms] = round_made(run, "normalise", x.shape, source, gains, index[None], x, **extra)
    return rounded, norms


def activate(run: Runner, activation: Activation, gate_up: Float[Array, "*R 2N"]) -> Rounded:
    slope, cubic, limit, offset = activation.describe().tolist()
    width = gate_up.shape[-1] // 2

    def source(thread: Thread, row: Value, gate_up: Memory) -> Read:
        def value(column: Value) -> Value:
            xp, gate, up = thread.xp, gate_up[row, column], gate_up[row, width + column]
            gate, up = xp.minimum(gate, limit), xp.maximum(xp.minimum(up, limit), -limit)
            steepness = slope + cubic * gate * gate if cubic else slope
            return gate / (1 + xp.exp(-steepness * gate)) * (up + offset)

        return lambda columns: list(map(value, columns))

    shape = *gate_up.shape[:-1], width
    return round_made(run, "activate", shape, source, gate_up.reshape(-1, 2 * width))[0]
