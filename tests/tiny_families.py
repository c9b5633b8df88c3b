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
CONFIGS = {
    "deepseek_v3": _DEEPSEEK
    | _LATENT
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "deepseek_v2": _DEEPSEEK
    | _LATENT
    | {"topk_method": "group_limited_greedy", "q_lora_rank": None}
    | {"kv_lora_rank": 30, "qk_nope_head_dim": 10},  # Transformers needs these even.
    "glm4_moe": _DEEPSEEK | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    "qwen3_moe": _QWEN | {"head_dim": 22, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 41, "use_sliding_window": True, "sliding_window": 9},
    "qwen3_next": _QWEN
    | {"num_hidden_layers": 4, "head_dim": 24, "shared_expert_intermediate_size": 41}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"linear_key_head_dim": 12, "linear_value_head_dim": 21},
    "mixtral": {"num_local_experts": 5, "sliding_window": 20},
    "olmoe": {"num_experts": 7, "clip_qkv": 1.2},
}


def make(family, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = json.loads(json.dumps(_COMMON | CONFIGS[family] | changes))  # It edits them.
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weights in model.state_dict().items():
        if "norm" in name:  # Some families store a gain's difference from one.
            weights.add_(torch.empty_like(weights).uniform_(-0.5, 0.5))
        elif name.endswith("A_log"):  # So that some heads remember hundreds of tokens.
            weights.copy_(torch.linspace(-5, 0, len(weights)))
        elif "conv1d" in name:
            weights.normal_(0, 0.5)
        elif "bias" in name or name.endswith("gate.weight"):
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
