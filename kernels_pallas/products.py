"""Packed matrices times int8 activations. Groups are summed exactly, and then in float32.

Each of C choices names a matrix of the stack, or is negative and gives zeros. The inputs have one
row for each choice, or one for each run of C / T consecutive choices.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int, UInt32

from kernels_pallas import decoder
from kernels_pallas.activations import ROUNDER, quantize, rounded
from kernels_pallas.blocks import GroupedBlock, VectorBlock
from kernels_pallas.layout import GROUP, TILE_ROWS, Tiling
from kernels_pallas.triton import Target, below, both, indices, load, store, times_transposed

Stack = UInt32[Array, "N tiles words"]
_WARP_ROWS = 32


def multiply_plainly(
    tiling: Tiling, stack: Stack, matrices: Int[Array, " C"], x: Float[Array, "T N"], distinct: int
) -> Float[Array, "C M"]:
    """The twin. It unpacks each chosen matrix, and multiplies every input by it."""
    x = jnp.repeat(rounded(x), len(matrices) // len(x), axis=0)
    chosen = jnp.unique(matrices, size=min(distinct + 1, len(matrices)), fill_value=-1)

    def add(index: Array, products: Array) -> Array:
        rows = decoder.rows_of(tiling, stack[chosen[index]], jnp.arange(tiling.rows))
        product = jnp.matmul(x, decoder.decode(tiling, *rows).T, precision="highest")
        return jnp.where((matrices == chosen[index])[:, None], product, products)

    first = jnp.int32(chosen[0] < 0)
    zeros = jnp.zeros((len(matrices), tiling.rows))
    return jax.lax.fori_loop(first, first + jnp.sum(chosen >= 0), add, zeros)


def multiply_vectors(
    target: Target,
    block: VectorBlock,
    tiling: Tiling,
    stack: Stack,
    matrices: Int[Array, " C"],
    x: Float[Array, "T N"],
) -> Float[Array, "C M"]:
    """For decode: levels go from the decoder straight into dot products. Choices share nothing."""
    groups = min(block.groups, pl.next_power_of_2(tiling.groups))
    rows = min(block.rows * block.groups // groups, pl.next_power_of_2(stack.shape[1] * TILE_ROWS))
    kernel = functools.partial(_vector_kernel, target, tiling, (groups, rows), len(x))
    result = jax.ShapeDtypeStruct((len(matrices), tiling.rows), jnp.float32)
    grid = pl.cdiv(tiling.rows, rows), len(matrices)
    call = target.launch(kernel, "multiply_vectors", result, grid, block.warps)
    return call(stack, matrices, *quantize(target, x, words=True))


def _vector_kernel(
    target: Target, tiling: Tiling, shape: tuple[int, int], tokens: int, *refs: Any
) -> None:
    stack_ref, matrices_ref, codes_ref, scales_ref, sums_ref, outputs_ref = refs
    (groups, rows), choice = shape, pl.program_id(1)
    matrix, token = matrices_ref[choice], jax.lax.div(choice, len(matrices_ref) // tokens)
    row = pl.program_id(0) * rows + indices(shape, 1)
    reader = decoder.Decoder(target, tiling, stack_ref, matrix, row, indices(shape, 0))

    def add_groups(step: Array, total: Array) -> Array:
        def spread(values: Array) -> Array:
            return jnp.broadcast_to(values[:, None], shape)

        wanted = step * groups + indices((groups,), 0)
        group = jnp.minimum(wanted, tiling.groups - 1)
        words = reader.levels(spread(group), 0) + reader.levels(spread(group), 1)
        scales = decoder.scales(stack_ref, matrix, row, spread(group))
        entry = token * tiling.groups + group
        dot = spread(-tiling.zero * sums_ref[entry])
        for index, word in enumerate(words):
            dot = target.add_dot(dot, word, spread(codes_ref[entry, index]))
        scales *= spread(jnp.where(wanted < tiling.groups, scales_ref[entry], 0))
        return total + dot.astype(jnp.float32) * scales

    steps = (matrix >= 0).astype(jnp.int32) * pl.cdiv(tiling.groups, groups)
    total = jax.lax.fori_loop(0, steps, add_groups, jnp.zeros(shape))
    own = pl.program_id(0) * rows + indices((rows,), 0)
    store(outputs_ref.at[choice, own], jnp.sum(total, axis=0), below(own, tiling.rows, rows))


def multiply_grouped(
    target: Target,
    block: GroupedBlock,
    tiling: Tiling,
    stack: Stack,
    matrices: Int[Array, " C"],
    x: Float[Array, "T N"],
    distinct: int,
) -> Float[Array, "C M"]:
    """For prefill: a matrix is unpacked once for a block of the choices that name it.

    At most `distinct` different matrices are named.
    """
    # Twice the mean load, so that most matrices need one block.
    size = min(block.tokens, max(16, pl.next_power_of_2(2 * len(matrices) // distinct)))
    members, owners = _blocks(matrices, size, distinct)
    warps = max(2, min(block.warps, pl.next_power_of_2(pl.cdiv(tiling.rows, _WARP_ROWS))))
    rows = warps * _WARP_ROWS
    # Blocks of one matrix run side by side, so that only the first finds it outside the L2 cache.
    grid = len(owners), pl.cdiv(tiling.rows, rows)
    parts = max(1, min(block.programs // (grid[0] * grid[1]), tiling.groups // 2))
    kernel = functools.partial(_grouped_kernel, target, tiling, rows, len(matrices) // len(x))
    result = jax.ShapeDtypeStruct((parts, len(matrices), tiling.rows), jnp.float32)
    call = target.launch(kernel, "multiply_grouped", result, (*grid, parts), warps, block.stages)
    products = call(stack, members, owners, *quantize(target, x, words=False))
    return jnp.where(matrices[:, None] < 0, 0, products.sum(axis=0))


def _blocks(
    matrices: Int[Array, " C"], size: int, distinct: int
) -> tuple[Int[Array, "B size"], Int[Array, " B"]]:
    """Blocks of choices with one matrix each, and those matrices. What is unused is negative."""
    count, numbers = len(matrices), jnp.arange(len(matrices), dtype=jnp.int32)
    if distinct == 1:
        wanted = jnp.pad(
            jnp.where(matrices < 0, -1, numbers), (0, -count % size), constant_values=-1
        )
        members = wanted.reshape(-1, size)
        return members, jnp.where(members.max(axis=1) < 0, -1, matrices.max())
    blocks = min(count, pl.cdiv(count, size) + distinct - 1)
    ordered, choices = jax.lax.sort_key_val(matrices, numbers)
    opens_run = (numbers == 0) | (ordered != jnp.roll(ordered, 1))
    place = (numbers - jax.lax.cummax(jnp.where(opens_run, numbers, 0))) % size
    block = jnp.where(ordered < 0, blocks, jnp.cumsum((place == 0) & (ordered >= 0)) - 1)
    members = jnp.full((blocks, size), -1).at[block, place].set(choices, mode="drop")
    return members, jnp.where(members[:, 0] < 0, -1, matrices[members[:, 0]])


def _grouped_kernel(target: Target, tiling: Tiling, rows: int, sharing: int, *refs: Any) -> None:
    stack_ref, members_ref, owners_ref, codes_ref, scales_ref, sums_ref, outputs_ref = refs
    block, first_row, part = pl.program_id(0), pl.program_id(1) * rows, pl.program_id(2)
    matrix, size = owners_ref[block], members_ref.shape[1]

    @pl.when(matrix >= 0)
    def _() -> None:
        choice = members_ref[block, indices((size,), 0)]
        first_entry = jax.lax.div(jnp.maximum(choice, 0), sharing) * tiling.groups
        # A thread takes half a group of two rows. Given one row, Triton would move its levels to
        # the tensor cores a byte at a time.
        row, half = first_row + indices((rows, 2), 0), indices((rows, 2), 1)
        reader = decoder.Decoder(target, tiling, stack_ref, matrix, row, (row >> 1) & 15)
        scaled_row = first_row + indices((rows,), 0)
        # Tensor cores take both sides as signed.
        offset = 128 if sum(max(even + odd) for even, odd in tiling.tables) > 127 else 0

        def add_group(group: Array, total: Array) -> Array:
            words = [word[..., None] for word in reader.levels(group, half)]
            fours = _interleave(words) ^ np.uint32(offset * 0x01010101)
            levels = _interleave([(fours >> 8 * byte).astype(jnp.int8) for byte in range(4)])
            entry = first_entry + group
            codes = codes_ref[entry[:, None], indices((size, GROUP), 1)]
            dot = times_transposed(levels.reshape(rows, GROUP), codes, jnp.int32)
            # A sum is below 2^22, so this converts it faster than the instruction for that does.
            dot += ((offset - tiling.zero) * sums_ref[entry] + ROUNDER.view(np.int32))[None]
            exact = jax.lax.bitcast_convert_type(dot, jnp.float32) - ROUNDER
            scales = decoder.scales(stack_ref, matrix, scaled_row, group)
            return total + exact * (scales[:, None] * scales_ref[entry][None])

        first, end = (jax.lax.div(n * tiling.groups, len(outputs_ref)) for n in (part, part + 1))
        total = jax.lax.fori_loop(first, end, add_group, jnp.zeros((rows, size)))
        own = first_row + indices(total.shape, 0)
        owner = jnp.broadcast_to(choice[None], total.shape)
        # The interpreter writes old values back where the mask is clear, so those aim at no row.
        view = outputs_ref.at[part, jnp.where(owner < 0, outputs_ref.shape[1], owner), own]
        store(view, total, both(owner >= 0, below(own, tiling.rows, rows)))


def _interleave(parts: Sequence[Array]) -> Array:
    """Column n·j + i is column j of the i-th of n parts. Triton can only join two at a time."""
    if len(parts) == 1:
        return parts[0]
    pairs = jnp.stack([_interleave(parts[::2]), _interleave(parts[1::2])], axis=-1)
    return pairs.reshape(*pairs.shape[:-2], -1)


def multiply_floats(
    target: Target, stack: Float[Array, "L M N"], index: Array, x: Float[Array, "T N"]
) -> Float[Array, "T M"]:
    """One float32 matrix of a stack, which is read where it lies."""
    many = len(x) >= 16
    shape = (16, 16, 64) if many else (pl.next_power_of_2(len(x)), 1, 1024)
    result = jax.ShapeDtypeStruct((len(x), stack.shape[1]), jnp.float32)
    grid = pl.cdiv(len(x), shape[0]), pl.cdiv(stack.shape[1], shape[1])
    kernel = functools.partial(_float_kernel, shape)
    return target.launch(kernel, "multiply_floats", result, grid, warps=4)(stack, index[None], x)


def _float_kernel(shape: tuple[int, int, int], *refs: Any) -> None:
    (tokens, rows, columns), (stack_ref, index_ref, x_ref, outputs_ref) = shape, refs
    first_token, first_row = pl.program_id(0) * tokens, pl.program_id(1) * rows

    def read(view: Any, first: Array, count: int, step: Array) -> Array:
        own = jnp.minimum(first + indices((count, columns), 0), view.shape[-2] - 1)
        column = step * columns + indices((count, columns), 1)
        place = (index_ref[0], own, column) if view is stack_ref else (own, column)
        return load(view.at[place], below(column, view.shape[-1], columns))

    def add_columns(step: Array, total: Array) -> Array:
        x, weights = read(x_ref, first_token, tokens, step), read(stack_ref, first_row, rows, step)
        if rows == 1:
            return total + jnp.sum(x * weights, axis=1, keepdims=True)
        return total + times_transposed(x, weights, jnp.float32)

    steps = pl.cdiv(x_ref.shape[1], columns)
    total = jax.lax.fori_loop(0, steps, add_columns, jnp.zeros((tokens, rows)))
    token, row = first_token + indices(total.shape, 0), first_row + indices(total.shape, 1)
    inside = both(below(token, len(x_ref), tokens), below(row, stack_ref.shape[1], rows))
    store(outputs_ref.at[token, row], total, inside)
