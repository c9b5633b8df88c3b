"""Granite MoE: grouped-query attention, softmax routing, and four constant multipliers."""

import dataclasses
from typing import Annotated

import pydantic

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


class GraniteMoeSharedConfig(GraniteMoeConfig):
    shared_intermediate_size: Annotated[int, pydantic.Field(ge=0, le=2**22)] = 0

    def architecture(self) -> Architecture:
        plain = super().architecture()
        experts = dataclasses.replace(plain.experts, shared_width=self.shared_intermediate_size)
        return dataclasses.replace(plain, experts=experts)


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
GRANITE_MOE_SHARED = Family(
    model_type="granitemoeshared",
    config=GraniteMoeSharedConfig,
    tensors={
        **GRANITE_MOE.tensors,
        "shared_gate_up": ["model.layers.{layer}.shared_mlp.input_linear.weight"],
        "shared_down": ["model.layers.{layer}.shared_mlp.output_linear.weight"],
    },
    aliases=GRANITE_MOE.aliases,
)
