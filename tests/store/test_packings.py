"""Checkpoints that are published at 4 or 8 bits."""

import functools
import json
import re
import shutil
import warnings

import hypothesis
import numpy as np
import pytest
import safetensors.numpy
import tiny
import tiny_families
from hypothesis import strategies
from packed_sources import CONFIGS, E4M3, E8M0, compressed, pack, to_torch

import moejax
from moejax import InputError
from moejax.errors import validated
from moejax.models.families.quantization import Quantization
from moejax.resplit.recipe import load_recipe
from moejax.store.checkpoint import Checkpoint
from moejax.store.model_config import ModelConfig
from moejax.store.recipe_choice import FOUR_BIT_NOTE, choose_recipe
from moejax.store.shapes import find_config, published_bytes
from moejax.store.shards import open_shard
from moejax.store.split import SplitStore
from moejax.store.tensors import Tensors
from moejax.store.verification import verify

NAME = "layer.weight"


def opened(folder, kind, tensors):
    (path := folder / "one.safetensors").unlink(missing_ok=True)
    safetensors.numpy.save_file(tensors, path)
    return Tensors(folder, open_shard(path), validated(Quantization, CONFIGS[kind], "config.json"))


@pytest.mark.parametrize("kind", CONFIGS)
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    strategies.sampled_from([(), (1,), (3,)]),
    strategies.integers(1, 140),
    strategies.sampled_from([32, 160, 1056]),
    strategies.integers(0, 99),
)
def test_any_rows_of_any_expert(tmp_path_factory, kind, experts, rows, columns, seed):
    stored, weights = pack(kind, NAME, shape := (*experts, rows, columns), seed)
    tensors = opened(tmp_path_factory.getbasetemp(), kind, stored)
    tensors.check(name := NAME + "_blocks" * ("gpt-oss" in kind), shape)
    generator = np.random.default_rng(seed)
    expert = generator.integers(experts[0]) if experts else None
    for wanted in (
        slice(None),
        slice(rows // 2, rows),
        *map(generator.integers, [rows] * 2, [None] * 2, [3, rows]),
    ):
        expected = (weights[expert] if experts else weights)[wanted]
        np.testing.assert_array_equal(tensors.read(name, expert, wanted), expected)


def test_mxfp4_as_transformers_reads_gpt_oss(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, _ = pack("mxfp4-gpt-oss", "down_proj", (2, 40, 96))
    theirs = convert_moe_packed_tensors(*map(to_torch, stored.values())).float().numpy()
    ours = opened(tmp_path, "mxfp4-gpt-oss", stored).read("down_proj_blocks", 1, slice(None))
    np.testing.assert_array_equal(ours, theirs[1].T)


@pytest.mark.parametrize("kind", ["mxfp4-v4", "fp8", "fp8-v4", "fp8-exponents", "mxfp8"])
def test_scaled_blocks_as_transformers_reads_them(tmp_path, kind):
    import torch
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, _ = pack(kind, NAME, (48, 96))
    theirs = Fp8Dequantize(None)._dequantize_one(*map(to_torch, stored.values()), torch.float32)
    np.testing.assert_array_equal(
        opened(tmp_path, kind, stored).read(NAME, None, slice(48)), theirs
    )


_WIDTHS = {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2}
_EXPERTS = {"moe_intermediate_size": 64}
_FAMILIES = {
    "gpt_oss": {"intermediate_size": 96},
    "kimi_k25": _EXPERTS,
    "deepseek_v4": _EXPERTS,
    "minimax_m2": {},
    "qwen3_5_moe": _EXPERTS | {"full_attention_interval": 2},
    "qwen4_exp": {"num_hidden_layers": 3},
}
_EXPERT = r"\.experts\.\d+\."


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A family's config and unpacked tensors, named as its makers name them."""

    @functools.cache
    def made(family):
        folder = tiny_families.save(
            tmp_path_factory.mktemp(family), family, **_WIDTHS | _FAMILIES[family]
        )
        tensors = {}
        for name, values in safetensors.numpy.load_file(folder / "model.safetensors").items():
            name = name.replace("language_model.model.blocks.", "language_model.model.layers.")
            name = name.removeprefix("model.") if family == "deepseek_v4" else name
            module, _, fused = name.rpartition(".")
            if family == "qwen3_5_moe" and module.endswith("experts"):
                parts = fused.split("_")[:-1]
                for expert, matrix in enumerate(values):
                    for part, rows in zip(parts, np.split(matrix, len(parts)), strict=True):
                        tensors[f"{module}.{expert}.{part}_proj.weight"] = rows
            else:
                tensors[name] = values
        return (folder / "config.json").read_text(), tensors

    return lambda family: (json.loads(made(family)[0]), dict(made(family)[1]))


def write(folder, config, tensors):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def packed_and_plain(tensors, kinds):
    """`kinds` has the packing of the matrices whose names match each pattern."""
    packed, plain = {}, dict(tensors)
    for name, values in tensors.items():
        kind = next((kind for pattern, kind in kinds.items() if re.search(pattern, name)), None)
        if kind == "mxfp4-gpt-oss":
            stored, weights = pack(kind, name, values.swapaxes(1, 2).shape)
            plain[name] = weights.swapaxes(1, 2).copy()
        elif kind and values.ndim > 1:
            stored, plain[name] = pack(kind, name, values.shape)
        else:
            stored = {name: values}
        packed |= stored
    return packed, plain


def assert_same_weights(folder, plain):
    ours, theirs = Checkpoint(folder), Checkpoint(plain)
    for name, stack in ours.architecture.stacks.items():
        for index in range(stack.count):
            np.testing.assert_array_equal(ours.read(name, index), theirs.read(name, index), name)
        middle = slice(stack.shape[0] // 3, stack.shape[0] // 3 * 2 + 1)
        np.testing.assert_array_equal(ours.read(name, 0, middle), theirs.read(name, 0)[middle])


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("gpt_oss", {r"experts\.\w+_proj$": "mxfp4-gpt-oss"}),
        ("kimi_k25", {_EXPERT: "int4"}),
        ("kimi_k25", {"vision_tower.*fc|proj": "fp8-row"}),
        ("deepseek_v4", {_EXPERT: "mxfp4-v4", r"attn\.w(q_|o_|kv)|shared_experts": "fp8-v4"}),
        ("minimax_m2", {f"{_EXPERT}|proj": "fp8"}),
        ("minimax_m2", {_EXPERT: "mxfp4"}),
        ("minimax_m2", {f"{_EXPERT}|lm_head": "nvfp4-modelopt", "proj": "fp8-tensor"}),
        ("qwen3_5_moe", {"language_model.*proj": "fp8"}),
        ("qwen3_5_moe", {_EXPERT: "nvfp4", "language_model.*proj": "fp8-row"}),
    ],
)
def test_whole_checkpoints(published, tmp_path, family, kinds):
    config, tensors = published(family)
    packed, plain = packed_and_plain(tensors, kinds)
    assert all(any(re.search(pattern, name) for name in tensors) for pattern in kinds)
    write(tmp_path / "plain", config, plain)
    inner = config["text_config"] if family == "kimi_k25" else config
    inner["quantization_config"] = CONFIGS[next(iter(kinds.values()))]
    packed["model.layers.0.self_attn.k_proj.k_scale"] = np.ones((), np.float32)
    assert_same_weights(write(tmp_path / "packed", config, packed), tmp_path / "plain")


def test_gpt_oss_runs_as_its_unpacked_weights_do(published, tmp_path):
    import transformers

    config, tensors = published("gpt_oss")
    packed, plain = packed_and_plain(tensors, {r"experts\.\w+_proj$": "mxfp4-gpt-oss"})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        write(tmp_path / "plain", config, plain), experts_implementation="eager"
    )
    config["quantization_config"], ids = CONFIGS["mxfp4-gpt-oss"], tiny.tokens(20)
    ours = moejax.load(write(tmp_path / "packed", config, packed))
    np.testing.assert_allclose(ours.logits(ids), tiny.logits_of(theirs, ids), atol=1e-3)


