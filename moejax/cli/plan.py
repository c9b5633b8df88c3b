"""`plan` and `synthesize`, which need only a model's shape."""

from pathlib import Path
from typing import Annotated

import typer

import moejax
from moejax.cli.common import (
    GATE_HELP,
    AsJson,
    Revision,
    cell,
    check_gates,
    key_and_json,
    print_table,
    progress_bar,
    report,
    stay_on_host,
)
from moejax.sizes import size

Shape = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub id, a folder, a config.json, or a shipped shape such as deepseek-v3.",
    ),
]


def plan(
    model: Shape,
    hardware: Annotated[
        str | None,
        typer.Option(help="A profile's name, such as desktop, or file. Default: this machine."),
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help="A recipe's name, or a TOML file. Default: a store's own.")
    ] = None,
    gate: Annotated[
        list[str] | None, typer.Option(help=f"Repeat for more. {GATE_HELP}", callback=check_gates)
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(help="GPUs to use. Default: the fewest that hold the base, or else all."),
    ] = None,
    device_memory: Annotated[
        str | None, typer.Option(help="For each GPU: a size such as 20GB, or a share of the base.")
    ] = None,
    cache_tokens: Annotated[int, typer.Option(help="The context to keep room for.")] = 8192,
    depth: Annotated[int, typer.Option(min=0, help="Tokens of context before decoding.")] = 0,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a model fits, and estimate its speed. No weights are read or downloaded."""
    result = moejax.plan(
        model,
        hardware,
        recipe=recipe,
        gates=gate or (),
        devices=devices,
        device_memory=device_memory,
        cache_tokens=cache_tokens,
        depth=depth,
        revision=revision,
    )
    fields = result.summary()
    if as_json:
        report(fields, as_json)
        return
    del fields["estimates"], fields["notes"]
    fields |= {name: size(count) for name, count in fields.items() if name.endswith("_bytes")}
    report(fields | {"parameters": f"{result.parameters:,}"}, as_json)
    print()
    if result.estimates:
        rows = [
            [name, *(cell(float(f"{value:.2g}")) for value in (prefill, decode, 1e3 * layer))]
            for name, (prefill, decode, layer) in result.estimates.items()
        ]
        print_table([["estimated", "prefill tokens/s", "decode tokens/s", "ms a layer"], *rows])
        print()
    print(*result.notes, sep="\n")


def synthesize(
    model: Shape,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    layers: Annotated[
        int | None, typer.Option(help="How many layers with experts to keep. Default: all.")
    ] = None,
    recipe: Annotated[str, typer.Option(help="A recipe's name, or a TOML file.")] = "default",
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=JSON", help="Change config.json. Repeat for more."),
    ] = None,
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Write a store of a model's shape with random weights, for benchmarks."""
    stay_on_host()
    with progress_bar() as progress:
        parsed = dict(key_and_json(each, "--set", "vocab_size=256") for each in changes or ())
        store = moejax.synthesize(
            model,
            output,
            recipe,
            layers=layers,
            changes=parsed,
            revision=revision,
            progress=progress,
        )
    report(store.summary(), as_json)
