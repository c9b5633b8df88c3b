"""`convert` and `calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

import moejax
from moejax.cli.common import (
    AsJson,
    ModelName,
    ReferenceRevision,
    Revision,
    Threads,
    progress_bar,
    report,
    stay_on_host,
)
from moejax.cli.loading import load_reference, own_store


def convert(
    model: ModelName,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    recipe: Annotated[
        str,
        typer.Option(
            help="A recipe's name, or a TOML file. For a 4-bit source, default is four-bit."
        ),
    ] = "default",
    calibration: Annotated[
        str | None,
        typer.Option(help="Plain text or JSON Lines to round for, or auto for the model's own."),
    ] = None,
    calibration_windows: Annotated[
        int, typer.Option(help="How many windows of 512 tokens to use, at most.")
    ] = 64,
    stream: Annotated[
        bool,
        typer.Option("--stream", help="Fetch a hub model's shards as needed, and keep none."),
    ] = False,
    revision: Revision = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Write a split store. After an interruption, run it again to resume."""
    stay_on_host()
    with progress_bar() as progress:
        store = moejax.convert(
            model,
            output,
            recipe,
            calibration=calibration,
            calibration_windows=calibration_windows,
            stream=stream,
            revision=revision,
            threads=threads,
            progress=progress,
        )
    report(store.summary(), as_json)


def calibrate(
    store: Annotated[Path, typer.Argument(help="A split store.")],
    text: Annotated[Path, typer.Option(help="Plain text or JSON Lines.")],
    reference: Annotated[
        str | None, typer.Option(help="The original model. Default: the source, if it is at hand.")
    ] = None,
    reference_revision: ReferenceRevision = None,
    windows: Annotated[int, typer.Option(help="How many windows of 512 tokens, at most.")] = 16,
    beta_exponent: Annotated[float, typer.Option(help="1 is the paper's; 0 turns beta off.")] = 1.0,
    hardware: Annotated[str, typer.Option(help="A profile's name, or a TOML file.")] = "paper",
    prefill_latency: Annotated[
        float | None, typer.Option(help="A limit for the gates umia and neurons; 1 is that at r*.")
    ] = None,
    decode_latency: Annotated[float | None, typer.Option(help="The same, for decode.")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure a store, so that impact:R and umia:R work. Run it again to resume."""
    from moejax.text.corpus import read_corpus

    stay_on_host()
    store = own_store(store)
    corpus = read_corpus(text)
    with progress_bar() as progress:
        summary = moejax.calibrate(
            moejax.load(store, threads=threads),
            corpus,
            reference=load_reference(reference, reference_revision, threads),
            windows=windows,
            beta_exponent=beta_exponent,
            hardware=hardware,
            prefill_latency=prefill_latency,
            decode_latency=decode_latency,
            progress=progress,
        )
    report(summary, as_json)
