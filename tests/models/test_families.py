"""Every family against transformers, and on every backend."""

import json
from importlib import resources

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import tiny
import tiny_families
import torch
from by_layer import assert_layers_agree, layer_errors
from hypothesis import given
from hypothesis import strategies as st
from running import prefilled, token_by_token
from tiny_families import CONFIGS, YARN

import moejax
from moejax import Batch, InputError
from moejax.backends.reference import ReferenceBackend, ReferenceOps
from moejax.models.architecture import Router
from moejax.models.backend import ExpertPool
from moejax.models.cache import empty_cache
from moejax.models.decoder import Decoder
from moejax.models.families import family_of
from moejax.models.router import route
from moejax.resplit import calibrated
from moejax.store import activations, convert
from moejax.store.checkpoint import Checkpoint

IDS = tiny.tokens(32)
exhaustive = pytest.mark.exhaustive


_UNBOUNDED = {"num_heads": 2, "head_dim": 10, "gate_lower_bound": None, "safe_gate": False}
_OPTIONS = [
    ("deepseek_v3", {"attention_bias": True, "rope_interleave": False, "norm_topk_prob": False}),
    ("qwen3_moe", {"num_hidden_layers": 7, "decoder_sparse_step": 3, "attention_bias": True}),
    ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}, "head_dim": 14}),
    ("gemma4", {"attention_k_eq_v": False, "attention_bias": True}),
    ("deepseek_v4", {"mlp_layer_types": ["moe", "hash_moe", "moe"], "index_topk": 2}),
]
_MORE_OPTIONS = [
    ("qwen3_next", {"num_hidden_layers": 8, "mlp_only_layers": [2], "attention_bias": True}),
    ("deepseek_v2", {"topk_method": "greedy", "first_k_dense_replace": 0, "attention_bias": True}),
    ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1, "rope_parameters": YARN}),
    ("qwen2_moe", {"qkv_bias": False, "norm_topk_prob": True, "max_window_layers": 1}),
    ("olmoe", {"clip_qkv": None, "attention_bias": True, "tie_word_embeddings": True}),
    ("glm5_next", {"linear_attn_config": _UNBOUNDED, "attention_bias": True, "index_kpool": 2}),
    ("qwen4_exp", {"ple_layer_ids": [1, 2], "ngram_size": 4, "ple_embed_dim": 45}),
    (
        "qwen3_next",
        {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "norm_topk_prob": False},
    ),
    (
        "qwen3_next",
        {"layer_types": ["full_attention", "linear_attention"] * 2, "rope_parameters": YARN},
    ),
    ("qwen3_next", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    ("olmoe", {"hidden_act": "gelu_pytorch_tanh"}),
    ("deepseek_v3", {"q_lora_rank": None, "n_shared_experts": 0, "n_group": 1, "topk_group": 1}),
    ("deepseek_v3", {"rope_parameters": None, "n_shared_experts": 2, "first_k_dense_replace": 2}),
    ("deepseek_v2", {"q_lora_rank": 19, "rope_parameters": YARN | {"mscale_all_dim": 0.7}}),
    ("glm4_moe", {"partial_rotary_factor": 0.3, "attention_bias": False, "norm_topk_prob": False}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "norm_topk_prob": False}),
    ("qwen3_moe", {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 2}}),
    ("qwen3_moe", {"rope_parameters": YARN | {"attention_factor": 0.8, "rope_theta": 300.0}}),
    ("qwen2_moe", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}),
    ("qwen2_moe", {"use_sliding_window": False, "decoder_sparse_step": 2, "num_hidden_layers": 5}),
    ("mixtral", {"sliding_window": None, "num_key_value_heads": 3, "num_experts_per_tok": 1}),
    ("olmoe", {"norm_topk_prob": True, "num_key_value_heads": 3}),
    ("glm4_moe_lite", {"mlp_layer_types": None, "q_lora_rank": None, "rope_interleave": False}),
    ("minimax_m2", {"rotary_dim": None, "tie_word_embeddings": True}),
    ("kimi_k25", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    ("gpt_oss", {"attention_bias": False, "swiglu_alpha": 0.8, "intermediate_size": 57}),
    ("gpt_oss", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}),
    ("qwen3_5_moe", {"full_attention_interval": 2, "rope_parameters": YARN}),
    ("gemma4", {"layer_types": None, "num_hidden_layers": 7, "attention_bias": True}),
    ("deepseek_v32", {"attention_bias": True, "rope_parameters": None, "index_topk": 1}),
    ("glm_moe_dsa", {"index_topk_pattern": None, "index_topk_freq": 3, "num_hidden_layers": 8}),
    ("glm5_next", {"index_kpool": 2, "hc_mult": 1, "indexer_types": None}),
    ("qwen4_exp", {"ple_layer_ids": None, "output_gate_type": None, "norm_topk_prob": False}),
    ("qwen4_exp", {"indexer_compress_ratio": 1, "rope_parameters": YARN}),
    ("deepseek_v4", {"compress_ratios": None, "num_hidden_layers": 5, "num_hash_layers": 0}),
    ("deepseek_v4", {"scoring_func": "sigmoid", "rope_parameters": None, "compress_rate_csa": 2}),
]


