"""The Pallas kernels, interpreted, against their twins; and the twins against the reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packing import random_stack, unpack

from kernels_pallas import products
from kernels_pallas.attention import Attending
from kernels_pallas.blocks import AttentionBlock, Blocks, GroupedBlock, VectorBlock
from kernels_pallas.kernels import Kernels
from kernels_pallas.triton import Target
from moejax.backends.reference import ReferenceBackend
from moejax.resplit.codebooks import distinct_formats
from moejax.resplit.formats import Format, Layout, Packed, Plane
from moejax.resplit.synthetic import random_matrices

# Small, so that small arrays take several blocks and parts.
BLOCKS = Blocks(VectorBlock(32, 2, 1), GroupedBlock(16, 64, 2, 1), AttentionBlock(16, 32, 24, 1, 1))
INTERPRETED, TWIN = Kernels("interpret", BLOCKS), Kernels("twin", BLOCKS)
ODD_BYTES = Format((Plane(8, (tuple(range(255, 15, -15)),) * 2),), zero=100)
FORMATS = distinct_formats() | {"odd levels above 127": ODD_BYTES}


def multiply(kernels, stack, matrices, x):
    words, layout = stack.data.view(np.uint32), stack.layout.tiling
    return np.asarray(kernels.multiply(layout, words, np.int32(matrices), x, distinct=len(words)))


def assert_alike(actual, expected):
    """A near-tie may round an input the other way, which moves a few rows by a little."""
    size = np.linalg.norm(expected, axis=-1)
    miss = np.linalg.norm(actual - expected, axis=-1)
    assert (miss <= 2e-3 * size).all()
    assert np.median(miss) <= 1e-5 * np.median(size)


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (i % 3 != 2)) for i, n in enumerate(FORMATS)],
)
def test_every_format_at_odd_widths(name):
    layout = Layout(75, 600, FORMATS[name])
    stack, x = Packed(random_matrices(layout, 3), layout), gaussian(5, 600)
    matrices = [[2, -1, 0], [0, 2, -1], [2, 0, -1], [-1, -1, -1], [0, 2, 2]]  # Matrix 1 is idle.
    expected = multiply(TWIN, stack, matrices, x)
    assert_alike(
        expected[:, 0][[0, 2]], jax.jit(ReferenceBackend(True).ops.linear)(stack, 2, x)[::2][:2]
    )
    assert_alike(multiply(INTERPRETED, stack, matrices, x), expected)
    assert_alike(multiply(INTERPRETED, stack, matrices[:1], x[:1]), expected[:1])


def test_loads_from_idle_experts_to_all_tokens_on_one():
    stack, x = random_stack(4, 33, 96), gaussian(37, 2, 96)
    x[3], x[4] = 0, 1e6
    mixed = np.random.default_rng(0).integers(-1, 4, (37, 2))
    for matrices in (mixed, np.full((37, 2), 3), np.full((37, 2), -1)):
        assert_alike(multiply(INTERPRETED, stack, matrices, x), multiply(TWIN, stack, matrices, x))
    one = Packed(stack.data[:1], stack.layout)
    mixed = np.minimum(mixed, 0)
    assert_alike(multiply(INTERPRETED, one, mixed, x), multiply(TWIN, one, mixed, x))


@settings(max_examples=50)
@given(st.lists(st.integers(-1, 4), min_size=40, max_size=40))
def test_blocks_hold_each_wanted_choice_once(matrices):
    matrices = np.int32(matrices)
    members, owners = map(
        np.asarray, jax.jit(products._blocks, static_argnums=(1, 2))(matrices, 4, 5)
    )
    assert sorted(members[members >= 0]) == np.flatnonzero(matrices >= 0).tolist()
    assert ((matrices[members] == owners[:, None]) | (members < 0)).all()
    assert (owners >= 0).sum() == np.ceil(np.bincount(matrices[matrices >= 0]) / 4).sum()


def test_the_emulated_instructions_follow_the_ptx_manual():
    target, words = Target(interpret=True), lambda *values: jnp.array(values, jnp.uint32)
    picked = target.pick_bytes(words(0x83020100), 0x07060504, words(0xFFFF_B873))
    assert picked.tolist() == [0xFF_00_07_83]
    total = target.add_dot(
        jnp.int32([5]), words(0xFF_00_02_01), words(0x80_7F_FF_03).view(jnp.int32)
    )
    assert total.tolist() == [5 + 1 * 3 + 2 * -1 + 255 * -128]


@pytest.mark.parametrize("tokens", [1, 3, 19])
def test_float_products(tokens):
    stack, x = gaussian(2, 7, 1100), gaussian(tokens, 1100)
    product = INTERPRETED.multiply_floats(stack, jnp.int32(1), x)
    np.testing.assert_allclose(product, x @ stack[1].T, atol=2e-3)


def test_rows():
    stack, rows = random_stack(1, 75, 161, "6"), np.int32([74, 0, 17])
    found = jax.jit(TWIN.rows, static_argnums=0)(
        stack.layout.tiling, stack.data.view(np.uint32), rows
    )
    np.testing.assert_allclose(found, unpack(stack.layout, stack.data[0])[rows], atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "sequence", "position"),
    [
        ("plain", [1, -1, 0], [140, 7, 0]),
        ("sliding", [0] * 11 + [-1] + [1] * 9, [*range(120, 131), 0, *range(9)]),
        ("latent", [0] * 11 + [-1] + [1] * 9, [*range(120, 131), 0, *range(9)]),
    ],
)
def test_attention_reads_only_what_is_filled(kind, sequence, position):
    page, sharing = (1, 128, 48) if kind == "latent" else (2, 128, 16), 3
    table, pages = np.int32([[2, 0], [3, 1]]), gaussian(2, 2, 4, *page).astype(np.float16)
    pages[0] = np.nan
    for index in (0, 1):
        filled = np.max(position, where=np.equal(sequence, index), initial=0) + 1
        for place in range(filled, 256):
            pages[1, :, table[index, place // 128], :, place % 128] = np.nan
    queries = gaussian(len(sequence), 2, sharing, 16, seed=1).astype(np.float16) / 2
    job = Attending(pages, np.int32(1), table, queries, np.int32(sequence), np.int32(position))
    if kind == "sliding":
        job = job._replace(earliest=np.maximum(job.position - 6, 0))
    if kind == "latent":
        job = job._replace(rotary_queries=gaussian(len(sequence), 2, 3, 32).astype(np.float16) / 4)
    expected = TWIN.attend(job)
    assert np.isfinite(expected).all() and not np.any(expected[sequence.index(-1)])
    np.testing.assert_allclose(INTERPRETED.attend(job), expected, atol=2**-9)


def test_bad_blocks_and_modes_are_refused():
    with pytest.raises(ValueError, match="rows must be a power of two"):
        dataclasses.replace(BLOCKS.vector, rows=48)
    with pytest.raises(ValueError, match="not as 'cuda'"):
        Kernels("cuda", BLOCKS)
