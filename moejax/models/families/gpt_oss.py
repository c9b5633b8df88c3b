"""gpt-oss: sinks, a window in every other layer, biases everywhere, and a clamped activation."""

import dataclasses
from typing import Literal

from moejax.models.activation import Activation
from moejax.models.architecture import Architecture, RoutedExperts, Router
from moejax.models.families.base import (
    ATTENTION,
    COMMON_TENSORS,
    MLP,
    Count,
    Family,
    HubConfig,
    Laid,
    either,
)
from moejax.models.families.rope import Positions, Positive, Rope, Theta

_YARN = Rope(rope_type="yarn", factor=32, original_max_position_embeddings=4096, truncate=False)


class GptOssConfig(HubConfig):
    num_local_experts: Count = either("num_local_experts", "num_experts")
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: Positions = 128
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    head_dim: Count | None = 64
    attention_bias: bool = True
    hidden_act: Literal["silu", "swish"] = "silu"  # What it says, though the activation is not.
    rms_norm_eps: Positive = 1e-5
    rope_theta: Theta = 150000.0
    rope_parameters: Rope | None = _YARN

    @property
    def interleaved(self) -> dict[str, int]:
        return dict.fromkeys(["gate_up", "gate_up_bias"], self.intermediate_size)

    def architecture(self) -> Architecture:
        full = self.grouped_query(sinks=True)
        within = dataclasses.replace(full, window=self.sliding_window)
        kinds = self.for_each_layer("layer_types", ["sliding_attention", "full_attention"])
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return self.decoder(
            [full if kind == "full_attention" else within for kind in kinds],
            RoutedExperts(*sizes, router=Router(logit_bias=True), bias=True),
            activation=Activation(slope=self.swiglu_alpha, limit=self.swiglu_limit, offset=1.0),
        )


_EXPERTS = MLP + "experts."
GPT_OSS = Family(
    "gpt_oss",
    GptOssConfig,
    COMMON_TENSORS
    | {
        "sinks": [ATTENTION + "sinks"],
        "router": [MLP + "router.weight"],
        "router_bias": [MLP + "router.bias"],
        "gate_up": [_EXPERTS + "gate_up_proj_blocks"],
        "gate_up_bias": [_EXPERTS + "gate_up_proj_bias"],
        "down": [_EXPERTS + "down_proj_blocks"],
        "down_bias": [_EXPERTS + "down_proj_bias"],
    },
    {name: [Laid(f"{_EXPERTS}{name}_proj", transposed=True)] for name in ("gate_up", "down")},
)