@pytest.mark.parametrize(
    ("family", "changes"),
    _OPTIONS + [pytest.param(*case, marks=exhaustive) for case in _MORE_OPTIONS],
)
def test_prefill_matches_transformers_with_other_options(tmp_path, family, changes):
    theirs = tiny_families.make(family, **changes)
    theirs.save_pretrained(tmp_path, save_original_format=False, max_shard_size="200KB")
    found = prefilled(moejax.load(tmp_path), IDS)
    np.testing.assert_allclose(found, tiny.logits_of(theirs, IDS), atol=1e-3)


@pytest.mark.parametrize(
    "family",
    [
        name
        if name == "glm5_next"  # It has the most mechanisms.
        else pytest.param(name, marks=exhaustive)
        for name in CONFIGS
    ],
)
def test_a_store_agrees_between_backends(saved, tmp_path, family):
    store = moejax.convert(saved(family), tmp_path / "store").folder
    cpu, twin = moejax.load(store, "cpu"), moejax.load(store, ReferenceBackend(True))
    shape = len(cpu.architecture.sparse_layers), cpu.architecture.experts.count
    gains = np.full(shape, cpu.architecture.embedding_multiplier, np.float32)
    gate = moejax.Impact(gains=gains, level=0.1)
    for model in [
        cpu,
        moejax.load(store, moejax.Hybrid(device="cpu", device_memory="50%", devices=2)),
        moejax.load(store, mesh=moejax.distributed.init(), threads=1),
    ]:
        assert 0.1 < assert_layers_agree(model, twin, IDS, gate).refined.mean() < 0.9
    # At 4 bits a matrix errs by under 9%, and an expert has three. A misplaced one errs by 100%.
    errors, _, _ = layer_errors(moejax.load(store), moejax.load(saved(family)), IDS, "all")
    assert (errors.mean(axis=1) < 0.09 * 3**0.5).all()
    np.testing.assert_array_equal(token_by_token(cpu, IDS, gate), cpu.logits(IDS, gate))


