"""`distill`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import moejax
from moejax.cli.common import (
    AsJson,
    ReferenceRevision,
    Threads,
    check_gates,
    progress_bar,
    report,
    stay_on_host,
)
from moejax.cli.loading import load_reference, own_store


def distill(
    store: Annotated[Path, typer.Argument(help="A split store.")],
    text: Annotated[Path, typer.Option(help="Plain text or JSON Lines.")],
    reference: Annotated[
        str | None, typer.Option(help="The original model. Default: the source, if it is at hand.")
    ] = None,
    reference_revision: ReferenceRevision = None,
    gate: Annotated[
        list[str] | None,
        typer.Option(
            help="A gate to tune for; repeat it for more. Default: the store's.",
            callback=check_gates,
        ),
    ] = None,
    windows: Annotated[int, typer.Option(help="How many windows of 512 tokens, at most.")] = 32,
    passes: Annotated[int, typer.Option(help="How often to go through them.")] = 1,
    learning_rate: Annotated[
        float, typer.Option(help="About how far the first step moves a scale, relatively.")
    ] = 0.001,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Tune a store toward the original's predictions. Run it again to resume."""
    from moejax.text.corpus import read_corpus

    stay_on_host()
    store = own_store(store)
    corpus = read_corpus(text)
    with progress_bar() as progress:
        summary = moejax.distill(
            moejax.load(store, threads=threads),
            corpus,
            reference=load_reference(reference, reference_revision, threads),
            gates=gate,
            windows=windows,
            passes=passes,
            learning_rate=learning_rate,
            progress=progress,
        )
    if not summary["written"]:
        print(
            "The result was no better on held-out text, so the store is unchanged. More windows"
            " or a lower --learning-rate may help.",
            file=sys.stderr,
        )
    report(summary, as_json)
