"""`doctor` and `tune`."""

import functools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import moejax
from moejax.cli.common import AsJson, Threads, cell, progress_bar, report

Device = Annotated[str | None, typer.Option(help="gpu or cpu. Default: a GPU, if JAX has one.")]
Width = Annotated[
    int, typer.Option(min=16, max=32768, help="The model's; DeepSeek-V3's by default.")
]
ExpertWidth = Annotated[int, typer.Option(min=16, max=32768, help="An expert's inner width.")]


def doctor(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="For the profile. Default: hardware.toml in the cache."
        ),
    ] = None,
    device: Device = None,
    width: Width = 7168,
    expert_width: ExpertWidth = 2048,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Check every backend against the reference on this machine, and measure a hardware profile.

    It uses random weights and no network. Each result is printed as it comes, with --json on
    standard error. The exit status is 1 if a check fails.
    """
    from moejax.hardware.doctor import prepare, profile_of
    from moejax.hardware.measure import own_profile_path
    from moejax.umia.latency import check_destination, save_hardware

    if output is None:
        output = own_profile_path()
        output.parent.mkdir(parents=True, exist_ok=True)
    check_destination(output)
    say = functools.partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    result: dict[str, Any] = {}

    def add(fields: dict[str, Any]) -> None:
        result.update(fields)
        for name, value in fields.items():
            say(f"{name:25}  {cell(value)}")

    examiner, checks = prepare(moejax.Hybrid(device=device), threads), []
    add(examiner.machine)
    column = max(len(trial.name) for trial in examiner.trials)
    say(f"\n{'check':{column}}  {'error':9}  limit")
    for trial in examiner.trials:
        say(f"{trial.name:{column}}", end="  ")  # First, in case it hangs.
        checks.append(check := examiner.check(trial))
        verdict = "ok" if check.ok else f"FAILED {check.failure or ''}".rstrip()
        say(f"{cell(check.error):9}  {cell(check.limit):5}  {verdict}")
    say()
    if ok := all(check.ok for check in checks):
        for figures in examiner.figures(width, expert_width):
            add(figures)
        save_hardware(output, profile_of(result))
        add({"profile": str(output)})
    add({"ok": ok})
    if as_json:
        report(result | {"checks": [each._asdict() | {"ok": each.ok} for each in checks]}, as_json)
    raise typer.Exit(not ok)


def tune(width: Width = 7168, expert_width: ExpertWidth = 2048, as_json: AsJson = False) -> None:
    """Find the fastest block sizes for this GPU's kernels. Later runs on this machine use them."""
    import dataclasses

    from kernels_pallas.kernels import Kernels
    from moejax.backends.hybrid.block_table import blocks_for, save_blocks, tuned_path
    from moejax.backends.hybrid.settings import capability
    from moejax.hardware.tuning import tune_blocks

    architecture = capability(moejax.Hybrid(device="gpu").find_devices()[0])
    with progress_bar() as progress:
        start = Kernels("pallas", blocks_for(architecture))
        blocks, speedups = tune_blocks(start, width, expert_width, progress)
    save_blocks(architecture, blocks)
    result: dict[str, Any] = {"architecture": f"sm_{architecture}", "table": str(tuned_path())}
    result |= {f"{name}_speedup": speedup for name, speedup in speedups.items()}
    report(result | dataclasses.asdict(blocks), as_json)
