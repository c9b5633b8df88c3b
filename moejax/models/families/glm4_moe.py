"""GLM-4.5: DeepSeek-V3's experts, under grouped-query attention that turns part of each head."""

from moejax.models.architecture import Architecture
from moejax.models.families.base import CountOrZero, Family
from moejax.models.families.deepseek_v2 import DEEPSEEK_TENSORS
from moejax.models.families.deepseek_v3 import SigmoidMoeConfig
from moejax.models.families.rope import Positive, Share


class Glm4MoeConfig(SigmoidMoeConfig):
    first_k_dense_replace: CountOrZero = 1
    use_qk_norm: bool = False
    partial_rotary_factor: Share | None = 0.5
    rms_norm_eps: Positive = 1e-5

    def architecture(self) -> Architecture:
        norms = "head" if self.use_qk_norm else None
        attention = self.grouped_query(partial_rotary=True, out_bias=False, norms=norms)
        return self.deepseek(attention, self.router())


GLM4_MOE = Family("glm4_moe", Glm4MoeConfig, DEEPSEEK_TENSORS)
