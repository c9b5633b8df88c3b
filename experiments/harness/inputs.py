"""The models, texts and traces that the command names. Each is loaded when first used."""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np

import moejax
from moejax import InputError
from moejax.files import digest, replacing
from moejax.loading import default_backend
from moejax.store.manifest import read_manifest
from moejax.text.corpus import read_corpus
from moejax.text.prompt_files import read_prompts

HUB = "hub:"


class MissingInputError(InputError):
    """An experiment that was not asked for by its own name is then left out."""


class Inputs:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options

    def named(self, option: str) -> Any:
        if not (value := getattr(self.options, option)):
            raise MissingInputError(f"it needs --{option}")
        return value

    @functools.cached_property
    def model(self) -> moejax.Model:
        """Split. A checkpoint is converted into the cache."""
        backend = self.options.backend or default_backend()
        return moejax.load(self.named("model"), backend, threads=self.options.threads)

    @functools.cached_property
    def original(self) -> moejax.Model:
        """Unquantized. By default, what the store was converted from."""
        return moejax.load(self.options.reference or read_manifest(self.model.folder).origin.source)

    def texts(self, option: str = "text") -> dict[str, str]:
        """By their names, in the order given."""
        sources = self.named(option)
        stems = [Path(source).stem for source in sources]
        names = stems if len(set(stems)) == len(set(sources)) else sources
        return {n: read_corpus(self.file(s)) for n, s in zip(names, sources, strict=True)}

    def text(self, option: str = "text") -> str:
        """The first."""
        return read_corpus(self.file(self.named(option)[0]))

    def prompts(self, count: int) -> list[Any]:
        """A seeded sample."""
        prompts = read_prompts(self.file(self.named("prompts")))
        order = np.random.default_rng(self.options.seed).permutation(len(prompts))
        return [prompts[index] for index in order[:count]]

    def file(self, source: str) -> Path:
        """A user's file, or a copy in JSON Lines of the data set hub:NAME:CONFIG:SPLIT."""
        if not source.startswith(HUB):
            return Path(source).expanduser()
        path = self.options.output / "saved" / f"{digest(source)}.jsonl"
        if not path.exists():
            rows = _download(source)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                rows.to_json(file)
        return path


def _download(source: str) -> Any:
    if len(parts := source.removeprefix(HUB).split(":", 2)) < 3:
        raise InputError(f"name a data set as in hub:openai/gsm8k:main:test, not {source!r}")
    try:
        import datasets
    except ImportError:
        raise InputError("a data set from the hub needs `pip install datasets`") from None
    try:
        return datasets.load_dataset(parts[0], parts[1] or None, split=parts[2])
    except Exception as error:  # The hub's client and the file readers each have their own.
        raise InputError(f"cannot load {source}: {error}") from None
