"""What leaving a neuron unrefined is expected to cost."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt16

from moejax.models.activation import Activation
from moejax.models.batch import Index

Factors = UInt16[Array, "L E 3 I"]  # The bits of bfloat16. resplit/records.py makes them.


def neuron_errors(
    activation: Activation,
    factors: Factors,
    layer: Index,
    experts: Int[Array, "T K"],
    input_norms: Float[Array, " T"],
    gate_up: Float[Array, "T K gate_up"],
) -> Float[Array, "T K I"]:
    """The norm of what refining each neuron would add to its expert's output.

        ε² = ((∂a/∂g)² σg² + (∂a/∂u)² σu²) ‖x‖² ‖d‖² + a² ‖δd‖²

    σg² and σu² are the mean squares of the neuron's residual rows, d is its column of down, and δd
    is what low down lacks of that.
    """
    own = jax.lax.bitcast_convert_type(
        factors[layer, experts].astype(jnp.uint32) << 16, jnp.float32
    )
    by_gate, by_up = activation.slopes(gate_up)
    before = (by_gate**2 * own[:, :, 0] + by_up**2 * own[:, :, 1]) * input_norms[:, None, None] ** 2
    return jnp.sqrt(before + activation(gate_up) ** 2 * own[:, :, 2])
