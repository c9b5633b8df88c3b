"""Gemma 4: two shapes of head, a norm after every block, and a dense block beside the experts."""

from typing import Annotated, Any, Literal

import pydantic

from moejax.errors import InputError
from moejax.models.architecture import Architecture, GroupedQuery, RoutedExperts
from moejax.models.families.base import (
    COMMON_TENSORS,
    LAYER,
    MLP,
    NESTED,
    Count,
    Family,
    HubConfig,
    Laid,
    Width,
    either,
    swiglu_tensors,
)
from moejax.models.families.rope import Positions, Positive, Rope, RopeByKind
from moejax.models.streams import Single

_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPES = {
    _SLIDING: Rope(rope_theta=1e4),
    _FULL: Rope(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=1e6),
}


class _Heads(pydantic.BaseModel, frozen=True, extra="forbid"):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(HubConfig, RopeByKind):
    enable_moe_block: Literal[True]
    num_experts: Count
    num_experts_per_tok: Count = either("top_k_experts")
    moe_intermediate_size: Width = either("moe_intermediate_size", "expert_intermediate_size")
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = either(
        "hidden_activation", default="gelu_pytorch_tanh"
    )
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    sliding_window: Positions = 512
    head_dim: Count | None = 256
    global_head_dim: Count | None = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, _Heads] | None = None  # How transformers saves those two.
    attention_k_eq_v: bool = False
    final_logit_softcapping: Positive | None = None
    tie_word_embeddings: bool = True
    hidden_size_per_layer_input: Annotated[
        Literal[0] | None, pydantic.Field(validate_default=True)
    ] = 256  # type: ignore[assignment]
    num_kv_shared_layers: Literal[0] = 0
    use_bidirectional_attention: Literal["vision"] | None = None
    rope_parameters: None = None  # Unless it has an entry for each kind.
    rope_scaling: None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_experts(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not config.get("enable_moe_block"):
            raise ValueError(
                "enable_moe_block is not true, so this Gemma 4 has no experts; moejax runs only"
                " those that have, such as 26B-A4B"
            )
        return config

    def architecture(self) -> Architecture:
        kinds = self.for_each_layer("layer_types", [_SLIDING] * 5 + [_FULL])
        kinds[-1] = _FULL  # As transformers has it.
        sliding = self._attention(_SLIDING, _Heads(), window=self.sliding_window)
        full = self._attention(
            _FULL, self._full_heads(kinds), keys_as_values=self.attention_k_eq_v, variant="full"
        )
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return self.decoder(
            [full if kind == _FULL else sliding for kind in kinds],
            RoutedExperts(*sizes, shared_width=self.intermediate_size, apart=True),
            streams=Single(sandwich=True),
            embedding_multiplier=self.hidden_size**0.5,
            logits_cap=self.final_logit_softcapping,
        )

    def _full_heads(self, kinds: list[str]) -> _Heads:
        if self.per_layer_config is None:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            return _Heads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        shapes = set(self.per_layer_config.values()) or {_Heads()}
        if len(shapes) > 1 or any(kinds[n : n + 1] == [_SLIDING] for n in self.per_layer_config):
            raise InputError(
                "config.json: per_layer_config may give only one shape, to full layers"
            )
        return shapes.pop()

    def _attention(self, kind: str, heads: _Heads, **changes: Any) -> GroupedQuery:
        own = self.model_copy(update=heads.model_dump(exclude_none=True))
        own = own.with_rope(self.rope_of(kind, _ROPES[kind]))
        return own.grouped_query(scale=1.0, norms="head", normed_values=True, **changes)

    @property
    def factors(self) -> dict[str, float]:
        return {"router_norm": self.hidden_size**-0.5}


_EXPERT_SCALES = LAYER + "router.per_expert_scale"
GEMMA4 = Family(
    "gemma4",
    Gemma4Config,
    COMMON_TENSORS
    | swiglu_tensors("shared_", MLP)
    | {
        "attention_update_norm": [LAYER + "post_attention_layernorm.weight"],
        "shared_norm": [LAYER + "pre_feedforward_layernorm.weight"],
        "shared_update_norm": [LAYER + "post_feedforward_layernorm_1.weight"],
        "feed_forward_norm": [LAYER + "pre_feedforward_layernorm_2.weight"],
        "routed_update_norm": [LAYER + "post_feedforward_layernorm_2.weight"],
        "feed_forward_update_norm": [LAYER + "post_feedforward_layernorm.weight"],
        "stream_gain": [LAYER + "layer_scalar"],
        "router": [LAYER + "router.proj.weight"],
        "router_norm": [LAYER + "router.scale"],
        "gate_up": [LAYER + "experts.gate_up_proj"],
        "down": [Laid(LAYER + "experts.down_proj", times=_EXPERT_SCALES)],
    },
    {
        **swiglu_tensors("", LAYER + "experts.{expert}."),
        "down": [Laid(LAYER + "experts.{expert}.down_proj.weight", times=_EXPERT_SCALES)],
    },
    NESTED,
)
