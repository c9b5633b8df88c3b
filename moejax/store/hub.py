"""Finds the folder that a model's name stands for, downloading it if it is a hub id."""

import contextlib
import re
from pathlib import Path

from moejax.errors import InputError
from moejax.files import read_json
from moejax.models.families import family_of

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
_FILES = [*SIDE_FILES, "model*.safetensors", "model.safetensors.index.json"]


def locate(model: str | Path) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise InputError(f"{model} is a file; give the model's folder or its hub id")
    if isinstance(model, Path) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise InputError(f"no model {str(model)!r}: it is neither a folder nor a hub id")
    # The config comes first, so that an unsupported model is refused before its weights arrive.
    folder = _download(model, ["config.json"], quiet=True)
    config = read_json(folder / "config.json")
    family_of(config).architecture(config)
    return _download(model, _FILES, quiet=any(folder.glob("*.safetensors")))


def find_locally(model: str) -> Path | None:
    """A folder, or a hub model's snapshot if it has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model).is_absolute():
        return Path(model) if Path(model).is_dir() else None
    config = try_to_load_from_cache(model, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _download(model: str, patterns: list[str], *, quiet: bool) -> Path:
    # Not at the top: the import is slow, and a local model does not need it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars() if quiet else contextlib.nullcontext():
            return Path(snapshot_download(model, allow_patterns=patterns))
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
