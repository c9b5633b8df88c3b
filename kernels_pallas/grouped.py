"""Products for prefill, on the int8 tensor cores: a warp takes 32 rows and a block of choices.

A matrix is unpacked once for each block that names it or, if all choices do, once beforehand.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import ROUNDER, ROUNDER_BITS
from kernels_pallas.blocks import GroupedBlock
from kernels_pallas.decoder import WORDS, Decoder
from kernels_pallas.layout import GROUP, Tiling
from kernels_pallas.products import Product, first_matrix
from kernels_pallas.threads import (
    WARP,
    Launch,
    Memory,
    Runner,
    Thread,
    Value,
    ceil_div,
    floats,
    power_of_two,
    words,
)

LARGEST_UNPACKED = 2**28  # Bytes. Only a vocabulary is larger, and it seldom meets many tokens.
_STRIDE = WORDS + 4  # Of rows in shared memory, so that neighbours fall into different banks.


def multiply(run: Runner, block: GroupedBlock, job: Product) -> Float[Array, "C M"]:
    tiling, count, dense = job.tiling, len(job.matrices), isinstance(job.matrices, np.ndarray)
    # For experts twice the mean load, so that most need one block.
    size = min(block.tokens, max(16, power_of_two(count * (2 - dense) // job.distinct)))
    divide: Any = _equal_blocks if dense else _blocks
    members, owners = divide(job.matrices, size, job.distinct)
    warps = max(4, min(block.warps, power_of_two(ceil_div(tiling.rows, WARP))))
    programs, shared = ceil_div(tiling.rows, warps * WARP), [words(warps * WARP, _STRIDE)]
    unpacked = None
    if dense and len(owners) > job.distinct and unpacked_bytes(tiling, job.distinct):
        grid = job.distinct, tiling.groups, programs
        result = words(job.distinct, programs * warps, tiling.groups, WARP * WORDS)
        kernel = functools.partial(_unpack_kernel, tiling, job.distinct)
        [unpacked] = run(
            Launch("unpack", kernel, grid, warps, [result], shared), job.stack, job.layer
        )
    parts = max(1, min(block.programs // (len(owners) * programs), tiling.groups // 2))
    launch = Launch(
        "multiply_grouped",
        functools.partial(_kernel, tiling, job.distinct, job.sharing, block.stages - 1),
        (
            parts,
            programs,
            len(owners),
        ),  # Only a matrix's first block finds it outside the L2 cache.
        warps,
        [floats(parts, count, tiling.rows)],
        shared,
    )
    [products] = run(
        launch, job.stack, job.layer, unpacked, members, owners, job.x.codes, job.x.factors
    )
    total = products.sum(axis=0)
    return total if dense else jnp.where(job.matrices[:, None] < 0, 0, total)


def unpacked_bytes(tiling: Tiling, matrices: int) -> int:
    """About what dense matrices take once they are unpacked; 0 if they are too large for it."""
    size = matrices * tiling.rows * tiling.groups * GROUP
    return size * (size <= LARGEST_UNPACKED)


def _equal_blocks(matrices: np.ndarray, size: int, distinct: int) -> tuple[np.ndarray, np.ndarray]:
    """`_blocks`, for choices that name the matrices in turn."""
    choices = np.arange(len(matrices), dtype=np.int32).reshape(-1, distinct).T
    padding = [(0, 0), (0, -choices.shape[1] % size)]
    members = np.pad(choices, padding, constant_values=-1).reshape(-1, size)
    return members, matrices[members[:, 0]]


def _blocks(
    matrices: Int[Array, " C"], size: int, distinct: int
) -> tuple[Int[Array, "B size"], Int[Array, " B"]]:
    """Blocks of choices with one matrix each, and those matrices. What is unused is negative."""
    count, numbers = len(matrices), jnp.arange(len(matrices), dtype=jnp.int32)
    blocks = min(count, ceil_div(count, size) + distinct - 1)
    ordered, choices = jax.lax.sort_key_val(matrices, numbers)
    opens_run = (numbers == 0) | (ordered != jnp.roll(ordered, 1))
    place = (numbers - jax.lax.cummax(jnp.where(opens_run, numbers, 0))) % size
    block = jnp.where(ordered < 0, blocks, jnp.cumsum((place == 0) & (ordered >= 0)) - 1)
    members = jnp.full((blocks, size), -1).at[block, place].set(choices, mode="drop")
    return members, jnp.where(members[:, 0] < 0, -1, matrices[members[:, 0]])


def _unpack(
    thread: Thread, decoder: Decoder, band: Value, group: Value, room: Memory
) -> list[list[Value]]:
    """A group of a warp's rows, as the right sides of four `mma`s: eight words of each.

    Each lane decodes one row. They are dealt out so that lane 4q + s gets the sums of rows 8s on.
    """
    [levels] = decoder.levels(band * WARP + thread.lane, 1, group)
    room.store((thread.index, 0), [sum(terms) for terms in levels])
    thread.barrier(WARP)
    quad, slot = thread.divide(thread.lane, 4)
    first = thread.warp * WARP + 8 * (quad >> 1) + (quad & 1)
    sides = [room.load((first + 2 * n, 8 * slot), 8) for n in range(4)]
    thread.barrier(WARP)
    return sides


def _unpack_kernel(tiling: Tiling, distinct: int, thread: Thread, *memories: Memory) -> None:
    (stack, layer, unpacked, room), (matrix, group, program) = memories, thread.program
    band = program * (thread.threads // WARP) + thread.warp
    decoder = Decoder(thread, tiling, stack, first_matrix(layer, distinct) + matrix)
    own = [word for side in _unpack(thread, decoder, band, group, room) for word in side]
    for first in range(0, WORDS, 4):
        place = matrix, band, group, 4 * thread.lane
        unpacked.store(place, own[first : first + 4], offset=WARP * first)


def _kernel(
    tiling: Tiling, distinct: int, sharing: int, ahead: int, thread: Thread, *memories: Memory
) -> None:
    stack, layer, unpacked, members, owners, codes, factors, outputs, room = memories
    (part, program, block), xp, parts = thread.program, thread.xp, outputs.shape[0]
    band, (quad, slot) = (
        program * (thread.threads // WARP) + thread.warp,
        thread.divide(thread.lane, 4),
    )
    matrix, row = owners[block], band * WARP + 8 * slot
    decoder = Decoder(thread, tiling, stack, first_matrix(layer, distinct) + matrix)
    choices = [members[block, first + quad] for first in range(0, members.shape[1], 8)]
    tokens = [thread.divide(xp.maximum(choice, 0), sharing)[0] for choice in choices]

    def levels(group: Value) -> list[list[Value]]:
        if unpacked is None:
            if ahead:
                decoder.prefetch(band * WARP + thread.lane, group + ahead)
            return _unpack(thread, decoder, band, group, room)
        if ahead:
            later = xp.minimum(group + ahead, tiling.groups - 1)
            unpacked.prefetch((matrix, band, later, WORDS * thread.lane))
        place = matrix, band, group, 4 * thread.lane
        runs = [unpacked.load(place, 4, WARP * first) for first in range(0, WORDS, 4)]
        return [runs[2 * n] + runs[2 * n + 1] for n in range(4)]

    def products(two: list[Value], group: Value, sides: list[list[Value]]) -> list[list[Value]]:
        """Of two tokens with eight rows, but for the rows' scales."""
        inputs = [codes.load((token, group, 8 * slot), 8) for token in two]
        scales, totals = zip(*(factors.load((token, group, 0), 2) for token in two), strict=True)
        # A sum is below 2²², so this converts it faster than the instruction for that does.
        starts = [ROUNDER_BITS - tiling.zero * total for total in totals for _ in range(2)]
        dots: list[list[Value]] = [[], []]
        for side in sides:
            sums = starts
            for word in range(0, 8, 2):
                left = [each[word + later] for later in (0, 1) for each in inputs]
                sums = thread.add_product("s8.u8", sums, left, side[word : word + 2])
            dots = [dots[0] + sums[:2], dots[1] + sums[2:]]
        as_float = functools.partial(thread.reinterpret, dtype=np.float32)
        return [
            [(as_float(dot) - ROUNDER) * as_float(scale) for dot in own]
            for own, scale in zip(dots, scales, strict=True)
        ]

    def add_group(group: Value, totals: list[list[Value]]) -> list[list[Value]]:
        sides, scales = levels(group), decoder.scales(row, 8, group)
        pairs = (products(tokens[n : n + 2], group, sides) for n in range(0, len(tokens), 2))
        return [
            [old + new * scale for old, new, scale in zip(*own, scales, strict=True)]
            for own in zip(totals, (each for pair in pairs for each in pair), strict=True)
        ]

    def work() -> None:
        first, end = (thread.divide(n * tiling.groups, parts)[0] for n in (part, part + 1))
        totals = thread.loop(first, end, add_group, [[0.0] * 8] * len(tokens))
        count = math.gcd(tiling.rows, 8)
        for choice, own in zip(choices, totals, strict=True):
            for n in range(0, 8, count):
                wanted = (choice >= 0) & (row + n < tiling.rows)
                outputs.store((part, choice, row), own[n : n + count], wanted, n)

    thread.when((matrix >= 0) & (band * WARP < tiling.rows), work)
