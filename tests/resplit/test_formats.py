import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from packing import random_stack, unpack

from host_ffi import Host, instruction_sets
from moejax.resplit.codebooks import codebooks
from moejax.resplit.formats import Layout, decode
from moejax.resplit.quantize import quantize
from moejax.resplit.rotation import rotate, unrotate

HOST = Host.choose(threads=2)
WHOLE = [name for name in codebooks() if "+" not in name]


def round_trip(weights, name, host=HOST):
    codebook = codebooks()[name]
    packed = zip(codebook.formats, quantize(host, weights, codebook), strict=True)
    return np.cumsum([unpack(Layout(*weights.shape, f), tiles) for f, tiles in packed], axis=0)


def decibels(weights, rounded):
    return 10 * np.log10(np.sum(weights**2) / np.sum((weights - rounded) ** 2))


def gaussian(rows, columns, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


@given(width=st.integers(1, 400), seed=st.integers(0, 99))
def test_rotation_keeps_dot_products_and_inverts(width, seed):
    x = gaussian(3, width, seed)
    np.testing.assert_allclose(rotate(x) @ rotate(x).T, x @ x.T, atol=1e-3)
    np.testing.assert_allclose(unrotate(rotate(x), width), x, atol=1e-5)


@pytest.mark.parametrize("name", ["1.5", "2", "5.5", "8"])
def test_decoder_follows_the_documented_bytes(name):
    stack = random_stack(1, 16, 300, name)
    layout, tile = stack.layout, stack.data[0, 0]
    row, group = 5, 2
    levels = np.full(128, -layout.format.zero)
    start = 128 + group * sum(plane.group_bytes for plane in layout.format.planes)
    for plane in layout.format.planes:
        lines = range(2 * plane.half_bits)
        stream = [tile[start + 64 * line + 4 * row + part] for part in range(4) for line in lines]
        bits = int.from_bytes(bytes(stream), "little") << 4
        for column in range(128):
            levels[column] += plane.tables[column % 2][
                bits >> (column + 1) * plane.half_bits // 2 & 15
            ]
        start += plane.group_bytes
    scale = float(tile[:128].view(ml_dtypes.bfloat16)[group * 16 + row])
    np.testing.assert_array_equal(decode(layout, stack.data[0])[row, 256:], levels * scale)


@pytest.mark.parametrize("name", WHOLE)
def test_every_format_is_near_the_rate_distortion_bound(name):
    weights = gaussian(128, 256)
    bound = 6.02 * float(name)
    assert (
        bound - {"8": 4.5}.get(name, 1.2 + 0.5 * float(name))
        < decibels(weights, round_trip(weights, name)[0])
        < bound
    )


@pytest.mark.parametrize("isa", instruction_sets())
def test_base_and_sum_each_beat_the_best_scalar_quantizer(isa):
    weights = gaussian(128, 256)
    base, whole = round_trip(weights, "2+2", Host(isa, 2))
    assert decibels(weights, base) > 9.9  # Lloyd-Max reaches 9.30 dB with 2 bits,
    assert decibels(weights, whole) > 20.7  # and 20.22 dB with 4.


@pytest.mark.parametrize("shape", [(1, 1), (33, 96), (17, 129)])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e12])
def test_any_shape_and_magnitude_survives(shape, size):
    weights = gaussian(*shape)
    assert decibels(weights, round_trip(weights * np.float32(size), "2+2")[1] / size) > 18


def test_zero_rows_stay_zero_beside_an_outlier():
    weights = np.zeros((16, 128), np.float32)
    weights[3, 7] = 1000
    rounded = round_trip(weights, "2+2")[1]
    assert not np.delete(rounded, 3, axis=0).any()
    assert decibels(weights, rounded) > 18


def test_rounding_does_not_depend_on_the_thread_count():
    one, five = (quantize(Host(HOST.isa, n), gaussian(200, 130), codebooks()["4"]) for n in (1, 5))
    np.testing.assert_array_equal(one, five)
