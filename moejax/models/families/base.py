"""What a family must state, and the config keys and tensor names that most families share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic

from moejax.errors import InputError, validated
from moejax.models.activation import SWIGLU, TANH_GELU
from moejax.models.architecture import Architecture, GroupedQuery, RoutedExperts
from moejax.models.families.quantization import Quantization
from moejax.models.families.rope import Positive, RopeConfig
from moejax.models.mixers import Mixer

Count = Annotated[int, pydantic.Field(gt=0, le=4096)]
CountOrZero = Annotated[int, pydantic.Field(ge=0, le=4096)]
Width = Annotated[int, pydantic.Field(gt=0, le=2**22)]
WidthOrZero = Annotated[int, pydantic.Field(ge=0, le=2**22)]
Indexed = Literal[
    "full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention"
]


class Laid(NamedTuple):
    """A tensor that is not simply one part of a stack's entry, or the whole."""

    name: str
    parts: int = 1
    transposed: bool = False
    times: str | None = None  # A tensor with a factor for each expert.


Tensors = Mapping[str, Sequence[str | Laid]]
Prefixes = Sequence[Mapping[str, str]]
NESTED: Prefixes = {"model.": "model.language_model."}, {}  # Beside a tower, and saved alone.

OUTER_KEYS = "tie_word_embeddings", "quantization_config"
LAYER = "model.layers.{layer}."
ATTENTION, MLP = LAYER + "self_attn.", LAYER + "mlp."


def either(*keys: str, **options: Any) -> Any:
    """A field that config.json has under any of these keys."""
    return pydantic.Field(validation_alias=pydantic.AliasChoices(*keys), **options)


def swiglu_tensors(stack: str, module: str) -> dict[str, list[str]]:
    return {
        f"{stack}gate_up": [f"{module}gate_proj.weight", f"{module}up_proj.weight"],
        f"{stack}down": [f"{module}down_proj.weight"],
    }


COMMON_TENSORS: dict[str, Sequence[str | Laid]] = {
    "embedding": ["model.embed_tokens.weight"],
    "attention_norm": [LAYER + "input_layernorm.weight"],
    "qkv": [ATTENTION + f"{name}_proj.weight" for name in "qkv"],
    "query_bias": [ATTENTION + "q_proj.bias"],
    "key_bias": [ATTENTION + "k_proj.bias"],
    "value_bias": [ATTENTION + "v_proj.bias"],
    "query_norm": [ATTENTION + "q_norm.weight"],
    "key_norm": [ATTENTION + "k_norm.weight"],
    "attention_out": [ATTENTION + "o_proj.weight"],
    "attention_out_bias": [ATTENTION + "o_proj.bias"],
    "feed_forward_norm": [LAYER + "post_attention_layernorm.weight"],
    **swiglu_tensors("dense_", MLP),
    "router": [MLP + "gate.weight"],
    **swiglu_tensors("", MLP + "experts.{expert}."),
    "final_norm": ["model.norm.weight"],
    "head": ["lm_head.weight"],
}
FUSED_TENSORS = {
    "router": [MLP + "gate.weight"],
    "gate_up": [MLP + "experts.gate_up_proj"],
    "down": [MLP + "experts.down_proj"],
}


class HubConfig(RopeConfig):
    """Keys of config.json. An option that changes the arithmetic admits only what is supported."""

    vocab_size: Width
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    num_experts_per_tok: Count
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish", "gelu_pytorch_tanh"] = "silu"
    attention_bias: bool = False
    is_causal: Literal[True] = True
    per_layer_config: Annotated[dict[int, Any], pydantic.Field(max_length=0)] | None = None
    quantization_config: Quantization | None = None
    expert_dtype: str | None = None

    GAINS_FROM_ONE: ClassVar[tuple[str, ...]] = ()  # Norms that multiply by 1 + their weight.

    def architecture(self) -> Architecture:
        raise NotImplementedError

    def checked_architecture(self) -> Architecture:
        architecture = self.architecture()
        if problem := architecture.problem():
            raise InputError(f"config.json: {problem}")
        return architecture

    @property
    def has_four_bit_experts(self) -> bool:
        stated = self.quantization_config
        return stated is not None and (stated.has_four_bits or self.expert_dtype == "fp4")

    @property
    def unused_layers(self) -> int:
        """Layers after the last that a checkpoint may have, for multi-token prediction."""
        return 0

    @property
    def interleaved(self) -> dict[str, int]:
        """Stacks whose one tensor has so many blocks of rows, each with its share of every part."""
        return {}

    @property
    def factors(self) -> dict[str, float]:
        """By which some stacks are multiplied as they are read."""
        return {}

    def for_each_layer(self, key: str, usual: Sequence[Any] = ()) -> list[Any]:
        """A list of config.json, which may be too long, or else `usual` repeated."""
        depth, given = self.num_hidden_layers, getattr(self, key)
        if given is None:
            return [usual[layer % len(usual)] for layer in range(depth)]
        if len(given) < depth:
            raise InputError(f"config.json: {key} needs {depth} entries, not {len(given)}")
        return given[:depth]

    def decoder(
        self, attention: Mixer | Sequence[Mixer], experts: RoutedExperts, **others: Any
    ) -> Architecture:
        """`attention` is the mixer of all layers, or one for each."""
        mixers = (
            attention if isinstance(attention, Sequence) else [attention] * self.num_hidden_layers
        )
        others.setdefault("activation", TANH_GELU if "gelu" in self.hidden_act else SWIGLU)
        return Architecture(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            context=self.context,
            mixers=tuple(mixers),
            experts=experts,
            norm_epsilon=self.rms_norm_eps,
            tied_head=self.tie_word_embeddings,
            dense_width=self.intermediate_size,
            **others,
        )

    def grouped_query(self, *, partial_rotary: bool = False, **changes: Any) -> GroupedQuery:
        head_dim = self.head_dim or max(1, self.hidden_size // self.num_attention_heads)
        usual = GroupedQuery(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rotary=self.rotary(head_dim, partial=partial_rotary),
            bias=self.attention_bias,
            out_bias=self.attention_bias,
        )
        return dataclasses.replace(usual, **changes)


@dataclasses.dataclass(frozen=True)
class Family:
    """`tensors` names, for each of the architecture's stacks, one tensor or one for each part.

    A name of an expert's weight without `{expert}` has all the layer's experts on its first axis.
    `fused` has the other names that some take when transformers 5 saves them as it holds them.
    Each of `prefixes` is a way in which a checkpoint may begin the names, the published one first.
    """

    model_type: str
    config: type[HubConfig]
    tensors: Tensors = dataclasses.field(default_factory=COMMON_TENSORS.copy)
    fused: Tensors = dataclasses.field(default_factory=FUSED_TENSORS.copy)
    prefixes: Prefixes = ({},)
    saved: Tensors = dataclasses.field(default_factory=dict)  # Third names, for a few.

    def settings(self, config: Mapping[str, Any]) -> HubConfig:
        return validated(self.config, text_settings(config), "config.json")

    def architecture(self, config: Mapping[str, Any]) -> Architecture:
        return self.settings(config).checked_architecture()


def text_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model with a vision tower keeps most of them in `text_config`."""
    if not isinstance(inner := config.get("text_config"), dict):
        return dict(config)
    return inner | {key: config[key] for key in OUTER_KEYS if config.get(key) is not None}
