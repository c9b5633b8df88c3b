"""Tiny random checkpoints of every family but Granite, with awkward sizes."""

import json

import numpy as np
import tiny

_COMMON = {
    "vocab_size": tiny.VOCABULARY,
    "hidden_size": 90,
    "intermediate_size": 57,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 400,
    "initializer_range": 0.12,
    "rms_norm_eps": 0.003,  # Large, so that using the wrong one shows.
    "experts_implementation": "eager",
    "bos_token_id": tiny.END,
    "eos_token_id": tiny.END,
}
_QWEN = {"num_experts": 7, "moe_intermediate_size": 33}
_DEEPSEEK = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 33,
    "first_k_dense_replace": 1,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
}
_LATENT = {
    "num_key_value_heads": 3,
    "q_lora_rank": 37,
    "kv_lora_rank": 29,
    "qk_nope_head_dim": 11,
    "qk_rope_head_dim": 18,
    "v_head_dim": 13,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
_SCALED_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}
_QWEN_NEXT = (
    _QWEN
    | {"num_hidden_layers": 4, "head_dim": 24, "shared_expert_intermediate_size": 41}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 12, "linear_value_head_dim": 21}
)
# With few heads, scores would tie at zero, and transformers breaks ties in no fixed order.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 22, "index_topk": 12}
CONFIGS = {
    "deepseek_v3": _DEEPSEEK | _LATENT | {"rope_parameters": _SCALED_YARN},
    "deepseek_v2": _DEEPSEEK
    | _LATENT
    | {"topk_method": "group_limited_greedy", "q_lora_rank": None}
    | {"kv_lora_rank": 30, "qk_nope_head_dim": 10},  # Transformers needs these even.
    "glm4_moe": _DEEPSEEK | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    "qwen3_moe": _QWEN | {"head_dim": 22, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 41, "use_sliding_window": True, "sliding_window": 9},
    "qwen3_next": _QWEN_NEXT,
    "mixtral": {"num_local_experts": 5, "sliding_window": 20},
    "olmoe": {"num_experts": 7, "clip_qkv": 1.2},
    "glm4_moe_lite": _DEEPSEEK | _LATENT | {"mlp_layer_types": ["sparse", "dense", "sparse"]},
    "minimax_m2": {"num_local_experts": 7, "head_dim": 20, "rotary_dim": 10},
    "kimi_k25": _DEEPSEEK | _LATENT | {"model_type": "deepseek_v3"},
    "gpt_oss": {"num_local_experts": 7, "head_dim": 22, "sliding_window": 9, "swiglu_limit": 1.5}
    | {"rope_parameters": YARN | {"truncate": False}}
    | {"intermediate_size": 90},  # As in the real one, a missed transpose keeps the shape.
    "qwen3_5_moe": _QWEN_NEXT,
    "gemma4": _QWEN
    | {"enable_moe_block": True, "top_k_experts": 3, "hidden_size_per_layer_input": 0}
    | {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 9}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 14}
    | {"attention_k_eq_v": True, "global_head_dim": 24, "num_global_key_value_heads": 1}
    | {"final_logit_softcapping": 3.0, "initializer_range": 0.06},
    "deepseek_v32": _DEEPSEEK | _LATENT | _INDEXER | {"rope_parameters": _SCALED_YARN},
    "glm_moe_dsa": _DEEPSEEK | _LATENT | _INDEXER | {"index_topk_pattern": "FFS"},
    "glm5_next": _DEEPSEEK
    | _LATENT
    | _INDEXER
    | {"qk_rope_head_dim": 0, "index_kpool": 4, "swiglu_limit": 1.5, "hc_mult": 3}
    | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
    | {"mlp_layer_types": ["dense", "sparse", "sparse"], "pad_token_id": None}
    | {"indexer_types": ["full", "full", "shared"]}
    | {"linear_attn_config": {"num_heads": 3, "head_dim": 21, "gate_lower_bound": -0.5}},
    "qwen4_exp": _QWEN_NEXT
    | {"num_hidden_layers": 3, "full_attention_interval": 3, "partial_rotary_factor": 0.25}
    | {"hc_count": 3, "hc_lowrank": 17, "output_gate_type": "sigmoid"}
    | {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 10}
    | {"indexer_budget": 12, "indexer_compress_ratio": 4}
    | {"ple_layer_ids": [2], "ple_embed_dim": 42, "heads_per_ngram": 3}
    | {"ngram_vocab_size_base": 200, "split_ngram_parts": 11},
    "deepseek_v4": _INDEXER
    | {"n_routed_experts": 7, "moe_intermediate_size": 57, "swiglu_limit": 1.5, "hc_mult": 3}
    | {"num_attention_heads": 4, "head_dim": 24, "qk_rope_head_dim": 6, "q_lora_rank": 37}
    | {"o_groups": 2, "o_lora_rank": 19, "sliding_window": 9, "index_topk": 3}
    | {"compress_ratios": [0, 4, 128, 4], "compress_rate_hca": 8, "num_hash_layers": 1}
    | {"rope_parameters": YARN, "compress_rope_theta": 500.0},
}
# The models that have towers. Gemma's need not.
_TOWERS = {
    "kimi_k25": {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2},
    "gemma4": None,
    **{
        family: {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 90}
        for family in ("qwen3_5_moe", "qwen4_exp", "qwen4_moe", "glm5_next")
    },
}


def make(family, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = json.loads(json.dumps(_COMMON | CONFIGS[family] | changes))  # It edits them.
    kind = transformers.AutoModelForCausalLM
    if family in _TOWERS:
        tower = _TOWERS[family] and _TOWERS[family] | {"intermediate_size": 16}
        tied = settings.get("tie_word_embeddings", family == "gemma4")
        outer = {"vision_config": tower, "tie_word_embeddings": tied}
        settings = outer | {"text_config": settings, "experts_implementation": "eager"}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings))
    for name, weights in model.state_dict().items():
        if "norm" in name:  # Some families store a gain's difference from one.
            weights.add_(torch.empty_like(weights).uniform_(-0.5, 0.5))
        elif name.endswith("A_log"):  # So that some heads remember hundreds of tokens.
            weights.copy_(torch.linspace(-5, 0, len(weights)))
        elif "conv1d" in name:
            weights.normal_(0, 0.5)
        elif name.endswith(("scale", "scalar")):
            weights.uniform_(0.5, 1.5)
        elif name.endswith(("sinks", "base", "_ape", "position_bias")):
            weights.normal_(0, 1)
        elif name.endswith("tid2eid"):  # Some tokens name an expert twice.
            weights.random_(settings["n_routed_experts"])
        elif "bias" in name or name.endswith(("gate.weight", "fn", "_gate")) or not weights.any():
            weights.normal_(0, 0.12)
    return model.eval()


def save(folder, family, **changes):
    make(family, **changes).save_pretrained(folder)
    return folder


def to_fp8(weights, block, scale_type=np.float32):
    """Returns FP8 values and their blocks' scales, and the weights that those stand for."""
    import ml_dtypes

    counts = [-(-size // each) for size, each in zip(weights.shape[-2:], block, strict=True)]
    sizes = np.random.default_rng(weights.size).uniform(1, 9, (*weights.shape[:-2], *counts))
    scales = (sizes * np.abs(weights).max() / 200).astype(scale_type)
    spread = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)
    spread = spread[..., : weights.shape[-2], : weights.shape[-1]]
    values = (weights / spread).astype(ml_dtypes.float8_e4m3fn)
    return values, scales, values.astype(np.float32) * spread
