"""Converts a model to a split store, if asked with text that shows how to round its weights."""

import functools
import warnings
from pathlib import Path

import jax
import numpy as np

from moejax.backends.cpu import choose_host, host_devices
from moejax.errors import InputError
from moejax.files import cache_folder, digest
from moejax.loading import cache_programs_on_disk, load
from moejax.model import checked_windows
from moejax.own_text import write_windows
from moejax.progress import Progress, quietly
from moejax.resplit.recipe import load_recipe
from moejax.store.activations import Sample
from moejax.store.cached import cached_store, origin_of
from moejax.store.checkpoint import Checkpoint
from moejax.store.convert import write_store
from moejax.store.hub import download_side_files, is_hub_id, locate
from moejax.store.manifest import is_store
from moejax.store.recipe_choice import FOUR_BIT_NOTE, suited_recipe
from moejax.store.released import origin_for
from moejax.store.remote import RemoteShards
from moejax.store.split import SplitStore
from moejax.text.corpus import MAX_WINDOWS, WINDOW, read_corpus
from moejax.text.tokenizer import Tokenizer, has_tokenizer


def convert(
    model: str | Path,
    output: str | Path,
    recipe: str | Path = "default",
    *,
    calibration: str | Path | None = None,
    calibration_windows: int = 64,
    stream: bool = False,
    threads: int | None = None,
    progress: Progress = quietly,
) -> SplitStore:
    """Writes a split store of a Hugging Face folder or a hub id. Run it again to resume.

    `calibration` is a file of text, or "auto" to have the model write its own. With `stream`, a hub
    model's shards are fetched as they are needed and deleted after.
    """
    host = choose_host(threads)
    load_recipe(recipe)  # A bad one is refused before any download.
    if not 1 <= calibration_windows <= MAX_WINDOWS:
        raise InputError(f"calibration takes from 1 to {MAX_WINDOWS} windows")
    text = None if calibration in (None, "auto") else read_corpus(Path(calibration or ""))
    output = Path(output).expanduser().resolve()
    checkpoint = _open_source(model, (recipe, output), stream=stream)
    folder, suited = checkpoint.folder, suited_recipe(recipe, checkpoint.config)
    if suited != recipe:
        warnings.warn(FOUR_BIT_NOTE, stacklevel=2)
    architecture, name, sample = checkpoint.architecture, None, None
    if text is not None:
        tokenizer = Tokenizer(folder) if has_tokenizer(folder) else None
        windows = checked_windows(
            architecture, tokenizer, text.strip(), calibration_windows, WINDOW, spread=True
        )
        name = digest(windows.tolist())
        sample = Sample(lambda: windows, windows.shape)
    elif calibration:
        size = min(WINDOW, architecture.context)

        def write() -> np.ndarray:
            source = _open_source(model, ("default", cache_folder()), stream=stream)
            plain = cached_store(model, source, "default", host, progress)
            return write_windows(
                load(plain, "cpu", threads=threads), calibration_windows, size, progress
            )

        name = f"auto:{calibration_windows}"
        sample = Sample(write, (calibration_windows, size))
    origin = origin_of(model, checkpoint, load_recipe(suited), name)
    origin = origin_for(output, origin, suited, architecture, progress)
    cache_programs_on_disk()
    with jax.default_device(host_devices()[0]):
        write_store(checkpoint, origin, output, host, progress, sample)
    return SplitStore(output)


def _open_source(
    model: str | Path, conversion: tuple[str | Path, Path], *, stream: bool
) -> Checkpoint:
    if stream and is_hub_id(model):
        folder = download_side_files(str(model))
        return Checkpoint(folder, functools.partial(RemoteShards, str(model), folder))
    if is_store(folder := locate(model, conversion)):
        raise InputError(f"{model} is already a split store; convert the original checkpoint")
    if stream:
        raise InputError(f"{model} is a folder, and only a hub model's shards can be streamed")
    return Checkpoint(folder)
