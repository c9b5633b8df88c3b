"""Recording a model's routing, and replaying it under a placement policy."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from moejax.evaluation.trace_files import read_traces, write_trace
from moejax.evaluation.traces import Order, Trace, make_steps
from moejax.progress import Progress, quietly
from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import Topology
from moejax.vexpert.planner import Planner
from moejax.vexpert.policies import LAG, PolicyFunction
from moejax.vexpert.replay import Replay, play

if TYPE_CHECKING:
    from moejax.model import GateLike, Model

Source = str | os.PathLike[str] | Trace


def record(
    model: "Model",
    windows: Int[np.ndarray, "windows size"],
    path: Path,
    gate: "GateLike" = None,
    progress: Progress = quietly,
) -> Trace:
    """Runs each window as a sequence of its own, and writes the experts that its tokens chose."""
    chosen, experts, weights = model.gate(gate), [], []
    for ids in windows:
        routing = model.routing(ids, chosen)
        experts.append(routing.experts.swapaxes(0, 1))
        weights.append(routing.weights.swapaxes(0, 1).astype(np.float16))
        progress("Recording", len(experts), len(windows))
    trace = Trace(np.concatenate(experts), experts=model.architecture.experts.count)
    lengths = np.full(len(windows), windows.shape[1])
    write_trace(path, trace, topk_weights=np.concatenate(weights), seq_lens=lengths)
    return trace


def load_traces(sources: Source | Sequence[Source], experts: int | None = None) -> list[Trace]:
    listed = [sources] if isinstance(sources, str | os.PathLike | Trace) else sources
    read = (
        [each] if isinstance(each, Trace) else read_traces(Path(each), experts) for each in listed
    )
    return [trace for traces in read for trace in traces]


def replay(
    trace: Source | Sequence[Source] | Int[np.ndarray, "steps L E"],
    policy: str | PolicyFunction = "waterfill",
    *,
    devices: int,
    cost: str | Path | CostModel = "paper",
    lag: int = LAG,
    experts: int | None = None,
    order: Order = "drawn",
    steps: int = 20,
    tokens: int = 1024,
    top_k: int = 8,
    seed: int = 0,
    **topology: Any,
) -> Replay:
    """Plays trace files in the order given, or an array of each step's counts as it is.

    Other keywords, such as `slots`, `group` and `pool`, are those of `Topology`.
    """
    if isinstance(trace, np.ndarray):
        trace, order = Trace(counts=trace), "recorded"
    counts = make_steps(
        load_traces(trace, experts),
        experts=experts,
        order=order,
        steps=steps,
        tokens=tokens,
        top_k=top_k,
        seed=seed,
    )
    cluster = Topology(counts.shape[1], counts.shape[2], devices, **topology)
    return play(counts, Planner(policy, cluster, CostModel.load(cost), strict=True), lag)
