"""The kernels against their twins, and the twins against the reference.

Here the kernels are interpreted. tests/gpu runs the same tests on their PTX.
"""

import dataclasses
import math

import numpy as np
import pytest
from packing import random_stack

from kernels_pallas.activations import stood_for
from kernels_pallas.attention import MISFIT, PADDING, Attending
from kernels_pallas.blocks import AttentionBlock, Blocks, GroupedBlock, VectorBlock
from kernels_pallas.heads import HeadNorms, Heads
from kernels_pallas.kernels import Kernels
from moejax.backends.hybrid.memory import device_entry
from moejax.backends.reference import ReferenceOps
from moejax.models.activation import SWIGLU, TANH_GELU, Activation
from moejax.models.router import Router
from moejax.models.shapes import PAGE, UNLIMITED, Pages
from moejax.resplit.codebooks import distinct_formats
from moejax.resplit.formats import Format, Layout, Packed, Plane, decode
from moejax.resplit.rotation import rotate
from moejax.resplit.synthetic import random_matrices
from moejax.vexpert.division import level, mean_load

# Small, so that small arrays take several blocks and parts.
BLOCKS = Blocks(VectorBlock(32, 8, 4), GroupedBlock(16, 8, 4, 2), AttentionBlock(128, 32, 6, 4, 2))
TWIN = Kernels("twin", BLOCKS)
ODD_BYTES = Format((Plane(8, (tuple(range(255, 15, -15)),) * 2),), zero=100)
FORMATS = distinct_formats() | {"odd levels above 127": ODD_BYTES}
EPSILON = 2.0**-23


@pytest.fixture
def kernels():
    return Kernels("interpret", BLOCKS)


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_alike(actual, expected, terms):
    """Rows of float32 sums of so many terms, added in two orders."""
    miss, size = (np.linalg.norm(x, axis=-1) for x in (actual - expected, expected))
    assert (miss <= 4 * math.sqrt(terms) * EPSILON * size).all()


def assert_rounded(x, expected, terms):
    """The values are right, and the codes the nearest that there are."""
    assert_alike(x.values, expected, terms)
    exact = np.asarray(rotate(x.values.reshape(len(x.codes), -1))).reshape(len(x.codes), -1, 128)
    step = np.abs(exact).max(axis=2, keepdims=True) / 127
    miss = np.abs(np.reshape(stood_for(x), exact.shape) - exact)
    assert (miss <= step * (0.5 + 127 * 16 * EPSILON)).all()
    np.testing.assert_array_equal(x.factors[..., 1], np.asarray(x.codes).view(np.int8).sum(axis=2))
    assert not np.any(x.codes[:, -1]) and not np.any(x.factors[:, -1]) and not np.any(x.tally)


@pytest.mark.parametrize("shape", [(1, 1000), (3, 2, 65)], ids=str)
def test_rounding(kernels, shape):
    x = gaussian(*shape) * np.geomspace(1e-6, 1e6, shape[0], dtype=np.float32).reshape(
        -1, *[1] * (len(shape) - 1)
    )
    x[..., 256:384] = 0
    for each in (kernels, TWIN):
        assert_rounded(each.round(x), x, 1)


@pytest.mark.parametrize("width", [1100, 75])
def test_norms(kernels, width):
    operands = gaussian(2, width, seed=1), np.int32(1), gaussian(3, width), 0.01
    expected, norms = ReferenceOps.rms_norm(*operands)
    for each in (kernels, TWIN):
        x, found = each.normalise(*operands)
        assert_rounded(x, expected, width)
        assert_alike(found, norms, width)


@pytest.mark.parametrize("activation", [SWIGLU, TANH_GELU, Activation(1.702, 0, 1.5, 1)], ids=str)
def test_activations(kernels, activation):
    gate_up = 2 * gaussian(2, 3, 2 * 140)
    gate_up[0, 0, :2] = -200, 200
    assert_rounded(kernels.activate(activation, gate_up), activation(gate_up), 16)


def assert_products(kernels, stack, matrices, x):
    layout, matrices, x = stack.layout, np.int32(matrices), TWIN.round(x)
    operands = layout.tiling, stack.data.view(np.uint32), matrices, x
    weights = np.stack([decode(layout, each)[: layout.rows] for each in stack.data])
    inputs = np.float64(stood_for(x)).reshape(len(matrices), -1, weights.shape[2], 1)
    expected = (weights[matrices] @ inputs)[..., 0] * (matrices >= 0)[..., None]
    for each in (kernels, TWIN):
        assert_alike(each.multiply(*operands, distinct=len(weights)), expected, layout.columns)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (i % 3 != 2)) for i, n in enumerate(FORMATS)],
)
def test_every_format_at_odd_widths(kernels, name):
    layout = Layout(75, 1100, FORMATS[name])
    stack, x = Packed(random_matrices(layout, 3), layout), gaussian(5, 1100)
    matrices = [[2, -1, 0], [0, 2, -1], [2, 0, -1], [-1, -1, -1], [0, 2, 2]]  # Matrix 1 is idle.
    assert_products(kernels, stack, matrices, x)
    assert_products(kernels, stack, matrices[:1], x[:1])


