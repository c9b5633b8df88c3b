"""Reads what is inside a model as it runs one sequence."""

from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from moejax.engine.executor import Executor
from moejax.engine.feeding import feed_alone
from moejax.engine.gate_keys import needs_of_kind
from moejax.errors import InputError
from moejax.models.decoder import tap_sizes
from moejax.umia.base import Gate

DEFAULT_TAPS = ("stream", "router_logits", "expert_input")
_OF_ROUTING = ("experts", "weights", "mixing", "actions", "amounts")


def trace(
    executor: Executor,
    ids: Int[np.ndarray, " T"],
    gate: Gate,
    taps: str | Iterable[str],
    decode_from: int | None,
    experts: Any,
) -> dict[str, Any]:
    """Each chunk goes straight into the result, so little more than that is held."""
    architecture, names = executor.architecture, [taps] if isinstance(taps, str) else list(taps)
    needs = needs_of_kind(gate, architecture)
    inner = tap_sizes(architecture, needs)
    for name in names:
        if name not in (known := [*inner, *_OF_ROUTING]):
            cause = "the gate has no state" if name == "gate_state" else f"unknown tap {name!r}"
            raise InputError(f"{cause}; choose among {', '.join(known)}")
    kept, done = tuple(name for name in inner if name in names), 0
    found: dict[str, Any] = {}
    for hidden, _, routing in feed_alone(executor, ids, gate, decode_from, experts, kept):
        for name in names:
            part = routing.taps[name] if name in kept else getattr(routing, name)
            if name not in found:
                found[name] = np.empty((len(part), len(ids), part.shape[2]), part.dtype)
            found[name][:, done : done + len(hidden)] = part
        done += len(hidden)
    if "stream" in found and architecture.streams.count > 1:
        shape = architecture.depth, len(ids), -1, architecture.width
        found["stream"] = found["stream"].reshape(shape)
    if "gate_state" in found and needs.packing:
        state = jax.vmap(jax.vmap(needs.packing.unpack))(found["gate_state"])
        found["gate_state"] = jax.device_get(state)
    return found
