"""The keys and tensors of the residual streams that DeepSeek-V4 and GLM-5.3 have."""

from typing import Annotated

import pydantic

from moejax.models.families.base import LAYER
from moejax.models.families.rope import Positive
from moejax.models.streams import HyperConnections


class StreamsConfig(pydantic.BaseModel):
    hc_mult: Annotated[int, pydantic.Field(gt=0, le=8)] = 4
    hc_sinkhorn_iters: Annotated[int, pydantic.Field(gt=0, le=1000)] = 20
    hc_eps: Positive = 1e-6

    def streams(self, *, weighted_end: bool) -> HyperConnections:
        return HyperConnections(self.hc_mult, self.hc_sinkhorn_iters, self.hc_eps, weighted_end)


def _tensors(**starts: str) -> dict[str, list[str]]:
    endings = {"": "fn", "_scale": "scale", "_bias": "base"}
    return {
        f"{half}_streams{stack}": [start + tensor]
        for half, start in starts.items()
        for stack, tensor in endings.items()
    }


PUBLISHED_STREAMS = _tensors(
    attention=LAYER + "hc_attn_", feed_forward=LAYER + "hc_ffn_", final="model.hc_head_"
)
HELD_STREAMS = _tensors(
    attention=LAYER + "attn_hc.", feed_forward=LAYER + "ffn_hc.", final="model.hc_head.hc_"
)
