"""Finds the levels at which the gate `neurons` meets each budget."""

import contextlib
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int

from moejax.distributed import job
from moejax.errors import InputError, validated
from moejax.files import cache_folder, read_json, write_json
from moejax.model import Model
from moejax.models.backend import Backend, ExpertPool, ExpertResult, Experts, ExpertTask
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder, Flow
from moejax.own_text import write_windows
from moejax.progress import Progress
from moejax.umia.base import Candidates, Gate
from moejax.umia.calibration import NeuronLevels, score_curve

_SAMPLED = 16  # Neurons of each choice whose scores are kept.
_OWN_WINDOWS, _OWN_SIZE = 4, 256


class _Saved(pydantic.BaseModel):
    version: Literal[1] = 1
    gains: list[pydantic.FiniteFloat]
    curve: Annotated[list[pydantic.FiniteFloat], pydantic.Field(min_length=2)]


def measure_levels(
    model: Model, windows: Int[np.ndarray, "windows size"], progress: Progress
) -> NeuronLevels:
    """The model is on one device. As in `eval`, only a window's second half counts."""
    backend, experts = model.executor.backend, model.architecture.experts

    @jax.jit(donate_argnums=1)
    def run(params: Decoder, cache: Cache, ids: Array) -> Flow:
        recorder: Any = _ScoreRecorder(backend.experts, experts.per_token)
        recording = Backend(backend.name, backend.ops, recorder)
        gate = _Watching(recorder.note)
        return params.layers(recording, params.embed(backend, ids), cache, Batch.prompt(ids), gate)

    scores, norms, half = [], [], windows.shape[1] // 2
    for done, ids in enumerate(windows):
        progress("Measuring neurons", done, len(windows))
        flow = run(model.params, model.new_cache(1, len(ids)), ids)
        model.check(flow.cache)
        scores.append(np.asarray(flow.staging[0])[:, half:])
        norms.append(np.asarray(flow.routing(experts.per_token).stream_norm)[:, half:])
    progress("Measuring neurons", len(windows), len(windows))
    gains = 1 / np.maximum(np.median(np.hstack(norms), axis=1), 1e-30)
    curve = score_curve(np.hstack(scores) * gains[:, None, None, None])
    if not np.isfinite(curve).all():
        raise InputError("the model's activations are not finite; run `moejax verify` on its store")
    return NeuronLevels(gains, curve)


def own_levels(model: Model, on_cpu: Callable[[], Model], progress: Progress) -> NeuronLevels:
    """From a little text that the model writes on the `cpu` backend. They are kept in the cache."""
    path = cache_folder() / "levels" / f"{model.stored_identity}.json"

    def measure() -> _Saved:
        writer, size = on_cpu(), min(_OWN_SIZE, model.architecture.context)
        windows = write_windows(writer, _OWN_WINDOWS, size, progress)
        gains, curve = measure_levels(writer, windows, progress)
        return _Saved(gains=gains.tolist(), curve=curve.tolist())

    try:
        saved = validated(_Saved, read_json(path), path)
        if len(saved.gains) != len(model.architecture.sparse_layers):
            raise InputError(f"{path} is of another model")
    except InputError:
        with jax.core.eval_context():  # The caller may be tracing a program.
            saved = measure()
        with contextlib.suppress(OSError):  # Without a cache the next start is only slower.
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, saved)
    if model.describe().get("processes", 1) > 1:  # Their CPUs may round differently.
        saved = _Saved(**job.gather(saved.model_dump())[0])
    return NeuronLevels(np.array(saved.gains, np.float32), np.array(saved.curve, np.float32))


class _Watching(Gate):
    """Refines every expert, and shows what it saw."""

    note: Callable[[Candidates], None]
    needs_neurons = True

    def __call__(self, candidates: Candidates) -> Array:
        self.note(candidates)
        return jnp.ones(candidates.experts.shape, bool)


class _ScoreRecorder:
    """`Experts` whose staging has some scores of each choice, before the gain of their layer."""

    def __init__(self, inner: Experts, per_token: int) -> None:
        self._inner, self._per_token = inner, per_token

    def note(self, candidates: Candidates) -> None:
        """Other neurons are taken at each position."""
        assert candidates.neuron_errors is not None
        width = candidates.neuron_errors.shape[2]
        places = candidates.position[:, None, None] * _SAMPLED + jnp.arange(_SAMPLED)[None, None]
        errors = jnp.take_along_axis(candidates.neuron_errors, places % width, axis=2)
        self._scores: Float[Array, "T K sampled"] = candidates.weights[..., None] * errors

    def begin_step(self, pool: ExpertPool, location: Array, tokens: int) -> tuple[Array, Any]:
        scores = jnp.zeros((len(location), tokens, self._per_token, _SAMPLED))
        return scores, self._inner.begin_step(pool, location, tokens)

    def run(self, pool: ExpertPool, task: ExpertTask, staging: Any) -> tuple[ExpertResult, Any]:
        result, inner = self._inner.run(pool, task, staging[1])
        return result, (staging[0].at[task.choices.layer].set(self._scores), inner)
