"""What a family must state, and the config keys and tensor names that most families share."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from moejax.errors import InputError, validated
from moejax.models.architecture import Architecture, GroupedQuery

Count = Annotated[int, pydantic.Field(gt=0, le=4096)]
Width = Annotated[int, pydantic.Field(gt=0, le=2**22)]
Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]

_LAYER = "model.layers.{layer}."
COMMON_TENSORS = {
    "embedding": ["model.embed_tokens.weight"],
    "attention_norm": [_LAYER + "input_layernorm.weight"],
    "qkv": [_LAYER + f"self_attn.{name}_proj.weight" for name in "qkv"],
    "attention_out": [_LAYER + "self_attn.o_proj.weight"],
    "feed_forward_norm": [_LAYER + "post_attention_layernorm.weight"],
    "final_norm": ["model.norm.weight"],
    "head": ["lm_head.weight"],
}


class Rope(pydantic.BaseModel):
    rope_type: Literal["default"] = pydantic.Field(
        "default", validation_alias=pydantic.AliasChoices("rope_type", "type")
    )
    rope_theta: Positive | None = None
    partial_rotary_factor: Literal[1] = 1


class HubConfig(pydantic.BaseModel):
    """Keys of config.json. An option that changes the arithmetic admits only what is supported."""

    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    num_experts_per_tok: Count
    max_position_embeddings: Annotated[int, pydantic.Field(gt=0, lt=2**31)]
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] = False
    quantization_config: None = None

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def grouped_query(self, scale: float) -> GroupedQuery:
        thetas = [rope.rope_theta for rope in (self.rope_scaling, self.rope_parameters) if rope]
        return GroupedQuery(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            scale=scale,
            rope_theta=next(filter(None, thetas), self.rope_theta),
        )


@dataclasses.dataclass(frozen=True)
class Family:
    """`tensors` names, for each of the architecture's stacks, one tensor or one for each part.

    A name of an expert's weight without `{expert}` has all the layer's experts on its first axis.
    `aliases` maps other endings that a checkpoint may use to the ones in `tensors`.
    """

    model_type: str
    config: type[HubConfig]
    tensors: Mapping[str, list[str]]
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def architecture(self, config: Mapping[str, Any]) -> Architecture:
        architecture = validated(self.config, config, "config.json").architecture()
        attention, experts = architecture.attention, architecture.experts
        if attention.heads % attention.kv_heads:
            problem = f"{attention.heads} heads cannot share {attention.kv_heads} key-value heads"
        elif attention.head_dim % 2 or not 0 < attention.head_dim <= 512:
            problem = f"a head's width must be even and at most 512, not {attention.head_dim}"
        elif experts.per_token > experts.count:
            problem = f"a token cannot use {experts.per_token} of {experts.count} experts"
        else:
            return architecture
        raise InputError(f"config.json: {problem}")
