"""What the kernels are built from, and that the interpreter catches a kernel's mistakes."""

import dataclasses

import jax
import numpy as np
import pytest
import test_device_kernels as cases
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import random_stack, unpack

from kernels_pallas import blocks, grouped, instructions, interpreter
from kernels_pallas.kernels import Kernels
from kernels_pallas.threads import Launch, words
from moejax.backends.hybrid.block_table import blocks_for
from moejax.models.shapes import Pages

TWIN = Kernels("twin", blocks_for(80))


@settings(max_examples=50)
@given(st.lists(st.integers(-1, 4), min_size=40, max_size=40))
def test_blocks_hold_each_wanted_choice_once(matrices):
    matrices = np.int32(matrices)
    members, owners = map(
        np.asarray, jax.jit(grouped._blocks, static_argnums=(1, 2))(matrices, 4, 5)
    )
    assert sorted(members[members >= 0]) == np.flatnonzero(matrices >= 0).tolist()
    assert ((matrices[members] == owners[:, None]) | (members < 0)).all()
    assert (owners >= 0).sum() == np.ceil(np.bincount(matrices[matrices >= 0]) / 4).sum()


def any_sizes(kind):
    limits = {field.name: blocks._LIMITS[field.name] for field in dataclasses.fields(kind)}
    sizes = {
        name: st.sampled_from([1 << n for n in range(13) if least <= 1 << n <= most])
        for name, (least, most) in limits.items()
    }
    return st.builds(kind, **sizes)


@settings(max_examples=4)
@given(*map(any_sizes, [blocks.VectorBlock, blocks.GroupedBlock, blocks.AttentionBlock]))
def test_any_sizes_in_a_table_of_blocks_give_the_same_results(vector, many, attention):
    kernels = Kernels("interpret", blocks.Blocks(vector, many, attention))
    stack, x = random_stack(2, 300, 1100), cases.gaussian(70, 1100)
    for tokens in (1, 70):
        cases.assert_products(kernels, stack, np.arange(tokens)[:, None] % 2, x[:tokens])
    for shape in Pages(1, 2, (32,)), Pages(1, 1, (256, 32)):
        cases.test_attention_reads_only_what_is_visible(kernels, shape, 3, cases.PROMPTS)


def test_picking_bytes_follows_the_ptx_manual():
    operands = np.uint32([[0x83020100], [0x07060504], [0xFFFF_B873]]).view(np.int32)
    assert instructions.pick_bytes(*operands).view(np.uint32).tolist() == [0xFF_00_07_83]


@pytest.mark.parametrize(("kinds", "per_word"), [("f16.f16", 2), ("u8.s8", 4), ("s8.u8", 4)])
def test_matrix_products_follow_the_ptx_manual(kinds, per_word):
    """Its figures of the fragments of m16n8k16 and m16n8k32, element by element."""
    types = [{"f16": np.float16, "u8": np.uint8, "s8": np.int8}[k] for k in kinds.split(".")]
    random, depth = np.random.default_rng(0), 8 * per_word
    a = random.integers(-99, 99, (16, depth)).astype(types[0])
    b = random.integers(-99, 99, (depth, 8)).astype(types[1])
    group, thread = (each[:, None] for each in divmod(np.arange(32), 4))
    i = np.arange(4 * per_word)
    left = a[
        group + i // per_word % 2 * 8,
        thread * per_word + i % per_word + i // (2 * per_word) * depth // 2,
    ]
    i = np.arange(2 * per_word)
    right = b[thread * per_word + i % per_word + i // per_word * depth // 2, group]
    i = np.arange(4)
    expected = (np.float64(a) @ b)[group + i // 2 * 8, 2 * thread + i % 2] + 1
    ones = np.ones((4, 32), np.float32 if per_word == 2 else np.int32)
    found = instructions.add_product(kinds, ones, left.view(np.int32).T, right.view(np.int32).T)
    np.testing.assert_array_equal(np.transpose(found), expected)


def _races(thread, result, room):
    room.store((thread.index,), [1])
    thread.barrier(32)
    room[thread.index ^ 32]


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda thread, result, _: result.store((thread.index + 1,), [0]), "out of range"),
        (lambda thread, result, _: result.load((2,), 4), "misaligned"),
        (lambda t, *_: t.when(t.lane < 9, lambda: t.shuffle(t.lane, 0)), "only some of 32"),
        (_races, "no barrier between"),
    ],
)
def test_the_interpreter_catches(kernel, message):
    with pytest.raises(Exception, match=message):
        np.asarray(interpreter.run(Launch("wrong", kernel, (1,), 4, [words(128)], [words(128)]))[0])


def test_rows():
    stack, rows = random_stack(1, 75, 161, "6"), np.int32([74, 0, 17])
    found = jax.jit(TWIN.rows, static_argnums=0)(
        stack.layout.tiling, stack.data.view(np.uint32), rows
    )
    np.testing.assert_allclose(found, unpack(stack.layout, stack.data[0])[rows], atol=1e-6)


def test_bad_blocks_and_modes_are_refused():
    with pytest.raises(ValueError, match="rows must be a power of two"):
        dataclasses.replace(TWIN.blocks.vector, rows=48)
    with pytest.raises(ValueError, match="not as 'cuda'"):
        Kernels("cuda", TWIN.blocks)
