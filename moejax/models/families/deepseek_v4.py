"""DeepSeek-V4: compressed attention, four streams, and at first experts chosen by token."""

import dataclasses
from typing import Annotated, Literal

import pydantic

from moejax.errors import InputError
from moejax.models.activation import Activation
from moejax.models.architecture import Architecture, RoutedExperts, Router
from moejax.models.families.base import (
    ATTENTION,
    FUSED_TENSORS,
    LAYER,
    MLP,
    Count,
    CountOrZero,
    Family,
    HubConfig,
    Tensors,
    Width,
    either,
)
from moejax.models.families.deepseek_v2 import DEEPSEEK_TENSORS
from moejax.models.families.deepseek_v32 import Budget
from moejax.models.families.hyper_connections import HELD_STREAMS, PUBLISHED_STREAMS, StreamsConfig
from moejax.models.families.rope import Positions, Positive, Rope, RopeByKind, Theta
from moejax.models.mixers.compressed import Compressed
from moejax.models.mixers.indexers import Selection
from moejax.models.rotary import Rotary

_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KINDS: dict[int, _Kind] = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


class DeepSeekV4Config(HubConfig, RopeByKind, StreamsConfig):
    intermediate_size: Width = either("moe_intermediate_size", "intermediate_size")
    n_routed_experts: Count = either("n_routed_experts", "num_local_experts")
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus", "sigmoid"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    n_group: Literal[1] | None = None
    first_k_dense_replace: Literal[0] | None = None
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: Positive = 1.5
    num_hash_layers: CountOrZero = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    swiglu_limit: Positive = 10.0
    mlp_bias: Literal[False] = False
    attention_bias: Literal[False] = False
    num_key_value_heads: Literal[1] = 1
    head_dim: Annotated[int, pydantic.Field(gt=0, le=512)] = 512
    qk_rope_head_dim: Count | None = None
    q_lora_rank: Width = 1024
    o_groups: Count = 8
    o_lora_rank: Width = 1024
    sliding_window: Positions = 128
    layer_types: list[_Kind] | None = None
    compress_ratios: list[Literal[0, 4, 128]] | None = None
    compress_rates: dict[_Kind, Count] | None = None
    compress_rate_csa: Count | None = None
    compress_rate_hca: Count | None = None
    compress_rope_theta: Theta = 160000.0
    compress_rope_parameters: Rope | None = None  # Some saves repeat the other keys here.
    rope_interleave: Literal[True] = True
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    index_topk: Budget = 512
    num_nextn_predict_layers: CountOrZero = 1

    @property
    def unused_layers(self) -> int:
        return self.num_nextn_predict_layers

    def architecture(self) -> Architecture:
        depth = self.num_hidden_layers
        ratios = self.for_each_layer("compress_ratios", [128, 128, *[128, 4] * depth])
        kinds = self.for_each_layer("layer_types", [_KINDS[ratio] for ratio in ratios])
        routing = self.for_each_layer(
            "mlp_layer_types", ["hash_moe"] * self.num_hash_layers + ["moe"] * depth
        )
        sigmoid = self.scoring_func == "sigmoid"
        router = Router(sigmoid, scale=self.routed_scaling_factor, root_softplus=not sigmoid)
        sizes = self.n_routed_experts, self.num_experts_per_tok, self.intermediate_size
        mixers = {kind: self._attention(kind) for kind in set(kinds)}
        return self.decoder(
            [mixers[kind] for kind in kinds],
            RoutedExperts(*sizes, shared_width=self.intermediate_size, router=router),
            activation=Activation(limit=self.swiglu_limit),
            streams=self.streams(weighted_end=True),
            hashed_layers=tuple(n for n, kind in enumerate(routing) if kind == "hash_moe"),
        )

    def _attention(self, kind: _Kind) -> Compressed:
        sizes = self.num_attention_heads, self.head_dim, self.q_lora_rank, self.o_groups
        plain = Compressed(*sizes, self.o_lora_rank, self.sliding_window, self._rotary(kind))
        if kind == _KINDS[0]:
            return plain
        rates = self.compress_rates or {}
        if kind == _KINDS[128]:
            block = self.compress_rate_hca or rates.get(kind, 128)
            return dataclasses.replace(plain, block=block, variant="heavy")
        block = self.compress_rate_csa or rates.get(kind, 4)
        selection = Selection(self.index_n_heads, self.index_head_dim, self.index_topk, block)
        return dataclasses.replace(plain, block=block, selection=selection, variant="sparse")

    def _rotary(self, kind: _Kind) -> Rotary:
        """Only layers that compress are stretched, and with no gain."""
        share = (
            self.partial_rotary_factor
            or (self.qk_rope_head_dim or self.head_dim / 8) / self.head_dim
        )
        own = {"rope_theta": self.compress_rope_theta, "partial_rotary_factor": share}
        gain = {"attention_factor": self._rope.attention_factor or 1.0}
        rope = self.rope_of("compress", self._rope.model_copy(update=own | gain))
        if kind == _KINDS[0]:
            rope = self.rope_of(
                "main", Rope(rope_theta=self.rope_theta, partial_rotary_factor=share)
            )
        rotary = self.with_rope(rope).rotary(self.head_dim, partial=True)
        if kind != _KINDS[0] and (repeated := self.compress_rope_parameters):
            rope = repeated.model_copy(update=gain)
            if rotary != self.with_rope(rope).rotary(self.head_dim, partial=True):
                raise InputError(
                    "config.json: compress_rope_parameters contradicts rope_parameters or"
                    " compress_rope_theta"
                )
        return rotary


