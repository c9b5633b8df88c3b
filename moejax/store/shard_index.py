"""Which files of a checkpoint's folder hold the weights that moejax reads."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from moejax.errors import InputError
from moejax.files import read_json
from moejax.store.model_config import ModelConfig, refuse_adapter
from moejax.store.packings import is_of_activations
from moejax.store.sources import is_unused

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class ShardIndex(NamedTuple):
    needed: list[str]
    places: dict[str, str]  # Each tensor's shard. A lone file may have no index to say so.

    @property
    def shards(self) -> list[str]:
        return sorted({*self.needed, *self.places.values()})

    def has(self, shard: str, tensor: str) -> bool:
        """False for a stale copy of a tensor, which the index places in another shard."""
        return self.places.get(tensor, shard) == shard


def read_index(folder: Path, config: ModelConfig, *, has_single: bool | None = None) -> ShardIndex:
    """`has_single` says if there is a model.safetensors, which need not be in the folder yet."""
    if (named := config.raw.get("transformers_weights")) not in (None, SINGLE, INDEX):
        raise InputError(
            f"config.json: transformers_weights = {named!r:.60} is not supported;"
            f" name the weights {SINGLE}, or their index {INDEX}"
        )
    if named != INDEX and ((folder / SINGLE).exists() if has_single is None else has_single):
        places: dict[str, str] = {}
        with contextlib.suppress(InputError):
            places = _weight_map(folder)
        if SINGLE not in places.values():  # An index that does not name it is left over.
            return ShardIndex([SINGLE], {})
    else:
        places = _weight_map(folder)
    needed = {
        shard
        for tensor, shard in places.items()
        if not (is_unused(tensor, config.settings) or is_of_activations(tensor))
    }
    return ShardIndex(sorted(needed), places)


def is_inner_name(name: object) -> bool:
    """Whether it can only be that of a file in a folder, or below it."""
    parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
    return not {"", ".", ".."} & set(parts)


def _weight_map(folder: Path) -> dict[str, str]:
    if not (index := folder / INDEX).exists():
        refuse_adapter(folder)
        raise InputError(f"{folder} has no {SINGLE} or {INDEX}; other formats are not read")
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(map(is_inner_name, names.values())):
        raise InputError(f"{index} must have a weight_map that names files beside it")
    return names
