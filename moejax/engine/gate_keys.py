"""What the engine must know of a gate: what it needs, and when two leave the same in a cache."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from moejax.files import digest
from moejax.models.architecture import Architecture
from moejax.models.asking import gate_needs
from moejax.models.shapes import FIXED
from moejax.umia.base import Gate
from moejax.umia.state import Needs


def gate_key(gate: Gate) -> Hashable:
    """Equal for gates of one kind with equal parameters."""
    leaves, structure = jax.tree.flatten(gate)
    arrays = map(np.asarray, leaves)
    return structure, tuple((each.shape, each.dtype, each.tobytes()) for each in arrays)


def gate_digest(gate: Gate) -> str:
    """As `gate_key`, but alike in every process."""
    return digest(type(gate).__name__, [np.asarray(x).tolist() for x in jax.tree.leaves(gate)])


def needs_of_kind(gate: Gate, architecture: Architecture) -> Needs:
    """`gate_needs`, which is traced once for each kind of gate."""
    leaves, structure = jax.tree.flatten(gate)
    return _needs(structure, tuple(map(jax.typeof, leaves)), architecture)


def reads_phase(gate: Gate, architecture: Architecture) -> bool:
    """If it does not, a token that was decoded can later count as a token of a prompt."""
    return not needs_of_kind(gate, architecture).fields.isdisjoint({"phase", "seconds"})


def windows_under(gate: Gate, architecture: Architecture) -> list[int]:
    """Of the states that a sequence has: the model's, and the gate's."""
    return sorted({*architecture.windows, *[FIXED] * gate.has_state})


@functools.lru_cache(64)
def _needs(structure: Any, shapes: tuple[Any, ...], architecture: Architecture) -> Needs:
    found = []
    jax.eval_shape(
        lambda *leaves: found.append(gate_needs(structure.unflatten(leaves), architecture)), *shapes
    )
    return found[0]
