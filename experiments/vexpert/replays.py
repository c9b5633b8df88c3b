"""Replays that are saved, and repeated over seeds."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
from harness.figures import Results, estimate, panels
from harness.run import Run
from harness.saved import key_of
from jaxtyping import Int

import moejax
from moejax import CostModel
from moejax.evaluation.balance import load_traces, record
from moejax.evaluation.traces import Order, make_steps
from moejax.text.corpus import WINDOW
from moejax.vexpert.cost import Gain
from moejax.vexpert.mapper import fit_gain
from moejax.vexpert.placement import Placement, Topology, balance_of
from moejax.vexpert.policies import Counts, VExpert

BACKEND = {"backend": "replay"}  # No model runs: balance is counted, and times are estimated.
BALANCE = "balance (mean / busiest device)"
PROFILE_BATCH = 256
_MEANS = ("balance", "step_seconds", "bytes_per_step", "mean_slots")


class Replays:
    """Of the traces named or, without any, of the model's routing on each text."""

    def __init__(self, run: Run) -> None:
        self._run, self.cost = run, CostModel.load(run.settings.cluster)
        options = run.inputs.options
        if not options.traces and not options.model:
            run.inputs.named("traces")
        self.traces = load_traces(options.traces or _record(run))

    @functools.cache  # noqa: B019
    def counts(self, repeat: int, order: Order = "drawn") -> Int[np.ndarray, "steps L E"]:
        settings, seed = self._run.settings, self._run.seed + repeat
        return make_steps(
            self.traces, order=order, steps=settings.steps, tokens=settings.tokens, seed=seed
        )

    def topology(self, **changes: Any) -> Topology:
        return Topology(
            *self.counts(0).shape[1:], **{"devices": self._run.settings.devices} | changes
        )

    def cost_at(self, batch: int) -> CostModel:
        """For `batch` sequences on a device. The profile is taken to be for `PROFILE_BATCH`."""
        tokens = self.cost.batch and self.cost.batch * batch / PROFILE_BATCH
        return self.cost.model_copy(update={"batch": tokens})

    @functools.cache  # noqa: B019
    def fitted_gain(self, devices: int) -> Gain:
        """On other draws than those that are replayed."""
        return fit_gain(self.counts(self._run.settings.repeats), self.topology(devices=devices))

    def __call__(self, policy: Any, order: Order = "drawn", **options: Any) -> dict[str, Any]:
        """The options are `moejax.replay`'s. Figures are means over seeds, with their errors."""
        settings = self._run.settings
        options = {"devices": settings.devices, "cost": self.cost} | options
        repeats = range(settings.repeats if order == "drawn" else 1)
        each = [
            self._run.saved.once(_replay, self.counts(repeat, order), policy, **options)
            for repeat in repeats
        ]
        means = {name: estimate([one[name] for one in each]) for name in _MEANS}
        return each[0] | means | {"seconds_by_seed": [one["step_seconds"] for one in each]}


@dataclasses.dataclass(frozen=True)
class Believing:
    """The paper's allocator, planning by a cost model other than the one the replay charges."""

    belief: CostModel

    def __call__(
        self, state: Any, counts: Counts, topology: Topology, cost: CostModel
    ) -> tuple[Any, Placement]:
        return VExpert()(state, counts, topology, self.belief)


def speedup(result: dict[str, Any], baseline: dict[str, Any]) -> list[float]:
    """In percent, with its standard error over the seeds, which the two replays share."""
    return estimate(100 * (np.divide(baseline["seconds_by_seed"], result["seconds_by_seed"]) - 1))


def brief(result: dict[str, Any]) -> dict[str, Any]:
    return {name: result[name] for name in _MEANS}


def case_panels(figure: Any, cases: list[Results]) -> list[tuple[Any, Results]]:
    """A row for each number of devices, and a column for each batch."""
    rows = len({case["devices"] for case in cases})
    grid = panels(figure, len(cases) // rows, rows, height=2.5)
    for axes, case in zip(grid, cases, strict=True):
        axes.set_title(f"{case['devices']} devices, batch {case['batch']}", fontsize="medium")
    return list(zip(grid, cases, strict=True))


def _replay(counts: Int[np.ndarray, "steps L E"], policy: Any, **options: Any) -> dict[str, Any]:
    result = moejax.replay(counts, policy, **options)
    return result.summary() | {
        "balance_by_step": result.balance_by_step.round(4),
        "last_balances": balance_of(result.tokens[-1]).round(4),
        "last_slots": result.filled[-1],
        "mean_slots": result.filled.mean(),
    }


def _record(run: Run) -> list[Path]:
    model, paths = run.inputs.model, []
    for text in run.inputs.texts().values():
        windows = model.windows(text, run.settings.windows, WINDOW)
        path = run.inputs.options.output / "saved" / f"{key_of(model, windows)}.npz"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            record(model, windows, path, "all")
        paths.append(path)
    return paths
