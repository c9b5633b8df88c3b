"""A model's config.json without its weights: the user's, the hub's, or one that moejax ships."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from moejax.errors import InputError
from moejax.files import read_json
from moejax.models.families import family_of
from moejax.models.families.base import text_settings, with_text_settings
from moejax.store.hub import download_config, is_hub_id

_SAME_SHAPE = {"deepseek-r1": "deepseek-v3", "deepseek-v3.1": "deepseek-v3"}


def find_config(model: str | Path) -> dict[str, Any]:
    """Of a folder or store, a JSON file, a shipped shape's name, or a hub id."""
    if (path := Path(model).expanduser()).exists():
        return read_json(path / "config.json" if path.is_dir() else path)
    files = (resources.files("moejax.configs") / "models").iterdir()
    shipped = {file.name.removesuffix(".json"): file for file in files}
    shipped |= {name: shipped[other] for name, other in _SAME_SHAPE.items()}
    if file := shipped.get(str(model).lower()):
        return json.loads(file.read_bytes())
    if is_hub_id(model):
        return read_json(download_config(str(model)) / "config.json")
    raise InputError(
        f"no model {str(model)!r}: it is not a folder, a config file, a hub id or one of"
        f" {', '.join(sorted(shipped))}"
    )


def with_moe_layers(config: dict[str, Any], count: int) -> dict[str, Any]:
    """The model up to its `count`th layer with experts. Dense layers before that one stay."""
    whole = family_of(config).architecture(config)
    if not 1 <= count <= len(whole.sparse_layers):
        raise InputError(
            f"the model has {len(whole.sparse_layers)} layers with experts; {count} cannot be kept"
        )
    depth, kinds = whole.sparse_layers[count - 1] + 1, text_settings(config).get("layer_types")
    cut = {"layer_types": kinds[:depth]} if kinds else {}
    return with_text_settings(config, cut | {"num_hidden_layers": depth})
