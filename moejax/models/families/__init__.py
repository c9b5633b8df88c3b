"""The supported families, by the `model_type` of their config.json."""

from collections.abc import Mapping
from typing import Any

from moejax.errors import InputError
from moejax.models.families.base import Family
from moejax.models.families.deepseek_v2 import DEEPSEEK_V2
from moejax.models.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from moejax.models.families.glm4_moe import GLM4_MOE
from moejax.models.families.granitemoe import GRANITE_MOE, GRANITE_MOE_SHARED
from moejax.models.families.mixtral import MIXTRAL
from moejax.models.families.olmoe import OLMOE
from moejax.models.families.qwen2_moe import QWEN2_MOE
from moejax.models.families.qwen3_moe import QWEN3_MOE
from moejax.models.families.qwen3_next import QWEN3_NEXT

FAMILIES = {
    family.model_type: family
    for family in [
        DEEPSEEK_V2,
        DEEPSEEK_V3,
        GLM4_MOE,
        GRANITE_MOE,
        GRANITE_MOE_SHARED,
        KIMI_K2,
        MIXTRAL,
        OLMOE,
        QWEN2_MOE,
        QWEN3_MOE,
        QWEN3_NEXT,
    ]
}


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise InputError(
            f"the model family {model_type!r} is not supported; moejax runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
