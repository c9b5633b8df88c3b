"""The 8-bit cache. tests/host_ffi compares its kernels with their twin."""

import numpy as np
import pytest
import tiny

import moejax
from moejax.backends.cpu import host_entry
from moejax.models.shapes import Pages


def test_it_changes_logits_by_its_rounding_alone_whatever_the_batch(store, model):
    small, ids = moejax.load(store, cache_bits=8), tiny.tokens(150)
    expected, found = (each.logits(ids, "all") for each in (model, small))
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Keys and values each add a noise of under 1% in each layer. Near-ties flip in a few tokens.
    assert 0 < np.median(errors) < 0.02 * model.architecture.depth
    logits, cache = small.prefill(small.new_cache(1, 256), [ids[:-1]], "all")
    cache = small.fork(cache, [0, 0])
    logits, _, _ = small.step(small.params, cache, np.array([0, ids[-1]]), small.gate("all"))
    np.testing.assert_array_equal(logits[1], found[-1])
    assert small.describe()["cache_bits"] == 8


def test_it_takes_17_bytes_for_16_values_but_leaves_an_indexer_alone():
    assert host_entry(Pages(4, 2, (128,)), 8).shape == (2, 128, 68)
    assert host_entry(Pages(1, 1, (128,), ranked=True), 8).shape == (1, 128, 128)


@pytest.mark.parametrize(
    ("backend", "bits", "message"),
    [("cpu", 4, "8 or 16 bits"), ("reference", 8, "named cpu"), ("hybrid", 8, "named cpu")],
)
def test_what_cannot_have_it_is_refused(store, backend, bits, message):
    with pytest.raises(moejax.InputError, match=message):
        moejax.load(store, backend, cache_bits=bits)


def test_the_command_line_passes_it_on(store, run):
    assert run("bench", store, "--cache-bits", 8, "--repeats", 1, "--json")["cache_bits"] == 8
