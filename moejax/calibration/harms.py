"""Measures the *harm* of leaving each expert, or neuron, unrefined: the KL that this would add.

To second order, a change δ to a layer's output adds ½ δᵀ F δ to the KL, where F is the Fisher
matrix of the predictions. That is the mean of ½ (∇ · δ)², if the gradient ∇ starts from noise on
the logits whose covariance is the KL's curvature. So one backward pass through distilling's
backend gives the *slope* ∇ · δ of every choice in a window, whatever gate is then trained.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from host_ffi import Host
from moejax.calibration.distill_backend import TuningExperts, tuning_backend
from moejax.calibration.distill_factors import factors_of, no_change
from moejax.calibration.distill_loss import scored_logits
from moejax.models.backend import Choices, ExpertPool
from moejax.models.decoder import Decoder
from moejax.umia.base import REFINE, Candidates, Gate

Sink = Callable[[Candidates, Float[Array, "T K 1_or_I"]], None]


def slope_meter(
    student: Decoder, host: Host, by_neuron: bool, sink: Sink
) -> Callable[[Int[np.ndarray, " T"], Float[np.ndarray, "scored V"], int], None]:
    """A function of a window, the reference's logits and a seed. Every expert is refined.

    For each layer it gives `sink` all that a gate can see, and the slopes.
    """
    backend, seen = tuning_backend(host), list[Candidates]()

    class Watching(Gate):
        needs_norms, needs_neurons = True, by_neuron

        def __call__(self, candidates: Candidates) -> Array:
            seen[:] = [
                jax.lax.stop_gradient(candidates)
            ]  # This reads, and so asks for, all fields.
            return jnp.zeros(candidates.experts.shape, bool)

    @jax.jit
    @jax.grad
    def probe(nudge: Array, student: Decoder, ids: Array, expected: Array, seed: Array) -> Array:
        experts = _Probed(backend.ops, host, nudge, seen, sink)  # type: ignore[arg-type]
        probed = dataclasses.replace(backend, experts=experts)
        logits = scored_logits(factors_of(no_change(student)), student, probed, Watching(), ids)
        return jnp.vdot(noise(expected, seed), logits)

    def measure(ids: np.ndarray, expected: np.ndarray, seed: int) -> None:
        probe(0.0, student, ids, expected, seed).block_until_ready()
        jax.effects_barrier()

    return measure


def noise(logits: Float[Array, "T V"], seed: Any) -> Float[Array, "T V"]:
    """Its covariance is diag(p) − p pᵀ for each token."""
    chances = jax.nn.softmax(logits)
    draws = jnp.sqrt(chances) * jax.random.rademacher(jax.random.key(seed), logits.shape, float)
    return draws - chances * draws.sum(axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class _Probed(TuningExperts):
    """Refines everything, and adds a `nudge` of zero times what refining changes."""

    nudge: Array
    seen: list[Candidates]
    sink: Sink

    def finish(
        self, pool: ExpertPool, choices: Choices, x: Array, gate_up: Array, mixing: Array
    ) -> Array:
        [candidates], live = self.seen, jnp.ones(choices.experts.shape, bool)
        choices = choices._replace(actions=jnp.full_like(choices.actions, REFINE))
        change = self.product(pool.refinement, choices, live, x[:, None])
        if pool.gate_up_high:
            change += (0 if choices.bias is None else choices.bias) - gate_up
        # The gradient goes on through the base alone, which saves the largest transposed product.
        refined = gate_up + jax.lax.stop_gradient(change)
        rough, fine = (pool.activation(each) * mixing[..., None] for each in (gate_up, refined))
        shape = (*live.shape, 1) if candidates.activations is None else rough.shape
        nudges = _report(self.sink, jnp.broadcast_to(self.nudge, shape), candidates)
        fine *= 1 + nudges
        if pool.neurons:
            outputs = self.sum_columns(pool, choices, fine, live)
        else:
            outputs = self.product(pool.down_high, choices, live, fine)
        return jnp.sum(outputs - self.product(pool.down, choices, live, rough * nudges), axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _report(sink: Sink, nudges: Array, candidates: Candidates) -> Array:
    """The backward pass hands over each layer's slopes as it goes, and so never holds them all."""
    return nudges


def _report_backward(sink: Sink, candidates: Candidates, slopes: Array) -> tuple[Any, ...]:
    jax.debug.callback(sink, candidates, slopes)
    return slopes, None


_report.defvjp(lambda _, nudges, candidates: (nudges, candidates), _report_backward)