# Each stack's tensors as they are published, and as transformers holds them.
_ATTENTION = {
    "latents": ("wq_a.weight wkv.weight", "q_a_proj.weight kv_proj.weight"),
    "query_latent_norm": ("q_norm.weight", "q_a_norm.weight"),
    "query_up": ("wq_b.weight", "q_b_proj.weight"),
    "latent_norm": ("kv_norm.weight", "kv_norm.weight"),
    "sinks": ("attn_sink", "sinks"),
    "group_out": ("wo_a.weight", "o_a_proj.weight"),
    "attention_out": ("wo_b.weight", "o_b_proj.weight"),
    "index_queries": ("indexer.wq_b.weight", "compressor.indexer.q_b_proj.weight"),
    "index_weights": (
        "indexer.weights_proj.weight",
        "compressor.indexer.scorer.weights_proj.weight",
    ),
}
_POOLING = {
    "values_and_logits": ("wkv.weight wgate.weight", "kv_proj.weight gate_proj.weight"),
    "places": ("ape", "position_bias"),
    "norm": ("norm.weight", "kv_norm.weight"),
}


def _attention(form: int, start: str, indexer: str) -> Tensors:
    modules = {
        "": (_ATTENTION, ""),
        "entry_": (_POOLING, "compressor."),
        "index_": (_POOLING, indexer),
    }
    return {
        prefix + stack: [start + module + name for name in names[form].split()]
        for prefix, (table, module) in modules.items()
        for stack, names in table.items()
    }


_FFN = LAYER + "ffn."
DEEPSEEK_V4 = Family(
    "deepseek_v4",
    DeepSeekV4Config,
    {
        **PUBLISHED_STREAMS,
        **_attention(0, LAYER + "attn.", "indexer.compressor."),
        "embedding": ["model.embed.weight"],
        "attention_norm": [LAYER + "attn_norm.weight"],
        "feed_forward_norm": [LAYER + "ffn_norm.weight"],
        "router": [_FFN + "gate.weight"],
        "router_bias": [_FFN + "gate.bias"],
        "token_experts": [_FFN + "gate.tid2eid"],
        "gate_up": [_FFN + "experts.{expert}.w1.weight", _FFN + "experts.{expert}.w3.weight"],
        "down": [_FFN + "experts.{expert}.w2.weight"],
        "shared_gate_up": [_FFN + "shared_experts.w1.weight", _FFN + "shared_experts.w3.weight"],
        "shared_down": [_FFN + "shared_experts.w2.weight"],
        "final_norm": ["model.norm.weight"],
        "head": ["head.weight"],
    },
    {
        **DEEPSEEK_TENSORS,
        **FUSED_TENSORS,
        **HELD_STREAMS,
        **_attention(1, ATTENTION, "compressor.indexer."),
        "token_experts": [MLP + "gate.tid2eid"],
    },
    ({"model.": ""}, {}),
    {"latent_norm": [LAYER + "attn.norm.weight"]},
)
