"""The recipe for a source, if the user names none."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moejax.models.families import family_of

FOUR_BIT = "four-bit"
FOUR_BIT_NOTE = (
    f"This model was published at 4 bits, so it gets the recipe {FOUR_BIT}, which adds little error"
    " of its own. `convert --recipe standard` makes a smaller and faster store, with more error."
)


def suited_recipe(name: str | Path, config: Mapping[str, Any]) -> str | Path:
    """`default` depends on the source. Any other name, or a file, stands."""
    if str(name).lower() == "default" and family_of(config).settings(config).has_four_bit_experts:
        return FOUR_BIT
    return name
