"""Which files of a checkpoint's folder hold its settings, and the weights that moejax reads."""

import contextlib
from pathlib import Path
from typing import Any

from moejax.errors import InputError, validated
from moejax.files import read_json
from moejax.models.families import family_of
from moejax.models.families.base import text_settings
from moejax.models.families.quantization import Quantization
from moejax.store.packings import is_of_activations
from moejax.store.sources import is_unused

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
CONFIG_FILES = "config.json", "hf_quant_config.json"


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with the settings that ModelOpt keeps in a file of their own."""
    config = read_json(folder / CONFIG_FILES[0])
    if not (path := folder / CONFIG_FILES[1]).exists():
        return config
    validated(Quantization, own := read_json(path), path.name)
    stated = text_settings(config).get("quantization_config") or {}
    merged = own | stated if isinstance(stated, dict) else stated
    return config | {"quantization_config": merged}


def shards_of(folder: Path, *, has_single: bool | None = None) -> dict[str, bool]:
    """The name of each shard, and whether it holds anything that the model reads.

    `has_single` says whether there is a model.safetensors, if that need not be in the folder yet.
    """
    if (folder / SINGLE).exists() if has_single is None else has_single:
        with contextlib.suppress(InputError):  # An index that does not name it is left over.
            if SINGLE in _weight_map(folder).values():
                return shards_of(folder, has_single=False)
        return {SINGLE: True}
    places, config = _weight_map(folder), read_config(folder)
    settings = family_of(config).settings(config)
    needed = {
        shard
        for tensor, shard in places.items()
        if not (is_unused(tensor, settings) or is_of_activations(tensor))
    }
    return {shard: shard in needed for shard in sorted(set(places.values()))}


def needed_shards(folder: Path, *, has_single: bool | None = None) -> list[str]:
    return [name for name, needed in shards_of(folder, has_single=has_single).items() if needed]


def _weight_map(folder: Path) -> dict[str, str]:
    if not (index := folder / INDEX).exists():
        raise InputError(f"{folder} has no {SINGLE}; other formats are not read")
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(n)).name != n for n in names.values()):
        raise InputError(f"{index} must have a weight_map that names files beside it")
    return names
