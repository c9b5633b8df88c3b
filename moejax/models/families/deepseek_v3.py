"""DeepSeek-V3, R1 and Kimi-K2: as V2, with a biased sigmoid router."""

from typing import Literal

from moejax.models.architecture import Architecture, Router
from moejax.models.families.base import Count, CountOrZero, Family, Positive, either
from moejax.models.families.deepseek_v2 import DEEPSEEK_TENSORS, DeepSeekMoeConfig, LatentConfig


class SigmoidMoeConfig(DeepSeekMoeConfig):
    n_shared_experts: CountOrZero | None = 1
    norm_topk_prob: bool | None = True
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    num_mtp_layers: CountOrZero = either("num_nextn_predict_layers", "num_mtp_layers", default=1)

    @property
    def unused_layers(self) -> int:
        return self.num_mtp_layers

    def router(self) -> Router:
        return self.grouped_router(sigmoid=True, renormalise=bool(self.norm_topk_prob))


class DeepSeekV3Config(SigmoidMoeConfig, LatentConfig):
    first_k_dense_replace: CountOrZero = 3
    routed_scaling_factor: Positive = 2.5
    n_group: Count | None = 8
    topk_group: Count | None = 4
    rope_interleave: bool | None = True

    def architecture(self) -> Architecture:
        return self.deepseek(self.latent(interleaved=bool(self.rope_interleave)), self.router())


DEEPSEEK_V3 = Family("deepseek_v3", DeepSeekV3Config, DEEPSEEK_TENSORS)
KIMI_K2 = Family("kimi_k2", DeepSeekV3Config, DEEPSEEK_TENSORS)
