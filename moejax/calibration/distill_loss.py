"""A store's KL from the original's predictions, as a differentiable function of its factors."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.calibration.distill_backend import Scaled
from moejax.calibration.distill_factors import Factors
from moejax.evaluation.quality import compare, decode_start
from moejax.models.architecture import LayerKind
from moejax.models.asking import gate_needs, state_name
from moejax.models.backend import Backend, ExpertPool
from moejax.models.batch import Batch, Index
from moejax.models.cache import empty_cache
from moejax.models.decoder import Decoder, Flow
from moejax.models.walker import Visit, walk
from moejax.resplit.formats import Layout, Packed
from moejax.resplit.records import RecordLayout, split_records
from moejax.store.split import SplitStore
from moejax.umia.base import DECODE, PREFILL, Gate

# At 1, a token tells only of its few likely successors, and the gradient is nearly all noise.
TEMPERATURE = 2.0


def open_student(store: SplitStore, params: Decoder, scratch: Path) -> Decoder:
    """`params` with experts as `tuning_backend` takes them. Records are split into `scratch`."""
    stacks = {}
    for name, layout in store.manifest.experts.items():
        entries = store.expert_bytes(name)
        if not isinstance(layout, RecordLayout):
            stacks[name] = _as_words(entries, layout)
            continue
        paths = scratch / "residual.bin", scratch / "columns.bin"
        with paths[0].open("wb") as residual, paths[1].open("wb") as columns:
            for records in np.asarray(entries).reshape(-1, layout.tiles, layout.tile_bytes):
                for file, tiles in zip(
                    (residual, columns), split_records(layout, records), strict=True
                ):
                    file.write(tiles.tobytes())
        stacks["gate_up_residual"] = _as_words(np.memmap(paths[0], mode="r"), layout.residual)
        stacks[name] = _as_words(np.memmap(paths[1], mode="r"), layout.columns)
    pool = ExpertPool(**stacks, activation=params.pool.activation)
    return Decoder(params.architecture, params.weights, pool)


def first_scored(size: int) -> int:
    """A window's first tokens have too little context to be typical."""
    return size // 16


def mean_kl(
    factors: Factors,
    student: Decoder,
    backend: Backend,
    gate: Gate,
    ids: Int[Array, " T"],
    expected: Float[Array, "scored V"],
) -> Float[Array, ""]:
    actual = scored_logits(factors, student, backend, gate, ids)
    targets = ids[first_scored(len(ids)) :]
    return compare(expected / TEMPERATURE, actual / TEMPERATURE, targets)[0].mean()


def scored_logits(
    factors: Factors, student: Decoder, backend: Backend, gate: Gate, ids: Int[Array, " T"]
) -> Float[Array, "scored V"]:
    def scaled(stacks: dict[str, Any]) -> dict[str, Any]:
        return stacks | {
            name: Scaled(stack, factors[name])
            if isinstance(stack, Packed)
            else stack * factors[name]
            for name, stack in stacks.items()
            if name in factors
        }

    pool = dataclasses.replace(student.pool, **scaled(student.pool.stacks))
    model, size = Decoder(student.architecture, scaled({**student.weights}), pool), len(ids)
    batch = dataclasses.replace(
        Batch.prompt(ids),
        phase=jnp.where(jnp.arange(size) < decode_start(size), PREFILL, DECODE),
        outputs=jnp.arange(first_scored(size), size),
    )
    state = state_name(gate_needs(gate, model.architecture, size))
    cache = empty_cache(model.architecture, backend.ops, size, state)
    hidden, _, _ = model(backend, cache, batch, gate, _walk_and_forget)
    return model.logits(backend, hidden)


def _walk_and_forget(kinds: Sequence[LayerKind], visit: Visit[Flow], flow: Flow) -> Flow:
    """Keeps only each layer's input for the backward pass, which runs the layer again."""

    def run(kind: LayerKind, number: Index, carried: Any) -> Any:
        arrays = {
            name: jnp.zeros((1, *array.shape[1:])) for name, array in flow.cache.arrays.items()
        }
        own = flow._replace(cache=flow.cache.replace(arrays=arrays)).with_carried(carried)
        return visit(kind, number, own).carried

    def forgetting(kind: LayerKind, number: Index, carried: Any) -> Any:
        return jax.checkpoint(functools.partial(run, kind, number))(carried)

    return flow.with_carried(walk(kinds, forgetting, flow.carried))


def _as_words(data: np.ndarray, layout: Layout) -> Packed:
    words = np.asarray(data).view(np.uint32).reshape(-1, layout.tiles, layout.tile_bytes // 4)
    return Packed(jax.device_put(words), layout)
