"""`eval` and `bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import moejax
from moejax.cli.common import (
    GATE_HELP,
    AsJson,
    Draft,
    GateName,
    ModelName,
    ReferenceRevision,
    cell,
    check_gates,
    is_first_process,
    print_table,
    progress_bar,
    report,
)
from moejax.cli.loading import Loader, loads_a_model, loads_a_model_on_a_mesh
from moejax.errors import InputError


@loads_a_model
def evaluate(
    load: Loader,
    model: ModelName,
    text: Annotated[Path, typer.Option(help="Plain text or JSON Lines.")],
    reference: Annotated[str, typer.Option(help="The original model.")],
    reference_revision: ReferenceRevision = None,
    gates: Annotated[
        list[str] | None,
        typer.Option("--gate", help=f"{GATE_HELP} Repeat it to compare.", callback=check_gates),
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="How many windows to score, at most.")] = 4,
    window_size: Annotated[int, typer.Option(min=4, help="Tokens in a window.")] = 512,
    as_json: AsJson = False,
) -> None:
    """Measure KL, perplexity and top-1 agreement against the original model.

    Each gate is scored in prefill and in teacher-forced decode. Further gates also get their
    difference in KL from the first, with its paired standard error.
    """
    from moejax.text.corpus import read_corpus

    corpus = read_corpus(text)
    with progress_bar() as progress:
        loaded = load(model, progress)
        chosen = {name: loaded.gate(name) for name in gates or [loaded.default_gate]}
        original = moejax.load(reference, threads=load.threads, revision=reference_revision)
        rows: list[dict[str, Any]] = []
        first: dict[str, Any] = {}
        for name, gate in chosen.items():
            phases = {}
            for phase in ("prefill", "decode"):
                quality = moejax.evaluate(
                    loaded,
                    corpus,
                    reference=original,
                    gate=gate,
                    phase=phase,
                    windows=windows,
                    window_size=window_size,
                    progress=progress,
                )
                phases[phase] = quality.summary()
                if rows:
                    difference, error = quality.minus(first[phase])
                    phases[phase] |= {"kl_difference": difference, "kl_difference_error": error}
                first.setdefault(phase, quality)
            rows.append({"gate": name, **phases["prefill"], "decode": phases["decode"]})
    if as_json:
        report(rows[0] | loaded.describe() | {"gates": rows}, as_json)
    else:
        _print_quality(rows)


def _print_quality(rows: list[dict[str, Any]]) -> None:
    lines = [["gate", "phase", "KL", "perplexity", "top-1", "refined", "host MB", "KL vs first"]]
    for row in rows:
        for phase, result in [("prefill", row), ("decode", row["decode"])]:
            difference = "{kl_difference:+.4f} ± {kl_difference_error:.4f}"
            lines.append(
                [
                    row["gate"],
                    phase,
                    "{kl:.4f} ± {kl_error:.4f}".format_map(result),
                    *(cell(result[key]) for key in ("perplexity", "top1", "mean_refined")),
                    cell(result["host_bytes_per_token"] / 1e6),
                    difference.format_map(result) if "kl_difference" in result else "",
                ]
            )
    print_table(lines)
    print(
        f"\n{rows[0]['positions']} positions;"
        f" the reference's perplexity is {cell(rows[0]['reference_perplexity'])}"
    )


@loads_a_model_on_a_mesh
def bench(
    load: Loader,
    model: ModelName,
    gate: GateName = None,
    draft: Draft = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    decoded_tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode.")] = 128,
    depth: Annotated[int, typer.Option(min=0, help="Tokens of context before decoding.")] = 0,
    breakdown: Annotated[
        bool, typer.Option("--breakdown", help="Also show each stage of a token.")
    ] = False,
    repeats: Annotated[int, typer.Option(min=1, help="The result is their median.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode rates."""
    if breakdown and load.has_mesh:
        raise InputError("--breakdown is for the cpu backend in one process")
    if load.starts_processes:
        raise typer.Exit(load.run_in_processes())
    from moejax.evaluation import speed

    with progress_bar() as progress:
        loaded = load(model, progress)
        bandwidth = speed.memory_bandwidth(loaded) if breakdown else None
        rates = speed.measure_speed(
            loaded,
            gate,
            prompt_tokens=prompt_tokens,
            decoded_tokens=decoded_tokens,
            depth=depth,
            repeats=repeats,
            draft=draft,
            progress=progress,
        )
    result = vars(rates) | {"gate": gate or loaded.default_gate} | loaded.describe()
    if host := getattr(loaded.executor.backend.ops, "host", None):
        result |= vars(host)
    stages = {}
    if breakdown:
        result["memory_bytes_per_s"] = bandwidth
        workload = speed.Workload(loaded, gate, depth, draft)
        for phase, prepare, tokens in [
            ("prefill", workload.prefill, rates.prompt_tokens),
            ("decode", workload.decode, rates.decoded_tokens),
        ]:
            measured = speed.breakdown(loaded, prepare(tokens), tokens)
            stages[phase] = {name: stage._asdict() for name, stage in measured.items()}
    if not is_first_process():
        return
    report(result | {"breakdown": stages} if as_json and stages else result, as_json)
    if not as_json:
        for phase, table in stages.items():
            _print_stages(phase, table)


def _print_stages(phase: str, stages: dict[str, dict[str, float]]) -> None:
    total = sum(stage["seconds"] for stage in stages.values())
    lines = [[f"a token of {phase}", "µs", "share", "MB read", "GB/s"]]
    for name, stage in stages.items():
        seconds, size = stage["seconds"], stage["bytes_read"]
        reading = [cell(size / 1e6), f"{size / seconds / 1e9:.1f}"] if size else ["", ""]
        lines.append([name, cell(seconds * 1e6), f"{seconds / total:.1%}", *reading])
    print()
    print_table(lines)
