"""MiniMax-M2: norms over the whole query and key projections, and a biased sigmoid router."""

from typing import Annotated, Literal, Self

import pydantic

from moejax.models.architecture import Architecture, RoutedExperts, Router
from moejax.models.families.base import FUSED_TENSORS, LAYER, MLP, Count, Family, HubConfig, either
from moejax.models.families.mixtral import MIXTRAL
from moejax.models.families.rope import Theta

_One = Annotated[float, pydantic.Field(ge=1, le=1)]  # MiniMax-M1 scales its updates by these.


class MiniMaxM2Config(HubConfig):
    num_local_experts: Count = either("num_local_experts", "num_experts")
    head_dim: Count = 128
    rotary_dim: Count | None = None
    rope_theta: Theta = 5e6
    attention_bias: Literal[False] = False
    attn_type_list: list[Literal[1]] | None = None
    layernorm_full_attention_beta: _One = 1.0
    layernorm_mlp_beta: _One = 1.0
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    sliding_window: None = None
    use_qk_norm: Literal[True] = True
    use_routing_bias: Literal[True] = True

    @pydantic.model_validator(mode="after")
    def _as_a_share(self) -> Self:
        if self.rotary_dim and not self.partial_rotary_factor:
            if self.rotary_dim > self.head_dim:
                raise ValueError("rotary_dim is more than head_dim")
            self.partial_rotary_factor = self.rotary_dim / self.head_dim
        return self

    def architecture(self) -> Architecture:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        attention = self.grouped_query(partial_rotary=True, norms="projection")
        return self.decoder(attention, RoutedExperts(*sizes, router=Router(sigmoid=True)))


MINIMAX_M2 = Family(
    "minimax_m2",
    MiniMaxM2Config,
    {**MIXTRAL.tensors, "router_bias": [LAYER + "block_sparse_moe.e_score_correction_bias"]},
    {**FUSED_TENSORS, "router_bias": [MLP + "e_score_correction_bias"]},
)
