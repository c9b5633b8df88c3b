"""Checkpoints as people save them, and folders as people name them."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tiny

import moejax
from moejax import InputError
from moejax.store.arrays import load_arrays
from moejax.store.checkpoint import Checkpoint
from moejax.store.model_config import ModelConfig
from moejax.store.shapes import find_config
from moejax.store.verification import verify

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
NAMES = ["models [new]", "**", "a?b#c", "100%20%s", "gs:", "{layer}", "é 模型 🙂", "-o", "~old"]
NAMES += [
    "a\\b'\"",
    "a|b;$c",
    "x.__lock",
    "a\nb",
    "x.orbax-checkpoint-tmp",
    os.fsdecode(b"caf\xe9"),
]


@pytest.fixture
def source(checkpoint, tmp_path):
    return tiny.copy(checkpoint, tmp_path)


@pytest.mark.parametrize(
    "name", [" ".join(NAMES), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in NAMES)]
)
def test_any_name_will_do(checkpoint, store, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MOEJAX_CACHE", str(tmp_path / name / "cache"))
    shutil.copytree(checkpoint, f"{name}/{name}")
    cached = moejax.load(f"{name}/{name}", "cpu").folder
    output = moejax.convert(f"{name}/{name}", f"{name}/out/{name}").folder
    for folder in cached, output:
        assert folder.is_relative_to(tmp_path) and not verify(folder).damaged
        assert (folder / "dense/manifest.ocdbt").exists()
        np.testing.assert_equal(load_arrays(folder / "dense"), load_arrays(store / "dense"))
    assert moejax.load(output).encode("Hi", chat=False).size == 2
    assert moejax.plan(f"{name}/{name}", "desktop").download_bytes == 0


def test_a_store_that_the_release_wrote_under_brackets_is_read(store, tmp_path):
    (dense := tiny.copy(store / "dense", tmp_path)).joinpath("manifest.ocdbt").unlink()
    np.testing.assert_equal(load_arrays(dense), load_arrays(store / "dense"))


@pytest.mark.parametrize("kept", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_either_or_both_of_a_tied_pair_may_be_saved(source, kept):
    table = Checkpoint(source).read("head", 0)
    tiny.edit_tensors(source, lambda t: (t.pop(HEAD), t.pop(EMBEDDING)))
    tiny.edit_tensors(source, lambda t: t.update({name: table.copy() for name in kept}))
    if len(kept) == 1:
        with pytest.raises(InputError, match="set tie_word_embeddings to true"):
            Checkpoint(source)
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(Checkpoint(source).read("embedding", 0), table)


@pytest.mark.parametrize("head", [lambda e: np.vstack([e[:-1], e[:1]]), lambda e: e[1:]])
def test_a_tied_head_that_differs_anywhere_is_refused_before_any_work(source, tmp_path, head):
    tiny.edit_tensors(source, lambda t: t.update({HEAD: head(t[EMBEDDING])}))
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match="set tie_word_embeddings to false"):
        moejax.convert(source, tmp_path / "store")
    assert not (tmp_path / "store/experts").exists()


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.bin"])
def test_an_adapter_is_named(source, store, tmp_path, name):
    for folder in source, shutil.copytree(store, tmp_path / "store"):
        (folder / name).write_text("{}")
        with pytest.warns(UserWarning, match=f"{name} is not applied"):
            moejax.load(folder)
    tiny.edit_tensors(source, lambda t: t.update({"model.q_proj.lora_A.weight": t[NORM]}))
    with pytest.raises(InputError, match=r"lora_A\.weight is of an adapter"):
        moejax.load(source)
    for missing in "model.safetensors", "config.json":
        (source / missing).unlink()
        with pytest.raises(InputError, match="holds only an adapter"):
            moejax.load(source)


def test_the_index_says_where_a_tensor_is(source):
    tensors = safetensors.numpy.load_file(source / "model.safetensors")
    (source / "model.safetensors").rename(source / "z {0}.bin")
    (source / "new").mkdir()
    safetensors.numpy.save_file({NORM: tensors[NORM] * 2}, source / "new/norm [1].safetensors")
    places = dict.fromkeys(tensors, "z {0}.bin") | {NORM: "new/norm [1].safetensors"}
    (index := source / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places})
    )
    np.testing.assert_array_equal(Checkpoint(source).read("final_norm", 0), tensors[NORM] * 2)
    for name in "../a.safetensors", "/a.safetensors", "", None:
        tiny.edit_json(index, weight_map=places | {NORM: name})
        with pytest.raises(InputError, match="names files beside it"):
            Checkpoint(source)
    tiny.edit_json(source / "config.json", transformers_weights="other.safetensors")
    with pytest.raises(InputError, match="transformers_weights"):
        Checkpoint(source)


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"type": "linear", "factor": 2.0}, 200),
        ({"rope_type": "yarn", "factor": 4.0}, 400),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}, 200),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 10}, 100),
        ({"rope_type": "linear", "factor": 0.5}, 100),
        ({"rope_type": "default", "factor": 2.0}, 100),
    ],
)
def test_scaling_lengthens_the_context(scaling, context):
    for key in "rope_scaling", "rope_parameters":
        config = find_config("qwen3-235b") | {"max_position_embeddings": 100, key: scaling}
        assert ModelConfig(config).architecture.context == context
    gemma = find_config("gemma-4-26b")
    kinds = {"sliding_attention": {"rope_type": "default"}, "full_attention": scaling}
    gemma["text_config"] |= {"max_position_embeddings": 100, "rope_parameters": kinds}
    assert ModelConfig(gemma).architecture.context == context
