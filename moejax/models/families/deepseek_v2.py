"""DeepSeek-V2: latent attention, leading dense layers, shared experts and groups of experts."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

from moejax.models.architecture import Architecture, Latent, RoutedExperts, Router
from moejax.models.families.base import (
    ATTENTION,
    COMMON_TENSORS,
    MLP,
    Count,
    CountOrZero,
    Family,
    HubConfig,
    Positive,
    Width,
    either,
    swiglu_tensors,
)
from moejax.models.mixers import Mixer


class DeepSeekMoeConfig(HubConfig):
    """The experts of all DeepSeek's models, and of GLM's."""

    n_routed_experts: Count = either("n_routed_experts", "num_local_experts", "num_experts")
    moe_intermediate_size: Width
    n_shared_experts: CountOrZero | None = 2
    first_k_dense_replace: CountOrZero = 0
    routed_scaling_factor: Positive = 1.0
    n_group: Count | None = None
    topk_group: Count | None = None
    moe_layer_freq: Literal[1] = 1
    mlp_bias: Literal[False] = False

    def grouped_router(self, *, sigmoid: bool, renormalise: bool) -> Router:
        groups = self.n_group or 1
        kept = self.topk_group or groups
        return Router(sigmoid, renormalise, self.routed_scaling_factor, groups, kept)

    @property
    def dense_layers(self) -> tuple[int, ...]:
        return tuple(range(min(self.first_k_dense_replace, self.num_hidden_layers)))

    def deepseek(
        self, attention: Mixer | Sequence[Mixer], router: Router, **others: Any
    ) -> Architecture:
        width, shared = self.moe_intermediate_size, self.n_shared_experts or 0
        experts = RoutedExperts(
            self.n_routed_experts, self.num_experts_per_tok, width, shared * width, router=router
        )
        return self.decoder(attention, experts, dense_layers=self.dense_layers, **others)


class LatentConfig(HubConfig):
    kv_lora_rank: Annotated[int, pydantic.Field(gt=0, le=512)]
    q_lora_rank: Width | None = 1536
    qk_nope_head_dim: Count
    qk_rope_head_dim: Annotated[int, pydantic.Field(gt=0, le=128)]
    v_head_dim: Count

    def latent(self, *, interleaved: bool) -> Latent:
        return Latent(
            heads=self.num_attention_heads,
            rank=self.kv_lora_rank,
            query_rank=self.q_lora_rank,
            key_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5 * self.softmax_gain,
            rotary=self.rotary(self.qk_rope_head_dim),
            interleaved=interleaved,
            bias=self.attention_bias,
        )


class DeepSeekV2Config(DeepSeekMoeConfig, LatentConfig):
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    scoring_func: Literal["softmax"] = "softmax"
    norm_topk_prob: Literal[False] | None = False  # DeepSeek and transformers disagree on True.

    def architecture(self) -> Architecture:
        router = Router(renormalise=False, scale=self.routed_scaling_factor)
        if self.topk_method == "group_limited_greedy":
            router = self.grouped_router(sigmoid=False, renormalise=False)
        return self.deepseek(self.latent(interleaved=True), router)


_LATENT = ATTENTION + "kv_a_proj_with_mqa."
DEEPSEEK_TENSORS = COMMON_TENSORS | {
    "query_and_latent": [ATTENTION + "q_proj.weight", _LATENT + "weight"],
    "latents": [ATTENTION + "q_a_proj.weight", _LATENT + "weight"],
    "query_latent_bias": [ATTENTION + "q_a_proj.bias"],
    "query_latent_norm": [ATTENTION + "q_a_layernorm.weight"],
    "query_up": [ATTENTION + "q_b_proj.weight"],
    "latent_bias": [_LATENT + "bias"],
    "latent_norm": [ATTENTION + "kv_a_layernorm.weight"],
    "key_up": [ATTENTION + "kv_b_proj.weight"],
    "value_up": [ATTENTION + "kv_b_proj.weight"],
    "router_bias": [MLP + "gate.e_score_correction_bias"],
    **swiglu_tensors("shared_", MLP + "shared_experts."),
}
DEEPSEEK_V2 = Family("deepseek_v2", DeepSeekV2Config, DEEPSEEK_TENSORS)
