"""Converts a model to a split store, if asked with text that shows how to round its weights."""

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
from moejax.store.hub import Conversion, download, is_hub_id, local_path, locate, open_snapshot
from moejax.store.manifest import is_store
from moejax.store.recipe_choice import choose_recipe
from moejax.store.released import origin_for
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
    revision: str | None = None,
    progress: Progress = quietly,
) -> SplitStore:
    """Writes a split store of a Hugging Face folder or a hub id. Run it again to resume.

    `calibration` is a file of text, or "auto" to have the model write its own. With `stream`, a hub
    model's shards are fetched as they are needed and deleted after. If `output` already has these
    weights, only its settings, tokenizer and template are brought up to date.
    """
    host = choose_host(threads)
    load_recipe(recipe)  # A bad one is refused before any download.
    if not 1 <= calibration_windows <= MAX_WINDOWS:
        raise InputError(f"calibration takes from 1 to {MAX_WINDOWS} windows")
    text = None if calibration in (None, "auto") else read_corpus(Path(calibration or ""))
    output = local_path(output).resolve()
    checkpoint = _open_source(model, revision, (recipe, output), stream, progress)
    folder, choice = checkpoint.folder, choose_recipe(recipe, checkpoint.config)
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
            source = _open_source(model, revision, ("default", cache_folder()), stream, progress)
            usual = choose_recipe("default", source.config)._replace(notes=[])
            plain = cached_store(model, source, usual, host, progress, revision)
            return write_windows(
                load(plain, "cpu", threads=threads), calibration_windows, size, progress
            )

        name = f"auto:{calibration_windows}"
        sample = Sample(write, (calibration_windows, size))
    origin = origin_of(model, checkpoint, choice.recipe, name, revision)
    origin = origin_for(output, origin, choice, architecture, progress)
    cache_programs_on_disk()
    with jax.default_device(host_devices()[0]):
        write_store(checkpoint, origin, output, host, progress, sample)
    return SplitStore(output)


def _open_source(
    model: str | Path,
    revision: str | None,
    conversion: Conversion,
    stream: bool,
    progress: Progress,
) -> Checkpoint:
    snapshot = open_snapshot(str(model), revision) if is_hub_id(model) else None
    if is_store(folder := snapshot.folder if snapshot else locate(model, None, revision)):
        raise InputError(f"{model} is already a split store; convert the original checkpoint")
    if stream and not snapshot:
        raise InputError(f"{model} is a folder, and only a hub model's shards can be streamed")
    if snapshot and not stream:
        download(snapshot, conversion)
    return Checkpoint(folder, snapshot if stream else None, progress)
