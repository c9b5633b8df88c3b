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
from moejax.models.backend import Backend, Choices, ExpertPool
from moejax.models.batch import Batch
from moejax.models.decoder import Decoder
from moejax.progress import Progress
from moejax.runtime.model import Model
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
        progress: Progress,
        finished: MutableMapping[str, float],
    ) -> None:
        if not model.is_split:
            raise InputError(f"the experts of {model.folder} are not split, so none can be refined")
        check_comparable(model, reference)
        self._model, self._windows, self._reference = model, windows, reference
        self._progress, self._finished = progress, finished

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

        @jax.jit
        def run(params: Decoder, ids: Array, sink: jax.Ref) -> Any:
            recorder = cast(Backend, _ErrorRecorder(backend, sink))
            gate = Impact(level=0.0, gains=jnp.ones(shape))
            return params(recorder, model.new_cache(1, len(ids)), Batch.prompt(ids), gate)[2]

        squares, counts, exposures = np.zeros((3, *shape))
        for done, ids in enumerate(self._windows):
            self._progress("Measuring each expert", done, len(self._windows))
            sink = jax.new_ref(
                jnp.zeros((shape[0], len(ids), model.architecture.experts.per_token))
            )
            routing = jax.device_get(run(model.params, ids, sink))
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

    def finish_experts(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array, mixing: Array
    ) -> Array:
        tokens, per_token = choices.experts.shape
        experts = choices.experts.reshape(-1, 1)  # Each choice becomes a token of its own.

        def outputs(action: int) -> Array:
            return self._backend.finish_experts(
                pool,
                choices._replace(experts=experts, actions=jnp.full_like(experts, action)),
                jnp.repeat(x, per_token, axis=0),
                gate_up.reshape(len(experts), 1, -1),
                jnp.ones(experts.shape),
            ).reshape(tokens, per_token, -1)

        refined = outputs(REFINE)
        self._sink[choices.layer] = jnp.linalg.norm(refined - outputs(BASE), axis=-1)
        return jnp.sum(refined * mixing[..., None], axis=1)


def _finite(values: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(
            "the model's statistics on this text are not finite; use other text, or convert the"
            " store again if its weights are damaged"
        )
    return np.asarray(values)
