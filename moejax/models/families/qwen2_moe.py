"""Qwen2-MoE: as Qwen3, with biases in place of norms, and a shared expert behind a sigmoid."""

from typing import Literal

from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.families.base import COMMON_TENSORS, MLP, Family, Width, swiglu_tensors
from moejax.models.families.qwen3_moe import Qwen3MoeConfig


class Qwen2MoeConfig(Qwen3MoeConfig):
    shared_expert_intermediate_size: Width
    qkv_bias: bool = True
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def architecture(self) -> Architecture:
        attention = self.grouped_query(bias=self.qkv_bias, out_bias=False, windows=self._windows())
        shared_width = self.shared_expert_intermediate_size
        return self.qwen(attention, shared_width=shared_width, shared_gate=True)

    def _windows(self) -> tuple[int, ...]:
        depth = self.num_hidden_layers
        if self.layer_types is None:
            sliding = [
                self.window and n % 2 == 0 and n < self.max_window_layers for n in range(depth)
            ]
        else:
            sliding = [kind == "sliding_attention" for kind in self.layer_types[:depth]]
        if not any(sliding):
            return ()
        if not self.window or len(sliding) < depth:
            raise InputError(
                f"config.json: sliding layer_types need use_sliding_window, and {depth} entries"
            )
        return tuple(self.window if slides else self.context for slides in sliding)


QWEN2_MOE = Family(
    "qwen2_moe",
    Qwen2MoeConfig,
    COMMON_TENSORS
    | swiglu_tensors("shared_", MLP + "shared_expert.")
    | {"shared_gate": [MLP + "shared_expert_gate.weight"]},
)
