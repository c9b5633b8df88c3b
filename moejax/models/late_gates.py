"""Prepares a gate that looks at what base gate and up give, for a backend to call."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import values_of
from moejax.models.asking import Asking
from moejax.models.backend import Choices, ExpertTask, LateGate
from moejax.models.layer import Layer
from moejax.models.neuron_errors import neuron_errors
from moejax.umia.base import BASE, REFINE, SKIP, Candidates, Decision


def by_norms(ask: Asking, candidates: Candidates) -> LateGate:
    def together(norms: Float[Array, "T K"]) -> Decision:
        return ask(candidates.replace(activation_norms=norms))

    def apart(bounds: Array, choices: Choices, _: Array, norms: Array) -> Decision:
        actions = jnp.where(norms >= bounds, REFINE, BASE).astype(jnp.int8)
        return Decision(actions * (choices.actions != SKIP))

    bounds = _bounds(ask, candidates)
    return LateGate(False, together, None if bounds is None else (bounds, apart))


def by_neuron(ask: Asking, candidates: Candidates, layer: Layer, task: ExpertTask) -> LateGate:
    activation, x = layer.architecture.activation, values_of(task.x)
    stack = layer.weights["error_factors"]
    factors = stack.reshape(candidates.layers, -1, *stack.shape[1:])
    choose = functools.partial(layer.ops.choose_neurons, activation, factors)

    def see(own: Candidates, evidence: tuple[Array, Array, Array]) -> Candidates:
        (x, norms, gate_up), where = evidence, (own.layer, own.experts)
        seen = own.replace(
            activations=(activations := activation(gate_up)),
            neuron_errors=neuron_errors(activation, factors, *where, norms, gate_up),
            activation_norms=jnp.linalg.norm(activations, axis=2) if ask.gate.needs_norms else None,
        )
        return seen.with_kernel(functools.partial(choose, *where, x, gate_up))

    def together(gate_up: Float[Array, "T K gate_up"]) -> Decision:
        # Only for ‖x‖, whose sum must have an order that no batch changes.
        _, norms = layer.bare_norm(x)
        return ask(candidates, (x, norms, gate_up), see)

    def apart(bounds: Array, choices: Choices, x: Array, gate_up: Array) -> Decision:
        marked = choose(choices.layer, choices.experts, x, gate_up, bounds)
        return Decision.of_neurons(*marked, choices.actions != SKIP)

    if (bounds := _bounds(ask, candidates)) is None:
        return LateGate(True, together)
    return LateGate(True, functools.partial(apart, bounds, task.choices, x), (bounds, apart))


def _bounds(ask: Asking, candidates: Candidates) -> Float[Array, "T K"] | None:
    return None if ask.gate.has_state else ask.gate.norm_thresholds(candidates)
