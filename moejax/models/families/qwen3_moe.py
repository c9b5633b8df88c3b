"""Qwen3-MoE: a norm on each head's query and key, and dense layers where the config says."""

from typing import Annotated, Any

import pydantic

from moejax.models.architecture import Architecture, RoutedExperts, Router
from moejax.models.families.base import Count, Family, HubConfig, Width, either
from moejax.models.mixers import Mixer
from moejax.models.shapes import UNLIMITED


class Qwen3MoeConfig(HubConfig):
    num_experts: Count = either("num_experts", "num_local_experts")
    moe_intermediate_size: Width
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: frozenset[int] | None = None
    use_sliding_window: bool = False
    sliding_window: Annotated[int, pydantic.Field(ge=0, lt=2**31)] | None = 4096

    @property
    def window(self) -> int:
        return (self.use_sliding_window and self.sliding_window) or UNLIMITED

    def architecture(self) -> Architecture:
        return self.qwen(self.grouped_query(norms="head", window=self.window))

    def qwen(self, attention: Mixer | list[Mixer], **shared: Any) -> Architecture:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        experts = RoutedExperts(*sizes, router=Router(renormalise=self.norm_topk_prob), **shared)
        dense = tuple(
            layer
            for layer in range(self.num_hidden_layers)
            if layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        )
        return self.decoder(attention, experts, dense_layers=dense)


QWEN3_MOE = Family("qwen3_moe", Qwen3MoeConfig)
