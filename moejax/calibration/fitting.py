"""Brings any gate to a budget."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Int

from moejax.calibration.sensitivity import Sensitivity
from moejax.engine.feeding import run_sequence
from moejax.engine.gate_keys import needs_of_kind
from moejax.errors import InputError
from moejax.evaluation.quality import decode_start
from moejax.model import GateLike, Model, TokenIds
from moejax.models.batch import Routing
from moejax.progress import Progress, quietly
from moejax.text.corpus import WINDOW
from moejax.umia.base import (
    DECODE,
    PREFILL,
    Candidates,
    Gate,
    as_gate,
    decide,
    with_measurements,
    with_plain_numbers,
)

_TOLERANCE = 0.25  # Experts. A gate that moves in whole steps cannot meet every budget.
_CLOSE = 0.01  # Of the budget: near enough, where each try is a run of the model.
_UNRECORDED = {"router_logits", "expert_input", "seconds"}  # Nor are neurons: they are too many.


class BudgetError(InputError):
    """A gate cannot meet a budget."""


def _routings(model: Model, gate: Gate, windows: np.ndarray, progress: Progress) -> list[Routing]:
    routings = []
    for done, ids in enumerate(windows):
        progress("Recording the routing", done, len(windows))
        routings.append(run_sequence(model.executor, ids, gate, decode_start(len(ids)))[1])
    progress("Recording the routing", len(windows), len(windows))
    return routings


def record(
    model: Model, gate: Gate, windows: Int[np.ndarray, "windows size"], progress: Progress
) -> Candidates:
    """What the gate saw, with two more axes in front of every field: the window and the layer."""
    routings, size = _routings(model, gate, windows, progress), windows.shape[1]
    routing = jax.tree.map(lambda *each: np.stack(each), *routings)
    layers, position = routing.experts.shape[1], np.arange(size, dtype=np.int32)
    per_token = functools.partial(np.broadcast_to, shape=routing.stream_norm.shape)
    return Candidates(
        weights=routing.weights,
        experts=routing.experts,
        layer=jnp.broadcast_to(jnp.arange(layers), (len(windows), layers)),
        phase=jnp.asarray(per_token(np.where(position < decode_start(size), PREFILL, DECODE))),
        position=jnp.asarray(per_token(position)),
        sequence=jnp.zeros(routing.stream_norm.shape, jnp.int32),
        stream_norm=routing.stream_norm,
        activation_norms=routing.activation_norms,
        layers=layers,
    )


def replay(rule: Callable[[Candidates], Array], recorded: Candidates) -> Array:
    """Applies a function of one layer's candidates to all that were recorded."""
    return jax.lax.map(lambda window: jax.lax.map(rule, window), recorded)


@jax.jit
def _mean_refined(gate: Gate, recorded: Candidates) -> Array:
    return replay(lambda each: decide(gate, each).amounts.sum(axis=1).mean(), recorded).mean()


def fit(
    model: Model,
    gate: GateLike,
    text: str | TokenIds,
    budget: float,
    *,
    field: str = "level",
    windows: int = 8,
    progress: Progress = quietly,
) -> Gate:
    """Returns the gate with its `field` set so that it refines `budget` experts on average.

    The count must rise or fall steadily with that field. Measurements that the gate lacks come from
    the store's calibration or, without one, from the text. Nothing is written to the store.
    """
    per_token = model.architecture.experts.per_token
    if not 0 <= budget <= per_token:
        raise InputError(f"the budget must be from 0 to the model's {per_token} experts per token")
    cut = model.windows(text, windows, WINDOW, spread=True)
    unfitted = model.gate(gate) if isinstance(gate, str | None) else as_gate(gate)
    if getattr(unfitted, field, None) is None:
        raise InputError(
            f"the gate has no {field!r} to fit; give it that field, name another with field=, or"
            " write a function of (candidates, level)"
        )
    fitted = model.gate(
        with_measurements(unfitted, functools.partial(_measurement, model, cut, progress))
    )
    read = needs_of_kind(fitted, model.architecture).fields
    if fitted.needs_neurons or fitted.has_state or read & _UNRECORDED:
        count = functools.partial(run_and_count, model, cut, progress)
        fitted, reached = solve(fitted, field, count, budget, _CLOSE * budget)
    else:
        # Routing depends a little on the gate, so a second round records it under the first's.
        for _ in range(2):
            recorded = jax.device_put(record(model, fitted, cut, progress))
            count = functools.partial(_mean_refined, recorded=recorded)
            fitted, reached = solve(fitted, field, count, budget, 0)
    require_reached(field, budget, reached)
    return fitted


def require_reached(field: str, budget: float, reached: float) -> None:
    if abs(reached - budget) > _TOLERANCE:
        raise BudgetError(
            f"no {field} makes this gate refine {budget:g} experts; the nearest is {reached:.2f}"
        )


def run_and_count(model: Model, windows: np.ndarray, progress: Progress, gate: Gate) -> float:
    routings = _routings(model, with_plain_numbers(gate), windows, progress)
    return float(np.mean([each.amounts.sum(axis=2) for each in routings]))


def _measurement(model: Model, windows: np.ndarray, progress: Progress, name: str) -> Any:
    if model.is_calibrated or name == "layer_gains":
        return model.measurement(name)
    key = model.identity.encode() + windows.tobytes()
    if key not in model.measured:
        model.measured[key] = Sensitivity(model, windows, model, progress)
    return getattr(model.measured[key], name)


def solve(
    gate: Gate, field: str, count: Callable[[Gate], Any], budget: float, close: float
) -> tuple[Gate, float]:
    """Brackets the budget among values of every size and sign, then closes in on it."""
    tried: dict[float, float] = {}

    def miss(value: float) -> float:
        if value not in tried:
            tried[value] = float(count(gate.replace(**{field: value}))) - budget
        return tried[value] * (abs(tried[value]) > close)

    def is_past(value: float) -> bool:
        return miss(value) * miss(0.0) <= 0

    sizes = (16.0 ** np.arange(-8, 9)).tolist()
    for values in ([0.0, *sizes], [0.0, *(-size for size in sizes)]):
        # If tries are cheap, all are made: at extreme values a gate may overflow and turn back.
        ends = values[-1:] if close else values
        if (end := next(filter(is_past, ends), None)) is not None:
            first = bisect.bisect(values, False, hi=values.index(end), key=is_past)
            if first and miss(values[first]):
                scipy.optimize.brentq(miss, *values[first - 1 : first + 1], rtol=1e-6, disp=False)
            break
    best = min(tried, key=lambda value: abs(tried[value]))
    return gate.replace(**{field: best}), tried[best] + budget
