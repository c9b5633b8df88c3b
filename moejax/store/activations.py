"""Runs calibration text through the original model one layer at a time, without its experts.

The caller runs the experts, one by one, and then has the layer finished with their sum. The stream
and the layer's weights may be mapped files: only one window's activations, and the moments, take
memory.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from host_ffi import Host
from moejax.backends.cpu import CpuOps
from moejax.backends.reference import ReferenceOps
from moejax.models.architecture import Architecture, LayerKind
from moejax.models.backend import Backend, ExpertPool, ExpertResult, ExpertTask
from moejax.models.batch import Batch, Index, Routing
from moejax.models.cache import empty_cache
from moejax.models.decoder import Decoder, Flow, Walk
from moejax.models.layer import Layer
from moejax.resplit.calibrated import Moments, Visits, add_moments
from moejax.resplit.statistics import coarse_product, column_spans
from moejax.umia.gates import Top

Stream = Float[np.ndarray, "windows size width"]


class Sample(NamedTuple):
    """Calibration text."""

    windows: Callable[[], Int[np.ndarray, "windows size"]]  # Not called when a conversion resumes.
    shape: tuple[int, ...]


class Observed(NamedTuple):
    """One layer's inputs. Only `moments` is set for a layer without experts."""

    # By stack, for each span of its columns. "gate_up" has those of the experts' inputs, whole.
    moments: dict[str, list[Moments]]
    experts: Int[np.ndarray, "T K"]
    mixing: Float[np.ndarray, "T K"]

    def visits(self, expert: int) -> Visits:
        """A table of each token's experts may name one twice."""
        [rows] = np.nonzero((is_own := self.experts == expert).any(axis=1))
        return Visits(rows, np.sum(self.mixing[rows] * is_own[rows], axis=1))


class Passage(NamedTuple):
    """What enters a layer, or leaves it."""

    stream: Stream
    chosen: Int[np.ndarray, "windows size n"] | None  # If some layer reuses an indexer's choice.


class _Recorder(CpuOps):
    """`Ops` that note each matrix's inputs, and `Experts` that are given the routed ones' sum."""

    look_up = ReferenceOps.look_up

    def __init__(
        self, host: Host, single: Architecture, weights: Mapping[str, Array], mixed: Any = 0.0
    ) -> None:
        super().__init__(host)
        self._packed = {
            id(x): name for name, x in weights.items() if not single.stacks[name].is_plain
        }
        self._mixed, self.inputs = mixed, dict[str, Array]()

    def linear(self, weights: Array, index: Index, x: Array) -> Array:
        # Matrices for each head have other inputs each, and are rounded plainly.
        if x.ndim > 2 or id(weights) not in self._packed:
            return ReferenceOps().linear(weights, index, x)
        self.inputs[self._packed[id(weights)]] = x
        return coarse_product(self.host, x, weights[index])

    def begin_step(self, *_: Any) -> None:
        return None

    def run(self, _: ExpertPool, task: ExpertTask, staging: None) -> tuple[ExpertResult, None]:
        self.inputs["gate_up"] = task.x
        shared = task.shared(task.x) if task.shared else jnp.zeros_like(task.x)
        return ExpertResult(shared + self._mixed, task.choices.actions, None), None


def _run(
    single: Architecture,
    recorder: Any,
    weights: dict[str, Array],
    ids: Array,
    passage: Passage,
    walk: Walk,
) -> Flow:
    cache = empty_cache(single, recorder, len(ids)).replace(chosen=passage.chosen)
    layer, backend = (
        Decoder(single, weights, ExpertPool(None, None)),
        Backend("", recorder, recorder),
    )
    return layer.layers(
        backend, jnp.asarray(passage.stream), cache, Batch.prompt(ids), Top(0), walk
    )


@jax.jit(static_argnums=(0, 1))
def _begin_window(
    host: Host, single: Architecture, weights: dict[str, Array], ids: Array, passage: Passage
) -> tuple[Any, dict[str, Array], Routing]:
    """Returns what is between the layer's halves, and the inputs of its packed matrices."""

    def walk(kinds: Sequence[LayerKind], halves: Any, flow: Flow) -> Flow:
        between = halves.mix(kinds[0], 0, flow)
        return halves.feed_forward(kinds[0], 0, between).with_carried(between.carried)

    flow = _run(single, recorder := _Recorder(host, single, weights), weights, ids, passage, walk)
    return flow.carried[:2], recorder.inputs, flow.routing(single.experts.per_token)