def test_a_tables_shards_share_one_scale(published, tmp_path):
    config, packed = published("qwen4_exp")
    plain, shards = dict(packed), [name for name in packed if "ngram_embedding.shard_" in name]
    for name in shards:
        packed[name] = (packed[name] * 256).astype(E4M3)
        plain[name] = packed[name].astype(np.float32) * np.float32(0.003)
    scale = re.sub(r"shard_\d+\.weight", "weight_scale", shards[0])
    with pytest.raises(InputError, match=f"lacks the tensor {scale},"):
        Checkpoint(write(tmp_path / "packed", config, packed))
    write(tmp_path / "packed", config, packed | {scale: np.float32([0.003])})
    assert_same_weights(tmp_path / "packed", write(tmp_path / "plain", config, plain))


def test_modelopts_own_file_stands_for_a_quantization_config(published, tmp_path):
    config, tensors = published("minimax_m2")
    packed, plain = packed_and_plain(tensors, {_EXPERT: "nvfp4-modelopt"})
    with pytest.raises(InputError, match="is NVFP4, but no quantization_config"):
        Checkpoint(folder := write(tmp_path / "packed", config, packed))
    own = folder / "hf_quant_config.json"
    own.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}}))
    assert_same_weights(folder, write(tmp_path / "plain", config, plain))
    assert not verify(moejax.convert(folder, tmp_path / "store", "standard").folder).damaged
    own.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    for command in Checkpoint, functools.partial(moejax.plan, hardware="desktop"):
        with pytest.raises(InputError, match=r"hf_quant_config\.json: quant_algo = 'NVFP4_AWQ'"):
            command(folder)


