"""`convert`."""

from pathlib import Path
from typing import Annotated

import typer

import moejax
from moejax.cli.common import AsJson, ModelName, Threads, progress_bar, report


def convert(
    model: ModelName,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    recipe: Annotated[str, typer.Option(help="A recipe's name, or a TOML file.")] = "default",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Write a split store. After an interruption, run it again to resume."""
    with progress_bar() as progress:
        store = moejax.convert(model, output, recipe, threads=threads, progress=progress)
    report(store.summary(), as_json)
