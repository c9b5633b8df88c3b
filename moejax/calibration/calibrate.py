"""Measures a split store on some text, so that `umia:R` and `impact:R` work for any R."""

import collections
import contextlib
import functools
import json
import math
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from moejax.calibration.fitting import record, replay
from moejax.calibration.sensitivity import Sensitivity
from moejax.engine.feeding import run_sequence
from moejax.errors import InputError
from moejax.evaluation.quality import compare, decode_start, reference_states
from moejax.files import digest, read_json, replacing
from moejax.loading import load
from moejax.model import Model, TokenIds
from moejax.neuron_levels import measure_levels
from moejax.progress import Progress, quietly
from moejax.store.cached import origin_of
from moejax.store.calibration import JOURNAL, write_calibration
from moejax.store.checkpoint import Checkpoint
from moejax.store.hub import find_locally
from moejax.store.manifest import read_manifest, require_store
from moejax.store.writer import claim
from moejax.text.corpus import WINDOW
from moejax.umia.base import Candidates
from moejax.umia.calibration import Calibration, score_curve
from moejax.umia.gates import Impact, Threshold
from moejax.umia.latency import HardwareProfile, load_hardware
from moejax.umia.modulators import Spatial, Temporal
from moejax.umia.search import Limits, Prompt, Setting, check_limits, frontier_search, level_grid


def calibrate(
    model: Model,
    text: str | TokenIds,
    *,
    reference: Model | None = None,
    windows: int = 16,
    beta_exponent: float = 1.0,
    hardware: str | Path = "paper",
    prefill_latency: float | None = None,
    decode_latency: float | None = None,
    progress: Progress = quietly,
) -> dict[str, Any]:
    """Saves a calibration in the model's store, and returns a summary. Run it again to resume.

    KL is measured against `reference`; by default against the source checkpoint if it is on this
    machine and fits in memory, and otherwise against the store with every expert refined. Latency
    limits, relative to those of the hardware's r*, define the gates `umia` and `neurons`.
    """
    require_store(model.folder)
    if not 0 <= beta_exponent <= 4:
        raise InputError(f"the exponent of beta must be from 0 to 4, not {beta_exponent}")
    profile, asked = load_hardware(hardware), (prefill_latency, decode_latency)
    if lacking := [each for each in profile.borrowed if each.startswith("latency")]:
        message = f"{hardware} lacks {', '.join(lacking)}, so the desktop's figures are used"
        warnings.warn(message, stacklevel=2)
    limits = Limits(*(math.inf if limit is None else limit for limit in asked))
    check_limits(latency := profile.latency, limits)
    cut = model.windows(
        text.strip() if isinstance(text, str) else text, windows, WINDOW, spread=True
    )
    reference = reference or source_at_hand(model) or model
    against = (
        "the store, every expert refined"
        if reference.identity == model.identity
        else str(reference.folder)
    )

    with claim(model.folder, progress):
        inputs = digest(model.identity, reference.identity, cut.tolist())
        journal = _Journal(model.folder / JOURNAL, inputs)
        sensitivity = Sensitivity(model, cut, reference, progress, journal)
        spatial = Spatial(beta_exponent, sensitivity.layer_kl)
        impact, umia = Impact(gains=sensitivity.gains), Threshold(spatial)
        recorded = record(model, impact, cut, progress)
        split, per_token = decode_start(cut.shape[1]), model.architecture.experts.per_token
        prompts = [
            Prompt(np.sort(scores[:, :split], None), np.sort(scores[:, split:], None), per_token)
            for scores in _scores(umia, recorded)
        ]

        def losses(setting: Setting) -> tuple[float, float]:
            key = f"{beta_exponent}/{setting.level}/{setting.alpha}"
            if f"{key}/decode" not in journal:
                gate = Threshold(spatial, Temporal(setting.alpha), level=setting.level)
                journal[f"{key}/prefill"], journal[f"{key}/decode"] = _losses(
                    model, reference, gate, cut
                )
            return journal[f"{key}/prefill"], journal[f"{key}/decode"]

        search = functools.partial(
            frontier_search, prompts, losses, latency, levels=level_grid(prompts)
        )
        alphas = []
        for budget in range(1, per_token + 1):
            progress("Searching the frontier", budget - 1, per_token)
            alphas.append(search(Limits(latency.prefill(budget), latency.decode(budget))).alpha)
        progress("Searching the frontier", per_token, per_token)
        whole = Prompt.pooled(prompts)
        neurons = measure_levels(model, cut, progress) if model.has_neurons else (None, None)
        calibration = Calibration(
            layer_kl=sensitivity.layer_kl,
            gains=sensitivity.gains,
            usage=_usage(np.asarray(recorded.experts), model.architecture.experts.count),
            impact_curve=score_curve(_scores(impact, recorded)),
            umia_curves=np.stack([score_curve(whole.prefill), score_curve(whole.decode)]),
            alphas=np.array(alphas),
            beta_exponent=beta_exponent,
            target=None if asked == (None, None) else search(limits),
            neuron_gains=neurons[0],
            neuron_curve=neurons[1],
            neuron_budget=_neuron_budget(model, profile, limits),
        )
        write_calibration(model.folder, calibration, against, cut.size)
        (model.folder / JOURNAL).unlink(missing_ok=True)
    for outdated in ("calibration", "neuron_levels"):
        vars(model).pop(outdated, None)

    summary = {"reference": against, "tokens": cut.size, "layer_kl": calibration.layer_kl.tolist()}
    if calibration.target:
        prefill, decode = whole.refined(calibration.target)
        summary |= {
            "theta": calibration.target.level,
            "alpha": calibration.target.alpha,
            "prefill_refined": prefill,
            "decode_refined": decode,
            "estimated_prefill_latency": latency.prefill(prefill),
            "estimated_decode_latency": latency.decode(decode),
        }
    if calibration.neuron_budget is not None:
        summary["neuron_budget"] = calibration.neuron_budget.item()
    return summary


