"""Finds the folder that a model's name stands for, downloading it if it is a hub id."""

import contextlib
import dataclasses
import fnmatch
import functools
import glob
import re
import warnings
from collections.abc import Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from host_ffi.cores import available_cores
from moejax.errors import InputError
from moejax.models.families import family_of
from moejax.resplit.recipe import load_recipe
from moejax.sizes import require_disk
from moejax.store.contents import contents, writing_bytes
from moejax.store.hub_hashes import has_hash, is_checked, mark_checked
from moejax.store.integrity import parsing_problem
from moejax.store.manifest import EDITABLE
from moejax.store.pool import require_memory_for_original
from moejax.store.recipe_choice import suited_recipe
from moejax.store.shard_index import CONFIG_FILES, INDEX, SINGLE, needed_shards, read_config

# Everything besides weights that a model needs. A split store keeps a copy of each.
SIDE_FILES = (
    *CONFIG_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


@dataclasses.dataclass(frozen=True)
class HubFile:
    """Its `repr` is part of a streamed store's fingerprint."""

    size: int
    blob: str  # Git's hash: of the content, or of a pointer to a large file.
    hash: str = dataclasses.field(repr=False)  # Of the content.


def is_hub_id(model: str | Path) -> bool:
    named = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    return bool(named) and not Path(model).exists()


def locate(model: str | Path, conversion: tuple[str | Path, Path] | None = None) -> Path:
    """Before a download, checks that there is room for it, and to convert it or else to load it.

    `conversion` is a recipe's name and the place of the store.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"{model} is a file; give the model's folder or its hub id")
    if not is_hub_id(model):
        raise InputError(f"no model {str(model)!r}: it is neither a folder nor a hub id")
    # These come first, so that an unsupported model is refused before its weights arrive.
    folder = download_side_files(model := str(model))
    config = read_config(folder)
    architecture = family_of(config).architecture(config)
    shards = _present_shards(folder)
    if not (complete := bool(shards)):
        files = list_files(model, folder)
        shards = listed_shards(model, folder, files)
        missing = sum(files[name].size for name in shards if not (folder / name).exists())
        needs = {"the download": (folder.parents[2], missing)}
        if conversion:
            recipe = load_recipe(suited_recipe(conversion[0], config))
            needs["its store"] = conversion[1], writing_bytes(contents(architecture, recipe))
        else:
            require_memory_for_original(2 * architecture.parameters)
        advice = f"; `moejax convert {model} --stream -o DIR` needs room only for the store"
        require_disk(needs, advice + " and a few shards")
    return _download(model, [*SIDE_FILES, INDEX, *map(glob.escape, shards)], quiet=complete)


def download_config(model: str) -> Path:
    return _download(model, [*CONFIG_FILES], quiet=True)


def download_side_files(model: str) -> Path:
    return _download(model, [*SIDE_FILES, INDEX], quiet=True)


def list_files(model: str, snapshot: Path) -> dict[str, HubFile]:
    """Those outside any folder, in the revision that a snapshot is of."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    with hub_errors(model):
        return {
            file.path: HubFile(
                file.size, file.blob_id, file.lfs.sha256 if file.lfs else file.blob_id
            )
            for file in HfApi().list_repo_tree(model, revision=snapshot.name)
            if isinstance(file, RepoFile)
        }


def listed_shards(model: str, snapshot: Path, files: dict[str, HubFile]) -> list[str]:
    """Those of the hub's files that hold weights which the model reads."""
    shards = needed_shards(snapshot, has_single=SINGLE in files)
    if strays := [name for name in shards if name not in files]:
        raise InputError(f"the index of {model} names {strays[0]}, which is not beside it")
    return shards


def fetch_again(model: str, snapshot: Path, path: Path, expected: str) -> None:
    """Replaces a file that lacks its hash, in the snapshot or elsewhere. A bad one never stays."""
    from huggingface_hub import hf_hub_download

    problem = f"{path.name} of {model} does not match the hub's hash"
    warnings.warn(f"{problem}; fetching it again", stacklevel=2)
    elsewhere = None if path.parent == snapshot else path.parent
    try:
        with hub_errors(model):
            path.unlink(missing_ok=True)
            hf_hub_download(
                model, path.name, revision=snapshot.name, local_dir=elsewhere, force_download=True
            )
    except InputError as error:
        raise InputError(f"{problem}, and {error}") from None
    if not has_hash(path, expected):
        path.unlink()
        raise InputError(f"{problem}, even when fetched again; check the network and the disk")


def check_snapshot(model: str, snapshot: Path, patterns: list[str], earlier: Set[Path]) -> None:
    """Hashes each file once. `earlier` are the resolved paths of those that did not just arrive."""
    present = (path for path in sorted(snapshot.iterdir()) if path.is_file())
    paths = [path for path in present if _matches(path.name, patterns) and not is_checked(path)]
    listing = functools.cache(lambda: list_files(model, snapshot))

    def hash_of(path: Path) -> str | None:
        # The hub's cache links to a file by its hash, so an earlier download needs no network.
        linked = path.readlink().name if path.is_symlink() and path.resolve() in earlier else ""
        if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", linked):
            return linked
        return listing()[path.name].hash if path.name in listing() else None

    hashes = {path: expected for path in paths if (expected := hash_of(path))}
    with ThreadPoolExecutor(available_cores()) as threads:
        matches = dict(zip(hashes, threads.map(has_hash, hashes, hashes.values()), strict=True))
    for path, good in matches.items():
        if good:
            mark_checked(path)
        elif _is_edited(path, earlier):
            warnings.warn(
                f"{path} differs from the hub's; delete it unless you edited it", stacklevel=2
            )
            mark_checked(path)
        else:
            path.unlink()  # All before any is fetched, so that none can later pass as edited.
    for path in [path for path in hashes if not path.exists()]:
        fetch_again(model, snapshot, path, hashes[path])
        mark_checked(path)


def find_locally(model: str) -> Path | None:
    """A folder, or a hub model's snapshot if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model).is_absolute():
        return Path(model) if Path(model).is_dir() else None
    config = try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _is_edited(path: Path, earlier: Set[Path]) -> bool:
    return path.name in EDITABLE and path.resolve() in earlier and not parsing_problem(path)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _present_shards(folder: Path) -> list[str]:
    """All that the model needs, or else none."""
    listed = any((folder / name).exists() for name in (SINGLE, INDEX))
    shards = needed_shards(folder) if listed else []
    return shards if all((folder / name).exists() for name in shards) else []


def _download(model: str, patterns: list[str], *, quiet: bool) -> Path:
    # Not at the top: the import is slow, and a local model does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    with hub_errors(model), disable_progress_bars() if quiet else contextlib.nullcontext():
        last = find_locally(model)
        earlier = {path.resolve() for path in last.iterdir()} if last else set()
        snapshot = Path(snapshot_download(model, allow_patterns=patterns))
    check_snapshot(model, snapshot, patterns, earlier)
    return snapshot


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