DOWN = "model.layers.1.block_sparse_moe.experts.2.w2."


def _set(values, first):
    (values := values.copy()).reshape(-1)[0] = first
    return values


@pytest.mark.parametrize(
    ("kind", "tensor", "edit", "message"),
    [
        ("int4", "weight_packed", None, "lacks the tensor"),
        ("int4", "weight_scale", None, "lacks the tensor"),
        ("int4", "weight_shape", None, "lacks the tensor"),
        ("nvfp4", "weight_global_scale", None, "lacks the tensor"),
        ("nvfp4-modelopt", "weight_scale_2", None, "lacks the tensor"),
        ("fp8", "weight_scale_inv", None, "lacks the tensor"),
        ("int4", "weight_packed", lambda t: t[:, 1:].copy(), r"holds \(96, 56\) weights"),
        ("int4", "weight_scale", lambda t: t[:, 1:].copy(), r"implies \(96, 2\)"),
        ("int4", "weight_shape", lambda t: t - 1, r"holds \(95, 63\)"),
        ("nvfp4", "weight_global_scale", lambda t: t.repeat(2), r"has shape \(2,\)"),
        ("nvfp4", "weight_global_scale", np.zeros_like, "is zero"),
        ("mxfp4", "weight_scale", lambda t: t.astype(np.float32), "is F32"),
        ("mxfp4", "weight_scale", lambda t: _set(t, 255), "NaN or infinite scales"),
        ("mxfp4-v4", "scale", lambda t: _set(t, E8M0("nan")), "NaN or infinite scales"),
        ("nvfp4", "weight_scale", lambda t: _set(t, np.nan), "NaN or infinite scales"),
        ("fp8", "weight", lambda t: _set(t, np.nan), "NaN or infinite weights"),
        ("int4", "weight_zero_point", lambda _: np.zeros(2, np.int32), "zero points"),
        ("int4", "weight_g_idx", lambda _: np.zeros(2, np.int32), "reordered columns"),
        ("nvfp4-modelopt", "pre_quant_scale", lambda _: np.ones(2, np.float32), "AWQ"),
        ("mxfp4", "weight_global_scale", lambda _: np.ones(1, np.float32), "is not part"),
        ("int4", "weight", lambda _: np.ones((96, 64), np.float32), "is not part"),
    ],
)
def test_a_bad_tensor_is_named(published, tmp_path, kind, tensor, edit, message):
    config, tensors = published("minimax_m2")
    packed, _ = packed_and_plain(tensors, {DOWN: kind})
    old = packed.pop(DOWN + tensor, None)
    packed |= {DOWN + tensor: edit(old)} if edit else {}
    write(tmp_path / "bad", config | {"quantization_config": CONFIGS[kind]}, packed)
    with pytest.raises(InputError, match=message) as refusal:
        Checkpoint(tmp_path / "bad").read("down", 7 + 2)
    assert DOWN + tensor in str(refusal.value)