def test_loads_from_idle_experts_to_all_tokens_on_one(kernels):
    stack, x = random_stack(4, 33, 96), gaussian(37, 2, 96)
    x[3], x[4] = 0, 1e6
    mixed = np.random.default_rng(0).integers(-1, 4, (37, 2))
    for matrices in (mixed, np.full((37, 2), 3), np.full((37, 2), -1)):
        assert_products(kernels, stack, matrices, x)
    assert_products(kernels, stack, mixed[:2], x[:2])


@pytest.mark.parametrize("shape", [(1, 3), (5,), (37, 2)], ids=["vectors", "one block", "unpacked"])
def test_dense_products(kernels, shape):
    stack, x = random_stack(6, 140, 300), TWIN.round(gaussian(*shape, 300))
    heads, words = math.prod(shape[1:]), stack.data.view(np.uint32)
    matrices = np.tile(heads + np.arange(heads, dtype=np.int32), (shape[0], 1))
    expected = TWIN.multiply(stack.layout.tiling, words, matrices, x, distinct=heads)
    for each in (kernels, TWIN):
        found = each.multiply_dense(stack.layout.tiling, words, np.int32(1), x)
        assert_alike(found, expected.reshape(*shape, -1), 300)


@pytest.mark.parametrize(("tokens", "rows", "width"), [(1, 7, 1100), (7, 387, 75)])
def test_float_products(kernels, tokens, rows, width):
    stack, x = gaussian(2, rows, width), gaussian(tokens, width)
    assert_alike(kernels.multiply_floats(stack, np.int32(1), x), np.float64(x) @ stack[1].T, width)


@pytest.mark.parametrize(
    ("router", "count", "chosen"),
    [
        (Router(), 128, 8),
        (Router(renormalise=False, scale=3.0, groups=3, kept_groups=2), 45, 32 - 2),
        (Router(sigmoid=True, scale=2.5, groups=8, kept_groups=4), 256, 8),
        (Router(sigmoid=True, renormalise=False), 5, 2),
        (Router(root_softplus=True, renormalise=False, scale=1.5), 40, 32),
        (Router(logit_bias=True, renormalise=False), 40, 4),
    ],
    ids=str,
)
def test_routing(kernels, router, count, chosen):
    """Sums of these are exact, and experts 1 and 3 tie."""
    random = np.random.default_rng(0)
    stack = np.float32(random.integers(-999, 999, (2, count, 40)) / 2048)
    x, bias = np.float32(random.integers(-2, 3, (6, 40))), gaussian(2, count) / 10
    stack[:, 3], bias[:, 3] = stack[:, 1], bias[:, 1]
    x[5] *= 16  # Some scores are then far below float32's precision beside 1.
    bias = bias if router.steered or router.logit_bias else None
    operands = router, chosen, stack, bias, np.int32(1), x
    experts, *rest = kernels.route(*operands)
    expected = ReferenceOps().route(*operands)
    np.testing.assert_array_equal(experts, expected.experts)
    for found, right in zip(rest, expected[1:], strict=True):
        assert_alike(found, right, count)
    x[2] = np.nan
    experts, weights, _ = map(np.asarray, kernels.route(*operands))
    assert np.isnan(weights[2]).all() and ((experts >= 0) & (experts < count)).all()


TABLE = np.int32([[2, 0], [3, 1]])


@pytest.mark.parametrize(
    ("shape", "half", "normed"),
    [
        (Pages(2, 2, (80,)), 12, True),
        (Pages(3, 2, (16,)), 8, False),
        (Pages(1, 1, (40, 6)), 3, False),
    ],
    ids=["normed", "plain", "latent"],
)
def test_heads_are_stored(kernels, shape, half, normed):
    sequence, position = np.int32([[1, -1, 0, 2, 0, 0], [140, 7, 0, 3, 256, -1]])
    qkv = gaussian(6, (3 + shape.planes) * shape.heads, sum(shape.widths))
    qkv[0, -1, -1] = 1e6
    gains = gaussian(2, qkv.shape[2], seed=1), gaussian(2, qkv.shape[2], seed=2)
    norms = HeadNorms(gains, np.int32(1), 0.01) if normed else None
    angles = gaussian(6, half)
    rotary = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    job = Heads(qkv, rotary, norms, np.int32([1]), TABLE, sequence, position, 0.3, UNLIMITED)
    pages = np.full((2, shape.heads, 4, *device_entry(shape).shape), 7, np.float16)
    found, expected = kernels.store_heads(job, pages), TWIN.store_heads(job, pages)
    for each in (found, expected):
        assert each.sequence.tolist() == [1, PADDING, 0, MISFIT, MISFIT, MISFIT]
        assert np.any(each.pages != 7, axis=5).sum() == 2 * shape.heads * shape.planes
    for name in ("pages", "queries"):  # Within one step of float16, also where terms cancel.
        pair = (np.float32(getattr(each, name)) for each in (found, expected))
        np.testing.assert_allclose(*pair, rtol=2**-10, atol=64 * EPSILON)


