"""Finds the folder that a model's name stands for, downloading it if it is a hub id."""

import contextlib
import os
import re
from pathlib import Path

from moejax.errors import InputError
from moejax.sizes import require_disk
from moejax.store.calibration import RECORD, read_record
from moejax.store.contents import contents, writing_bytes
from moejax.store.manifest import MANIFEST, is_store, parse_manifest
from moejax.store.model_config import ADAPTER, SIDE_FILES, ModelConfig, read_config
from moejax.store.pool import require_memory_for_original
from moejax.store.recipe_choice import choose_recipe
from moejax.store.saved_gates import GATES
from moejax.store.shard_index import INDEX, SINGLE, ShardIndex, read_index
from moejax.store.snapshot import Snapshot, cached_snapshot

Conversion = tuple[str | Path, Path]  # A recipe's name, and the place of the store.


def local_path(name: str | Path) -> Path:
    """Unlike `Path.expanduser`, this takes a name such as ~old that is no user's."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_hub_id(model: str | Path) -> bool:
    named = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    return bool(named) and not Path(model).exists()


def check_revision(model: str | Path, revision: str | None) -> None:
    if revision is not None and not is_hub_id(model):
        raise InputError(f"a revision is for a hub id, and {model} is not one")


def locate(
    model: str | Path, conversion: Conversion | None = None, revision: str | None = None
) -> Path:
    """Of a checkpoint or a store."""
    if is_hub_id(model):
        return download(open_snapshot(str(model), revision), conversion)
    if (path := local_path(model)).is_dir():
        check_revision(model, revision)
        return path.resolve()
    if path.exists():
        raise InputError(f"{model} is a file; give the model's folder or its hub id")
    raise InputError(f"no model {str(model)!r}: it is neither a folder nor a hub id")


def locate_store(model: str | Path, revision: str | None = None) -> Path:
    """Downloads no weights unless they are a store's."""
    if not is_hub_id(model):
        check_revision(model, revision)
        return local_path(model).resolve()
    if not is_store((snapshot := open_snapshot(str(model), revision)).folder):
        raise InputError(f"{model} is not a split store; run `moejax convert` first")
    return download(snapshot)


def open_snapshot(model: str, revision: str | None = None) -> Snapshot:
    """Fetches only the small files, so that a model can be refused before its weights arrive."""
    snapshot = Snapshot(model, revision)
    optional = () if snapshot.offline else (ADAPTER, MANIFEST, RECORD, GATES)
    snapshot.fetch([*SIDE_FILES, INDEX, *optional])
    return snapshot


def download(snapshot: Snapshot, conversion: Conversion | None = None) -> Path:
    """First checks that there is room for the weights, and to convert them or else to load them."""
    folder = snapshot.folder
    names = _store_files(snapshot) if is_store(folder) else _shards(snapshot, conversion)
    snapshot.fetch(names, quiet=all((folder / name).exists() for name in names))
    snapshot.make_current()
    return folder


def listed_shards(snapshot: Snapshot, config: ModelConfig) -> ShardIndex:
    """By the hub's list of files, whatever has been downloaded."""
    index = read_index(snapshot.folder, config, has_single=SINGLE in snapshot.files)
    if strays := [name for name in index.needed if name not in snapshot.files]:
        raise InputError(f"the index of {snapshot.name} names {strays[0]}, which is not beside it")
    return index


def find_locally(model: str, revision: str | None = None) -> Path | None:
    """A folder, or a hub model's snapshot if it has been downloaded."""
    if is_hub_id(model):
        return cached_snapshot(model, revision)
    return Path(model) if Path(model).is_absolute() and Path(model).is_dir() else None


def _store_files(snapshot: Snapshot) -> list[str]:
    names = [*parse_manifest(snapshot.folder).files]
    with contextlib.suppress(InputError):  # A damaged calibration is named when it is used.
        record = read_record(snapshot.folder)
        names += record.files
        if record.version == 1 and not snapshot.offline:  # It lists no files.
            names += [name for name in snapshot.files if name.startswith(f"{record.arrays}/")]
    require_disk({"the download": (snapshot.folder, snapshot.missing_bytes(names))})
    return names


def _shards(snapshot: Snapshot, conversion: Conversion | None) -> list[str]:
    folder = snapshot.folder
    config = ModelConfig(read_config(folder))
    if any((folder / name).exists() for name in (SINGLE, INDEX)):
        shards = read_index(folder, config).needed
        if all((folder / name).exists() for name in shards):
            return shards
    shards = listed_shards(snapshot, config).needed
    if not (missing := snapshot.missing_bytes(shards)):
        return shards
    needs = {"the download": (folder, missing)}
    if conversion:
        stored = contents(config.architecture, choose_recipe(conversion[0], config).recipe)
        needs["its store"] = conversion[1], writing_bytes(stored)
    else:
        require_memory_for_original(2 * config.architecture.parameters)
    command = f"`moejax convert {snapshot.model} --stream -o DIR`"
    require_disk(needs, f"; {command} needs room only for the store and a few shards")
    return shards
