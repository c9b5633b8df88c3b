"""A model's config.json without its weights: the user's, the hub's, or one that moejax ships."""

import copy
import json
import math
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, AliasPath

from moejax.errors import InputError
from moejax.files import read_json
from moejax.models.families import family_of
from moejax.models.families.base import OUTER_KEYS, text_settings
from moejax.store.hub import check_revision, is_hub_id, local_path
from moejax.store.manifest import MANIFEST
from moejax.store.model_config import CONFIG_FILES, ModelConfig, read_config
from moejax.store.snapshot import Snapshot

_SAME_SHAPE = {"deepseek-r1": "deepseek-v3", "deepseek-v3.1": "deepseek-v3"}
_FOUR_BIT_BYTES = 4.375 / 8  # With scales, a weight takes 4.25 or 4.5 bits.


class Found(NamedTuple):
    config: dict[str, Any]
    folder: Path | None = None  # A hub model's may have only config.json and a store's manifest.


def find_config(model: str | Path, revision: str | None = None) -> dict[str, Any]:
    return find_model(model, revision).config


def find_model(model: str | Path, revision: str | None = None) -> Found:
    """A folder or store, a JSON file, a shipped shape's name, or a hub id."""
    check_revision(model, revision)
    if (path := local_path(model)).exists():
        return Found(read_config(path), path) if path.is_dir() else Found(read_json(path))
    files = (resources.files("moejax.configs") / "models").iterdir()
    shipped = {file.name.removesuffix(".json"): file for file in files}
    shipped |= {name: shipped[other] for name, other in _SAME_SHAPE.items()}
    if file := shipped.get(str(model).lower()):
        return Found(json.loads(file.read_bytes()))
    if is_hub_id(model):
        snapshot = Snapshot(str(model), revision)
        snapshot.fetch(CONFIG_FILES if snapshot.offline else [*CONFIG_FILES, MANIFEST])
        return Found(read_config(snapshot.folder), snapshot.folder)
    raise InputError(
        f"no model {str(model)!r}: it is not a folder, a config file, a hub id or one of"
        f" {', '.join(sorted(shipped))}"
    )


def published_bytes(config: ModelConfig) -> int:
    """An estimate of the size of the shards that are read."""
    settings, architecture = config.settings, config.architecture
    stated, whole = settings.quantization_config, architecture.parameters
    if not (stated and settings.has_four_bit_experts):
        return whole * (1 if stated else 2)
    stacks = (architecture.stacks[name] for name in ("gate_up", "down"))
    experts = sum(stack.count * math.prod(stack.shape) for stack in stacks)
    return int(experts * _FOUR_BIT_BYTES) + (whole - experts) * (
        1 if stated.quant_method == "fp8" else 2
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
    return with_changes(config, cut | {"num_hidden_layers": depth})


def with_changes(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Keys are the text model's, with dots to reach inner ones. A key's other names change too."""
    config, settings = copy.deepcopy(config), _places_of_settings(config)
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    for key, value in changes.items():
        path = tuple(key.removeprefix("text_config.").split("."))
        known = [places for name, places in settings.items() if path in (*places, (name,))]
        places = known[0] if known else [path]
        present = [place for place in places if place[-1] in _holder(text, place)]
        if not present and not known:
            raise InputError(f"{key} is not a key of this model's config.json")
        for place in present or [min(places, key=len)]:
            _holder(text, place)[place[-1]] = value
        if path[0] in OUTER_KEYS:
            config[path[0]] = text[path[0]]
    return config


def _places_of_settings(config: Mapping[str, Any]) -> dict[str, list[tuple[Any, ...]]]:
    """Where config.json may have each setting of its family."""
    places = {}
    for name, field in family_of(config).config.model_fields.items():
        alias = field.validation_alias or name
        aliases = alias.choices if isinstance(alias, AliasChoices) else [alias]
        places[name] = [tuple(a.path) if isinstance(a, AliasPath) else (a,) for a in aliases]
    return places


def _holder(config: dict[str, Any], place: tuple[str, ...]) -> dict[str, Any]:
    """The table that would have the last key of a path."""
    for key in place[:-1]:
        config = config[key] if isinstance(config.get(key), dict) else {}
    return config
