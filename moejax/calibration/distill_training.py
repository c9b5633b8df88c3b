"""Descends the KL one window at a time. Every step is saved, so an interruption loses only one."""

import contextlib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import Array, Int

from host_ffi import Host
from moejax.calibration.distill_backend import tuning_backend
from moejax.calibration.distill_factors import Factors, factors_of, no_change
from moejax.calibration.distill_loss import first_scored, mean_kl
from moejax.evaluation.quality import reference_states
from moejax.files import replacing
from moejax.model import Model
from moejax.models.decoder import Decoder
from moejax.progress import Progress
from moejax.umia.base import Gate

_VERSION = 1
_TASK = "Distilling"
_DIRECTION = optax.chain(
    optax.zero_nans(),
    optax.clip_by_global_norm(1e-6),  # All windows then count alike, even one with wild tokens.
    # With so few steps, momentum would make the first windows count far more than the last.
    optax.scale_by_adam(b1=0, eps=1e-15),
)


def train(
    student: Decoder,
    host: Host,
    reference: Model,
    lessons: Sequence[tuple[Int[np.ndarray, " T"], Gate]],
    learning_rate: float,
    saved: Path,
    job: str,
    progress: Progress,
) -> Factors:
    """Takes a step for each window under its gate. Another job's saved steps are ignored."""
    backend, logarithms, header = tuning_backend(host), no_change(student), f"{_VERSION}/{job}"
    done, logarithms, state = _restore(
        saved, header, (0, logarithms, jax.jit(_DIRECTION.init)(logarithms))
    )
    for step in range(done, len(lessons)):
        progress(_TASK, step, len(lessons))
        ids, gate = lessons[step]
        states = reference_states(reference, ids)[first_scored(len(ids)) :]
        gradients = _gradients(
            logarithms, student, backend, gate, ids, reference.executor.logits(states)
        )
        rate = learning_rate * (1 - step / len(lessons) / 2)
        logarithms, state = _update(logarithms, state, gradients, rate)
        with replacing(saved) as file:
            np.savez(file, *jax.tree.leaves((step + 1, logarithms, state)), header=header)
    progress(_TASK, len(lessons), len(lessons))
    return jax.device_get(jax.jit(factors_of)(logarithms))


@jax.jit(static_argnums=2)
@jax.grad
def _gradients(logarithms: Factors, *inputs: Any) -> Array:
    return mean_kl(factors_of(logarithms), *inputs)


@jax.jit
def _update(
    logarithms: Factors, state: Any, gradients: Factors, rate: float
) -> tuple[Factors, Any]:
    direction, state = _DIRECTION.update(gradients, state)
    return optax.tree.add_scale(logarithms, -rate, direction), state


def _restore(path: Path, header: str, fresh: Any) -> Any:
    leaves, structure = jax.tree.flatten(fresh)
    unreadable = OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile
    with contextlib.suppress(*unreadable), path.open("rb") as file, np.load(file) as arrays:
        if arrays["header"] == header:
            return jax.tree.unflatten(structure, [arrays[f"arr_{n}"] for n in range(len(leaves))])
    return fresh
