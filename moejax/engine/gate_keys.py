"""When two gates leave the same state in a cache."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax.files import digest
from moejax.models.architecture import Architecture
from moejax.umia.base import Candidates, Gate


def gate_key(gate: Gate) -> Hashable:
    """Equal for gates of one kind with equal parameters."""
    leaves, structure = jax.tree.flatten(gate)
    arrays = map(np.asarray, leaves)
    return structure, tuple((each.shape, each.dtype, each.tobytes()) for each in arrays)


def gate_digest(gate: Gate) -> str:
    """As `gate_key`, but alike in every process."""
    return digest(type(gate).__name__, [np.asarray(x).tolist() for x in jax.tree.leaves(gate)])


def reads_phase(gate: Gate, architecture: Architecture) -> bool:
    """If it does not, a token that was decoded can later count as a token of a prompt."""
    leaves, structure = jax.tree.flatten(gate)
    shapes = tuple(jax.typeof(leaf) for leaf in leaves)
    experts = architecture.experts
    sizes = len(architecture.sparse_layers), experts.per_token, experts.width
    return _reads_phase(structure, shapes, *sizes)


@functools.lru_cache(64)
def _reads_phase(
    structure: Any, shapes: tuple[Any, ...], layers: int, per_token: int, width: int
) -> bool:
    def decide(phase: jax.Array, *leaves: jax.Array) -> jax.Array:
        gate, ones = jax.tree.unflatten(structure, leaves), jnp.ones((1, per_token))
        index, norms = jnp.zeros(1, jnp.int32), ones if gate.needs_norms else None
        experts = ones.astype(jnp.int32)
        neurons = [jnp.ones((1, per_token, width))] * 2 if gate.needs_neurons else []
        fields = ones, experts, index[0], phase, index, index, ones[:, 0], norms, layers
        return gate(Candidates(*fields, *neurons))

    traced = jax.make_jaxpr(decide)(np.zeros(1, np.int32), *shapes).jaxpr
    return any(each is traced.invars[0] for step in traced.eqns for each in step.invars)
