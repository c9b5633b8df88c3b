"""What gates see on some text, and the slopes of its choices, in files that have no names."""

import math
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.calibration.distill_loss import first_scored, open_student
from moejax.calibration.harms import slope_meter
from moejax.errors import InputError
from moejax.evaluation.quality import reference_states
from moejax.files import cache_folder, digest
from moejax.model import Model
from moejax.progress import Progress
from moejax.sizes import require_disk
from moejax.store.split import SplitStore
from moejax.umia.base import Candidates

_TASK, _KEY = "Measuring the harm of each choice", b"harms"
_HALVED = "activations", "neuron_errors", "expert_input", "slopes"  # Kept in bfloat16.
_OF_NEURONS = "activations", "neuron_errors"


class Lesson(NamedTuple):
    """Some tokens in every layer. Each array starts with the axis of the layers."""

    fields: dict[str, Array]  # Of `Candidates`.
    slopes: Float[Array, "L T K 1_or_I"]

    def candidates(self) -> Candidates:
        fields, layers = jax.tree.map(_widened, self.fields), len(self.slopes)
        return Candidates(**fields, layer=jnp.arange(layers), layers=layers)

    def harms(self, by_neuron: bool) -> Float[Array, "L T K *I"]:
        slopes = _widened(self.slopes)
        return (slopes if by_neuron else slopes.sum(axis=3)) ** 2 / 2


class Recording:
    """Each array has a row for each token, with that token's values in every layer."""

    def __init__(self, job: str, tokens: int, layers: int, by_neuron: bool) -> None:
        self.job, self.by_neuron, self._shape = job, by_neuron, (tokens, layers)
        self.arrays: dict[str, np.ndarray] = {}

    def write(self, first: int, candidates: Candidates, slopes: Array) -> None:
        fields = {name: getattr(candidates, name) for name in Candidates._fields}
        layer, _ = int(np.asarray(fields.pop("layer"))), fields.pop("layers")
        for name, values in (fields | {"slopes": slopes}).items():
            if values is not None:
                values = np.asarray(values, jnp.bfloat16 if name in _HALVED else None)
                if name not in self.arrays:
                    self.arrays[name] = _on_disk((*self._shape, *values.shape[1:]), values.dtype)
                self.arrays[name][first : first + len(values), layer] = values

    def lesson(self, tokens: Int[np.ndarray, " T"], with_neurons: bool) -> Lesson:
        names = [name for name in self.arrays if with_neurons or name not in _OF_NEURONS]
        fields: Any = {name: self.arrays[name][tokens].swapaxes(0, 1) for name in names}
        return Lesson(fields, fields.pop("slopes"))


def record(
    model: Model,
    on_host: Model,
    reference: Model,
    windows: Int[np.ndarray, "windows size"],
    by_neuron: bool,
    progress: Progress,
) -> Recording:
    """`model` keeps the last one, so that further gates on the same text cost no more passes."""
    job = digest(model.identity, reference.identity, windows.tolist())
    if (kept := model.measured.pop(_KEY, None)) and kept.job == job and kept.by_neuron >= by_neuron:
        return model.measured.setdefault(_KEY, kept)
    del kept
    (count, size), store = windows.shape, SplitStore(model.folder)
    _require_room(model, store, windows.size, by_neuron)
    recording = Recording(job, windows.size, len(model.architecture.sparse_layers), by_neuron)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        student, done = open_student(store, on_host.params, Path(scratch)), 0
    host = on_host.executor.backend.ops.host  # type: ignore[attr-defined]
    measure = slope_meter(student, host, by_neuron, lambda *own: recording.write(done * size, *own))
    for done, ids in enumerate(windows):
        progress(_TASK, done, count)
        states = reference_states(reference, ids)[first_scored(size) :]
        measure(ids, reference.executor.logits(states), done)
        if not np.isfinite(recording.arrays["slopes"][done * size : (done + 1) * size]).all():
            raise InputError("the gradients are not finite: a model's weights may be damaged")
    progress(_TASK, count, count)
    return model.measured.setdefault(_KEY, recording)


def _require_room(model: Model, store: SplitStore, tokens: int, by_neuron: bool) -> None:
    architecture, experts = model.architecture, model.architecture.experts
    each = 2 * architecture.width + 4 * experts.count + 32
    each += experts.per_token * (14 + 6 * experts.width * by_neuron)
    records = store.expert_bytes("neurons").nbytes if model.has_neurons else 0
    needed = tokens * len(architecture.sparse_layers) * each + records
    require_disk({"training a gate": (cache_folder(), needed)}, "; use fewer windows")
    cache_folder().mkdir(parents=True, exist_ok=True)


def _on_disk(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        data = np.memmap(file, np.uint8, "w+", shape=math.prod(shape) * dtype.itemsize)
    return np.asarray(data).view(dtype).reshape(shape)


def _widened(array: Array) -> Array:
    return array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array
