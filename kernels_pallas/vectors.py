"""Products for decode: each choice reads its matrix once, and levels never leave the registers.

A thread has a few rows of one group. It uses the tensor cores for dot products of its own: of the
eight right rows of an `mma`, row 2s has the inputs of the lanes 4q + s, and zeros for the others.
One instruction then takes 16 bytes from each thread, where `dp4a` takes four.
"""

import functools

import numpy as np
from jaxtyping import Array, Float

from kernels_pallas.blocks import VectorBlock
from kernels_pallas.decoder import WORDS, Decoder
from kernels_pallas.layout import Tiling
from kernels_pallas.products import Product, first_matrix
from kernels_pallas.threads import (
    Launch,
    Memory,
    Runner,
    Thread,
    Value,
    ceil_div,
    floats,
    power_of_two,
)

_MOST_WORDS = 64  # Of codes, in a thread's registers.


def multiply(run: Runner, block: VectorBlock, job: Product) -> Float[Array, "C M"]:
    tiling, warps = job.tiling, max(block.warps, 4)
    own = 4 if 4 * tiling.lines <= _MOST_WORDS else 2
    # A warp takes four groups of 8 · own rows. A program has bands of warps that lie side by side.
    sides = min(ceil_div(min(block.groups, power_of_two(tiling.groups)), 4), warps)
    bands = max(min(block.rows // (8 * own), warps // sides), ceil_div(4, sides))
    rows, count = 8 * own * bands, len(job.matrices)
    launch = Launch(
        "multiply_vectors",
        functools.partial(_kernel, tiling, job.distinct, job.sharing, own, sides),
        (count, ceil_div(tiling.rows, rows)),
        sides * bands,
        [floats(count, tiling.rows)],
        [floats(4 * sides, rows)],
    )
    matrices = None if isinstance(job.matrices, np.ndarray) else job.matrices  # Then 0, 1, 2...
    return run(launch, job.stack, job.layer, matrices, job.x.codes, job.x.factors)[0]


def _kernel(
    tiling: Tiling,
    distinct: int,
    sharing: int,
    own: int,
    sides: int,
    thread: Thread,
    *memories: Memory,
) -> None:
    stack, layer, matrices, codes, factors, outputs, partial = memories
    (choice, program), xp, groups = thread.program, thread.xp, tiling.groups
    (band, side), (quad, slot) = thread.divide(thread.warp, sides), thread.divide(thread.lane, 4)
    rows, place = partial.shape[1], (8 * band + quad) * own
    matrix = thread.divide(choice, distinct)[1] if matrices is None else matrices[choice]
    token, row = thread.divide(choice, sharing)[0], program * rows + place
    decoder = Decoder(thread, tiling, stack, first_matrix(layer, distinct) + matrix)

    def add_groups(first: Value, totals: list[Value]) -> list[Value]:
        group = xp.minimum(first + slot, groups)  # Past the last, the inputs are zeros.
        stored = xp.minimum(group, groups - 1)
        levels, scales = decoder.levels(row, own, stored), decoder.scales(row, own, stored)
        inputs = codes.load((token, xp.where(quad == 2 * slot, group, groups), 0), WORDS)
        scale, total = factors.load((token, group, 0), 2)
        pairs = [[0] * 4] * (own // 2)
        for word in range(0, WORDS, 2):
            early, late = ([next(each) for each in levels] for _ in range(2))
            for pair in range(own // 2):
                two = slice(2 * pair, 2 * pair + 2)
                for left in zip(*early[two], *late[two], strict=True):
                    right = inputs[word : word + 2]
                    pairs[pair] = thread.add_product("u8.s8", pairs[pair], left, right)
        dots = [dot - tiling.zero * total for pair in pairs for dot in pair[::2]]
        scale = thread.reinterpret(scale, np.float32)
        return [
            old + dot.astype(np.float32) * (factor * scale)
            for old, dot, factor in zip(totals, dots, scales, strict=True)
        ]

    end = xp.where(matrix < 0, 0, groups)
    totals = thread.loop(4 * side, end, add_groups, [0.0] * own, 4 * sides)
    partial.store((4 * side + slot, place), totals)
    thread.barrier(thread.threads)

    def write() -> None:
        total = sum(partial[n, thread.index] for n in range(4 * sides))
        outputs.store((choice, program * rows + thread.index), [total])

    thread.when(thread.index < xp.minimum(rows, tiling.rows - program * rows), write)
