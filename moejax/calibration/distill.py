"""Tunes a store's scales and norms, end to end, toward the original's predictions."""

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Bool, Int

from moejax.backends.cpu import CpuOps, host_devices
from moejax.calibration.calibrate import source_at_hand
from moejax.calibration.distill_loss import open_student
from moejax.calibration.distill_training import train
from moejax.calibration.distill_trial import Trial
from moejax.engine.executor import Executor
from moejax.engine.gate_keys import gate_digest
from moejax.errors import InputError
from moejax.evaluation.quality import (
    check_comparable,
)
from moejax.files import digest
from moejax.loading import load
from moejax.model import GateLike, Model, TokenIds
from moejax.progress import Progress, quietly
from moejax.store.manifest import require_store
from moejax.store.revision import require_revisable
from moejax.store.split import SplitStore
from moejax.store.writer import claim
from moejax.text.corpus import WINDOW
from moejax.umia.base import Gate

WORK = "moejax-distillation.unfinished"
_HELD_OUT = 8  # One window in so many is not trained on.
_ALL_EVERY = 4  # One step in so many refines every expert.
_MOST_PASSES, _HIGHEST_RATE = 100, 1.0


def distill(
    model: Model,
    text: str | TokenIds,
    *,
    reference: Model | None = None,
    gates: GateLike | Sequence[GateLike] = None,
    windows: int = 32,
    passes: int = 1,
    learning_rate: float = 0.001,
    progress: Progress = quietly,
) -> dict[str, Any]:
    """Rewrites the model's store, and returns a summary. Run it again to resume.

    Some windows are held out. The store changes only if on those its KL from `reference` falls
    under each of `gates`, and does not rise under `all`. The default reference is the source
    checkpoint, if it is at hand. `model` keeps the old weights, so load the store again.
    """
    require_store(model.folder)
    if not 1 <= passes <= _MOST_PASSES:
        raise InputError(f"choose from 1 to {_MOST_PASSES} passes over the text, not {passes}")
    if not 0 < learning_rate <= _HIGHEST_RATE:
        raise InputError(
            f"the learning rate must be above 0 and at most {_HIGHEST_RATE:g}, not {learning_rate}"
        )
    with claim(model.folder, progress), jax.default_device(host_devices()[0]):
        require_revisable(store := SplitStore(model.folder))
        model = on_host(model, store)
        wanted = _named_gates(model, gates)
        reference = _checked_reference(model, reference)
        cut, is_held_out = divided_windows(model, reference, text, windows, "distilling")
        # Shuffled, so that no topic comes last.
        trained, held_out = (
            np.random.default_rng(0).permutation(cut[~is_held_out]),
            cut[is_held_out],
        )
        trial = Trial(model, store, reference, wanted, held_out, progress)

        (work := model.folder / WORK).mkdir(exist_ok=True)
        lessons = list(zip([*trained] * passes, _turns(wanted, trial.gates["all"]), strict=False))
        steps = [(ids.tolist(), gate_digest(gate)) for ids, gate in lessons]
        factors = train(
            open_student(store, model.params, work),
            cast(CpuOps, model.executor.backend.ops).host,
            reference,
            lessons,
            learning_rate,
            work / "steps.npz",
            digest(model.identity, reference.identity, steps, learning_rate),
            progress,
        )
        outcome = trial.write_if_better(factors, work)
        shutil.rmtree(work, ignore_errors=True)

    return outcome | {
        "reference": str(reference.folder),
        "tokens": trained.size,
        "held_out_tokens": held_out.size,
        "steps": len(lessons),
    }


def on_host(model: Model, store: SplitStore) -> Model:
    """The store's present weights, on `cpu`."""
    is_current = model.identity == store.identity
    if model.backend != "cpu" or type(model.executor) is not Executor:
        return load(model.folder, "cpu")
    return model if is_current else load(model.folder, model.executor.backend)


def _named_gates(model: Model, gates: GateLike | Sequence[GateLike]) -> dict[str, Gate]:
    listed = [gates] if isinstance(gates, str) or not isinstance(gates, Sequence) else gates
    listed = [model.default_gate if gate is None else gate for gate in listed or [None]]
    return {
        gate if isinstance(gate, str) else f"gate {number}": model.gate(gate)
        for number, gate in enumerate(listed, start=1)
    }


def _checked_reference(model: Model, reference: Model | None) -> Model:
    if (reference := reference or source_at_hand(model)) is None:
        raise InputError(
            "distilling needs the original model, and this store's source is not on this machine,"
            " has changed or does not fit in memory; name it with --reference"
        )
    if reference.identity == model.identity:
        raise InputError("the reference is the store itself; name the original model")
    check_comparable(model, reference)
    return reference


def divided_windows(
    model: Model, reference: Model, text: str | TokenIds, count: int, job: str
) -> tuple[Int[np.ndarray, "windows size"], Bool[np.ndarray, " windows"]]:
    """The windows, and which of them to hold out."""
    if count < 2:
        raise InputError(f"{job} needs at least 2 windows, to hold one out, not {count}")
    size = min(WINDOW, reference.architecture.context)
    cut = model.windows(text.strip() if isinstance(text, str) else text, count, size, spread=True)
    if len(cut) < 2:
        raise InputError(
            f"the text is too short: at least {2 * cut.size} tokens are needed, to hold some out"
        )
    return cut, np.arange(len(cut)) % _HELD_OUT == 1


def _turns(wanted: Mapping[str, Gate], refine_all: Gate) -> Iterator[Gate]:
    gates = itertools.cycle(wanted.values())
    for step in itertools.count(1):
        yield next(gates) if step % _ALL_EVERY or "all" in wanted else refine_all