def _int4(**changes):
    return compressed("pack-quantized", **{"num_bits": 4, "group_size": 32} | changes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "bits": 4}, "quant_method = 'awq'"),
        ({"quant_method": "gptq", "bits": 4}, "quant_method = 'gptq'"),
        ({"bits": 4, "group_size": 64}, "quant_method is missing"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        (_int4(symmetric=False), "symmetric = False"),
        (_int4(actorder="group"), "actorder = 'group'"),
        (_int4(num_bits=8), "num_bits = 8"),
        (_int4(num_bits=3), "num_bits = 3"),
        (_int4(type="float", group_size=64), "group_size of 16 or 32"),
        (_int4() | {"format": "marlin-24"}, "format = 'marlin-24'"),
        (_int4() | {"format": "dense"}, "not 'dense'"),
        (_int4() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config.*rotated"),
        (_int4() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "INT8"}}},
            "INT8",
        ),
    ],
)
def test_plan_refuses_the_schemes_that_convert_does(checkpoint, tmp_path, settings, message):
    tiny.edit_json(
        (source := tiny.copy(checkpoint, tmp_path)) / "config.json", quantization_config=settings
    )
    with pytest.raises(InputError, match=message):
        moejax.convert(source, tmp_path / "store")
    with pytest.raises(InputError, match=message):
        moejax.plan(source / "config.json", "desktop")


def test_a_four_bit_source_gets_its_own_recipe_unless_one_is_named(published, tmp_path):
    config, tensors = published("minimax_m2")
    packed, _ = packed_and_plain(tensors, {_EXPERT: "int4"})
    source = write(tmp_path / "source", config | {"quantization_config": CONFIGS["int4"]}, packed)
    with pytest.warns(UserWarning, match="published at 4 bits") as told:
        wide = moejax.convert(source, tmp_path / "wide")
        cached = SplitStore(moejax.load(source, "cpu").folder)
        random = moejax.synthesize(source, tmp_path / "random")
    assert sum("4 bits" in str(each.message) for each in told) == 3
    assert {each.manifest.origin.recipe for each in (wide, cached, random)} == {
        load_recipe("four-bit")
    }
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert moejax.load(source, "cpu").folder == cached.folder
        narrow = moejax.convert(source, tmp_path / "narrow", "standard")
    assert narrow.manifest.origin.recipe == load_recipe("default")
    for store, recipe in (wide, None), (narrow, "standard"):
        before, after = (
            moejax.plan(source, "desktop", recipe=recipe),
            moejax.plan(store.folder, "desktop"),
        )
        assert before.footprint == after.footprint
        assert (FOUR_BIT_NOTE in before.notes, FOUR_BIT_NOTE in after.notes) == (
            store is wide,
            False,
        )


@pytest.mark.parametrize("kind", CONFIGS)
def test_only_four_bit_sources_get_it(kind):
    config = find_config("minimax-m2") | {"quantization_config": CONFIGS[kind]}
    config |= {"expert_dtype": "fp4"} if kind == "mxfp4-v4" else {}
    assert choose_recipe("default", ModelConfig(config)).name == (
        "default" if "fp8" in kind else "four-bit"
    )
    assert choose_recipe("paper", ModelConfig(config)).name == "paper"


def test_the_size_of_a_download():
    for name, size in ("gpt-oss-20b", 13.76e9), ("kimi-k2.5", 595e9):
        assert published_bytes(ModelConfig(find_config(name))) == pytest.approx(size, rel=0.04)
