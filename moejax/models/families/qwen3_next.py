"""Qwen3-Next: the gated delta rule in three layers of four, and gated attention in the fourth."""

from typing import Annotated, ClassVar, Literal

import pydantic

from moejax.models.architecture import Architecture, GroupedQuery
from moejax.models.families.base import LAYER, Count, Family, Width
from moejax.models.families.qwen2_moe import QWEN2_MOE
from moejax.models.families.qwen3_moe import Qwen3MoeConfig
from moejax.models.families.rope import Share
from moejax.models.mixers import Mixer
from moejax.models.mixers.delta_rule import DeltaRule

HeadWidth = Annotated[int, pydantic.Field(gt=0, le=512)]
Taps = Annotated[int, pydantic.Field(ge=2, le=16)]


class Qwen3NextConfig(Qwen3MoeConfig):
    shared_expert_intermediate_size: Width = 512
    norm_topk_prob: bool = True
    head_dim: Count | None = 256
    partial_rotary_factor: Share | None = 0.25
    hidden_act: Literal["silu", "swish"] = "silu"  # The convolution's too.
    use_sliding_window: Literal[False] = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: HeadWidth = 128
    linear_value_head_dim: HeadWidth = 128
    linear_conv_kernel_dim: Taps = 4

    GAINS_FROM_ONE: ClassVar[tuple[str, ...]] = (
        "attention_norm",
        "feed_forward_norm",
        "query_norm",
        "key_norm",
        "final_norm",
    )

    @property
    def interleaved(self) -> dict[str, int]:
        return dict.fromkeys(["delta_in", "delta_rate_and_decay"], self.linear_num_key_heads)

    def attention(self) -> GroupedQuery:
        return self.grouped_query(partial_rotary=True, norms="head", gated=True)

    def delta_rule(self) -> DeltaRule:
        return DeltaRule(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
        )

    def architecture(self) -> Architecture:
        period = ["linear_attention"] * (self.full_attention_interval - 1) + ["full_attention"]
        linear, full = self.delta_rule(), self.attention()
        kinds = self.for_each_layer("layer_types", period)
        mixers: list[Mixer] = [linear if kind == "linear_attention" else full for kind in kinds]
        shared_width = self.shared_expert_intermediate_size
        return self.qwen(mixers, shared_width=shared_width, shared_gate=True)


DELTA = LAYER + "linear_attn."
_NAMES = {
    "delta_in": "in_proj_qkvz.weight",
    "delta_rate_and_decay": "in_proj_ba.weight",
    "delta_taps": "conv1d.weight",
    "delta_decay_bias": "dt_bias",
    "delta_log_scale": "A_log",
    "delta_norm": "norm.weight",
    "delta_out": "out_proj.weight",
}
QWEN3_NEXT = Family(
    "qwen3_next",
    Qwen3NextConfig,
    {**QWEN2_MOE.tensors} | {stack: [DELTA + n] for stack, n in _NAMES.items()},
)
