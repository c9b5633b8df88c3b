"""The table of n-grams: its hashes, its rows, and its way from a checkpoint into a store."""

import functools
import operator

import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import moejax
from moejax import InputError
from moejax.models.ngrams import MOST_ROWS, hashed
from moejax.models.tables import decode_rows, encode_rows
from moejax.store.checkpoint import Checkpoint

_hashed = jax.jit(hashed)
PLE = "model.language_model.layers.1.ple.ple_embedding."


def three(numbers):
    return st.lists(numbers, min_size=3, max_size=3)


@given(
    ids=three(st.integers(0, 2**22 - 1)),
    multipliers=three(st.integers(0, 2**41 - 1)),
    moduli=st.lists(st.integers(1, MOST_ROWS), min_size=4, max_size=4),
)
def test_hashes_have_all_64_bits(ids, multipliers, moduli):
    products = list(map(operator.mul, ids, multipliers))
    hashes = [functools.reduce(operator.xor, products[:n]) for n in (2, 2, 3, 3)]
    found = _hashed(np.int32([ids]), np.int64(multipliers).view(np.uint32), np.uint32(moduli))
    assert found[0].tolist() == list(map(operator.mod, hashes, moduli))


@given(seed=st.integers(0, 2**16), columns=st.integers(1, 9), size=st.sampled_from([0, 1e-9, 1e4]))
def test_a_stored_row_is_within_half_a_step(seed, columns, size):
    rows = np.float32(size * np.random.default_rng(seed).standard_normal((5, columns)))
    step = np.abs(rows).max(axis=1, keepdims=True) / 127
    assert (np.abs(decode_rows(encode_rows(rows), columns) - rows) <= 0.5001 * step).all()


def test_a_store_keeps_the_table_in_a_file_that_is_verified(saved, tmp_path, run):
    source = Checkpoint(saved("qwen4_exp"))
    store = moejax.convert(source.folder, tmp_path / "store")
    rows = np.arange(source.architecture.stacks["ngram_table"].shape[0])[::-1]
    expected = source.table("ngram_table").read(rows)
    found = store.read_dense()["ngram_table"].read(rows)
    np.testing.assert_allclose(found, expected, atol=np.abs(expected).max() / 254)
    with (store.folder / "tables/ngram_table.bin").open("r+b") as file:
        file.write(b"flip")
    assert "tables/ngram_table.bin" in run("verify", store.folder, status=1)


@pytest.mark.parametrize(
    ("tensor", "change", "message"),
    [
        ("ngram_embedding.shard_3.weight", None, r"lacks the tensor .*shard_3\.weight"),
        ("ngram_embedding.shard_10.weight", lambda x: x[:, 1:], r"shard_10\.weight has shape"),
        ("ngram_heads_offsets", lambda x: x + 9000, "offsets must hold numbers from 0 to"),
        ("layer_multipliers", np.float32, "multipliers is F32, but must hold integers"),
    ],
)
def test_a_bad_tensor_is_named(saved, tmp_path, tensor, change, message):
    def edit(tensors):
        old = tensors.pop(PLE + tensor)
        tensors |= {PLE + tensor: np.ascontiguousarray(change(old))} if change else {}

    tiny.edit_tensors(folder := tiny.copy(saved("qwen4_exp"), tmp_path), edit)
    with pytest.raises(InputError, match=message):
        moejax.load(folder)
