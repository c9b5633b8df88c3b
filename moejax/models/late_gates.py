"""Prepares a gate that looks at what base gate and up give, for a backend to call."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import Inputs, values_of
from moejax.models.backend import Choices, LateGate
from moejax.models.layer import Layer
from moejax.umia.base import BASE, REFINE, SKIP, Candidates, Decision, Gate, decide


def late_gate(gate: Gate, candidates: Candidates, layer: Layer, x: Inputs) -> LateGate | None:
    """None if the router's choice is all that the gate needs."""

    def by_norms(norms: Float[Array, "T K"]) -> Decision:
        return decide(gate, candidates.replace(activation_norms=norms))

    def by_neuron(gate_up: Float[Array, "T K gate_up"]) -> Decision:
        activations = layer.architecture.activation(gate_up)
        seen = candidates.replace(
            activations=activations,
            neuron_errors=neuron_errors(layer, candidates.experts, values_of(x), gate_up),
            activation_norms=jnp.linalg.norm(activations, axis=2) if gate.needs_norms else None,
        )
        return decide(gate, seen)

    def by_bounds(bounds: Array, choices: Choices, x: Array, evidence: Array) -> Decision:
        live = choices.actions != SKIP
        if gate.needs_neurons:
            errors = neuron_errors(layer, choices.experts, x, evidence)
            return Decision.of_neurons(errors >= bounds[..., None], live)
        return Decision(jnp.where(evidence >= bounds, REFINE, BASE).astype(jnp.int8) * live)

    if not (gate.needs_norms or gate.needs_neurons):
        return None
    bounds = gate.norm_thresholds(candidates)
    apart = None if bounds is None else (bounds, by_bounds)
    return LateGate(gate.needs_neurons, by_neuron if gate.needs_neurons else by_norms, apart)


def neuron_errors(
    layer: Layer,
    experts: Int[Array, "T K"],
    x: Float[Array, "T D"],
    gate_up: Float[Array, "T K gate_up"],
) -> Float[Array, "T K I"]:
    """The norm of what refining each neuron is expected to add to its expert's output."""
    activation, count = layer.architecture.activation, layer.architecture.experts.count
    bits = layer.weights["error_factors"][layer.stack_index("router") * count + experts]
    factors = jax.lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)
    _, size = layer.ops.rms_norm(layer.weights["final_norm"], 0, x, 1.0)
    by_gate, by_up = activation.slopes(gate_up)
    import os

    if os.environ.get("CONSTX"):
        size = jnp.linalg.norm(layer.small_weight("feed_forward_norm"))[None]
    size = size * float(os.environ.get("XW", 1))
    before = (by_gate**2 * factors[:, :, 0] + by_up**2 * factors[:, :, 1]) * size[
        :, None, None
    ] ** 2
    return jnp.sqrt(before + activation(gate_up) ** 2 * factors[:, :, 2])
