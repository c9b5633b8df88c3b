"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, with an indexer that chooses the tokens to attend to."""

import dataclasses
from typing import Annotated, Literal

import pydantic

from moejax.models.architecture import Architecture, Latent
from moejax.models.families.base import ATTENTION, Count, CountOrZero, Family, Indexed, Width
from moejax.models.families.deepseek_v2 import DEEPSEEK_TENSORS
from moejax.models.families.glm4_moe_lite import Glm4MoeLiteConfig
from moejax.models.families.rope import Positive
from moejax.models.mixers.indexers import EarlierChoice, LatentIndexer, Selection

Budget = Annotated[int, pydantic.Field(gt=0, le=2**16)]


class IndexedConfig(Glm4MoeLiteConfig):
    first_k_dense_replace: CountOrZero = 3
    routed_scaling_factor: Positive = 2.5
    q_lora_rank: Width = 1536
    rope_interleave: Literal[True] = True
    index_n_heads: Count = 32
    index_head_dim: Count = 128
    index_topk: Budget = 2048
    indexer_rope_interleave: bool = True
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: list[Literal["F", "S", "full", "shared"]] | None = None
    index_topk_freq: CountOrZero = 1
    index_skip_topk_offset: int = 2

    @pydantic.field_validator("index_topk_pattern", mode="before")
    @classmethod
    def _letters(cls, pattern: object) -> object:
        return list(pattern) if isinstance(pattern, str) else pattern

    def indexed(self, attention: Latent, block: int = 1) -> list[Latent]:
        """For each layer: the attention with an indexer, or with the last one's choice."""
        selection = Selection(
            self.index_n_heads, self.index_head_dim, self.index_topk // block, block
        )
        own = LatentIndexer(
            selection, attention.rotary, self.q_lora_rank, self.indexer_rope_interleave
        )
        counted = (
            max(n - self.index_skip_topk_offset + 1, 0) for n in range(self.num_hidden_layers)
        )
        usual = ["shared" if n % max(self.index_topk_freq, 1) else "full" for n in counted]
        key = "index_topk_pattern" if self.indexer_types is None else "indexer_types"
        return [
            dataclasses.replace(
                attention, indexer=own if kind in ("F", "full") else EarlierChoice(own.most)
            )
            for kind in self.for_each_layer(key, usual)
        ]


class GlmMoeDsaConfig(IndexedConfig):
    layer_types: list[Indexed] | None = None
    q_lora_rank: Width = 2048

    def architecture(self) -> Architecture:
        return self.deepseek(self.indexed(self.latent(interleaved=True)), self.router())


class DeepSeekV32Config(GlmMoeDsaConfig):
    n_group: Count | None = 8
    topk_group: Count | None = 4
    q_lora_rank: Width = 1536
    rms_norm_eps: Positive = 1e-6
    index_n_heads: Count = 64
    indexer_rope_interleave: bool = False


INDEXER = ATTENTION + "indexer."
INDEXED_TENSORS = DEEPSEEK_TENSORS | {
    "index_queries": [INDEXER + "wq_b.weight"],
    "index_key": [INDEXER + "wk.weight"],
    "index_key_norm": [INDEXER + "k_norm.weight"],
    "index_key_bias": [INDEXER + "k_norm.bias"],
    "index_weights": [INDEXER + "weights_proj.weight"],
}
DEEPSEEK_V32 = Family("deepseek_v32", DeepSeekV32Config, INDEXED_TENSORS)
GLM_MOE_DSA = Family("glm_moe_dsa", GlmMoeDsaConfig, INDEXED_TENSORS)
