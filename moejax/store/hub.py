"""Finds the folder that a model's name stands for, downloading it if it is a hub id."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moejax.errors import InputError
from moejax.files import read_json
from moejax.models.families import family_of
from moejax.resplit.recipe import Recipe
from moejax.sizes import require_disk
from moejax.store.contents import contents, writing_bytes
from moejax.store.pool import require_memory_for_original

# Everything besides weights that a model needs. A split store keeps a copy of each.
SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FILES = [*SIDE_FILES, "model*.safetensors", _INDEX]


class HubFile(NamedTuple):
    size: int
    blob: str  # A hash of its content.


def is_hub_id(model: str | Path) -> bool:
    named = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    return bool(named) and not Path(model).exists()


def locate(model: str | Path, conversion: tuple[Recipe, Path] | None = None) -> Path:
    """Before a download, checks that there is room for it, and to convert it or else to load it."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"{model} is a file; give the model's folder or its hub id")
    if not is_hub_id(model):
        raise InputError(f"no model {str(model)!r}: it is neither a folder nor a hub id")
    # The config comes first, so that an unsupported model is refused before its weights arrive.
    folder = download_config(model := str(model))
    config = read_json(folder / "config.json")
    architecture = family_of(config).architecture(config)
    complete = _has_weights(folder)
    if not complete:
        files = list_files(model, folder).items()
        missing = sum(file.size for name, file in files if not (folder / name).exists())
        needs = {"the download": (folder.parents[2], missing)}
        if conversion:
            needs["its store"] = conversion[1], writing_bytes(contents(architecture, conversion[0]))
        else:
            require_memory_for_original(2 * architecture.parameters)
        advice = f"; `moejax convert {model} --stream -o DIR` needs room only for the store"
        require_disk(needs, advice + " and a few shards")
    return _download(model, _FILES, quiet=complete)


def download_config(model: str) -> Path:
    return _download(model, ["config.json"], quiet=True)


def download_side_files(model: str) -> Path:
    return _download(model, list(SIDE_FILES), quiet=True)


def list_files(model: str, snapshot: Path) -> dict[str, HubFile]:
    """Those that a model needs, in the revision that a snapshot is of."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with hub_errors(model):
        return {
            file.path: HubFile(file.size, file.blob_id)
            for file in HfApi().list_repo_tree(model, revision=snapshot.name)
            if isinstance(file, RepoFile) and any(fnmatch.fnmatch(file.path, p) for p in _FILES)
        }


def shard_paths(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (index := folder / _INDEX).exists():
        raise InputError(f"{folder} has no {_SINGLE}; other formats are not read")
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or any(Path(str(n)).name != n for n in names.values()):
        raise InputError(f"{index} must have a weight_map that names files beside it")
    return [folder / name for name in sorted(set(names.values()))]


def find_locally(model: str) -> Path | None:
    """A folder, or a hub model's snapshot if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model).is_absolute():
        return Path(model) if Path(model).is_dir() else None
    config = try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _has_weights(folder: Path) -> bool:
    listed = any((folder / name).exists() for name in (_SINGLE, _INDEX))
    return listed and all(path.exists() for path in shard_paths(folder))


def _download(model: str, patterns: list[str], *, quiet: bool) -> Path:
    # Not at the top: the import is slow, and a local model does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with hub_errors(model), disable_progress_bars() if quiet else contextlib.nullcontext():
        return Path(snapshot_download(model, allow_patterns=patterns))


@contextlib.contextmanager
def hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{model} is gated: accept its terms, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"no model {model!r}: no such folder, and none on the hub") from None
    except errors.LocalEntryNotFoundError as error:
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        reason = f"the hub answered {status}" if status else "the hub cannot be reached"
        raise InputError(
            f"{model!r} is not a folder, is not downloaded yet, and {reason};"
            " check its name and the network"
        ) from None
    except Exception as error:  # The hub's HTTP client, and so its errors, vary by version.
        raise InputError(f"cannot download {model}: {error}") from None
