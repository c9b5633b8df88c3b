"""The sparse block: route, gate, and run the experts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import Inputs
from moejax.models.backend import Choices, ExpertTask
from moejax.models.batch import Batch
from moejax.models.late_gates import by_neuron, by_norms
from moejax.models.layer import Layer
from moejax.models.router import Routed, Router
from moejax.models.shapes import StackShape, vectors
from moejax.umia.base import Candidates, Gate, decide
from moejax.umia.gates import Top


def feed_forward_stacks(prefix: str, width: int, inner: int) -> dict[str, StackShape]:
    return {
        f"{prefix}gate_up": StackShape("dense", (inner, inner), width),
        f"{prefix}down": StackShape("dense", (width,), inner),
    }


@dataclasses.dataclass(frozen=True)
class RoutedExperts:
    """Feed-forward blocks, of which each token takes `per_token`."""

    count: int
    per_token: int
    width: int
    shared_width: int = 0  # Of a block that every token takes besides,
    shared_gate: bool = False  # perhaps weighted by a sigmoid of its own.
    router: Router = dataclasses.field(default_factory=Router)

    def stacks(self, width: int) -> dict[str, StackShape]:
        shared = feed_forward_stacks("shared_", width, self.shared_width)
        shared |= {"shared_gate": StackShape("float", (1,), width)} if self.shared_gate else {}
        return (shared if self.shared_width else {}) | {
            "router": StackShape("float", (self.count,), width),
            **vectors(self.router.sigmoid, router_bias=self.count),
            "gate_up": StackShape("expert", (self.width,) * 2, width, self.count),
            "down": StackShape("expert", (width,), self.width, self.count),
        }

    def problem(self) -> str | None:
        router = self.router
        if self.count % router.groups or router.kept_groups > router.groups:
            return (
                f"{self.count} experts cannot form n_group = {router.groups} equal groups, of"
                f" which topk_group = {router.kept_groups} are kept"
            )
        if router.sigmoid and router.kept_groups < router.groups == self.count:
            return f"n_group = {router.groups} leaves fewer than two experts in a group"
        if self.per_token > (eligible := self.count // router.groups * router.kept_groups):
            return f"a token cannot use {self.per_token} of {eligible} experts"
        return None

    def task(
        self,
        layer: Layer,
        location: Int[Array, "L E"],
        x: Inputs,
        stream_norm: Float[Array, " T"],
        batch: Batch,
        gate: Gate,
    ) -> tuple[ExpertTask, Routed]:
        """Routes the tokens and asks the gate. What is left is for a backend's `Experts`."""
        index, where = jnp.asarray(layer.stack_index("router")), (batch.position, batch.sequence)
        weights = layer.weights["router"], layer.weights.get("router_bias")
        routed = layer.ops.route(self.router, self.per_token, *weights, index, x)
        candidates = Candidates(
            routed.weights,
            routed.experts,
            index,
            batch.phase,
            *where,
            stream_norm,
            None,
            len(location),
        )

        is_late = gate.needs_norms or gate.needs_neurons
        actions = decide(Top(0) if is_late else gate, candidates).actions
        task = ExpertTask(
            Choices(location, index, routed.experts, actions),
            x,
            routed.weights * routed.scale,
            shared=functools.partial(self._shared, layer) if self.shared_width else None,
        )
        if gate.needs_neurons:
            return task._replace(late=by_neuron(gate, candidates, layer, task)), routed
        return task._replace(late=by_norms(gate, candidates) if is_late else None), routed

    def _shared(self, layer: Layer, x: Inputs) -> Float[Array, "T D"]:
        output = layer.feed_forward("shared_", x)
        return (
            output * jax.nn.sigmoid(layer.linear("shared_gate", x)) if self.shared_gate else output
        )
