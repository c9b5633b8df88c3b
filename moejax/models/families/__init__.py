"""The supported families, by the `model_type` of their config.json."""

from collections.abc import Mapping
from typing import Any

from moejax.errors import InputError
from moejax.models.families.base import Family
from moejax.models.families.deepseek_v2 import DEEPSEEK_V2
from moejax.models.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from moejax.models.families.deepseek_v4 import DEEPSEEK_V4
from moejax.models.families.deepseek_v32 import DEEPSEEK_V32, GLM_MOE_DSA
from moejax.models.families.gemma4 import GEMMA4
from moejax.models.families.glm4_moe import GLM4_MOE
from moejax.models.families.glm4_moe_lite import GLM4_MOE_LITE
from moejax.models.families.glm5_next import GLM5_NEXT
from moejax.models.families.gpt_oss import GPT_OSS
from moejax.models.families.granitemoe import GRANITE_MOE, GRANITE_MOE_SHARED
from moejax.models.families.kimi_k25 import KIMI_K25
from moejax.models.families.minimax_m2 import MINIMAX_M2
from moejax.models.families.mixtral import MIXTRAL
from moejax.models.families.olmoe import OLMOE
from moejax.models.families.qwen2_moe import QWEN2_MOE
from moejax.models.families.qwen3_5_moe import QWEN3_5_MOE
from moejax.models.families.qwen3_moe import QWEN3_MOE
from moejax.models.families.qwen3_next import QWEN3_NEXT
from moejax.models.families.qwen4_exp import QWEN4_EXP, QWEN4_MOE

FAMILIES = {
    family.model_type: family
    for family in [
        DEEPSEEK_V2,
        DEEPSEEK_V3,
        DEEPSEEK_V32,
        DEEPSEEK_V4,
        GEMMA4,
        GLM4_MOE,
        GLM4_MOE_LITE,
        GLM5_NEXT,
        GLM_MOE_DSA,
        GPT_OSS,
        GRANITE_MOE,
        GRANITE_MOE_SHARED,
        KIMI_K2,
        KIMI_K25,
        MINIMAX_M2,
        MIXTRAL,
        OLMOE,
        QWEN2_MOE,
        QWEN3_5_MOE,
        QWEN3_MOE,
        QWEN3_NEXT,
        QWEN4_EXP,
        QWEN4_MOE,
    ]
}


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type.removesuffix("_text") in FAMILIES:  # One that was saved without its towers.
        model_type = model_type.removesuffix("_text")
    if model_type not in FAMILIES:
        raise InputError(
            f"the model family {model_type!r} is not supported; moejax runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
