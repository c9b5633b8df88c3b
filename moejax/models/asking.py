"""Asks a gate in one layer: about all tokens at once or, if it has state, about each in turn.

A token sees the state that the token before it left in this layer, and the one that it left itself
in the layer below. Both exist whether a step has one token of a sequence or a whole prompt.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moejax.errors import InputError
from moejax.models.batch import Batch
from moejax.models.cache import Cache, LayerState
from moejax.models.layer import Layer
from moejax.models.shapes import FIXED, Fixed, gate_state_name
from moejax.umia.base import Candidates, Decision, Gate, decide
from moejax.umia.state import Needs, Packing, advance, first_state, needs_of

if TYPE_CHECKING:
    from moejax.models.architecture import Architecture

# Completes some tokens' candidates from what the base gave for those tokens.
See = Callable[[Candidates, Any], Candidates]
_Answer = tuple[Array, Decision]  # For one token, with the entry that it leaves.


def gate_needs(gate: Gate, architecture: "Architecture", tokens: int = 1) -> Needs:
    return needs_of(gate, example_candidates(gate, architecture, tokens))


def example_candidates(gate: Gate, architecture: "Architecture", tokens: int = 1) -> Candidates:
    """The shapes of all that the gate may read."""
    experts, tokens = architecture.experts, 1 if gate.has_state else tokens

    def each(*shape: int, dtype: Any = jnp.float32) -> Any:
        return jax.ShapeDtypeStruct((tokens, *shape), dtype)

    neurons = each(experts.per_token, experts.width) if gate.needs_neurons else None
    return Candidates(
        each(experts.per_token),
        each(experts.per_token, dtype=jnp.int32),
        jax.ShapeDtypeStruct((), jnp.int32),  # type: ignore[arg-type]
        **dict.fromkeys(("phase", "position", "sequence"), each(dtype=jnp.int32)),
        stream_norm=each(),
        activation_norms=each(experts.per_token) if gate.needs_norms else None,
        layers=len(architecture.sparse_layers),
        activations=neurons,
        neuron_errors=neurons,
        router_logits=each(experts.count),
        expert_input=each(architecture.width),
        seconds=each(),
    )


def state_name(needs: Needs) -> str | None:
    """Of the gate's array in a cache. An entry has the position that it is for, and a state."""
    return needs.packing and gate_state_name(1 + needs.packing.width)


class Asking:
    """Traces one layer. Once the gate is asked, `arrays` and `states` are what it left."""

    def __init__(
        self,
        gate: Gate,
        needs: Needs,
        layer: Layer,
        cache: Cache,
        batch: Batch,
        below: Float[Array, "T width"] | None,
    ) -> None:
        self.gate, self.needs, self.arrays, self.states = gate, needs, cache.arrays, below
        self._layer, self._cache, self._batch = layer, cache, batch

    def __call__(
        self, candidates: Candidates, evidence: Any = None, see: See = lambda own, _: own
    ) -> Decision:
        if (name := state_name(self.needs)) is None:
            return decide(self.gate, see(candidates, evidence))
        if name not in self.arrays:
            raise InputError(
                "this gate has state, for which the cache has no room; make the cache with"
                " model.new_cache(..., gate=gate)"
            )
        layer, table, array = self._layer, self._cache.tables[FIXED], self.arrays[name]
        shape = layer.architecture.state(name)
        index = layer.ops.own(LayerState(shape, array, table, candidates.layer)).layer
        assert isinstance(shape, Fixed)
        entries = array[index, 0, table[:, 0], 0, : shape.shape[1]]
        decision, entries = self._run(candidates, evidence, see, entries)
        # The tables' other rows may be padding, which names an entry that is not its own.
        ran = jnp.any(self._batch.sequence[:, None] == jnp.arange(len(table))[None], axis=0)
        places = index, 0, jnp.where(ran, table[:, 0], array.shape[2]), 0, slice(entries.shape[1])
        self.arrays = self.arrays | {name: array.at[places].set(entries, mode="drop")}
        return decision

    def _run(
        self, candidates: Candidates, evidence: Any, see: See, entries: Float[Array, "S n"]
    ) -> tuple[Decision, Float[Array, "S n"]]:
        gate, packing, index = self.gate, self.needs.packing, candidates.layer
        assert packing

        def ask(entry: Array, own: Candidates, below: Any, evidence: Any) -> _Answer:
            own, evidence = jax.tree.map(lambda each: each[None], (own, evidence))
            seen = see(own.replace(layer=index), evidence)
            position, first = seen.position[0], packing.pack(first_state(gate, seen))
            state = jnp.where((entry[0] == position) & (position > 0), entry[1:], first)
            if "state_below" in self.needs.fields:
                seen = seen.replace(state_below=packing.unpack(jnp.where(index > 0, below, first)))
            decision, new = advance(gate, packing, seen, packing.unpack(state))
            entry = jnp.concatenate([position[None] + 1, packing.pack(new)], dtype=jnp.float32)
            return entry, jax.tree.map(lambda each: each[0], decision)

        # With more than a few slices in a turn, XLA's CPU runtime would wake a thread for them.
        tokens = candidates.replace(layer=None), self.states
        joined = Packing.of(jax.tree.map(lambda each: each[0], tokens))

        def ask_joined(entry: Array, row: Array, evidence: Any) -> _Answer:
            own, below = joined.unpack(row)
            return ask(entry, own, below, evidence)

        def visit(entries: Array, token: Any) -> tuple[Array, _Answer]:
            operands = entries[sequence := token[0]], *token[1:]
            if is_exact:  # XLA compiles a branch alike in every program, if it may be skipped.
                none = jax.tree.map(jnp.zeros_like, jax.eval_shape(ask_joined, *operands))
                runs = (sequence >= 0) & (self._cache.status == 0)
                answer = jax.lax.cond(runs, ask_joined, lambda *_: none, *operands)
            else:
                answer = ask_joined(*operands)
            return put(entries, sequence, answer[0]), answer

        def put(entries: Array, sequence: Array, new: Array) -> Array:
            return entries.at[sequence].set(new, mode="drop", wrap_negative_indices=False)

        is_exact, sequences = self._layer.ops.is_exact, candidates.sequence
        if self._batch.one_each and not is_exact:
            left, decision = jax.vmap(ask)(entries[sequences], *tokens, evidence)
            entries = put(entries, sequences, left)
        else:
            inputs = sequences, jax.vmap(joined.pack)(tokens), evidence
            entries, (left, decision) = jax.lax.scan(visit, entries, inputs)
        self.states = None if self.states is None else left[:, 1:]
        return decision, entries
