"""Runs calibration text through the original model one layer at a time, without its experts.

Only one layer's dense weights and the text's activations are in memory. The caller runs the
experts, one by one, and adds their outputs to the stream.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import Backend, ExpertPool, ExpertResult, ExpertTask, Index
from moejax.models.batch import PAGE, Batch, Cache, Routing
from moejax.models.decoder import Layers, Step
from moejax.resplit.calibrated import Moments, Visits
from moejax.resplit.statistics import outer_sum
from moejax.umia.gates import Top

Stream = Float[np.ndarray, "windows size D"]


class Sample(NamedTuple):
    """Calibration text, and a backend that runs unquantized weights."""

    windows: Callable[[], Int[np.ndarray, "windows size"]]  # Not called when a conversion resumes.
    shape: tuple[int, ...]
    backend: Backend

    def stream_bytes(self, architecture: Architecture) -> int:
        """The size of the residual stream, once it is known that memory can hold the job."""
        count, size = self.shape
        window_bytes = size * architecture.width * 4
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        # The stream, the experts' inputs and outputs, and a temporary, in most of the memory.
        if count > (fitting := memory // (5 * window_bytes)):
            raise InputError(
                f"the activations of {count} calibration windows do not fit in memory; use at"
                f" most {fitting}"
            )
        return count * window_bytes


class Observed(NamedTuple):
    """One layer's inputs. Only `moments` is set for a layer without experts."""

    moments: dict[str, Moments]  # By stack; "router" has those of the experts' inputs.
    x: Float[np.ndarray, "T D"]
    experts: Int[np.ndarray, "T K"]
    mixing: Float[np.ndarray, "T K"]

    def visits(self, expert: int) -> Visits:
        rows, ranks = np.nonzero(self.experts == expert)
        return Visits(rows, self.mixing[rows, ranks])


class _Recorder:
    """A backend that notes each matrix's inputs, and for which routed experts add nothing."""

    def __init__(self, backend: Backend, weights: Mapping[str, Array]) -> None:
        self._backend = backend
        self._names = {id(matrix): name for name, matrix in weights.items()}
        self.inputs: dict[str, Array] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def linear(self, weights: Array, index: Index, x: Array) -> Array:
        self.inputs[self._names[id(weights)]] = x
        return self._backend.linear(weights, index, x)

    def run_experts(self, _: ExpertPool, task: ExpertTask, cache: Cache) -> tuple[Any, Cache]:
        mixed = task.shared(task.x) if task.shared else jnp.zeros_like(task.x)
        return ExpertResult(mixed, task.choices.actions, None), cache


@jax.jit(static_argnums=(0, 1))
def _run_window(
    architecture: Architecture, backend: Backend, weights: dict[str, Array], stream: Array
) -> tuple[Array, dict[str, Array], Array | None, Routing | None]:
    single = dataclasses.replace(architecture, depth=1)
    layers, recorder = Layers(single, weights, ExpertPool(None, None)), _Recorder(backend, weights)
    cache = Cache.around(backend.new_pages(single, -(-len(stream) // PAGE)), 1)
    batch = Batch.prompt(jnp.zeros(len(stream), jnp.int32))
    step = Step(batch, layers.attention.rotary(batch.position), Top(0))
    (stream, _), routing = layers(
        cast(Backend, recorder), step, (stream, cache), 0, 0, sparse="router" in weights
    )
    sums = {name: outer_sum(x, x) for name, x in recorder.inputs.items()}
    return stream, sums, recorder.inputs.get("router"), routing


def observe_layer(
    architecture: Architecture, backend: Backend, weights: Mapping[str, np.ndarray], stream: Stream
) -> Observed:
    """Advances `stream` in place past one layer, but for its experts' outputs."""
    stacks = {name: jnp.asarray(each.astype(np.float32)[None]) for name, each in weights.items()}
    tokens = stream[..., 0].size
    x = np.empty_like(stream)
    experts = np.empty((*stream.shape[:2], architecture.experts.per_token), np.int32)
    mixing = np.empty(experts.shape, np.float32)
    totals: dict[str, Array] = {}
    for index in range(len(stream)):
        stream[index], sums, inputs, routing = _run_window(
            architecture, backend, stacks, stream[index]
        )
        totals = {name: totals.get(name, 0) + total for name, total in sums.items()}
        if routing is not None:
            x[index], experts[index], mixing[index] = inputs, routing.experts, routing.weights
    moments = {name: Moments(total / tokens, tokens) for name, total in totals.items()}
    return Observed(moments, *(each.reshape(tokens, -1) for each in (x, experts, mixing)))


def observe_head(
    architecture: Architecture, backend: Backend, gains: np.ndarray, stream: Stream
) -> Moments:
    stack, total = jnp.asarray(gains.astype(np.float32)[None]), jnp.zeros((len(gains),) * 2)
    for window in stream:
        x, _ = backend.rms_norm(stack, 0, jnp.asarray(window), architecture.norm_epsilon)
        total += outer_sum(x, x)
    return Moments(total / stream[..., 0].size, stream[..., 0].size)
