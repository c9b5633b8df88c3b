"""Scores gates at several budgets on several texts."""

import contextlib
import itertools
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from moejax.calibration.fitting import BudgetError, fit
from moejax.errors import InputError
from moejax.evaluation.quality import Phase, check_comparable, check_phase, score_gates
from moejax.evaluation.sweep_table import Point, Sweep, check_paths
from moejax.model import GateLike, Model, TokenIds
from moejax.progress import Progress, quietly
from moejax.text.corpus import MAX_WINDOWS, WINDOW, read_corpus
from moejax.umia.base import Gate, as_gate
from moejax.umia.gates import Impact, Neurons, Threshold
from moejax.umia.modulators import Spatial, Temporal
from moejax.umia.names import split_gate_name

Text = str | Path | TokenIds

_FITTED = {"neurons": Neurons(), "impact": Impact(), "umia": Threshold(Spatial(), Temporal())}
_COUNTED = "top", "skip"
KINDS = *_FITTED, *_COUNTED  # Names that take their R from the budgets.
_PASSAGE = 16, 64  # The tokens that texts must share to overlap: half a window, within these.


def sweep(
    model: Model,
    gates: GateLike | Sequence[GateLike] | Mapping[str, GateLike],
    budgets: float | Sequence[float],
    texts: Text | Sequence[Text] | Mapping[str, Text],
    *,
    reference: Model,
    fit_text: Text | None = None,
    phase: Phase = "both",
    windows: int = 4,
    window_size: int = 512,
    fit_windows: int = 4,
    output: str | Path | None = None,
    plot: str | Path | None = None,
    progress: Progress = quietly,
) -> Sweep:
    """Fits each gate to each budget, and scores it on each text's first windows as `evaluate` does.

    Gates are fitted on `fit_text`, or else on what follows those windows. A gate that has no level,
    or has its budget in its name, is scored once as it is, and so is every gate without `budgets`.
    """
    check_paths(*(None if each is None else Path(each) for each in (output, plot)))
    check_phase(phase)
    check_comparable(model, reference)
    if not 1 <= fit_windows <= MAX_WINDOWS:
        raise InputError(f"choose from 1 to {MAX_WINDOWS} windows to fit on, not {fit_windows}")
    read = {name: _read(text) for name, text in _named(texts, "text").items()}
    size, cuts = min(window_size, reference.architecture.context), {}
    for name, text in read.items():
        with _about(f"text {name!r}"):
            cuts[name] = model.windows(text, windows, size)
    planned = _plan(model, _named(gates, "gate"), _checked_budgets(model, budgets))
    fit_cut = np.zeros((0, 0), np.int32)
    if any(is_open for _, is_open in planned):
        fit_cut = (
            _later_windows(model, read, cuts, fit_windows)
            if fit_text is None
            else _other_windows(model, _read(fit_text), cuts.values(), fit_windows)
        )
    points = _fitted(model, planned, fit_cut, progress)
    cases = [(point.gate, phase) for point in points]
    for name, cut in cuts.items():
        found = score_gates(model, reference, cut, cases, progress, f"Scoring on {name}")
        for point, quality in zip(points, found, strict=True):
            point.scores[name] = quality
    settings: dict[str, Any] = {"backend": model.backend, "phase": phase}
    for role, each in [("model", model), ("reference", reference)]:
        settings |= {role: str(each.folder), f"{role}_identity": each.identity}
    result = Sweep(points, settings | {"fit_tokens": fit_cut.size})
    if output is not None:
        result.save(output)
    if plot is not None:
        result.plot(plot)
    return result


def _named(given: Any, noun: str) -> dict[str, Any]:
    """Of one, of a list or of a mapping. Names that would be equal are numbered."""
    if isinstance(given, Mapping):
        pairs = [(str(name), each) for name, each in given.items()]
    else:
        is_list = isinstance(given, list | tuple)
        are_ids = noun == "text" and is_list and given and isinstance(given[0], numbers.Integral)
        listed = given if is_list and not are_ids else [given]
        pairs = [(_name_of(each, noun), each) for each in listed]
    if not pairs:
        raise InputError(f"give at least one {noun}")
    named: dict[str, Any] = {}
    for raw, each in pairs:
        name = raw.encode(errors="replace").decode()  # A file's name need not be UTF-8.
        numbered = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        named[next(free for free in numbered if free not in named)] = each
    return named


def _name_of(given: Any, noun: str) -> str:
    if noun == "text":
        return given.name if isinstance(given, Path) else noun
    if isinstance(given, str | None):
        return "default" if given is None else given
    return getattr(given, "__name__", type(given).__name__)


def _read(text: Text) -> str | TokenIds:
    return read_corpus(text) if isinstance(text, Path) else text


