"""Trains a gate on a recording, to leave the least harm while it refines a given share.

With z for how far a choice is past the level at which the gate meets the budget, the loss is

    Σ √harm · softplus(−z) + price · softplus(z)

which is least at z = log(expected √harm / price). So the gate learns to rank choices by their harm.
The root keeps a few wild tokens from being all that counts.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from moejax.calibration.margins import ADVICE, Comparison, Trainable, comparisons
from moejax.calibration.recording import Lesson, Recording
from moejax.errors import InputError
from moejax.progress import Progress
from moejax.umia.base import Gate

_TASK = "Training the gate"
_STEP_VALUES, _STEP_TOKENS = 2**21, (16, 128)
_SORTED = 2**13  # Margins that a step's level is found from.
_CHECKS = 8  # How often the held-out tokens are scored.
_FAR = 1e4  # The margin of a choice that the comparison does not decide.


def descend(
    trainable: Trainable,
    recording: Recording,
    trained: Int[np.ndarray, "windows size"],
    held_out: Int[np.ndarray, "others size"],
    share: float,
    optimizer: optax.GradientTransformation,
    steps: int,
    progress: Progress,
) -> Gate:
    """Those arrays are rows of the recording. Returns the gate that did best on `held_out`."""
    lessons = drawn_lessons(recording, trainable.gate, trained)
    arrays, first = trainable.start(), next(lessons)
    size = first.slopes.shape[1]
    take = functools.partial(recording.lesson, with_neurons=trainable.gate.needs_neurons)
    margins_of = _margin_rule(trainable, arrays, first)

    def loss(parameters: tuple[list[Array], Array], lesson: Lesson) -> Array:
        margins, harms = margins_of(parameters[0], lesson)
        return _loss(margins, jnp.exp(parameters[1]), harms, share)

    @jax.jit
    def step(parameters: Any, state: Any, lesson: Lesson) -> tuple[Any, Any, Array]:
        gradients = jax.tree.map(jnp.nan_to_num, jax.grad(loss)(parameters, lesson))
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, optax.tree.norm(gradients[0])

    @jax.jit
    def sample(arrays: list[Array], lesson: Lesson) -> tuple[Array, Array]:
        margins, harms = margins_of(arrays, lesson)
        return _thinned(margins, 16 * _SORTED), _thinned(harms, 16 * _SORTED)

    def harm_left(arrays: list[Array]) -> float:
        runs = held_out[:, : held_out.shape[1] // size * size].reshape(-1, size)
        margins, harms = np.hstack([sample(arrays, take(rows)) for rows in runs])
        order = np.argsort(margins, kind="stable")
        left = harms[order[: round(len(order) * (1 - share))]].sum()
        return float(left) if np.isfinite(margins).all() else math.inf

    parameters: Any = arrays, jnp.zeros(())
    state, best, has_moved = optimizer.init(parameters), (math.inf, arrays), False
    for done in range(steps + 1):
        progress(_TASK, done, steps)
        if done == steps or not done % -(-steps // _CHECKS):
            best = min((harm_left(parameters[0]), parameters[0]), best, key=lambda each: each[0])
        if done < steps:
            parameters, state, size_of_gradient = step(parameters, state, next(lessons))
            has_moved = has_moved or bool(size_of_gradient)
        if done == min(steps, _CHECKS) and not has_moved:
            raise InputError(f"the gradient of this gate's decisions is zero; {ADVICE}")
    if best[0] == math.inf:
        raise InputError("the gate's scores are not finite")
    return trainable(best[1])


def drawn_lessons(
    recording: Recording, gate: Gate, rows: Int[np.ndarray, "windows size"]
) -> Iterator[Lesson]:
    """Random tokens or, for a gate with state, runs of them."""
    values = recording.arrays["activations" if gate.needs_neurons else "weights"][0].size
    count = min(int(np.clip(_STEP_VALUES // values, *_STEP_TOKENS)), rows.shape[1])
    generator = np.random.default_rng(0)
    while True:
        if gate.has_state:
            start = generator.integers(rows.shape[1] - count + 1)
            tokens = generator.choice(rows)[start : start + count]
        else:
            tokens = np.sort(generator.choice(rows.ravel(), count, replace=False))
        yield recording.lesson(tokens, gate.needs_neurons)


def _margin_rule(
    trainable: Trainable, arrays: list[Array], lesson: Lesson
) -> Callable[[list[Array], Lesson], tuple[Array, Array]]:
    """Sizes are compared by their ratio, and anything else by its difference."""

    def compare(arrays: list[Array], lesson: Lesson) -> Comparison:
        return comparisons(trainable, arrays, lesson.candidates())

    found = jax.jit(compare)(arrays, lesson)
    high, low = (_thinned(np.asarray(each), _SORTED) for each in found[:2])
    are_sizes = all(each.min() >= 0 and np.median(each) > 0 for each in (high, low))
    unit = 1.0 if are_sizes else float(np.nan_to_num(np.std(high - low))) or 1.0

    def margins_of(arrays: list[Array], lesson: Lesson) -> tuple[Array, Array]:
        high, low, effect, refined = compare(arrays, lesson)
        if are_sizes:
            high, low = (jnp.log(jnp.clip(each, 1e-30, 1e30)) for each in (high, low))
        fixed = jnp.where(refined, _FAR, -_FAR)
        margins = jnp.where(effect == 0, fixed, effect * (high - low) / unit)
        return margins, jnp.sqrt(lesson.harms(by_neuron=margins.ndim == 4))

    return margins_of


def _loss(margins: Array, sharpness: Array, harms: Array, share: float) -> Float[Array, ""]:
    """The price is that at which the loss is indifferent to a change of the level."""
    level = jnp.quantile(_thinned(jax.lax.stop_gradient(margins), _SORTED), 1 - share)
    is_open = jnp.abs(margins) < _FAR
    z = sharpness * (margins - level)
    # Only the gradient matters, and that of a softplus is a sigmoid.
    refined = jax.lax.stop_gradient(jax.nn.sigmoid(z))
    left, spent = is_open * harms * (1 - refined), is_open * refined
    return jnp.sum(z * (spent / spent.sum() - left / left.sum()))


def _thinned(values: Any, count: int) -> Any:
    """At a stride that is odd, and so meets every expert's rank and neuron alike."""
    return values.ravel()[:: values.size // count | 1]
