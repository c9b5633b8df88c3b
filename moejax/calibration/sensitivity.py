"""Measures what leaving each layer, and each expert, unrefined costs."""

import dataclasses
import functools
from collections.abc import MutableMapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import values_of
from moejax.engine.feeding import run_sequence
from moejax.errors import InputError
from moejax.evaluation.quality import check_comparable, compare, reference_states
from moejax.model import Model
from moejax.models.backend import Backend, ExpertPool, ExpertResult, Experts, ExpertTask, LateGate
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder, Flow
from moejax.progress import Progress, quietly
from moejax.umia.base import BASE, REFINE, Decision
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
            expected = reference.executor.logits(reference_states(reference, ids)[first:])
            for layer in range(layers + 1):
                self._progress("Measuring each layer", row * (layers + 1) + layer, table.size)
                if (key := f"{row}/{layer}") not in self._finished:
                    hidden, _ = run_sequence(
                        model.executor, ids, Top(per_token * (np.arange(layers) != layer))
                    )
                    scores = compare(expected, model.executor.logits(hidden[first:]), ids[first:])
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
        model, backend = self._model, self._model.executor.backend
        shape = len(model.architecture.sparse_layers), model.architecture.experts.count
        if model.describe().get("devices", 1) > 1 or "slots" in model.describe():
            raise InputError("measuring each expert needs the model on one device")

        @jax.jit(donate_argnums=1)
        def run(params: Decoder, cache: Cache, ids: Array) -> Flow:
            recorder: Any = _ErrorRecorder(
                backend.experts, shape[0], model.architecture.experts.per_token
            )
            recording, gate = (
                Backend(backend.name, backend.ops, recorder),
                Impact(level=0.0, gains=jnp.ones(shape)),
            )
            return params.layers(
                recording, params.embed(backend, ids), cache, Batch.prompt(ids), gate
            )

        squares, counts, exposures = np.zeros((3, *shape))
        for done, ids in enumerate(self._windows):
            self._progress("Measuring each expert", done, len(self._windows))
            flow = run(model.params, model.new_cache(1, len(ids)), ids)
            model.check(flow.cache)
            routing = jax.device_get(flow.routing(model.architecture.experts.per_token))
            distances, _ = flow.staging
            norms = np.maximum(np.float64(routing.activation_norms), 1e-30)
            where = np.arange(shape[0])[:, None, None], routing.experts
            np.add.at(squares, where, (np.asarray(distances) / norms) ** 2)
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


@dataclasses.dataclass(frozen=True)
class _ErrorRecorder:
    """`Experts` whose staging has, for every choice, how far refining moves its output."""

    inner: Experts
    layers: int
    per_token: int

    def begin_step(self, pool: ExpertPool, location: Array, tokens: int) -> tuple[Array, Any]:
        # As for one token: weights that are streamed for a long step can serve a layer only once.
        return jnp.zeros((self.layers, tokens, self.per_token)), self.inner.begin_step(
            pool, location, 1
        )

    def run(self, pool: ExpertPool, task: ExpertTask, staging: Any) -> tuple[ExpertResult, Any]:
        (distances, staging), status = staging, jnp.int32(0)
        choices, x = task.choices, jnp.repeat(values_of(task.x), task.mixing.shape[1], axis=0)
        experts = choices.experts.reshape(-1, 1)  # Each choice becomes a token of its own.
        outputs = []
        for action in (BASE, REFINE):
            actions = jnp.full(experts.shape, action, jnp.int8)
            apart = choices._replace(experts=experts, actions=actions)
            single = ExpertTask(
                apart, x, jnp.ones(experts.shape), LateGate.forced(Decision(actions))
            )
            result, staging = self.inner.run(pool, single, staging)
            status = status if result.status is None else jnp.maximum(status, result.status)
            outputs.append(result.mixed.reshape(*task.mixing.shape, -1))
        assert result.norms is not None
        apart_by = jnp.linalg.norm(outputs[1] - outputs[0], axis=-1)
        mixed = jnp.sum(outputs[1] * task.mixing[..., None], axis=1)
        mixed += task.shared(task.x) if task.shared else 0
        actions, norms = (
            each.reshape(task.mixing.shape) for each in (result.actions, result.norms)
        )
        return ExpertResult(mixed, actions, norms, status), (
            distances.at[choices.layer].set(apart_by),
            staging,
        )


def _finite(values: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(
            "the model's statistics on this text are not finite; use other text, or convert the"
            " store again if its weights are damaged"
        )
    return np.asarray(values)
