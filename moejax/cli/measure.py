"""`eval`, `sweep` and `bench`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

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
    from moejax.evaluation.quality import check_comparable, score_gates
    from moejax.text.corpus import read_corpus

    corpus = read_corpus(text)
    with progress_bar() as progress:
        loaded = load(model, progress)
        chosen = {name: loaded.gate(name) for name in gates or [loaded.default_gate]}
        original = moejax.load(reference, threads=load.threads, revision=reference_revision)
        check_comparable(loaded, original)
        cut = loaded.windows(corpus, windows, min(window_size, original.architecture.context))
        cases: list[Any] = [
            (gate, phase) for gate in chosen.values() for phase in ("prefill", "decode")
        ]
        found = score_gates(loaded, original, cut, cases, progress)
    summaries = [each.summary() for each in found]
    for number in range(2, len(found)):
        difference, error = found[number].minus(found[number % 2])
        summaries[number] |= {"kl_difference": difference, "kl_difference_error": error}
    rows: list[dict[str, Any]] = [
        {"gate": name, **prefill, "decode": decode}
        for name, prefill, decode in zip(chosen, summaries[::2], summaries[1::2], strict=True)
    ]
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


def _check_rules(names: list[str]) -> list[str]:
    from moejax.calibration.sweeping import KINDS

    return [name if name.strip().lower() in KINDS else check_gates(name) for name in names]


def _parse_budgets(given: list[str]) -> list[float]:
    try:
        return [float(part) for each in given for part in each.split(",")]
    except ValueError:
        raise InputError(f"--budget takes numbers, as in 0.5,1,2, not {given}") from None


@loads_a_model
def sweep(
    load: Loader,
    model: ModelName,
    rules: Annotated[
        list[str],
        typer.Option(
            "--gate",
            help="neurons, impact, umia, top or skip, to run at each budget, or any gate that eval"
            " takes. Repeat it.",
            callback=_check_rules,
        ),
    ],
    texts: Annotated[list[Path], typer.Option("--text", help="A file to score on. Repeat it.")],
    reference: Annotated[str, typer.Option(help="The original model.")],
    reference_revision: ReferenceRevision = None,
    budgets: Annotated[
        list[str] | None, typer.Option("--budget", help="Experts refined, as in 0.5,1,2.")
    ] = None,
    fit_text: Annotated[
        Path | None, typer.Option(help="To fit gates on. Default: what follows the scored text.")
    ] = None,
    phase: Annotated[
        Literal["prefill", "decode", "both"], typer.Option(help="What gates take tokens for.")
    ] = "both",
    windows: Annotated[int, typer.Option(min=1, help="To score in each text, at most.")] = 4,
    window_size: Annotated[int, typer.Option(min=4, help="Tokens in a window.")] = 512,
    fit_windows: Annotated[int, typer.Option(min=1, help="To fit on, at most.")] = 4,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the table, as .csv or .json.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it, as .png, .svg or .pdf.")] = None,
    as_json: AsJson = False,
) -> None:
    """Compare gates at several budgets on several texts, in a table and a plot."""
    from moejax.evaluation.sweep_table import check_paths
    from moejax.text.corpus import read_corpus

    check_paths(output, plot)
    if output and output.resolve() in [path.resolve() for path in [*texts, fit_text] if path]:
        raise InputError(f"{output} is one of the texts; write to another file")
    wanted, are_distinct = _parse_budgets(budgets or []), len({p.name for p in texts}) == len(texts)
    corpora = {path.name if are_distinct else str(path): read_corpus(path) for path in texts}
    to_fit = read_corpus(fit_text) if fit_text else None
    with progress_bar() as progress:
        result = moejax.sweep(
            load(model, progress),
            list(dict.fromkeys(rules)),
            wanted,
            corpora,
            reference=moejax.load(reference, threads=load.threads, revision=reference_revision),
            fit_text=to_fit,
            phase=phase,
            windows=windows,
            window_size=window_size,
            fit_windows=fit_windows,
            output=output,
            plot=plot,
            progress=progress,
        )
    print(json.dumps(result.summary()) if as_json else result)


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
