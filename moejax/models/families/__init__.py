"""The supported families, by the `model_type` of their config.json."""

from collections.abc import Mapping
from typing import Any

from moejax.errors import InputError
from moejax.models.families.base import Family
from moejax.models.families.granitemoe import GRANITE_MOE, GRANITE_MOE_SHARED

FAMILIES = {family.model_type: family for family in [GRANITE_MOE, GRANITE_MOE_SHARED]}


def family_of(config: Mapping[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise InputError(
            f"the model family {model_type!r} is not supported; moejax runs {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
