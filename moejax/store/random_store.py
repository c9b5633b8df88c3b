"""Stores with random weights at a real model's shape, for benchmarks."""

import json
from pathlib import Path
from typing import Any

from moejax.files import digest
from moejax.models.families import family_of
from moejax.progress import Progress, quietly
from moejax.store.hub import local_path
from moejax.store.manifest import Origin
from moejax.store.model_config import ModelConfig
from moejax.store.recipe_choice import choose_recipe
from moejax.store.released import origin_for
from moejax.store.shapes import find_config, with_changes, with_moe_layers
from moejax.store.split import SplitStore
from moejax.store.synthetic import random_entries
from moejax.store.writer import StoreWriter, claim, is_finished

# Rows for each lookup. Qwen3.8's table then takes 0.2 GB, which is still more than a cache holds.
_TABLE_KEY, _TABLE_ROWS = "ngram_vocab_size_base", 2**16


def synthesize(
    model: str | Path,
    output: str | Path,
    recipe: str | Path = "default",
    *,
    layers: int | None = None,
    changes: dict[str, Any] | None = None,
    revision: str | None = None,
    progress: Progress = quietly,
) -> SplitStore:
    """Writes a store of a model's shape, as `plan` finds it, with random weights and no tokenizer.

    `layers` is how many layers with experts to keep, and `changes` replace keys of config.json.
    A table of n-grams is made small, unless `changes` gives its size.
    """
    config, folder = find_config(model, revision), local_path(output).resolve()
    config = with_changes(config, changes or {})
    asked = any(key.endswith(_TABLE_KEY) for key in changes or ())
    if not asked and getattr(family_of(config).settings(config), _TABLE_KEY, 0) > _TABLE_ROWS:
        config = with_changes(config, {_TABLE_KEY: _TABLE_ROWS})
    if layers is not None:
        config = with_moe_layers(config, layers)
    checked = ModelConfig(config)
    architecture, choice = checked.architecture, choose_recipe(recipe, checked)
    origin = Origin(source="random", fingerprint=digest(config), recipe=choice.recipe)
    origin = origin_for(folder, origin, choice, architecture, progress)
    with claim(folder, progress):
        if not is_finished(folder, origin):
            writer, written = StoreWriter(folder, checked, origin), 0
            total = sum(stored.nbytes for stored in writer.contents.values())
            for name, stored in writer.contents.items():
                for index, first_row, values in random_entries(name, stored, architecture):
                    progress("Writing random weights", written, total)
                    writer.write(name, index, values, first_row)
                    written += values.nbytes
            progress("Writing random weights", total, total)
            (writer.work_folder / "config.json").write_text(json.dumps(config, indent=2))
            writer.finish(writer.work_folder)
    return SplitStore(folder)
