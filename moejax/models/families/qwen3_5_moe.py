"""Qwen3.5 and 3.6: Qwen3-Next behind a vision tower, with the delta rule's projections apart."""

from typing import Annotated, Literal

import pydantic

from moejax.models.families.base import NESTED, Family, Laid, WidthOrZero
from moejax.models.families.qwen3_next import DELTA, QWEN3_NEXT, Qwen3NextConfig


class Qwen35MoeConfig(Qwen3NextConfig):
    intermediate_size: WidthOrZero = 0
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: Annotated[frozenset[int], pydantic.Field(max_length=0)] | None = None
    norm_topk_prob: Literal[True] = True
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None

    @property
    def interleaved(self) -> dict[str, int]:
        return {}


QWEN3_5_MOE = Family(
    "qwen3_5_moe",
    Qwen35MoeConfig,
    {
        **QWEN3_NEXT.tensors,
        "delta_in": [Laid(DELTA + "in_proj_qkv.weight", parts=3), DELTA + "in_proj_z.weight"],
        "delta_rate_and_decay": [DELTA + "in_proj_b.weight", DELTA + "in_proj_a.weight"],
    },
    prefixes=NESTED,
)
