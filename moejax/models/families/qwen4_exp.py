"""Qwen3.8: Qwen3.5 with a block indexer, gated streams, and a table of n-grams."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import numpy as np
import pydantic

from moejax.errors import InputError
from moejax.models.architecture import Architecture, GroupedQuery
from moejax.models.families.base import ATTENTION, LAYER, NESTED, Count, Family, Indexed, Width
from moejax.models.families.qwen3_5_moe import QWEN3_5_MOE, Qwen35MoeConfig
from moejax.models.families.rope import Positions, Share
from moejax.models.mixers.delta_rule import DeltaRule
from moejax.models.mixers.indexers import MeanIndexer, Selection
from moejax.models.ngrams import Ngrams
from moejax.models.streams import GatedStreams

_Few = Annotated[int, pydantic.Field(ge=2, le=16)]


class Qwen4ExpConfig(Qwen35MoeConfig):
    layer_types: list[Indexed | Literal["linear_attention"]] | None = None  # type: ignore[assignment]
    partial_rotary_factor: Share | None = None
    norm_topk_prob: bool = True  # type: ignore[assignment]
    output_gate_type: Literal["silu", "sigmoid"] | None = None  # type: ignore[assignment]
    hc_count: _Few = 4
    hc_lowrank: Width = 320
    indexer_n_heads: Count = 4
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Count = 256
    indexer_budget: Annotated[int, pydantic.Field(gt=0, le=2**16)] = 2048
    indexer_compress_ratio: Count = 4
    ple_layer_ids: Annotated[frozenset[Count], pydantic.Field(max_length=8)] | None = None
    ple_embed_dim: Width | None = None
    ple_conv_kernel_size: _Few = 4
    ngram_size: _Few = 3
    heads_per_ngram: Annotated[int, pydantic.Field(gt=0, le=64)] = 8
    ngram_vocab_size_base: Positions = 20_000_000
    make_ngram_vocab_size_divisible_by: Width = 128
    eos_token_id: int | list[int] | None = None

    GAINS_FROM_ONE: ClassVar = (
        *Qwen35MoeConfig.GAINS_FROM_ONE,
        *(f"index_{name}_norm" for name in ("query", "key")),
        *(f"ngram_{name}_norm" for name in ("query", "key", "value")),
    )

    def attention(self) -> GroupedQuery:
        blocks, rest = divmod(self.indexer_budget, block := self.indexer_compress_ratio)
        if rest:
            raise InputError("config.json: indexer_compress_ratio must divide indexer_budget")
        plain = super().attention()
        selection = Selection(self.indexer_n_heads, self.indexer_head_dim, blocks, block)
        return dataclasses.replace(plain, indexer=MeanIndexer(selection, plain.rotary))

    def delta_rule(self) -> DeltaRule:
        sigmoid = self.output_gate_type == "sigmoid"
        return dataclasses.replace(super().delta_rule(), sigmoid_gates=sigmoid)

    def architecture(self) -> Architecture:
        streams, ngrams = GatedStreams(self.hc_count, self.hc_lowrank), tuple(self._ngrams())
        return dataclasses.replace(super().architecture(), streams=streams, ngrams=ngrams)

    def _ngrams(self) -> Iterator[tuple[int, Ngrams]]:
        """Each lookup has a prime number of rows, and no two have the same."""
        lookups, multiple = (
            (self.ngram_size - 1) * self.heads_per_ngram,
            self.make_ngram_vocab_size_divisible_by,
        )
        columns, rest = divmod(self.ple_embed_dim or self.hidden_size, lookups)
        ends, primes = (
            np.ravel([] if self.eos_token_id is None else self.eos_token_id),
            _primes(self.ngram_vocab_size_base),
        )
        for number, layer in enumerate(sorted(self.ple_layer_ids or ())):
            if rest or not len(ends):
                raise InputError(
                    "config.json: ple_layer_ids needs an eos_token_id, and a ple_embed_dim that"
                    f" is a multiple of {lookups}"
                )
            rows = -(-sum(itertools.islice(primes, lookups)) // multiple) * multiple
            table = self.ngram_size, self.heads_per_ngram, rows, columns, self.ple_conv_kernel_size
            variant = str(number) if number else ""
            if layer <= self.num_hidden_layers:
                yield (
                    layer - 1,
                    Ngrams(*table, self.hc_count, self.hidden_size, int(ends[0]), variant),
                )


def _primes(first: int) -> Iterator[int]:
    return (
        n for n in itertools.count(max(first, 2)) if np.all(n % np.arange(2, math.isqrt(n) + 1))
    )


def _streams(stack: str, module: str) -> dict[str, list[str]]:
    return {
        f"{stack}_norm": [module + "hc_norm.weight"],
        f"{stack}_gate_down": [module + "input_mix_weight_down.weight"],
        f"{stack}_gate_up": [module + "input_mix_weight_up.weight"],
        f"{stack}_streams": [module + "block_inject_weight.weight"],
    }


_PLE = LAYER + "ple."
_TABLE = _PLE + "ple_embedding."
QWEN4_EXP = Family(
    "qwen4_exp",
    Qwen4ExpConfig,
    {
        **QWEN3_5_MOE.tensors,
        **_streams("attention", LAYER + "attn_hyper_connection."),
        **_streams("feed_forward", LAYER + "mlp_hyper_connection."),
        **_streams("final", "model.hyper_connection_mixer."),
        "index_queries_and_key": [ATTENTION + "indexer.index_qk_proj.weight"],
        "index_query_norm": [ATTENTION + "indexer.q_layernorm.weight"],
        "index_key_norm": [ATTENTION + "indexer.k_layernorm.weight"],
        "ngram_table": [_TABLE + "ngram_embedding.shard_{shard}.weight"],
        "ngram_multipliers": [_TABLE + "layer_multipliers"],
        "ngram_moduli": [_TABLE + "ngram_heads_vocab_sizes"],
        "ngram_offsets": [_TABLE + "ngram_heads_offsets"],
        "ngram_keys_and_value": [_PLE + "key_proj.weight", _PLE + "value_proj.weight"],
        "ngram_key_norm": [_PLE + "norm_key.weight"],
        "ngram_query_norm": [_PLE + "norm_query.weight"],
        "ngram_value_norm": [_PLE + "norm_conv.weight"],
        "ngram_taps": [_PLE + "conv1d.weight"],
    },
    {**QWEN3_5_MOE.fused, "ngram_table": [_TABLE + "ngram_embedding.weight"]},
    NESTED,
)
QWEN4_MOE = dataclasses.replace(QWEN4_EXP, model_type="qwen4_moe")
