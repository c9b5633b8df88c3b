"""`trace` and `balance`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from moejax.cli.common import (
    AsJson,
    GateName,
    ModelName,
    cell,
    print_table,
    progress_bar,
    report,
    stay_on_host,
)
from moejax.cli.loading import Loader, loads_a_model
from moejax.errors import InputError
from moejax.output import check_output

POLICY_HELP = (
    "vanilla, waterfill (the default), exact, or eplb, offload or vexpert with an optional period,"
    " as in eplb:200. Repeat it to compare."
)


@loads_a_model
def trace(
    load: Loader,
    model: ModelName,
    text: Annotated[Path, typer.Option(help="Plain text or JSON Lines.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="An .npz file.", callback=check_output)
    ],
    windows: Annotated[int, typer.Option(min=1, help="How many windows to run, at most.")] = 16,
    window_size: Annotated[int, typer.Option(min=4, help="Tokens in a window.")] = 512,
    gate: GateName = None,
    as_json: AsJson = False,
) -> None:
    """Record the experts that each token of a text is routed to."""
    from moejax.evaluation.balance import record
    from moejax.text.corpus import read_corpus

    corpus = read_corpus(text)
    with progress_bar() as progress:
        loaded = load(model, progress)
        ids = loaded.windows(corpus, windows, window_size)
        recorded = record(loaded, ids, output, gate, progress)
    shape = {"tokens": ids.size, "layers": recorded.layers, "experts": recorded.experts}
    report(shape | {"backend": loaded.backend}, as_json)


def balance(
    traces: Annotated[
        list[Path],
        typer.Argument(metavar="TRACE...", help="From `trace`, or SGLang's .pt or JSON dumps."),
    ],
    devices: Annotated[int, typer.Option(help="How many devices share the experts.")],
    policies: Annotated[list[str] | None, typer.Option("--policy", help=POLICY_HELP)] = None,
    slots: Annotated[int, typer.Option(help="For each device and layer.")] = 1,
    group: Annotated[int, typer.Option(help="Layers that share their slots.")] = 2,
    pool: Annotated[int | None, typer.Option(help="Experts of a layer that can be copied.")] = None,
    nodes: Annotated[int, typer.Option(help="For hierarchical EPLB.")] = 1,
    expert_groups: Annotated[int, typer.Option(help="The router's, for hierarchical EPLB.")] = 1,
    experts: Annotated[
        int | None, typer.Option(help="The model's. Default: as many as the traces name.")
    ] = None,
    order: Annotated[
        Literal["drawn", "recorded"],
        typer.Option(case_sensitive=False, help="Draw tokens at random, or keep their order."),
    ] = "drawn",
    steps: Annotated[int, typer.Option(help="Steps to draw from each trace.")] = 20,
    tokens: Annotated[int, typer.Option(help="Tokens in a step, over all devices.")] = 1024,
    top_k: Annotated[int, typer.Option(help="Experts a token, when drawing from counts.")] = 8,
    seed: Annotated[int, typer.Option(help="The same seed draws the same steps.")] = 0,
    lag: Annotated[int, typer.Option(help="Step t's counts first serve step t + LAG.")] = 2,
    cluster: Annotated[str, typer.Option(help="A cost profile's name, or a TOML file.")] = "paper",
    plot: Annotated[
        Path | None, typer.Option(help="Draw balance over time here.", callback=check_output)
    ] = None,
    sglang: Annotated[
        Path | None,
        typer.Option(help="Write a .json for --init-expert-location.", callback=check_output),
    ] = None,
    dense_layers: Annotated[
        int,
        typer.Option(
            min=0, help="For --sglang: the leading layers without experts, if the traces lack them."
        ),
    ] = 0,
    as_json: AsJson = False,
) -> None:
    """Replay traces, in the order given, under placement policies.

    Balance is the mean load of a device over the greatest. Bytes and times are for the model and
    the hardware of the cost profile, and times are estimates.
    """
    import numpy as np

    from moejax.evaluation import balance_figure, figures
    from moejax.evaluation.balance import load_traces
    from moejax.evaluation.traces import make_steps
    from moejax.vexpert.cost import CostModel
    from moejax.vexpert.placement import Topology
    from moejax.vexpert.planner import Planner, parse_policy
    from moejax.vexpert.replay import play
    from moejax.vexpert.sglang import write_placement

    stay_on_host()
    chosen = {name: parse_policy(name) for name in policies or ["waterfill"]}
    if sglang and sglang.suffix != ".json":
        raise InputError(f"SGLang reads a placement only from a name ending in .json, not {sglang}")
    for output in (plot, sglang):
        if output and output.resolve() in [path.resolve() for path in traces]:
            raise InputError(f"{output} is one of the traces; write to another file")
    figure = figures.new_figure(plot) if plot else None
    cost, loaded = CostModel.load(cluster), load_traces(traces, experts)
    counts = make_steps(
        loaded, experts=experts, order=order, steps=steps, tokens=tokens, top_k=top_k, seed=seed
    )
    length, layers, experts = counts.shape
    topology = Topology(layers, experts, devices, slots, group, pool, nodes, expert_groups)
    with progress_bar() as progress:
        replays = {
            name: play(counts, Planner(policy, topology, cost, strict=True), lag, progress)
            for name, policy in chosen.items()
        }
    setting: dict[str, Any] = {"steps": length, "layers": layers, "experts": experts}
    load = np.sum([trace.total(experts) for trace in loaded], axis=0)
    setting["dense_layers"] = found = int(load.any(axis=1).argmax())
    setting |= {"devices": devices, "slots": slots, "lag": lag, "cluster": cluster}
    if plot and figure:
        balance_figure.draw(figure.subplots(), replays, f"{devices} devices, {order} tokens")
        figures.save(figure, plot)
    if sglang:
        setting["dense_layers"] = dense = max(found, dense_layers)
        setting["ep_num_redundant_experts"] = write_placement(sglang, load, topology, dense - found)
    rows = [
        {"policy": name, **replay.summary(), "balance_by_step": replay.balance_by_step.tolist()}
        for name, replay in replays.items()
    ]
    if as_json:
        report(rows[0] | setting | {"policies": rows}, as_json)
    else:
        _print_balance(rows, setting)


def _print_balance(rows: list[dict[str, Any]], setting: dict[str, Any]) -> None:
    lines = [["policy", "balance", "GB copied a step", "plan changes", "estimated ms a step"]]
    for row in rows:
        figures = row["bytes_per_step"] / 1e9, row["plan_changes"], row["step_seconds"] * 1e3
        lines.append([row["policy"], f"{row['balance']:.3f}", *map(cell, figures)])
    print_table(lines)
    print(
        "\n{steps} steps of {layers} layers with {experts} experts, on {devices} devices."
        " Bytes and times are for the profile {cluster!r}.".format_map(setting)
    )
    if dense := setting["dense_layers"]:
        print(f"The model's first {dense} layers are dense, and count for nothing.")
    if (redundant := setting.get("ep_num_redundant_experts")) is not None:
        print(f"The placement is for --ep-size {setting['devices']}", end=" ")
        print(f"--ep-num-redundant-experts {redundant}.")