def _neuron_budget(model: Model, profile: HardwareProfile, limits: Limits) -> np.ndarray | None:
    most = (profile.neuron_latency or profile.latency).most_refined(*limits)
    if not model.has_neurons or most == math.inf:
        return None
    return np.clip([most], 0, model.architecture.experts.per_token)


def source_at_hand(model: Model) -> Model | None:
    origin = read_manifest(model.folder).origin
    with contextlib.suppress(InputError):
        folder = find_locally(origin.source, origin.hub_revision)
        if folder and origin.has_weights_of(origin_of(folder, Checkpoint(folder), origin.recipe)):
            return load(folder)
    return None


def _usage(experts: Int[np.ndarray, "windows L T K"], count: int) -> Float[np.ndarray, "L E"]:
    counts = [np.bincount(layer.ravel(), minlength=count) for layer in experts.swapaxes(0, 1)]
    return np.array(counts) / experts[:, 0, :, 0].size


def _scores(gate: Threshold, recorded: Candidates) -> np.ndarray:
    return np.asarray(jax.jit(functools.partial(replay, gate.scores))(recorded))


def _losses(model: Model, reference: Model, gate: Threshold, windows: np.ndarray) -> list[float]:
    """Mean KL in prefill and in decode. As many prefill tokens are scored as decode ones."""
    split = decode_start(windows.shape[1])
    scored, totals = slice(2 * split - windows.shape[1], None), np.zeros(2)
    for ids in windows:
        expected = reference.executor.logits(reference_states(reference, ids)[scored])
        actual = model.executor.logits(run_sequence(model.executor, ids, gate, split)[0][scored])
        totals += np.reshape(compare(expected, actual, ids[scored])[0], (2, -1)).mean(axis=1)
    return (totals / len(windows)).tolist()


class _Journal(collections.UserDict[str, float]):
    """Figures that cost a run of the model, saved as they arrive. Another job's are ignored."""

    def __init__(self, path: Path, job: str) -> None:
        super().__init__()
        self._path, self._header = path, {"version": 1, "job": job}
        with contextlib.suppress(InputError):
            if (saved := read_json(path)).get("header") == self._header:
                self.data = saved["figures"]

    def __setitem__(self, key: str, figure: float) -> None:
        self.data[key] = figure
        with replacing(self._path) as file:
            file.write(json.dumps({"header": self._header, "figures": self.data}).encode())
