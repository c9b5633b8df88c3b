"""The recipe for a source, if the user names none."""

from pathlib import Path
from typing import NamedTuple

from moejax.resplit.recipe import Recipe, load_recipe
from moejax.store.model_config import ModelConfig

_FOUR_BIT = "four-bit"
FOUR_BIT_NOTE = (
    f"This model was published at 4 bits, so it gets the recipe {_FOUR_BIT}, which adds little"
    " error of its own. `convert --recipe standard` makes a smaller and faster store, with more"
    " error."
)


class Choice(NamedTuple):
    name: str | Path
    recipe: Recipe
    notes: list[str]  # For the user, if it is not the recipe that the name usually means.


def choose_recipe(name: str | Path, config: ModelConfig) -> Choice:
    """`default` depends on the source. Any other name, or a file, stands."""
    if str(name).lower() == "default" and config.settings.has_four_bit_experts:
        return Choice(_FOUR_BIT, load_recipe(_FOUR_BIT), [FOUR_BIT_NOTE])
    return Choice(name, load_recipe(name), [])
