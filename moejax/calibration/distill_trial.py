"""Scores tuned factors on held-out text, as they would be stored, and writes them if they win."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from moejax.calibration.distill_factors import Factors, revised_dense, revised_expert
from moejax.calibration.distill_loss import first_scored
from moejax.engine.executor import Executor
from moejax.engine.feeding import run_sequence
from moejax.errors import InputError
from moejax.evaluation.quality import compare, decode_start, reference_states, standard_error
from moejax.loading import host_executor
from moejax.model import Model
from moejax.models.decoder import Decoder
from moejax.progress import Progress
from moejax.resplit.formats import Packed
from moejax.store.revision import Reviser, revise
from moejax.store.split import SplitStore
from moejax.umia.base import Gate


class _Scores(NamedTuple):
    divergences: Float[np.ndarray, "gates tokens"]
    refined: Float[np.ndarray, " gates"]

    @property
    def kl(self) -> Float[np.ndarray, " gates"]:
        return self.divergences.mean(axis=1)


class Trial:
    """To win is to lower the KL under each wanted gate, and not to raise it under `all`."""

    def __init__(
        self,
        model: Model,
        store: SplitStore,
        reference: Model,
        wanted: Mapping[str, Gate],
        windows: Int[np.ndarray, "windows size"],
        progress: Progress,
    ) -> None:
        self._model, self._store, self._reference = model, store, reference
        self._windows, self._progress = windows, progress
        self.gates = {**wanted, "all": model.gate("all")}
        self._is_wanted = np.array([name in wanted for name in self.gates])
        self._before = self._score(model.executor, "Scoring the store")
        if not np.isfinite(self._before.kl).all():
            raise InputError("the logits are not finite: a model's weights may be damaged")

    def write_if_better(self, factors: Factors, scratch: Path) -> dict[str, Any]:
        """The summary has the figures of what was kept or, if nothing was, of the whole change."""
        before, losers = self._before.kl, []
        for part, tried in _retreats(factors):
            dense = revised_dense(self._model.params.weights, tried)
            experts = functools.partial(revised_expert, self._store.manifest.experts, tried)
            scores = self._score(self._candidate(dense, experts, scratch), f"Trying {part}")
            if np.where(self._is_wanted, scores.kl < before, scores.kl <= before).all():
                _free(scratch)
                revise(self._store, dense, experts, self._progress)
                return {"written": True, "kept": part} | self._summary(scores)
            losers.append(scores)
        return {"written": False, "kept": "nothing"} | self._summary(losers[0])

    def _candidate(
        self, dense: Mapping[str, np.ndarray], experts: Reviser, scratch: Path
    ) -> Executor:
        """Runs the very bytes that `revise` would write."""
        _free(scratch)
        params, backend, stacks = self._model.params, self._model.executor.backend, {}
        for name, layout in self._store.manifest.experts.items():
            entries = np.asarray(self._store.expert_bytes(name))
            entries = entries.reshape(-1, layout.tiles, layout.tile_bytes)
            with (path := scratch / f"{name}.bin").open("wb") as file:
                file.writelines(experts(name, *each).tobytes() for each in enumerate(entries))
            stacks[name] = backend.experts.open(path, layout)
        weights, pool = dict(params.weights), dataclasses.replace(params.pool, **stacks)
        for name, array in dense.items():
            packing = self._store.manifest.dense.get(name)
            weights[name] = jax.device_put(Packed(array, packing) if packing else array)
        return host_executor(backend, lambda: Decoder(params.architecture, weights, pool))

    def _score(self, executor: Executor, task: str) -> _Scores:
        count, size = self._windows.shape
        first, reference = first_scored(size), self._reference
        divergences, refined = np.zeros((2, len(self.gates), count, size - first))
        for row, ids in enumerate(self._windows):
            self._progress(task, row, count)
            expected = reference.executor.logits(reference_states(reference, ids)[first:])
            for number, gate in enumerate(self.gates.values()):
                hidden, routing = run_sequence(executor, ids, gate, decode_start(size))
                actual = executor.logits(hidden[first:], split=True)  # As generation has them.
                divergences[number, row] = compare(expected, actual, ids[first:])[0]
                refined[number, row] = routing.amounts[:, first:].sum(axis=2).mean(axis=0)
        self._progress(task, count, count)
        return _Scores(divergences.reshape(len(self.gates), -1), refined.mean(axis=(1, 2)))

    def _summary(self, after: _Scores) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "kl_before": self._before.kl,
            "kl_after": after.kl,
            "kl_change_error": map(standard_error, after.divergences - self._before.divergences),
            "refined_before": self._before.refined,
            "refined_after": after.refined,
        }
        return {"gates": list(self.gates)} | {
            name: [float(each) if np.isfinite(each) else None for each in values]
            for name, values in figures.items()
        }


def _retreats(factors: Factors) -> Iterator[tuple[str, Factors]]:
    """The last cannot harm `all`, which never reads low down."""
    yield "everything", factors
    yield "half", {name: np.sqrt(each) for name, each in factors.items()}
    yield "low down", {name: each ** (name == "down") for name, each in factors.items()}


def _free(scratch: Path) -> None:
    for path in scratch.glob("*.bin"):
        path.unlink()
