"""Granite MoE: grouped-query attention, softmax routing, and four constant multipliers."""

from moejax.models.architecture import Architecture, RoutedExperts
from moejax.models.families.base import (
    COMMON_TENSORS,
    LAYER,
    Count,
    Family,
    HubConfig,
    Positive,
    WidthOrZero,
)


class GraniteMoeConfig(HubConfig):
    num_local_experts: Count
    shared_intermediate_size: WidthOrZero = 0
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def architecture(self) -> Architecture:
        return self.decoder(
            self.grouped_query(scale=self.attention_multiplier),
            RoutedExperts(
                self.num_local_experts,
                self.num_experts_per_tok,
                self.intermediate_size,
                self.shared_intermediate_size,
            ),
            embedding_multiplier=self.embedding_multiplier,
            residual_multiplier=self.residual_multiplier,
            logits_divisor=self.logits_scaling,
        )


_BLOCK = LAYER + "block_sparse_moe."
_TENSORS = COMMON_TENSORS | {
    "router": [_BLOCK + "router.layer.weight"],
    "gate_up": [_BLOCK + "input_linear.weight"],
    "down": [_BLOCK + "output_linear.weight"],
    "shared_gate_up": [LAYER + "shared_mlp.input_linear.weight"],
    "shared_down": [LAYER + "shared_mlp.output_linear.weight"],
}
_FUSED = {
    "router": [_BLOCK + "router.weight"],
    "gate_up": [_BLOCK + "experts.gate_up_proj"],
    "down": [_BLOCK + "experts.down_proj"],
}
GRANITE_MOE = Family("granitemoe", GraniteMoeConfig, _TENSORS, _FUSED)
GRANITE_MOE_SHARED = Family("granitemoeshared", GraniteMoeConfig, _TENSORS, _FUSED)
