"""Gradients through NNX, and models whose weights were changed in place."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx

import moejax
from moejax import InputError
from moejax.backends.reference import ReferenceBackend
from moejax.store.split import SplitStore

IDS = tiny.tokens(16)
FLOATS = {"attention_norm", "feed_forward_norm", "final_norm", "router"}


def loss_of(model):
    def loss(params):
        batch = moejax.Batch.prompt(jnp.asarray(IDS))
        logits, _, _ = model.step(params, model.new_cache(1, len(IDS)), batch, "all")
        return -jax.nn.log_softmax(logits)[np.arange(len(IDS) - 1), IDS[1:]].mean()

    return loss


@pytest.mark.exhaustive
def test_the_gradient_of_a_bfloat16_checkpoint_is_that_of_transformers(tmp_path):
    import torch

    theirs = tiny.granite()
    for weights in theirs.parameters():
        weights.data = weights.data.bfloat16()
    theirs.save_pretrained(tmp_path)
    ids, model = torch.tensor(IDS)[None], moejax.load(tmp_path)
    theirs.float()(ids, labels=ids).loss.backward()
    found = nnx.jit(nnx.grad(loss_of(model)))(model.params)["dense"]
    assert found.keys() == model.architecture.stacks.keys() - {"gate_up", "down"}
    expected = dict(theirs.named_parameters())
    for stack, part in [("router", "router"), ("embedding", "embed"), ("head", "lm_head")]:
        own = np.stack([each.grad for name, each in expected.items() if part in name])
        np.testing.assert_allclose(found[stack][...], own, atol=1e-4 * np.abs(own).max())
    assert all(np.any(each[...]) for each in found.values())


def test_the_dense_weights_of_a_bfloat16_checkpoint_are_float32_params(checkpoint, tmp_path):
    def halve(tensors):
        tensors.update({name: each.astype(jnp.bfloat16) for name, each in tensors.items()})

    tiny.edit_tensors(copy := tiny.copy(checkpoint, tmp_path), halve)
    params = moejax.load(copy).params
    assert {(type(each), each.dtype.name) for each in params.dense.values()} == {
        (nnx.Param, "float32")
    }
    assert params.pool.down.dtype.itemsize == 2


def test_a_store_has_params_for_its_float_weights_and_stays_a_tree_of_arrays(model):
    assert nnx.state(model.params, nnx.Param)["dense"].keys() == FLOATS
    doubled = jax.tree.map(lambda leaf: 2 * leaf, model.params)
    assert isinstance(doubled.dense["router"], nnx.Param)
    np.testing.assert_array_equal(doubled.weights["router"], 2 * model.params.weights["router"])
    for same in (nnx.merge(*nnx.split(model.params)), nnx.clone(model.params)):
        assert jax.tree.structure(same) == jax.tree.structure(model.params)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(model.params.weights))


@pytest.mark.exhaustive
def test_a_gradient_does_not_keep_the_decoded_experts(store):
    model = moejax.load(store, ReferenceBackend())
    program = nnx.jit(nnx.grad(loss_of(model))).lower(model.params).compile()
    shape = model.architecture
    decoded = 4 * 3 * shape.width * shape.experts.width * model.params.location.size
    assert program.memory_analysis().temp_size_in_bytes < 8 * decoded


def test_a_reference_that_is_changed_in_place_does_not_poison_the_cache(model):
    def kl():
        return moejax.evaluate(model, IDS, reference=reference, gate="all", window_size=16).kl

    reference = moejax.load(model.folder, threads=2)
    router, identity, before = reference.params.weights["router"], reference.identity, kl()
    seen = set()
    for factor in (-1, 0.5):
        reference.params.dense["router"][...] = factor * router
        assert kl() > before + 0.001
        seen.add(reference.identity)
    reference.params.weights["router"] = router
    assert len(seen - {identity}) == 2 and reference.identity == identity and kl() == before


def test_stores_of_version_1_are_told_apart_by_their_weights(tmp_path):
    released = Path(__file__).parents[1] / "released/f390609/plain"
    copy = shutil.copytree(released, tmp_path / "copy")
    assert SplitStore(copy).identity == SplitStore(released).identity
    (path := copy / "experts/down.bin").write_bytes(path.read_bytes()[::-1])
    assert SplitStore(copy).identity != SplitStore(released).identity
    with pytest.raises(InputError, match="version 1"):
        moejax.load(copy).save(tmp_path / "new")


def test_a_saved_copy_has_the_changed_weights_and_all_else(store, tmp_path, run):
    source = tiny.copy(store, tmp_path)
    (source / "moejax-extra").mkdir()
    (source / "moejax-extra/kept").write_text("kept")
    before, model = tiny.snapshot(source), moejax.load(source, threads=2)
    model.params.dense["router"][...] *= -1
    saved = moejax.load(model.save(tmp_path / "new" / "tuned"), threads=2)
    np.testing.assert_array_equal(saved.logits(IDS, "top:2"), model.logits(IDS, "top:2"))
    assert saved.identity != model.stored_identity and tiny.snapshot(source) == before
    assert (saved.folder / "moejax-extra/kept").read_text() == "kept"
    assert list(saved.folder.parent.iterdir()) == [saved.folder]
    run("verify", saved.folder)


def test_what_cannot_be_saved_is_refused_and_leaves_nothing(store, original, tmp_path):
    model, output = moejax.load(store), tmp_path / "new"
    router = model.params.weights["router"]
    with pytest.raises(InputError, match="not a split store"):
        original.save(output)
    with pytest.raises(InputError, match="already exists"):
        model.save(store)
    for values, cause in [(router * np.nan, "router is not finite"), (router[1:], "must be")]:
        model.params.weights["router"] = values
        with pytest.raises(InputError, match=cause):
            model.save(output)
    assert not any(tmp_path.iterdir())
