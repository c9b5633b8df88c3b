"""Granite MoE: grouped-query attention, softmax routing, and four constant multipliers."""

from moejax.models.architecture import Architecture, RoutedExperts
from moejax.models.families.base import COMMON_TENSORS, Count, Family, HubConfig, Positive


class GraniteMoeConfig(HubConfig):
    num_local_experts: Count
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def architecture(self) -> Architecture:
        return Architecture(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            depth=self.num_hidden_layers,
            context=self.max_position_embeddings,
            attention=self.grouped_query(scale=self.attention_multiplier),
            experts=RoutedExperts(
                self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
            ),
            norm_epsilon=self.rms_norm_eps,
            tied_head=self.tie_word_embeddings,
            embedding_multiplier=self.embedding_multiplier,
            residual_multiplier=self.residual_multiplier,
            logits_divisor=self.logits_scaling,
        )


_BLOCK = "model.layers.{layer}.block_sparse_moe."
GRANITE_MOE = Family(
    model_type="granitemoe",
    config=GraniteMoeConfig,
    tensors=COMMON_TENSORS
    | {
        "router": [_BLOCK + "router.layer.weight"],
        "gate_up": [_BLOCK + "input_linear.weight"],
        "down": [_BLOCK + "output_linear.weight"],
    },
    aliases={
        "router.weight": "router.layer.weight",
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
    },
)
