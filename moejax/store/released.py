"""Recognizes what the same command made when stores had version 1, and recipes meant less."""

import warnings
from pathlib import Path

from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.progress import Progress
from moejax.resplit.recipe import Recipe
from moejax.store.contents import contents
from moejax.store.manifest import MANIFEST, Origin, parse_manifest
from moejax.store.recipe_choice import Choice

_ADDED = "by_neuron", "split_head"
_SHIPPED = {  # How each name's settings differed then, besides those that were added.
    "default": {"down_high": 4.0},
    "quality": {"down_high": 4.0},
    "paper": {},
    "separate": {},
    "unsplit": {},
}


def as_released(origin: Origin, recipe_name: str | Path) -> Origin:
    """What the same command gave a store of version 1. A file's own settings all stand."""
    recipe, changes = origin.recipe, _SHIPPED.get(str(recipe_name).lower())
    off = {
        key: False for key in _ADDED if changes is not None or key not in recipe.model_fields_set
    }
    return origin.model_copy(update={"recipe": recipe.model_copy(update=off | (changes or {}))})


def origin_for(
    folder: Path, origin: Origin, choice: Choice, architecture: Architecture, progress: Progress
) -> Origin:
    """The origin to write there: this one, or that of the same command's finished old store."""
    from moejax.store.writer import restart_released  # Loading a model does not wait for Orbax.

    for note in choice.notes:
        warnings.warn(note, stacklevel=3)
    released = as_released(origin, choice.name)
    if not (folder / MANIFEST).exists():
        restart_released(folder, released, origin, progress)
    elif (found := released_origin(folder)) and found.serves_for(released):
        warnings.warn(
            f"{folder} already holds this model as a store of version 1, which is left as it is;"
            f" converting into a new folder would gain {gains(architecture, origin.recipe)}",
            stacklevel=3,
        )
        return released
    return origin


def released_origin(folder: Path) -> Origin | None:
    """Of a finished store of version 1. None for anything else."""
    try:
        manifest = parse_manifest(folder)
    except InputError:
        return None
    return manifest.origin if manifest.version == 1 else None


def gains(architecture: Architecture, recipe: Recipe) -> str:
    """What a new store of this recipe has over one of version 1."""
    stored = contents(architecture, recipe)
    stacks = {"neurons": "the gate `neurons`", "head_base": "the split head"}
    found = ", ".join(gain for stack, gain in stacks.items() if stack in stored)
    return f"{found} and checksums" if found else "checksums"
