"""The whole model, as one step over a cache of many sequences."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from moejax.models.architecture import Architecture, LayerKind
from moejax.models.backend import Backend, ExpertPool, Weights
from moejax.models.batch import Batch, Index, Routing
from moejax.models.cache import Cache
from moejax.models.head import SplitHead
from moejax.models.layer import Layer
from moejax.models.walker import Visit, walk
from moejax.umia.base import Gate


class Flow(NamedTuple):
    """What goes from layer to layer."""

    stream: Float[Array, "T D"]
    cache: Cache
    records: Float[Array, "L T fields"]  # A `Routing` in one array, so that a layer writes once.
    staging: Any  # The backend's, for its experts.

    def routing(self, per_token: int, by_neuron: bool = False) -> Routing:
        norm, scale, rest = self.records[..., 0], self.records[..., 1], self.records[..., 2:]
        experts, weights, actions, *last = jnp.split(rest, rest.shape[2] // per_token, axis=2)
        experts, actions = experts.astype(jnp.int32), actions.astype(jnp.int8)
        norms, shares = (None, last[0]) if by_neuron else (last[0] if last else None, None)
        return Routing(experts, weights, actions, norm, norms, scale, shares)


Walk = Callable[[Sequence[LayerKind], Visit[Flow], Flow], Flow]  # `walk`, or what builds on it.


class Decoder(nnx.Module):
    """A pytree of all weights. `weights` has the architecture's stacks, but for the experts'."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Weights], pool: ExpertPool
    ) -> None:
        self.architecture = architecture
        self.weights = nnx.data(dict(weights))
        self.pool: Any = nnx.data(pool)  # A backend may extend it.
        shape = len(architecture.sparse_layers), architecture.experts.count
        location = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)
        self.location = nnx.data(jax.device_put(location))

    def __call__(
        self, backend: Backend, cache: Cache, batch: Batch, gate: Gate, walk: Walk = walk
    ) -> tuple[Float[Array, "N D"], Cache, Routing]:
        """Returns what `logits` needs for the batch's outputs, or NaN if a step has failed."""
        stream = self.embed(backend, batch.ids)
        flow = self.layers(backend, stream, cache, batch, gate, walk)
        outputs = flow.stream if batch.outputs is None else flow.stream[batch.outputs]
        hidden = Layer(self.architecture, backend.ops, self.weights).norm("final_norm", outputs)
        routing = flow.routing(self.architecture.experts.per_token, gate.needs_neurons)
        return jnp.where(flow.cache.status == 0, hidden, jnp.nan), flow.cache, routing

    def embed(self, backend: Backend, ids: Int[Array, " T"]) -> Float[Array, "T D"]:
        rows = backend.ops.embed(self.weights["embedding"], ids)
        return rows * self.architecture.embedding_multiplier

    def logits(
        self, backend: Backend, hidden: Float[Array, "N D"], *, split: bool = False
    ) -> Float[Array, "N V"]:
        """With `split`, only the likeliest are exact, if the weights have a split head."""
        ops, weights, whole = backend.ops, self.weights, self.weights[self.architecture.head]
        if split and "head_base" in weights:
            head = SplitHead(whole, weights["head_rows"], weights["head_base"])
            products = ops.likely_logits(head, ops.linear(weights["head_mean"], 0, hidden), hidden)
        else:
            products = ops.linear(whole, 0, hidden)
        return products / self.architecture.logits_divisor

    def layers(
        self,
        backend: Backend,
        stream: Float[Array, "T D"],
        cache: Cache,
        batch: Batch,
        gate: Gate,
        walk: Walk = walk,
    ) -> Flow:
        architecture, multiplier = self.architecture, self.architecture.residual_multiplier
        prepared = {mixer: mixer.prepare(batch) for mixer in dict.fromkeys(architecture.mixers)}

        def visit(kind: LayerKind, number: Index, flow: Flow) -> Flow:
            stream, cache, records, staging = flow
            layer = Layer(architecture, backend.ops, self.weights, number)
            x, _ = layer.normed_inputs("attention_norm", stream)
            update, cache = kind.mixer(layer, x, cache, batch, prepared[kind.mixer])
            stream += update * multiplier

            x, norm = layer.normed_inputs("feed_forward_norm", stream)
            if not kind.sparse:
                stream += layer.feed_forward("dense_", x) * multiplier
                return Flow(stream, cache, records, staging)
            task, (experts, weights, scale) = architecture.experts.task(
                layer, self.location, x, norm, batch, gate
            )
            result, staging = backend.experts.run(self.pool, task, staging)
            if result.status is not None:
                cache = cache.replace(status=jnp.where(cache.status, cache.status, result.status))
            fields = (
                norm[:, None],
                scale,
                experts,
                weights,
                result.actions,
                result.norms,
                result.shares,
            )
            record = jnp.concatenate(jax.tree.leaves(fields), axis=1, dtype=jnp.float32)
            records = jax.lax.dynamic_update_index_in_dim(
                records, record, task.choices.layer, 0, allow_negative_indices=False
            )
            return Flow(stream + result.mixed * multiplier, cache, records, staging)

        fields = 2 + (3 + (gate.needs_norms or gate.needs_neurons)) * architecture.experts.per_token
        records = jnp.zeros((len(self.location), len(stream), fields), jnp.float32)
        staging = backend.experts.begin_step(self.pool, self.location, len(stream))
        return walk(
            architecture.kinds, visit, Flow(stream, cache.advanced_by(batch), records, staging)
        )