@pytest.mark.parametrize(
    ("fused", "scales"), [(False, np.float32), (True, ml_dtypes.float8_e8m0fnu)]
)
def test_fp8_blocks_and_prediction_layers(tmp_path, fused, scales):
    block, theirs = [16, 32], tiny_families.make("deepseek_v3")
    theirs.save_pretrained(tmp_path / "plain", save_original_format=not fused)
    narrow = tiny.copy(tmp_path / "plain", tmp_path)

    def quantize(tensors, keep):
        for name in [name for name in tensors if "proj" in name]:
            values, factors, meant = tiny_families.to_fp8(tensors[name], block, scales)
            tensors |= {name: values, f"{name}_scale_inv": factors} if keep else {name: meant}
        tensors["model.layers.3.eh_proj.weight"] = np.ones((2, 2), np.float32)

    tiny.edit_tensors(tmp_path / "plain", lambda tensors: quantize(tensors, False))
    tiny.edit_tensors(narrow, lambda tensors: quantize(tensors, True))
    with pytest.raises(InputError, match=r"is FP8.*quantization_config"):
        Checkpoint(narrow)
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    tiny.edit_json(narrow / "config.json", quantization_config=scheme)
    ours, plain = Checkpoint(narrow), Checkpoint(tmp_path / "plain")
    for name, stack in ours.architecture.stacks.items():
        for index in range(stack.count):
            np.testing.assert_array_equal(ours.read(name, index), plain.read(name, index))
            pieces = [
                ours.read(name, index, slice(i, i + 11)) for i in range(0, stack.shape[0], 11)
            ]
            np.testing.assert_array_equal(np.concatenate(pieces), plain.read(name, index))

    tiny.edit_json(narrow / "config.json", quantization_config={"quant_method": "fp8"})
    with pytest.raises(InputError, match=r"weight_scale_inv has shape"):
        Checkpoint(narrow)
    tiny.edit_json(tmp_path / "plain/config.json", num_nextn_predict_layers=0)
    with pytest.raises(InputError, match=r"model\.layers\.3\.eh_proj\.weight is not part"):
        Checkpoint(tmp_path / "plain")


def architecture_of(folder, *dropped, **changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    config = {key: value for key, value in config.items() if key not in dropped}
    return family_of(config).architecture(config)


def test_the_keys_of_transformers_4_and_of_kimi(saved):
    folder, scaling = saved("deepseek_v3"), CONFIGS["deepseek_v3"]["rope_parameters"].copy()
    scaling["type"] = scaling.pop("rope_type")
    old = {"rope_scaling": scaling, "rope_theta": 10000, "model_type": "kimi_k2"}
    assert architecture_of(folder, "rope_parameters", **old) == architecture_of(folder)
    assert architecture_of(folder, rope_scaling={}, rope_theta=7) == architecture_of(folder)
    assert architecture_of(saved("qwen3_moe"), rope_scaling=YARN | {"factor": 8}).context == 800


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 5}, "n_group = 5"),
        ("deepseek_v3", {"num_experts_per_tok": 9}, "9 of 8 experts"),
        ("deepseek_v3", {"first_k_dense_replace": 3}, "none of the 3 layers"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "even"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "awq"}}, "quant_method = 'awq'"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v2", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3_moe", {"rope_scaling": {"type": "dynamic"}}, "type = 'dynamic'"),
        ("qwen3_moe", {"rope_parameters": {"full_attention": {}}}, "full_attention"),
        ("qwen3_moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2_moe", {"use_sliding_window": False}, "use_sliding_window"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, "indexer_types"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types needs 3 entries"),
        ("glm5_next", {"index_kpool": 3}, "block of 3"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "always_select_tail"),
        ("qwen4_exp", {"eos_token_id": None}, "eos_token_id"),
        ("qwen4_exp", {"ple_conv_kernel_size": 9}, "ple_conv_kernel_size"),
        ("deepseek_v4", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v4", {"o_groups": 5}, "o_groups"),
    ],
)
def test_what_is_not_supported_is_named(saved, family, changes, message):
    with pytest.raises(InputError, match=message):
        architecture_of(saved(family), **changes)


def traced_step(architecture):
    def build():
        weights = {n: jnp.zeros((s.count, *s.shape)) for n, s in architecture.stacks.items()}
        pool = ExpertPool(weights.pop("gate_up"), weights.pop("down"))
        cache = empty_cache(architecture, backend.ops, 1)
        return Decoder(architecture, weights, pool), cache

    def step(params, cache):
        return params(backend, cache, Batch.continuing(cache, [0]), moejax.Top(2))

    backend = ReferenceBackend()
    params, cache = jax.eval_shape(build)
    return params, cache, jax.make_jaxpr(step)(params, cache)


def shipped(name, **changes):
    config = json.loads((resources.files("moejax.configs") / f"models/{name}.json").read_text())
    return family_of(config).architecture(config | changes)


