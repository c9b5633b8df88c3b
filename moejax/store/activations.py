"""Runs calibration text through the original model one layer at a time, without its experts.

The caller runs the experts, one by one, and adds their outputs to the stream. The stream and the
layer's weights may be mapped files: only one window's activations, and the moments, take memory.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.backends.reference import ReferenceOps
from moejax.models.architecture import Architecture
from moejax.models.backend import Backend, ExpertPool, ExpertResult, ExpertTask
from moejax.models.batch import Batch, Index, Routing
from moejax.models.cache import empty_cache
from moejax.models.decoder import Decoder
from moejax.resplit.calibrated import Moments, Visits, add_moments
from moejax.resplit.statistics import column_spans
from moejax.umia.gates import Top

Stream = Float[np.ndarray, "windows size D"]


class Sample(NamedTuple):
    """Calibration text."""

    windows: Callable[[], Int[np.ndarray, "windows size"]]  # Not called when a conversion resumes.
    shape: tuple[int, ...]


class Observed(NamedTuple):
    """One layer's inputs. Only `moments` is set for a layer without experts."""

    # By stack, for each span of its columns. "router" has those of the experts' inputs, whole.
    moments: dict[str, list[Moments]]
    experts: Int[np.ndarray, "T K"]
    mixing: Float[np.ndarray, "T K"]

    def visits(self, expert: int) -> Visits:
        rows, ranks = np.nonzero(self.experts == expert)
        return Visits(rows, self.mixing[rows, ranks])


class _Recorder(ReferenceOps):
    """`Ops` that note each matrix's inputs, and `Experts` of which only the shared ones run."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._names = {id(matrix): name for name, matrix in weights.items()}
        self.inputs: dict[str, Array] = {}

    def linear(self, weights: Array, index: Index, x: Array) -> Array:
        if x.ndim == 2:  # Matrices for each head have other inputs each, and are rounded plainly.
            self.inputs[self._names[id(weights)]] = x
        return ReferenceOps().linear(weights, index, x)

    def begin_step(self, *_: Any) -> None:
        return None

    def run(self, _: ExpertPool, task: ExpertTask, staging: None) -> tuple[ExpertResult, None]:
        mixed = task.shared(task.x) if task.shared else jnp.zeros_like(task.x)
        return ExpertResult(mixed, task.choices.actions, None), None


@jax.jit(static_argnums=0)
def _run_window(
    single: Architecture, weights: dict[str, Array], stream: Array
) -> tuple[Array, dict[str, Array], Routing]:
    recorder: Any = _Recorder(weights)
    cache, batch = (
        empty_cache(single, recorder, len(stream)),
        Batch.prompt(jnp.zeros(len(stream), int)),
    )
    layer = Decoder(single, weights, ExpertPool(None, None))
    flow = layer.layers(Backend("recorder", recorder, recorder), stream, cache, batch, Top(0))
    return flow.stream, recorder.inputs, flow.routing(single.experts.per_token)


class _Means:
    """The moments of one matrix's inputs, as windows arrive."""

    def __init__(self, spans: list[slice], stream: Stream) -> None:
        self._spans, self._tokens = spans, stream[..., 0].size
        self._shares = np.full(stream.shape[1], 1 / self._tokens, np.float32)
        self._means = [jnp.zeros((span.stop - span.start,) * 2) for span in spans]

    def add(self, x: Array) -> None:
        for index, span in enumerate(self._spans):
            self._means[index] = add_moments(
                self._means[index], np.asarray(x)[:, span], self._shares
            )

    @property
    def moments(self) -> list[Moments]:
        return [Moments(mean, self._tokens) for mean in self._means]


def observe_layer(
    architecture: Architecture,
    weights: Mapping[str, np.ndarray],
    stream: Stream,
    *,
    after: Stream,
    x: Stream,
) -> Observed:
    """Fills `after` with the stream past one layer, but for its experts, and `x` with their inputs.

    `architecture` is of that layer alone, and `weights` has its entries of each stack, in float32.
    """
    stacks = jax.device_put(dict(weights))
    experts = np.empty((*stream.shape[:2], architecture.experts.per_token), np.int32)
    mixing = np.empty(experts.shape, np.float32)
    means: dict[str, _Means] = {}
    for index, window in enumerate(stream):
        after[index], inputs, routing = _run_window(architecture, stacks, window)
        for name, each in inputs.items():
            if name not in means:
                width = each.shape[1]
                spans = [slice(0, width)] if name == "router" else column_spans(width)
                means[name] = _Means(spans, stream)
            means[name].add(each)
        if architecture.sparse_layers:
            x[index] = inputs["router"]
            experts[index], mixing[index] = routing.experts[0], routing.mixing[0]
    moments = {name: each.moments for name, each in means.items()}
    return Observed(moments, *(each.reshape(-1, each.shape[2]) for each in (experts, mixing)))


def observe_head(architecture: Architecture, gains: np.ndarray, stream: Stream) -> list[Moments]:
    stack = jnp.asarray(gains.astype(np.float32)[None])
    means = _Means(column_spans(len(gains)), stream)
    for window in stream:
        means.add(
            ReferenceOps.rms_norm(stack, 0, jnp.asarray(window), architecture.norm_epsilon)[0]
        )
    return means.moments
