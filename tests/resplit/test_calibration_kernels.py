"""The host's products for calibrated rounding, against float64."""

import numpy as np
import pytest
from packing import random_stack

from host_ffi import Host, instruction_sets
from moejax.resplit.formats import decode
from moejax.resplit.statistics import coarse_product, outer_sums
from moejax.resplit.tuning import group_products

HOSTS = [Host(isa, 3) for isa in instruction_sets()]
# Each side is rounded to 63 steps of a peak that is under 4 rms.
NOISE = np.sqrt(2) * 4 / 63 / np.sqrt(12)


def gaussian(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(("rows", "others", "width"), [(1, 30, 5), (7, 81, 300), (400, 17, 128)])
def test_a_coarse_product_has_only_the_noise_of_seven_bits(rows, others, width):
    a, b = (
        gaussian(0, rows, width),
        gaussian(1, others, width) * np.logspace(-9, 9, others)[:, None],
    )
    sizes = np.linalg.norm(b, axis=1)
    for host in HOSTS:
        errors = (coarse_product(host, a, np.float32(b)) - np.float64(a) @ b.T) / sizes[None]
        assert np.sqrt(np.mean(errors**2)) < NOISE, host


def test_moments_of_massive_channels_that_move_together_stay_semidefinite():
    x = gaussian(0, 200, 40) + 1e3 * gaussian(1, 200, 1) * (np.arange(40) < 9)
    [moments] = outer_sums(HOSTS[0], np.full(200, 1 / 200, np.float32), (x, x))
    eigenvalues = np.linalg.eigvalsh(np.float64(moments))
    assert eigenvalues[0] > -(2.0**-20) * eigenvalues[-1]


@pytest.mark.parametrize("names", [("2", "2.5"), ("6",)])
def test_the_products_of_a_rows_groups(names):
    stacks = [random_stack(1, 32, 300, name) for name in names]
    layouts, tiles = [each.layout for each in stacks], [each.data[0] for each in stacks]
    weights, root = gaussian(0, 32, 384), gaussian(1, 384, 384)
    alone = np.repeat(np.eye(3), 128, axis=1)[:, None]
    parts = [np.float64(decode(*each))[None] * alone for each in zip(layouts, tiles, strict=True)]
    vectors = np.concatenate([*parts, weights[None]]) @ root
    expected, sizes = np.einsum("vrn,wrn->vwr", vectors, vectors), np.linalg.norm(vectors, axis=2)
    for host in HOSTS:
        errors = group_products(host, layouts, tiles, weights, root @ root.T) - expected
        assert (np.abs(errors) < 384 * 2.0**-24 * sizes[:, None] * sizes[None]).all(), host
