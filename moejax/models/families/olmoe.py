"""OLMoE: norms over the whole query and key projections, which may then be clipped."""

from moejax.models.architecture import Architecture, RoutedExperts, Router
from moejax.models.families.base import Count, Family, HubConfig, Positive, either


class OlmoeConfig(HubConfig):
    num_experts: Count = either("num_experts", "num_local_experts")
    norm_topk_prob: bool = False
    clip_qkv: Positive | None = None
    rms_norm_eps: Positive = 1e-5

    def architecture(self) -> Architecture:
        return self.decoder(
            self.grouped_query(norms="projection", clip=self.clip_qkv),
            RoutedExperts(
                self.num_experts,
                self.num_experts_per_tok,
                self.intermediate_size,
                router=Router(renormalise=self.norm_topk_prob),
            ),
        )


OLMOE = Family("olmoe", OlmoeConfig)
