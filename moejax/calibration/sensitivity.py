"""Measures what leaving each layer, and each expert, unrefined costs."""

import functools
from collections.abc import MutableMapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.errors import InputError
from moejax.evaluation.quality import check_comparable, compare, reference_states
from moejax.model import Model
from moejax.models.backend import Backend, ExpertPool, ExpertResult, ExpertTask
from moejax.models.batch import Batch, Cache
from moejax.models.decoder import Decoder
from moejax.progress import Progress, quietly
from moejax.umia.base import BASE, REFINE
from moejax.umia.gates import Impact, Top

_KL_WINDOWS = 4  # Each layer runs this many, which is most of calibration's time.
_PRIOR_TOKENS = 16  # An expert seen this often is trusted as much as its layer's mean.


class Sensitivity:
    """Lazy measurements on some windows of text. `finished` keeps KLs across interruptions."""

    def __init__(
        self,
        model: Model,
        windows: Int[np.ndarray, "windows size"],
        reference: Model,
        progress: Progress = quietly,
        finished: MutableMapping[str, float] | None = None,
    ) -> None:
        if not model.is_split:
            raise InputError(f"the experts of {model.folder} are not split, so none can be refined")
        check_comparable(model, reference)
        self._model, self._windows, self._reference = model, windows, reference
        self._progress, self._finished = progress, {} if finished is None else finished

    @functools.cached_property
    def layer_kl(self) -> Float[np.ndarray, " L"]:
        """The KL that each layer adds when it alone is not refined."""
        model, reference = self._model, self._reference
        layers, per_token = (
            len(model.architecture.sparse_layers),
            model.architecture.experts.per_token,
        )
        windows = self._windows[:: -(-len(self._windows) // _KL_WINDOWS)]
        first = windows.shape[1] // 4
        table = np.empty((len(windows), layers + 1))  # The last column has every layer refined.
        for row, ids in enumerate(windows):
            expected = reference.engine.logits(reference_states(reference, ids)[first:])
            for layer in range(layers + 1):
                self._progress("Measuring each layer", row * (layers + 1) + layer, table.size)
                if (key := f"{row}/{layer}") not in self._finished:
                    hidden, _ = model.engine.run(ids, Top(per_token * (np.arange(layers) != layer)))
                    scores = compare(expected, model.engine.logits(hidden[first:]), ids[first:])
                    self._finished[key] = float(_finite(scores[0]).mean())
                table[row, layer] = self._finished[key]
        self._progress("Measuring each layer", table.size, table.size)
        added = np.mean(table[:, :-1] - table[:, -1:], axis=0)
        # Noise can make a harmless layer's figure zero or negative, and β is its inverse.
        return np.maximum(added, max(0.1 * np.median(added), 1e-9)).astype(np.float32)

    @functools.cached_property
    def gains(self) -> Float[np.ndarray, "L E"]:
        """c_e of `Impact`: an expert's error for each unit of ‖a‖, times its layer's weight."""
        errors, exposures = self.expert_errors()
        harm = np.sum(errors**2 * exposures, axis=1)
        return (errors * np.sqrt(self.layer_kl / np.maximum(harm, 1e-30))[:, None]).astype(
            np.float32
        )

    def expert_errors(self) -> tuple[Float[np.ndarray, "L E"], Float[np.ndarray, "L E"]]:
        """Each expert's ‖refined − base‖ / ‖a‖, and its mean (g ‖a‖ / ‖h‖)² for each token."""
        model, backend = self._model, self._model.engine.backend
        shape = len(model.architecture.sparse_layers), model.architecture.experts.count
        if model.describe().get("devices", 1) > 1 or "slots" in model.describe():
            raise InputError("measuring each expert needs the model on one device")

        @jax.jit
        def run(params: Decoder, ids: Array, sink: jax.Ref) -> Any:
            recorder = cast(Backend, _ErrorRecorder(backend, sink))
            gate = Impact(level=0.0, gains=jnp.ones(shape))
            return params(recorder, model.new_cache(1, len(ids)), Batch.prompt(ids), gate)[1:]

        squares, counts, exposures = np.zeros((3, *shape))
        for done, ids in enumerate(self._windows):
            self._progress("Measuring each expert", done, len(self._windows))
            sink = jax.new_ref(
                jnp.zeros((shape[0], len(ids), model.architecture.experts.per_token))
            )
            cache, routing = run(model.params, ids, sink)
            model.check(cache)
            routing = jax.device_get(routing)
            norms = np.maximum(np.float64(routing.activation_norms), 1e-30)
            where = np.arange(shape[0])[:, None, None], routing.experts
            np.add.at(squares, where, (np.asarray(sink[...]) / norms) ** 2)
            np.add.at(counts, where, 1)
            stream = np.maximum(routing.stream_norm[..., None], 1e-30)
            # The few tokens with massive activations would otherwise be all that a layer counts.
            exposure = (routing.weights * norms / stream) ** 2
            ceiling = np.quantile(exposure, 0.999, axis=(1, 2), keepdims=True)
            np.add.at(exposures, where, np.minimum(exposure, ceiling))
        self._progress("Measuring each expert", len(self._windows), len(self._windows))
        typical = (squares.sum(axis=1) / counts.sum(axis=1))[:, None]
        errors = np.sqrt((squares + _PRIOR_TOKENS * typical) / (counts + _PRIOR_TOKENS))
        return _finite(errors), _finite(exposures / self._windows.size)


class _ErrorRecorder:
    """A backend that also writes, for every choice, how far its base output is from the refined."""

    def __init__(self, backend: Backend, sink: jax.Ref) -> None:
        self._backend, self._sink = backend, sink

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def begin_step(self, pool: ExpertPool, location: Array, cache: Cache, tokens: int) -> Cache:
        return cache  # Weights that are streamed can serve a layer only once.

    def run_experts(
        self, pool: ExpertPool, task: ExpertTask, cache: Cache
    ) -> tuple[ExpertResult, Cache]:
        choices, x = task.choices, jnp.repeat(task.x, task.mixing.shape[1], axis=0)
        experts = choices.experts.reshape(-1, 1)  # Each choice becomes a token of its own.
        outputs = []
        for action in (BASE, REFINE):
            actions = jnp.full(experts.shape, action, jnp.int8)
            apart = choices._replace(experts=experts, actions=actions)
            regate = functools.partial(jnp.full_like, fill_value=action, dtype=jnp.int8)
            single = ExpertTask(apart, x, jnp.ones(experts.shape), regate)
            result, cache = self._backend.run_experts(pool, single, cache)
            outputs.append(result.mixed.reshape(*task.mixing.shape, -1))
        assert result.norms is not None
        self._sink[choices.layer] = jnp.linalg.norm(outputs[1] - outputs[0], axis=-1)
        mixed = jnp.sum(outputs[1] * task.mixing[..., None], axis=1)
        mixed += task.shared(task.x) if task.shared else 0
        actions, norms = (
            each.reshape(task.mixing.shape) for each in (result.actions, result.norms)
        )
        return ExpertResult(mixed, actions, norms), cache


def _finite(values: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(
            "the model's statistics on this text are not finite; use other text, or convert the"
            " store again if its weights are damaged"
        )
    return np.asarray(values)
