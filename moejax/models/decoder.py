"""The whole model, as one step over a cache of many sequences."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from kernels_pallas.activations import values_of
from moejax.models.architecture import Architecture, LayerKind
from moejax.models.asking import Asking, gate_needs
from moejax.models.backend import Backend, ExpertPool, Weights
from moejax.models.batch import Batch, Index, Routing
from moejax.models.cache import Cache
from moejax.models.head import Marks, SplitHead
from moejax.models.layer import Layer
from moejax.models.parameters import PlainWeights, with_params, without_params
from moejax.models.streams import Stream
from moejax.models.walker import Visit, walk
from moejax.umia.base import Gate
from moejax.umia.state import Needs

Carried = tuple[Stream, Array | None, Array | None]


class Flow(NamedTuple):
    """What goes from layer to layer."""

    stream: Stream
    cache: Cache
    records: Float[Array, "L T fields"]  # A `Routing` in one array, so that a layer writes once.
    staging: Any  # The backend's, for its experts.
    states: (
        Float[Array, "T width"] | None
    )  # That the gate left in the last layer, if they are read.
    tapped: dict[str, Float[Array, "layers T n"]]

    @property
    def carried(self) -> Carried:
        """All that a layer needs of the layers before it."""
        return self.stream, self.cache.chosen, self.states

    def with_carried(self, carried: Carried) -> "Flow":
        stream, chosen, states = carried
        return self._replace(stream=stream, cache=self.cache.replace(chosen=chosen), states=states)

    def with_taps(self, index: Index, **values: Any) -> "Flow":
        """Keeps those of a layer's values that were asked for."""
        own = {
            name: jax.lax.dynamic_update_index_in_dim(array, values_of(values[name]), index, 0)
            for name, array in self.tapped.items()
            if name in values
        }
        return self._replace(tapped=self.tapped | own)

    def routing(self, per_token: int, by_neuron: bool = False) -> Routing:
        norm, scale, rest = self.records[..., 0], self.records[..., 1], self.records[..., 2:]
        experts, weights, actions, *last = jnp.split(rest, rest.shape[2] // per_token, axis=2)
        experts, actions = experts.astype(jnp.int32), actions.astype(jnp.int8)
        norms, shares = (None, last[0]) if by_neuron else (last[0] if last else None, None)
        return Routing(experts, weights, actions, norm, norms, scale, shares, self.tapped)


Walk = Callable[[Sequence[LayerKind], Visit[Flow], Flow], Flow]  # `walk`, or what builds on it.


@jax.tree_util.register_pytree_with_keys_class
class Decoder(nnx.Module, pytree=False):
    """A pytree of all weights. `dense` has the architecture's stacks, but for the experts'.

    As a pytree it has bare arrays, since flattening `nnx.Param`s would double a step's dispatch.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Weights],
        pool: ExpertPool,
        location: Any = ...,
    ) -> None:
        self.architecture = architecture
        self.dense = with_params(architecture, weights)
        self.pool: Any = pool  # A backend may extend it.
        if location is ...:
            shape = len(architecture.sparse_layers), architecture.experts.count
            location = jax.device_put(np.arange(np.prod(shape), dtype=np.int32).reshape(shape))
        self.location = location

    @property
    def weights(self) -> PlainWeights:
        """`dense`, with arrays in place of its `nnx.Param`s."""
        return PlainWeights(self.architecture, self.dense)

    @weights.setter
    def weights(self, stacks: Mapping[str, Weights]) -> None:
        self.dense = with_params(self.architecture, stacks)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Architecture]:
        return (without_params(self.dense), self.pool, self.location), self.architecture

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Architecture]:
        keys = map(jax.tree_util.GetAttrKey, ("weights", "pool", "location"))
        return list(zip(keys, self.tree_flatten()[0], strict=True)), self.architecture

    @classmethod
    def tree_unflatten(cls, architecture: Architecture, parts: Sequence[Any]) -> "Decoder":
        return cls(architecture, *parts)

    def __call__(
        self, backend: Backend, cache: Cache, batch: Batch, gate: Gate, walk: Walk = walk
    ) -> tuple[Float[Array, "N D"], Cache, Routing]:
        """Returns what `logits` needs for the batch's outputs, or NaN if a step has failed."""
        stream = self.embed(backend, batch.ids)
        flow = self.layers(backend, stream, cache, batch, gate, walk)
        outputs = flow.stream if batch.outputs is None else flow.stream[batch.outputs]
        hidden, cache = self.final(backend, outputs), flow.cache.replace(chosen=None)
        routing = flow.routing(self.architecture.experts.per_token, gate.needs_neurons)
        return jnp.where(cache.status == 0, hidden, jnp.nan), cache, routing

    def embed(self, backend: Backend, ids: Int[Array, " T"]) -> Stream:
        rows = backend.ops.embed(self.weights["embedding"], ids)
        rows *= self.architecture.embedding_multiplier
        return jnp.tile(rows, (1, self.architecture.streams.count))

    def final(self, backend: Backend, stream: Stream) -> Float[Array, "T D"]:
        outside = Layer(self.architecture, backend.ops, self.weights)
        return self.architecture.streams.final(outside, stream)

    def logits(
        self,
        backend: Backend,
        hidden: Float[Array, "N D"],
        *,
        split: bool = False,
        marks: Marks | None = None,
    ) -> Float[Array, "N V"]:
        """With `split`, only the likeliest are exact, if the weights have a split head."""
        ops, weights, whole = backend.ops, self.weights, self.weights[self.architecture.head]
        if split and "head_base" in weights:
            head = SplitHead(whole, weights["head_rows"], weights["head_base"])
            offsets = ops.linear(weights["head_mean"], 0, hidden)
            products = ops.likely_logits(head, offsets, hidden, marks)
        else:
            products = ops.linear(whole, 0, hidden)
        logits, cap = products / self.architecture.logits_divisor, self.architecture.logits_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def layers(
        self,
        backend: Backend,
        stream: Stream,
        cache: Cache,
        batch: Batch,
        gate: Gate,
        walk: Walk = walk,
    ) -> Flow:
        architecture, tokens = self.architecture, len(stream)
        if (reused := architecture.reused_positions) and cache.chosen is None:
            cache = cache.replace(chosen=jnp.zeros((tokens, reused), jnp.int32))
        fields = 2 + (3 + (gate.needs_norms or gate.needs_neurons)) * architecture.experts.per_token
        records = jnp.zeros((len(self.location), tokens, fields), jnp.float32)
        staging = backend.experts.begin_step(self.pool, self.location, tokens)
        needs, states = gate_needs(gate, architecture, tokens), None
        if needs.packing and ("state_below" in needs.fields or "gate_state" in batch.taps):
            states = jnp.zeros((tokens, needs.packing.width))
        sizes = tap_sizes(architecture, needs)
        tapped = {name: jnp.zeros((sizes[name][0], tokens, sizes[name][1])) for name in batch.taps}
        flow = Flow(stream, cache.advanced_by(batch), records, staging, states, tapped)
        return walk(architecture.kinds, Halves(self, backend, batch, gate, needs), flow)


def tap_sizes(architecture: Architecture, needs: Needs) -> dict[str, tuple[int, int]]:
    """What a step can keep: in how many layers, and how many values of each token."""
    layers, width = len(architecture.sparse_layers), architecture.width
    return {
        "stream": (architecture.depth, architecture.streams.count * width),
        "router_logits": (layers, architecture.experts.count),
        "expert_input": (layers, width),
        "expert_output": (layers, width),
        **({"gate_state": (layers, needs.packing.width)} if needs.packing else {}),
    }


class Halves:
    """The `Visit` of a step: a layer's mixer, and then its feed-forward block."""

    def __init__(
        self, decoder: Decoder, backend: Backend, batch: Batch, gate: Gate, needs: Needs
    ) -> None:
        self._decoder, self._experts, self.batch = decoder, backend.experts, batch
        self._asking = functools.partial(Asking, gate, needs)
        self._architecture = architecture = decoder.architecture
        self._layer = functools.partial(Layer, architecture, backend.ops, decoder.weights)
        self._prepared = {m: m.prepare(batch) for m in dict.fromkeys(architecture.mixers)}

    def __call__(self, kind: LayerKind, number: Index, flow: Flow) -> Flow:
        flow = self.feed_forward(kind, number, self.mix(kind, number, flow))
        return flow.with_taps(number, stream=flow.stream)

    def mix(self, kind: LayerKind, number: Index, flow: Flow) -> Flow:
        stream, cache, mixer, ngrams = flow.stream, flow.cache, kind.mixer, kind.ngrams
        if ngrams:
            stream, cache = ngrams(self._layer(number, ngrams.variant), stream, cache, self.batch)
        reading = self._architecture.streams.read(self._layer(number), "attention", stream)
        layer = self._layer(number, mixer.variant)
        update, cache = mixer(layer, reading.x, cache, self.batch, self._prepared[mixer])
        return flow._replace(stream=reading.write(update), cache=cache)

    def feed_forward(self, kind: LayerKind, number: Index, flow: Flow) -> Flow:
        (stream, cache, records, staging, states, tapped), layer = flow, self._layer(number)
        reading = self._architecture.streams.read(layer, "feed_forward", stream)
        if not kind.sparse:
            return flow._replace(stream=reading.write(layer.feed_forward("dense_", reading.x)))
        block, decoder = self._architecture.experts, self._decoder
        ask = self._asking(layer, cache, self.batch, states)
        task, (experts, weights, scale), logits = block.task(
            layer, decoder.location, stream, reading, self.batch, ask, hashed=kind.hashed
        )
        result, staging = self._experts.run(decoder.pool, task, staging)
        decided = result.actions, result.norms, result.shares
        fields = jax.tree.leaves((reading.norm[:, None], scale, experts, weights, decided))
        record = jnp.concatenate(fields, axis=1, dtype=jnp.float32)
        records = jax.lax.dynamic_update_index_in_dim(
            records, record, task.choices.layer, 0, allow_negative_indices=False
        )
        update = block.update(layer, stream, task, result)
        cache = cache.replace(arrays=ask.arrays).with_status(result.status)
        return Flow(reading.write(update), cache, records, staging, ask.states, tapped).with_taps(
            task.choices.layer,
            router_logits=logits,
            expert_input=reading.x,
            expert_output=update,
            gate_state=ask.states,
        )