def _checked_budgets(model: Model, budgets: Any) -> list[float]:
    listed = list(budgets) if isinstance(budgets, Iterable) else [budgets]
    most = model.architecture.experts.per_token
    for budget in listed:
        if not isinstance(budget, numbers.Real) or not 0 <= float(budget) <= most:
            raise InputError(
                f"a budget is a number from 0 to the model's {most} experts per token,"
                f" not {budget!r}"
            )
    return sorted(set(map(float, listed)))


def _plan(
    model: Model, gates: Mapping[str, GateLike], budgets: list[float]
) -> list[tuple[Point, bool]]:
    """Each point, and whether its level is still to be fitted."""
    planned = []
    for name, given in gates.items():
        kind = given.strip().lower() if isinstance(given, str) and budgets else None
        if kind in _COUNTED:
            for budget in budgets:
                if budget.is_integer():
                    planned += [(Point(name, budget, model.gate(f"{kind}:{budget:g}"), {}), False)]
                else:
                    _leave_out(name, budget, "it refines whole experts")
            continue
        gate: Any = _FITTED.get(kind or "", model.default_gate if given is None else given)
        own = _own_budget(model, gate) if isinstance(gate, str) else None
        gate = model.gate(gate) if isinstance(gate, str) else as_gate(gate)
        if budgets and own is None and getattr(gate, "level", None) is not None:
            planned += [(Point(name, budget, gate, {}), True) for budget in budgets]
        else:
            planned += [(Point(name, own, model.gate(gate), {}), False)]
    return planned


def _own_budget(model: Model, name: str) -> float | None:
    kind, budget = split_gate_name(name)
    return {"all": float(model.architecture.experts.per_token), "none": 0.0}.get(kind, budget)


def _fitted(
    model: Model,
    planned: list[tuple[Point, bool]],
    cut: Int[np.ndarray, "windows size"],
    progress: Progress,
) -> list[Point]:
    points = []
    for done, (point, is_open) in enumerate(planned):
        progress("Fitting gates", done, len(planned))
        gate: Gate = point.gate
        with _about(f"gate {point.name!r}"):
            try:
                if is_open and point.budget is not None:
                    gate = fit(model, gate, cut.ravel(), point.budget, windows=len(cut))
                points.append(point._replace(gate=gate))
            except BudgetError as error:
                _leave_out(point.name, point.budget, error)
    if not points:
        raise InputError("none of these gates can meet any of these budgets")
    progress("Fitting gates", len(planned), len(planned))
    return points


def _later_windows(
    model: Model, texts: Mapping[str, str | TokenIds], scored: Mapping[str, np.ndarray], count: int
) -> Int[np.ndarray, "windows size"]:
    """Those that follow the scored ones, from each text in turn."""
    size, later = min(WINDOW, model.architecture.context), list[tuple[int, np.ndarray]]()
    for name, text in texts.items():
        first = -(-scored[name].size // size)
        with contextlib.suppress(InputError):  # It is shorter than a window.
            later += enumerate(model.windows(text, min(first + count, MAX_WINDOWS), size)[first:])
    if not later:
        raise InputError(
            f"gates are fitted on other text than they are scored on, and no text has {size} tokens"
            " to spare; give a text to fit on (--fit-text), or score fewer windows"
        )
    return np.stack([ids for _, ids in sorted(later, key=lambda each: each[0])[:count]])


def _other_windows(
    model: Model, text: str | TokenIds, scored: Iterable[np.ndarray], count: int
) -> Int[np.ndarray, "windows size"]:
    """Spread over the text, but for those that share a passage with what is scored."""
    with _about("the text to fit on"):
        cut = model.windows(text, count, WINDOW, spread=True)
    others = [ids for each in scored for ids in each]
    length = int(np.clip(len(others[0]) // 2, *_PASSAGE))
    own = [_passages(ids, length) for ids in cut]
    every = set().union(*own)
    shared = {passage for ids in others for passage in _passages(ids, length) & every}
    if not any(kept := [shared.isdisjoint(passages) for passages in own]):
        raise InputError("the text to fit on is also being scored; give other text for one of them")
    return cut[kept]


def _passages(ids: Int[np.ndarray, " T"], length: int) -> set[int]:
    return {hash(ids[start : start + length].tobytes()) for start in range(len(ids) - length + 1)}


def _leave_out(name: str, budget: float | None, reason: object) -> None:
    warnings.warn(f"gate {name!r} is left out at the budget {budget:g}: {reason}", stacklevel=4)


@contextlib.contextmanager
def _about(subject: str) -> Any:
    """Says which of many inputs a mistake is in."""
    try:
        yield
    except InputError as error:
        error.args = (f"{subject}: {error}",)
        raise
