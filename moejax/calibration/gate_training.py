"""Trains a gate's arrays against the KL from the original model, under a budget."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Int

from moejax.backends.cpu import host_devices
from moejax.calibration.distill import divided_windows, on_host
from moejax.calibration.fitting import require_reached, run_and_count, solve
from moejax.calibration.gate_descent import descend, drawn_lessons
from moejax.calibration.margins import Trainable, comparisons, with_jax_arrays
from moejax.calibration.recording import Lesson, record
from moejax.errors import InputError
from moejax.evaluation.quality import check_comparable
from moejax.model import GateLike, Model, TokenIds
from moejax.models.asking import example_candidates
from moejax.progress import Progress, quietly
from moejax.store.manifest import require_store
from moejax.store.split import SplitStore
from moejax.umia.base import Gate, as_gate, with_measurements

_MOST_STEPS, _RATE = 10**6, 0.03
_LEVEL_LESSONS, _LEVEL_WINDOWS = 16, 8


def train_gate(
    model: Model,
    gate: GateLike,
    text: str | TokenIds,
    budget: float,
    *,
    reference: Model,
    windows: int = 16,
    steps: int = 300,
    optimizer: optax.GradientTransformation | None = None,
    progress: Progress = quietly,
) -> Gate:
    """Returns the gate with its arrays trained, and its level set to refine `budget` experts.

    The rule must end in a comparison, such as `score >= level`. One backward pass for each window
    measures the KL at stake in every choice, and the steps then need no model. Some windows are
    held out, and the arrays that do best on those are kept. Nothing is written to the store.
    """
    require_store(model.folder)
    if not model.is_split:
        raise InputError(f"the experts of {model.folder} are not split, so none can be refined")
    per_token = model.architecture.experts.per_token
    if not 0 < budget < per_token:
        raise InputError(
            f"the budget must be above 0 and below the model's {per_token} experts per token"
        )
    if not 1 <= steps <= _MOST_STEPS:
        raise InputError(f"choose from 1 to {_MOST_STEPS:,} steps, not {steps}")
    check_comparable(model, reference)
    cut, held_out = divided_windows(model, reference, text, windows, "training a gate")
    with jax.default_device(host_devices()[0]):
        trainable, host = _trainable(model, gate), on_host(model, SplitStore(model.folder))
        recording = record(model, host, reference, cut, trainable.gate.needs_neurons, progress)
        rows = np.arange(cut.size).reshape(cut.shape)
        trained = descend(
            trainable,
            recording,
            rows[~held_out],
            rows[held_out],
            budget / per_token,
            optimizer or optax.adam(optax.cosine_decay_schedule(_RATE, steps)),
            steps,
            progress,
        )
        sample = drawn_lessons(recording, trained, rows)
        count = functools.partial(_counted, [next(sample) for _ in range(_LEVEL_LESSONS)])
        fitted = _at_budget(host, trained, count, cut, budget, progress)
    return with_jax_arrays(jax.device_get(fitted))  # On the default device, which may be a GPU.


def _trainable(model: Model, gate: GateLike) -> Trainable:
    """Refuses a gate that cannot be trained before any long work."""

    def measurement(name: str) -> Any:
        if name != "gains" or model.is_calibrated:
            return model.measurement(name)
        return np.ones(model.params.location.shape, np.float32)  # Training finds them sooner.

    given = model.gate(gate) if isinstance(gate, str | None) else as_gate(gate)
    if getattr(given, "level", None) is None:
        raise InputError(
            "the gate has no level with which to meet the budget; give a Gate the field `level`,"
            " and a module or a function the arguments (candidates, level)"
        )
    trainable = Trainable.of(model.gate(with_measurements(given, measurement)))
    example = example_candidates(trainable.gate, model.architecture)
    layers = jax.tree.map(lambda each: jax.ShapeDtypeStruct((1, *each.shape), each.dtype), example)
    jax.eval_shape(functools.partial(comparisons, trainable), trainable.start(), layers)
    return trainable


def _counted(lessons: list[Lesson], gate: Gate) -> float:
    return float(np.mean([_mean_refined(gate, lesson) for lesson in lessons]))


@jax.jit
def _mean_refined(gate: Gate, lesson: Lesson) -> Array:
    refined = comparisons(lambda own: own, gate, lesson.candidates()).refined
    return refined.mean() * refined.shape[2]


def _at_budget(
    model: Model,
    gate: Gate,
    count: Callable[[Gate], float],
    windows: Int[np.ndarray, "windows size"],
    budget: float,
    progress: Progress,
) -> Gate:
    """`count` is cheap, but knows only a few tokens, with all experts refined. Runs correct it."""
    gate, reached = solve(gate, "level", count, budget, 0)
    require_reached("level", budget, reached)
    actual = run_and_count(model, windows[:: -(-len(windows) // _LEVEL_WINDOWS)], progress, gate)
    return solve(gate, "level", count, reached * budget / (actual or budget), 0)[0]