@jax.jit(static_argnums=(0, 1))
def _finish_window(
    host: Host,
    single: Architecture,
    weights: dict[str, Array],
    ids: Array,
    stream: Array,
    mixed: Array,
) -> Array:
    def walk(kinds: Sequence[LayerKind], halves: Any, flow: Flow) -> Flow:
        return halves.feed_forward(kinds[0], 0, flow)

    passage: Any = Passage(stream, None)  # type: ignore[arg-type]
    return _run(single, _Recorder(host, single, weights, mixed), weights, ids, passage, walk).stream


class _Means:
    """The moments of one matrix's inputs, as windows arrive."""

    def __init__(self, host: Host, spans: list[slice], stream: Stream) -> None:
        self._host, self._spans, self._tokens = host, spans, stream[..., 0].size
        self._shares = np.full(stream.shape[1], 1 / self._tokens, np.float32)
        self._means = [jnp.zeros((span.stop - span.start,) * 2) for span in spans]

    def add(self, x: Array) -> None:
        for index, span in enumerate(self._spans):
            self._means[index] = add_moments(
                self._host, self._means[index], np.asarray(x)[:, span], self._shares
            )

    @property
    def moments(self) -> list[Moments]:
        return [Moments(mean, self._tokens) for mean in self._means]


class LayerPass:
    """`architecture` is of one layer alone, and `weights` has its entries of each stack."""

    def __init__(
        self,
        host: Host,
        architecture: Architecture,
        weights: Mapping[str, Any],
        ids: Int[np.ndarray, "windows size"],
    ) -> None:
        self._single, self._weights, self._ids = architecture, jax.device_put(dict(weights)), ids
        self._host = host

    def observe(self, before: Passage, between: Passage, x: Stream) -> Observed:
        """Fills `between` with what the mixer leaves, and `x` with the experts' inputs."""
        experts = np.empty((*self._ids.shape, self._single.experts.per_token), np.int32)
        mixing = np.empty(experts.shape, np.float32)
        means: dict[str, _Means] = {}
        for index, ids in enumerate(self._ids):
            window = jax.tree.map(operator.itemgetter(index), before)
            carried, inputs, routing = _begin_window(
                self._host, self._single, self._weights, ids, window
            )
            for whole, part in zip(jax.tree.leaves(between), jax.tree.leaves(carried), strict=True):
                whole[index] = part
            for name, each in inputs.items():
                if name not in means:
                    width = each.shape[1]
                    spans = [slice(0, width)] if name == "gate_up" else column_spans(width)
                    means[name] = _Means(self._host, spans, before.stream)
                means[name].add(each)
            if self._single.sparse_layers:
                x[index] = inputs["gate_up"]
                experts[index], mixing[index] = routing.experts[0], routing.mixing[0]
        moments = {name: each.moments for name, each in means.items()}
        return Observed(moments, *(each.reshape(-1, each.shape[2]) for each in (experts, mixing)))

    def finish(self, stream: Stream, mixed: Stream) -> None:
        """Takes the stream from between the halves to the layer's end, given the experts' sum."""
        for index, ids in enumerate(self._ids):
            stream[index] = _finish_window(
                self._host, self._single, self._weights, ids, np.array(stream[index]), mixed[index]
            )


def observe_head(
    host: Host, architecture: Architecture, weights: Mapping[str, np.ndarray], stream: Stream
) -> list[Moments]:
    """`weights` are those between the last layer and the head."""

    @jax.jit
    def final(weights: dict[str, Array], window: Array) -> Array:
        return architecture.streams.final(Layer(architecture, ReferenceOps(), weights), window)

    means, stacks = (
        _Means(host, column_spans(architecture.width), stream),
        jax.device_put(dict(weights)),
    )
    for window in stream:
        means.add(final(stacks, window))
    return means.moments
