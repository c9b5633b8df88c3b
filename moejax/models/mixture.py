"""The sparse block: route, gate, and run the experts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import Inputs, values_of
from moejax.models.asking import Asking
from moejax.models.backend import Choices, ExpertResult, ExpertTask
from moejax.models.batch import Batch
from moejax.models.late_gates import by_neuron, by_norms
from moejax.models.layer import Layer
from moejax.models.router import Routed, Router, weigh
from moejax.models.shapes import StackShape, vectors
from moejax.models.streams import Reading
from moejax.models.sums import plain_product
from moejax.umia.base import SKIP, Candidates, decide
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
    bias: bool = False  # Of each expert's projections.
    # Whether the router and the shared block each read the stream through a norm of their own, and
    # the shared block's output and the experts' sum are each normed before they are added.
    apart: bool = False

    def stacks(self, width: int, hashed_tokens: int = 0) -> dict[str, StackShape]:
        """With `hashed_tokens`, a table has the experts of each of that many tokens."""
        biased = self.router.steered or self.router.logit_bias
        table = StackShape("integer", (hashed_tokens,), self.per_token, below=self.count)
        biases = {
            "gate_up_bias": StackShape("float", (), 2 * self.width, self.count),
            "down_bias": StackShape("float", (), width, self.count),
        }
        norms = "router_norm", "shared_norm", "shared_update_norm", "routed_update_norm"
        shared = feed_forward_stacks("shared_", width, self.shared_width)
        shared |= {"shared_gate": StackShape("float", (1,), width)} if self.shared_gate else {}
        return (shared if self.shared_width else {}) | {
            "router": StackShape("float", (self.count,), width),
            **(
                {"token_experts": table}
                if hashed_tokens
                else vectors(biased, router_bias=self.count)
            ),
            **(biases if self.bias else {}),
            **vectors(self.apart, **dict.fromkeys(norms, width)),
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
        if router.steered and router.kept_groups < router.groups == self.count:
            return f"n_group = {router.groups} leaves fewer than two experts in a group"
        if self.per_token > (eligible := self.count // router.groups * router.kept_groups):
            return f"a token cannot use {self.per_token} of {eligible} experts"
        return None

    def task(
        self,
        layer: Layer,
        location: Int[Array, "L E"],
        stream: Array,
        reading: Reading,
        batch: Batch,
        ask: Asking,
        *,
        hashed: bool,
    ) -> tuple[ExpertTask, Routed, Float[Array, "T E"] | None]:
        """Routes the tokens and asks the gate. What is left is for a backend's `Experts`.

        Also returns the router's logits, if a gate or a tap wants them.
        """
        index, where = jnp.asarray(layer.stack_index("router")), (batch.position, batch.sequence)
        seen = layer.normed_inputs("router_norm", stream)[0] if self.apart else reading.x
        gate, read, logits = ask.gate, ask.needs.fields, None
        if hashed or batch.experts is not None or "router_logits" in {*read, *batch.taps}:
            logits = layer.linear("router", seen)
            logits = layer.biased("router_bias", logits) if self.router.logit_bias else logits
        if logits is None or not (hashed or batch.experts is not None):
            routed = self._route(layer, index, seen)
        else:
            routed = weigh(self.router, logits, self._given(layer, index, batch))
        seconds = jnp.zeros(len(stream)) if batch.seconds is None else batch.seconds
        candidates = Candidates(
            routed.weights,
            routed.experts,
            index,
            batch.phase,
            *where,
            reading.norm,
            None,
            len(location),
            router_logits=logits if "router_logits" in read else None,
            expert_input=values_of(reading.x) if "expert_input" in read else None,
            seconds=seconds if "seconds" in read else None,
        )

        is_late = gate.needs_norms or gate.needs_neurons
        actions = (decide(Top(0), candidates) if is_late else ask(candidates)).actions
        shares_input = self.shared_width and not self.apart
        task = ExpertTask(
            Choices(
                location, index, routed.experts, actions, biases=layer.weights.get("gate_up_bias")
            ),
            reading.x,
            routed.weights * routed.scale,
            shared=functools.partial(self._shared, layer) if shares_input else None,
        )
        if gate.needs_neurons:
            return task._replace(late=by_neuron(ask, candidates, layer, task)), routed, logits
        return task._replace(late=by_norms(ask, candidates) if is_late else None), routed, logits

    def update(
        self, layer: Layer, stream: Array, task: ExpertTask, result: ExpertResult
    ) -> Float[Array, "T D"]:
        """What the block adds to the stream, once a backend has run its task."""
        mixed = result.mixed
        if self.bias:
            biases, choices = layer.weights["down_bias"], task.choices
            rows = choices.layer * self.count + choices.experts
            mixing = jnp.where(result.actions == SKIP, 0, task.mixing)
            # XLA's CPU backend vectorises a lookup for each choice, but not slices of one for all.
            first, *rest = (
                plain_product(biases[rows[:, k]], mixing[:, k, None]) for k in range(self.per_token)
            )
            mixed += sum(rest, first)
        if not self.apart:
            return mixed
        shared = self._shared(layer, layer.normed_inputs("shared_norm", stream)[0])
        return layer.norm("shared_update_norm", shared) + layer.norm("routed_update_norm", mixed)

    def _route(self, layer: Layer, index: Array, x: Inputs) -> Routed:
        stack, bias = layer.weights["router"], layer.weights.get("router_bias")
        if bias is not None and len(bias) < len(stack):  # Hashed layers have none.
            bias = jnp.broadcast_to(layer.small_weight("router_bias")[None], stack.shape[:2])
        return layer.ops.route(self.router, self.per_token, stack, bias, index, x)

    def _given(self, layer: Layer, index: Array, batch: Batch) -> Int[Array, "T K"]:
        """By the batch, or else by a hashed layer's table."""
        if batch.experts is not None:
            return batch.experts[index]
        experts = layer.stack("token_experts")[layer.stack_index("token_experts"), batch.ids]
        return experts.astype(jnp.int32)

    def _shared(self, layer: Layer, x: Inputs) -> Float[Array, "T D"]:
        output = layer.feed_forward("shared_", x)
        return (
            output * jax.nn.sigmoid(layer.linear("shared_gate", x)) if self.shared_gate else output
        )
