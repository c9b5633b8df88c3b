"""A model's config.json, checked once, and the other small files that lie beside its weights."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moejax.errors import InputError, validated
from moejax.files import digest, read_json, replacing
from moejax.models.families import family_of
from moejax.models.families.base import text_settings
from moejax.models.families.quantization import Quantization
from moejax.models.shapes import without_variant

CONFIG, _MODELOPT, ADAPTER = "config.json", "hf_quant_config.json", "adapter_config.json"
CONFIG_FILES = CONFIG, _MODELOPT
# Everything besides weights that a model needs. A split store keeps a copy of each.
SIDE_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
EDITABLE = tuple(name for name in SIDE_FILES if name not in ("tokenizer.json", "tiktoken.model"))


class ModelConfig:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw, self.family = raw, family_of(raw)
        self.settings = self.family.settings(raw)
        self.architecture = self.settings.checked_architecture()

    @property
    def structure(self) -> dict[str, str]:
        """What decides how weights are arranged, for each stack. Other settings may be changed."""
        settings = self.settings
        found = {
            "model_type": self.family.model_type,
            "num_attention_heads": str(settings.num_attention_heads),
        }
        for name, stack in self.architecture.stacks.items():
            kind = without_variant(name)
            read = settings.interleaved.get(kind), settings.factors.get(kind)
            found[name] = digest(stack.layers, stack.per_layer, stack.parts, stack.columns, *read)
        return found


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with the settings that ModelOpt keeps in a file of their own."""
    if not (folder / CONFIG).exists():
        refuse_adapter(folder)
        raise InputError(f"{folder} is not a model: it has no {CONFIG}")
    config = read_json(folder / CONFIG)
    if not (path := folder / _MODELOPT).exists():
        return config
    validated(Quantization, own := read_json(path), path.name)
    stated = text_settings(config).get("quantization_config") or {}
    merged = own | stated if isinstance(stated, dict) else stated
    return config | {"quantization_config": merged}


def copy_side_file(source: Path, folder: Path, name: str) -> Path | None:
    """Makes the folder's like the source's at once. Returns it, unless the source has none."""
    if not (source / name).exists():
        (folder / name).unlink(missing_ok=True)
        return None
    (folder / name).parent.mkdir(exist_ok=True)
    with (source / name).open("rb") as theirs, replacing(folder / name) as ours:
        shutil.copyfileobj(theirs, ours)
    return folder / name


def note_adapter(folder: Path) -> None:
    """Not a refusal, as many repositories keep an adapter beside the weights it was merged into."""
    if found := _adapter_files(folder):
        warnings.warn(
            f"the adapter in {found[0]} is not applied; unless these weights already include it,"
            " merge it into them with peft's merge_and_unload, and load the result",
            stacklevel=2,
        )


def refuse_adapter(folder: Path) -> None:
    """For a folder that lacks a model."""
    if _adapter_files(folder):
        raise InputError(
            f"{folder} holds only an adapter; merge it into its base model with peft's"
            " merge_and_unload, and load the result"
        )


def _adapter_files(folder: Path) -> list[Path]:
    return [path for name in (ADAPTER, "adapter_model.*") for path in folder.glob(name)]
