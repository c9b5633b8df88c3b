"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, and a list of its dense layers."""

from typing import Literal

from moejax.models.families.base import Count, CountOrZero, Family, Positive, Width
from moejax.models.families.deepseek_v2 import DEEPSEEK_TENSORS
from moejax.models.families.deepseek_v3 import DeepSeekV3Config


class Glm4MoeLiteConfig(DeepSeekV3Config):
    first_k_dense_replace: CountOrZero = 1
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    routed_scaling_factor: Positive = 1.8
    n_group: Count | None = 1
    topk_group: Count | None = 1
    q_lora_rank: Width | None = 768
    rms_norm_eps: Positive = 1e-5

    @property
    def dense_layers(self) -> tuple[int, ...]:
        if self.mlp_layer_types is None:
            return super().dense_layers
        kinds = self.for_each_layer("mlp_layer_types")
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "dense")


GLM4_MOE_LITE = Family("glm4_moe_lite", Glm4MoeLiteConfig, DEEPSEEK_TENSORS)