PROMPTS = [0] * 11 + [PADDING, MISFIT] + [1] * 9, [*range(120, 131), 0, 5, *range(9)]
DECODE = [1, PADDING, 0, MISFIT], [200, 7, 0, 3]


@pytest.mark.parametrize(
    ("shape", "sharing", "tokens"),
    [
        (Pages(2, 2, (128,)), 3, DECODE),
        (Pages(2, 2, (12,), window=7), 3, PROMPTS),
        (Pages(1, 2, (64,), window=70), 18, DECODE),
        (Pages(1, 2, (256,)), 2, PROMPTS),
        (Pages(1, 2, (512,)), 8, DECODE),
        (Pages(1, 1, (512, 64)), 3, DECODE),
        (Pages(1, 1, (200, 16)), 3, DECODE),
        (Pages(1, 1, (32, 32)), 3, PROMPTS),
    ],
    ids=lambda each: each.widths if isinstance(each, Pages) else "",
)
def test_attention_reads_only_what_is_visible(kernels, shape, sharing, tokens):
    (sequence, position), entry = np.int32(tokens), device_entry(shape).shape
    pages = np.full((2, shape.heads, 4, *entry), np.nan, np.float16)
    for own, last in zip(sequence, position, strict=True):
        for place in range(max(last + 1 - shape.window, 0), last + 1) if own >= 0 else ():
            values = gaussian(shape.heads, shape.planes, entry[2], seed=2 * place + own)
            pages[1, :, TABLE[own, place // PAGE], :, place % PAGE] = values.clip(-2, 2)
    queries = np.float16(gaussian(len(sequence), shape.heads, sharing, entry[2]) / entry[2] ** 0.5)
    job = Attending(pages, np.int32([1]), TABLE, 2 * queries, sequence, position, shape.widths[0])
    job = dataclasses.replace(job, window=shape.window)
    (found, logs), (expected, expected_logs) = kernels.attend(job), TWIN.attend(job)
    expected = np.asarray(expected.values)
    np.testing.assert_allclose(logs, expected_logs, atol=4 * entry[2] * EPSILON)
    assert (
        np.isfinite(expected[sequence != MISFIT]).all() and not expected[sequence == PADDING].any()
    )
    assert np.isnan(expected[sequence == MISFIT]).all()
    # Each weight is rounded to float16, and no value is above 2.
    np.testing.assert_allclose(found.values, expected, atol=2 * 2**-11, equal_nan=True)


@pytest.mark.parametrize("width", [2500, 77])
def test_where_top_k_and_top_p_cut(kernels, width):
    """Sums of these are exact, and many are equal."""
    top_k, top_p = np.int32([0, 1, 40, 0, 40, 9999, 0]), np.float32([1, 1, 1, 0.5, 0.75, 1, 1e-30])
    odds = np.float32(np.random.default_rng(0).integers(0, 1024, (7, width)) / 1024)
    odds[:, 5] = 1
    expected = []
    for row, k, p in zip(odds, top_k, top_p, strict=True):
        kept = row[[not k or (row > x).sum() < k for x in row]]
        expected.append(min(x for x in kept if p == 1 or kept[kept > x].sum() < p * kept.sum()))
    for each in (kernels, TWIN):
        least = np.asarray(each.least_kept(odds, top_k, top_p))
        np.testing.assert_array_equal(odds >= least[:, None], odds >= np.c_[expected])


@pytest.mark.parametrize("devices", [3, 37])
def test_levelling_makes_the_same_moves(kernels, devices):
    for seed in range(3):
        random = np.random.default_rng(seed)
        homes = np.arange(2 * devices).reshape(devices, 2)
        away = (homes[:, :1] + random.integers(2, 2 * devices, (devices, 1))) % (2 * devices)
        held = np.int32(np.c_[homes, np.where(random.random(away.shape) < 0.8, away, -1)])
        tokens = np.int32(random.exponential(50 * 1000**seed / devices, held.shape) * (held >= 0))
        expected = level(tokens, held, line := mean_load(tokens))
        np.testing.assert_array_equal(kernels.level(tokens, held, line), expected)
        assert seed or (expected != tokens).any()
    np.testing.assert_array_equal(kernels.level(tokens, held, np.int32(2**30)), tokens)
