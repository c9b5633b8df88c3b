"""Kimi-K2.5: Kimi-K2 behind a vision tower."""

from typing import Literal

from moejax.models.families.base import NESTED, Family
from moejax.models.families.deepseek_v2 import DEEPSEEK_TENSORS
from moejax.models.families.deepseek_v3 import DeepSeekV3Config


class KimiK25Config(DeepSeekV3Config):
    model_type: Literal["kimi_k2", "deepseek_v3"] = "kimi_k2"


_PUBLISHED = {"model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
_SAVED = {"model.layers.": "language_model.model.blocks.", **_PUBLISHED}  # By transformers.
KIMI_K25 = Family(
    "kimi_k25", KimiK25Config, DEEPSEEK_TENSORS, prefixes=(_PUBLISHED, _SAVED, *NESTED)
)