@pytest.mark.parametrize(
    ("name", "billions", "cached"),
    [("deepseek-v3", 671, 576), ("qwen3-235b", 235, 1024), ("kimi-k2", 1026, 576)],
)
def test_full_sizes(name, billions, cached):
    architecture = shipped(name)
    params, cache, _ = traced_step(architecture)
    count = sum(leaf.size for leaf in jax.tree.leaves(params) if leaf.dtype == np.float32)
    assert count == architecture.parameters and round(count / 1e9) == billions
    assert sum(each.size for each in cache.arrays.values()) == architecture.depth * 128 * cached


@pytest.mark.parametrize(("name", "step"), [("deepseek-v3", 1), ("qwen3-235b", 2)])
def test_the_program_does_not_grow_with_depth(name, step):
    shallow, deep = (
        traced_step(shipped(name, num_hidden_layers=depth, decoder_sparse_step=step))[2]
        for depth in (6, 60)
    )
    assert str(shallow).count(" = ") == str(deep).count(" = ")


_route = jax.jit(route, static_argnums=(0, 3))
_SCORES = {
    "sigmoid": lambda logits, _: logits.sigmoid(),
    "root_softplus": lambda logits, _: torch.nn.functional.softplus(logits.double()).sqrt(),
    "logit_bias": lambda logits, bias: (logits + torch.tensor(bias)).softmax(-1),
    None: lambda logits, _: logits.softmax(-1),
}


@given(
    seed=st.integers(0, 2**16),
    size=st.sampled_from([1e-3, 1, 300]),
    score=st.sampled_from(list(_SCORES)),
)
def test_routers_keep_their_promises_to_gates(seed, size, score):
    generator = np.random.default_rng(seed)
    logits = np.float32(size * (generator.standard_normal((9, 20)) - 3))
    bias = np.float32(generator.standard_normal(20)) if score else None
    router = Router(groups=4, kept_groups=2, renormalise=False, **{score: True} if score else {})
    experts, weights, scale = jax.device_get(_route(router, logits, bias, 6))
    assert all(len(set(row)) == 6 and len(set(row // 5)) == 2 for row in experts)
    assert (np.diff(weights) <= 0).all()
    np.testing.assert_allclose(weights.sum(axis=1), 1, rtol=1e-5)
    scores = _SCORES[score](torch.tensor(logits), bias)
    expected = np.take_along_axis(scores.numpy(), experts, 1)
    np.testing.assert_allclose(weights * scale, expected, rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize(
    "family",
    [name if name == "gpt_oss" else pytest.param(name, marks=exhaustive) for name in CONFIGS],
)
def test_calibration_follows_the_original_through_every_layer(
    saved, tmp_path, monkeypatch, request, family
):
    """With exact arithmetic in place of the host's coarse kernels, which have their own tests."""
    for module in ("store.activations", "resplit.calibrated"):
        monkeypatch.setattr(
            f"moejax.{module}.coarse_product", lambda _, a, b: ReferenceOps().linear(b[None], 0, a)
        )
    for name, member in vars(ReferenceOps).items():
        if not name.startswith(("__", "_abc", "_is_")) and name != "linear":
            monkeypatch.setattr(activations._Recorder, name, member, raising=False)
    for program in (activations._begin_window, activations._finish_window, calibrated._run):
        program.clear_cache()
        request.addfinalizer(program.clear_cache)
    ids, seen = tiny.tokens(400), []
    (tmp_path / "ids.txt").write_text(",".join(map(str, ids)))
    observe = convert.observe_head
    monkeypatch.setattr(convert, "observe_head", lambda *a: seen.append(list(a[3])) or observe(*a))
    moejax.convert(saved(family), tmp_path / "store", calibration=tmp_path / "ids.txt")
    theirs = moejax.load(saved(family))
    hidden = theirs.params.final(ReferenceBackend(), jnp.asarray(seen[0][0]))
    logits = theirs.params.logits(ReferenceBackend(), hidden)
    np.testing.assert_allclose(logits, tiny.logits_of(tiny_families.make(family), ids), atol=1e-3)
