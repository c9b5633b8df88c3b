"""GLM-5.3: a delta rule that decays by channel, latent attention over blocks, and four streams."""

import dataclasses
from typing import Annotated, Any, Literal

import pydantic

from moejax.errors import InputError
from moejax.models.activation import Activation
from moejax.models.architecture import Architecture
from moejax.models.families.base import ATTENTION, FUSED_TENSORS, NESTED, Count, Family, Indexed
from moejax.models.families.deepseek_v32 import INDEXED_TENSORS, INDEXER, IndexedConfig
from moejax.models.families.hyper_connections import HELD_STREAMS, PUBLISHED_STREAMS, StreamsConfig
from moejax.models.families.qwen3_next import HeadWidth, Taps
from moejax.models.families.rope import Positive
from moejax.models.mixers.delta_rule import DeltaRule

_LINEAR = "linear_attention"
Floor = Annotated[float, pydantic.Field(lt=0, allow_inf_nan=False)]


class _LinearAttention(pydantic.BaseModel, extra="forbid"):
    """`_linear` reads the first four."""

    num_heads: Any = None
    head_dim: Any = None
    short_conv_kernel_size: Any = None
    gate_lower_bound: Any = None
    safe_gate: bool = True
    kda_layers: frozenset[int] | None = None
    full_attn_layers: frozenset[int] | None = None

    def check(self, kinds: list[str]) -> None:
        """transformers goes by `layer_types`, and other programs by these lists."""
        for key, linear in [("kda_layers", True), ("full_attn_layers", False)]:
            listed = getattr(self, key)
            wrong = ((n in listed) != ((kind == _LINEAR) == linear) for n, kind in enumerate(kinds))
            if listed is not None and any(wrong):
                raise InputError(f"config.json: linear_attn_config.{key} contradicts layer_types")


def _linear(key: str, flat: str, default: Any) -> Any:
    paths = pydantic.AliasChoices(pydantic.AliasPath("linear_attn_config", key), flat)
    return pydantic.Field(default, validation_alias=paths)


class Glm5NextConfig(IndexedConfig, StreamsConfig):
    layer_types: list[Indexed | Literal["linear_attention"]] | None = None
    head_dim: Any = None  # Saved as the rotary part's width, which is 0.
    qk_rope_head_dim: Literal[0] = 0
    hidden_act: Literal["silu", "swish"] = "silu"
    swiglu_limit: Positive = 10.0
    index_kpool: Annotated[int, pydantic.Field(ge=2)] = 16
    mhc: Literal[True] = True
    mla_use_nope: Literal[True] = True
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True
    linear_num_heads: Count = _linear("num_heads", "linear_num_heads", 64)
    linear_head_dim: HeadWidth = _linear("head_dim", "linear_head_dim", 128)
    linear_conv_kernel_dim: Taps = _linear("short_conv_kernel_size", "linear_conv_kernel_dim", 4)
    linear_lower_bound: Floor | None = _linear("gate_lower_bound", "linear_lower_bound", -5.0)
    linear_attn_config: _LinearAttention | None = None

    def architecture(self) -> Architecture:
        if self.index_topk % self.index_kpool:
            raise InputError("config.json: index_kpool must divide index_topk")
        heads, size, floor = self.linear_num_heads, self.linear_head_dim, self.linear_lower_bound
        if floor is None and self.linear_attn_config is not None:
            floor = -5.0 if self.linear_attn_config.safe_gate else None
        linear = DeltaRule(heads, heads, size, size, self.linear_conv_kernel_dim, True, size, floor)
        latent = dataclasses.replace(self.latent(interleaved=False), epsilon=self.rms_norm_eps)
        kinds = self.for_each_layer("layer_types", [_LINEAR] * 3 + ["full_attention"])
        (self.linear_attn_config or _LinearAttention()).check(kinds)
        indexed = zip(kinds, self.indexed(latent, self.index_kpool), strict=True)
        return self.deepseek(
            [linear if kind == _LINEAR else attention for kind, attention in indexed],
            self.router(),
            activation=Activation(limit=self.swiglu_limit),
            streams=self.streams(weighted_end=False),
        )


def _delta(forget: str) -> dict[str, list[str]]:
    names = {
        "delta_in": [
            *(f"{n}_proj.weight" for n in "qkv"),
            f"{forget}f_a_proj.weight",
            "g_a_proj.weight",
        ],
        "delta_rate": ["b_proj.weight"],
        "delta_decay_up": [f"{forget}f_b_proj.weight"],
        "delta_gate_up": ["g_b_proj.weight"],
        "delta_taps": ["conv1d.weight"] if forget else [f"{n}_conv1d.weight" for n in "qkv"],
        "delta_decay_bias": [f"{forget}dt_bias"],
        "delta_log_scale": [f"{forget}A_log"],
        "delta_norm": ["o_norm.weight"],
        "delta_out": ["o_proj.weight"],
    }
    return {stack: [ATTENTION + name for name in each] for stack, each in names.items()}


GLM5_NEXT = Family(
    "glm5_next",
    Glm5NextConfig,
    {
        **INDEXED_TENSORS,
        **PUBLISHED_STREAMS,
        **_delta(""),
        "index_logits": [INDEXER + "index_kpool_compress_gate"],
        "index_places": [INDEXER + "index_kpool_compress_ape"],
    },
    {**FUSED_TENSORS, **HELD_STREAMS, **_delta("forget_gate.")},
    NESTED,
)
