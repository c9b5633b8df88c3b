"""The device's operations for sparse attention, recurrences and tables, against the reference's.

Here the kernels are interpreted. tests/gpu runs the same tests on their PTX.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_device_kernels import BLOCKS, EPSILON, TWIN, assert_alike, gaussian

from host_ffi import Host
from host_ffi.exchange import DONE, FAILED, Link
from kernels_pallas import choosing
from kernels_pallas.kernels import Kernels
from moejax.backends.hybrid.memory import Division, device_entry
from moejax.backends.hybrid.ops import DeviceOps
from moejax.backends.reference import ReferenceOps
from moejax.models.backend import NOTHING
from moejax.models.batch import Batch
from moejax.models.cache import LayerState
from moejax.models.shapes import PAGE, Fixed, Pages
from moejax.models.tables import encode_rows, open_table

REFERENCE = ReferenceOps(emulate_rounding=True)
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def kernels():
    return Kernels("interpret", BLOCKS)


def on_device(kernels):
    return DeviceOps(kernels, Link(Host.choose(), 60), Division(2, 1))


def batch_of(sequence, position):
    sequence, position = np.int32(sequence), np.int32(position)
    return Batch(0 * sequence, sequence, position, 0 * sequence)


def run_on_pages(ops, shape, entries, table, call):
    """`call(ops, state)` on pages that have these entries in layer 1, and NaN in layer 0."""
    entry = ops.entry(shape)
    pages = np.zeros((2, *entries.shape[:2], *entry.shape), entry.dtype)
    pages[0], pages[1, ..., : entries.shape[-1]] = np.nan, entries
    return jax.device_get(
        jax.jit(lambda p: call(ops, LayerState(shape, p, jnp.array(table), 1)))(pages)
    )


@pytest.mark.parametrize(
    ("shape", "sharing", "half", "slots"),
    [
        (Pages(2, 2, (24,)), 12, 4, 70),
        (Pages(1, 1, (200,), stride=4), 24, 0, 4200),
        pytest.param(Pages(1, 1, (512,), stride=PAGE), 64, 0, 3, marks=exhaustive),
        pytest.param(Pages(2, 2, (256,)), 12, 32, 600, marks=exhaustive),
    ],
    ids=str,
)
def test_attention_to_chosen_entries(kernels, shape, sharing, half, slots):
    """Token 1 is padding, token 3 sees nothing, and token 4 does not fit."""
    random, width = np.random.default_rng(0), shape.widths[0]
    batch = batch_of([1, -1, 0, 0, 0, 1], [383, 7, 254, 255, 384, 382])
    chosen = np.full((6, slots), -3, np.int32)
    for token in (0, 1, 2, 5):
        written = (batch.position[token] + 1) // shape.stride
        own = np.r_[written - 1 : written, random.permutation(max(written - 1, 0))][:67][:slots]
        chosen[token, random.permutation(slots)[: len(own)]] = own
    qkv = gaussian(6, (sharing + shape.planes) * shape.heads, width).clip(-2, 2)
    entries = gaussian(shape.heads, 6, shape.planes, shape.rows, width, seed=1).clip(-2, 2)
    angles, table = gaussian(6, half), np.int32([[2, 0, 5], [3, 1, 4]])
    rotary = np.stack([np.cos(angles), np.sin(angles)], axis=1)

    def attend(ops, state):
        return ops.attend(state, batch, qkv, rotary, width**-0.5, chosen)

    expected = run_on_pages(REFERENCE, shape, np.float16(entries), table, attend)
    assert np.isnan(expected.heads[4]).all() and not expected.heads[[1, 3]].any()
    for each in (kernels, TWIN):
        heads, logs, pages = run_on_pages(on_device(each), shape, entries, table, attend)
        # Queries and weights are rounded to float16, and no value is above 2.
        np.testing.assert_allclose(heads.values, expected.heads, atol=4 * 2**-10)
        np.testing.assert_allclose(logs[[0, 2, 5]], expected.logs[[0, 2, 5]], atol=2 * 2**-10)
        assert (logs[[1, 3]] <= NOTHING).all()
        np.testing.assert_allclose(pages[..., :width], expected.pages, atol=2**-9)


@pytest.mark.parametrize(
    ("heads", "width", "stride", "columns", "count"),
    [
        (3, 10, 1, 34, 700),
        (11, 128, 8, 5, 7),
        pytest.param(64, 256, 4, 3, 200, marks=exhaustive),
        pytest.param(4, 40, PAGE, 9, 1, marks=exhaustive),
    ],
)
def test_the_choice_of_entries(kernels, monkeypatch, heads, width, stride, columns, count):
    """Scores of these are exact, and many are equal. The step is scored in pieces."""
    monkeypatch.setattr(choosing, "MOST_SCORES", 18 * 34 * PAGE)
    random, shape = np.random.default_rng(0), Pages(1, 1, (width,), stride=stride)
    end = columns * PAGE
    batch = batch_of([1, -1] + [0, 2] * 16 + [0], [end - 1, 9, *np.arange(33) // 2 + 40])
    batch.position[3::2] += end // 2
    keys, queries, weights, entries = (
        np.float32(random.integers(-2, 3, size))
        for size in [
            (35, width),
            (35, heads, width),
            (35, heads),
            (1, 3 * columns, 1, shape.rows, width),
        ]
    )
    weights[3], weights[5] = 0, -abs(weights[5])
    table = np.int32(random.permutation(3 * columns).reshape(3, columns))

    def choose(ops, state):
        return ops.choose(state, batch, keys, queries, weights, count)

    expected, expected_pages = run_on_pages(REFERENCE, shape, entries, table, choose)
    for each in (kernels, TWIN):
        chosen, pages = run_on_pages(on_device(each), shape, entries, table, choose)
        np.testing.assert_array_equal(chosen, expected)
        np.testing.assert_array_equal(pages[..., :width], expected_pages)


def recur(kernels, name, shape, *operands):
    """The results of the kernel and of its twin. Sequence 0 begins, 1 goes on, and 2 is idle."""
    random = np.random.default_rng(0)
    sequence = random.permutation([0] * 19 + [1] * 13 + [-1] * 4 + [3])
    position = np.zeros_like(sequence)
    position[sequence == 0], position[sequence == 1] = range(19), range(6, 19)
    array = np.abs(gaussian(2, shape.heads, 4, *device_entry(shape).shape, seed=9))
    array[:, :, 2] = np.nan

    def run(ops, array):
        state = LayerState(shape, array, jnp.array([[2], [0], [3]]), 1)
        return getattr(ops, name)(state, batch_of(sequence, position), *operands)

    both = (jax.jit(run, static_argnums=0)(ops, array) for ops in (on_device(kernels), REFERENCE))
    return zip(*map(jax.device_get, both), strict=True)


def assert_recur_alike(results, terms):
    for found, expected in results:
        np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
        np.testing.assert_array_equal(found == 0, expected == 0)
        assert_alike(np.nan_to_num(found), np.nan_to_num(expected), terms)


@pytest.mark.parametrize("taps", [4, pytest.param(16, marks=exhaustive)])
def test_convolution(kernels, taps):
    operands = gaussian(37, 140), gaussian(taps, 140, seed=1)
    assert_recur_alike(recur(kernels, "convolve", Fixed(1, (taps - 1, 140)), *operands), taps)


def test_convolution_passes_token_ids_exactly(kernels):
    ids = np.float32(np.random.default_rng(0).integers(32, 2**22, (37, 3)))
    (found, expected), _ = recur(kernels, "convolve", Fixed(1, (2, 3)), ids, np.eye(3, dtype="f"))
    large = expected >= 32
    assert large.sum() > 80 and np.isin(found[large], ids).all()
    np.testing.assert_array_equal(found[large], expected[large])


@pytest.mark.parametrize("overlap", [False, True])
def test_pooling(kernels, overlap):
    operands = gaussian(37, 280), 3 * gaussian(37, 280, seed=1), 4, overlap
    (outputs, (sums, expected)) = recur(kernels, "pool", Fixed(1, (3, 280)), *operands)
    np.testing.assert_array_equal(sums[..., 0, :], expected[..., 0, :])
    assert_recur_alike([outputs, (sums[..., 1:, :], expected[..., 1:, :])], 8)


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "by_channel"),
    [
        (1, 2, 32, 12, False),
        (3, 3, 21, 5, True),
        pytest.param(1, 2, 128, 128, True, marks=exhaustive),
        pytest.param(2, 4, 12, 22, False, marks=exhaustive),
    ],
)
def test_the_delta_rule(kernels, key_heads, heads, key_dim, value_dim, by_channel):
    random = np.random.default_rng(0)
    qkv = gaussian(37, 2 * key_heads * key_dim + heads * value_dim)
    decay = np.float32(random.uniform(0.7, 1, (37, heads, key_dim if by_channel else 1)))
    operands = qkv, decay, np.float32(random.random((37, heads)))
    results = recur(kernels, "delta_rule", Fixed(heads, (key_dim, value_dim)), *operands)
    assert_recur_alike(results, 19 * key_dim)


@pytest.mark.parametrize(("tokens", "count", "rounds"), [(130, 4, 20), (1, 3, 1)])
def test_stream_weights(kernels, tokens, count, rounds):
    operands = 4 * gaussian(tokens, count * (count + 2)), rounds, 1e-3
    found, expected = (ops.stream_weights(*operands) for ops in (on_device(kernels), REFERENCE))
    np.testing.assert_allclose(found, expected, rtol=(16 + count * rounds) * EPSILON)


def test_rows_are_fetched_from_a_table(tmp_path):
    """There are more than one upload carries, and one lies across the boundary."""
    encode_rows(gaussian(50, 157)).tofile(tmp_path / "table")
    table, look_up = open_table(tmp_path / "table", 157), jax.jit(on_device(TWIN).look_up)
    rows = np.random.default_rng(0).integers(50, size=(3300, 16), dtype=np.int32)
    found, status = look_up(table, rows)
    np.testing.assert_array_equal(found, table.read(rows))
    assert status == DONE and look_up(table, rows + 1)[1] == FAILED
