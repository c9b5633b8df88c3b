"""`doctor` and `tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import moejax
from moejax.cli.common import AsJson, Threads, cell, print_table, progress_bar, report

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

    It uses random weights and no network. The exit status is 1 if a check fails.
    """
    from moejax.hardware.doctor import examine
    from moejax.hardware.measure import own_profile_path
    from moejax.umia.latency import check_destination, save_hardware

    if output is None:
        output = own_profile_path()
        output.parent.mkdir(parents=True, exist_ok=True)
    check_destination(output)
    with progress_bar() as progress:
        findings = examine(moejax.Hybrid(device=device), threads, width, expert_width, progress)
    result = {"ok": findings.profile is not None} | findings.machine | findings.figures
    if findings.profile is not None:
        save_hardware(output, findings.profile)
        result["profile"] = str(output)
    checks = [check._asdict() | {"ok": check.ok} for check in findings.checks]
    if as_json:
        report(result | {"checks": checks}, as_json)
    else:
        lines = [
            [c.name, cell(c.error), cell(c.limit), "ok" if c.ok else f"FAILED {c.failure or ''}"]
            for c in findings.checks
        ]
        print_table([["check", "error", "limit", ""], *lines])
        print()
        report(result, as_json)
    raise typer.Exit(not result["ok"])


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
