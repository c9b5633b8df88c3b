"""Qwen2-MoE: as Qwen3, with biases in place of norms, and a shared expert behind a sigmoid."""

import dataclasses
from typing import Literal

from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.families.base import COMMON_TENSORS, MLP, Family, Width, swiglu_tensors
from moejax.models.families.qwen3_moe import Qwen3MoeConfig
from moejax.models.shapes import UNLIMITED


class Qwen2MoeConfig(Qwen3MoeConfig):
    shared_expert_intermediate_size: Width
    qkv_bias: bool = True
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def architecture(self) -> Architecture:
        depth, has_window = self.num_hidden_layers, self.window < UNLIMITED
        sliding = [has_window and n % 2 == 0 and n < self.max_window_layers for n in range(depth)]
        if self.layer_types is not None:
            sliding = [kind == "sliding_attention" for kind in self.layer_types[:depth]]
        if any(sliding) and (not has_window or len(sliding) < depth):
            raise InputError(
                f"config.json: sliding layer_types need use_sliding_window, and {depth} entries"
            )
        full = self.grouped_query(bias=self.qkv_bias, out_bias=False)
        within = dataclasses.replace(full, window=self.window)
        return self.qwen(
            [within if slides else full for slides in sliding] if any(sliding) else full,
            shared_width=self.shared_expert_intermediate_size,
            shared_gate=True,
        )


QWEN2_MOE = Family(
    "qwen2_moe",
    Qwen2MoeConfig,
    COMMON_TENSORS
    | swiglu_tensors("shared_", MLP + "shared_expert.")
    | {"shared_gate": [MLP + "shared_expert_gate.weight"]},
)
