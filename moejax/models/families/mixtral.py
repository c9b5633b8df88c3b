"""Mixtral: grouped-query attention, perhaps in a sliding window, and softmax routing."""

from typing import Literal

from moejax.models.architecture import Architecture, RoutedExperts
from moejax.models.families.base import COMMON_TENSORS, LAYER, Count, Family, HubConfig, either
from moejax.models.families.rope import Positions, Positive, Theta
from moejax.models.shapes import UNLIMITED


class MixtralConfig(HubConfig):
    num_local_experts: Count = either("num_local_experts", "num_experts")
    sliding_window: Positions | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 1e6
    attention_bias: Literal[False] = False

    def architecture(self) -> Architecture:
        return self.decoder(
            self.grouped_query(window=self.sliding_window or UNLIMITED),
            RoutedExperts(self.num_local_experts, self.num_experts_per_tok, self.intermediate_size),
        )


_BLOCK = LAYER + "block_sparse_moe."
MIXTRAL = Family(
    "mixtral",
    MixtralConfig,
    COMMON_TENSORS
    | {
        "router": [_BLOCK + "gate.weight"],
        "gate_up": [_BLOCK + "experts.{expert}.w1.weight", _BLOCK + "experts.{expert}.w3.weight"],
        "down": [_BLOCK + "experts.{expert}.w2.weight"],
    },
)
