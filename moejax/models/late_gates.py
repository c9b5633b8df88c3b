"""Prepares a gate that looks at what base gate and up give, for a backend to call."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import values_of
from moejax.models.backend import Choices, ExpertTask, LateGate
from moejax.models.layer import Layer
from moejax.models.neuron_errors import neuron_errors
from moejax.umia.base import BASE, REFINE, SKIP, Candidates, Decision, Gate, decide


def by_norms(gate: Gate, candidates: Candidates) -> LateGate:
    def together(norms: Float[Array, "T K"]) -> Decision:
        return decide(gate, candidates.replace(activation_norms=norms))

    def apart(bounds: Array, choices: Choices, _: Array, norms: Array) -> Decision:
        actions = jnp.where(norms >= bounds, REFINE, BASE).astype(jnp.int8)
        return Decision(actions * (choices.actions != SKIP))

    bounds = gate.norm_thresholds(candidates)
    return LateGate(False, together, None if bounds is None else (bounds, apart))


def by_neuron(gate: Gate, candidates: Candidates, layer: Layer, task: ExpertTask) -> LateGate:
    activation, x, stack = (
        layer.architecture.activation,
        values_of(task.x),
        layer.weights["error_factors"],
    )
    factors = stack.reshape(candidates.layers, -1, *stack.shape[1:])

    def together(gate_up: Float[Array, "T K gate_up"]) -> Decision:
        # Only for ‖x‖, whose sum must have an order that no batch changes.
        _, norms = layer.bare_norm(x)
        where = candidates.layer, candidates.experts
        seen = candidates.replace(
            activations=(activations := activation(gate_up)),
            neuron_errors=neuron_errors(activation, factors, *where, norms, gate_up),
            activation_norms=jnp.linalg.norm(activations, axis=2) if gate.needs_norms else None,
        )
        return decide(gate, seen)

    def apart(bounds: Array, choices: Choices, x: Array, gate_up: Array) -> Decision:
        where = choices.layer, choices.experts
        marked = layer.ops.choose_neurons(activation, factors, *where, x, gate_up, bounds)
        return Decision.of_neurons(*marked, choices.actions != SKIP)

    if (bounds := gate.norm_thresholds(candidates)) is None:
        return LateGate(True, together)
    return LateGate(True, functools.partial(apart, bounds, task.choices, x), (bounds, apart))
