"""Makes a gate's decisions differentiable, by finding the comparison that its rule ends in."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import Literal
from jaxtyping import Array, Bool, Float, Int

from moejax.errors import InputError
from moejax.umia.base import REFINE, Candidates, Gate
from moejax.umia.state import first_state

ADVICE = (
    "a gate is trained through the comparison that its rule ends in, as in `return score >= level`,"
    " so compute the score smoothly from arrays of floats, and compare it outside any jit or loop"
)
_SIGNS = {"ge": 1, "gt": 1, "le": -1, "lt": -1}


class Comparison(NamedTuple):
    """Of each expert or neuron."""

    high: Float[Array, "*units"]
    low: Float[Array, "*units"]
    effect: Int[Array, "*units"]  # 1 if it is refined when high > low, -1 if then not, else 0.
    refined: Bool[Array, "*units"]


@dataclasses.dataclass(frozen=True, eq=False)
class Trainable:
    """A gate as a function of its arrays of floats, which in an NNX module are its `Param`s.

    An array that starts positive is trained as its logarithm, so that it moves by factors.
    """

    gate: Gate
    positive: dict[int, bool]  # By the place among the gate's leaves.

    @classmethod
    def of(cls, gate: Gate) -> "Trainable":
        parts = jax.tree.leaves(gate, lambda each: isinstance(each, nnx.Variable))
        leaves = [(part, leaf) for part in parts for leaf in jax.tree.leaves(part)]
        positive = {
            place: bool(np.all(np.asarray(leaf) > 0))
            for place, (part, leaf) in enumerate(leaves)
            if isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(leaf.dtype, jnp.floating)
            if isinstance(part, nnx.Param) or not isinstance(part, nnx.Variable)
            if leaf is not getattr(gate, "level", None)
        }
        if not positive:
            raise InputError(
                "the gate has no arrays of floats to train, and plain numbers stay as they are;"
                " give it some, as in Neurons(Learned()), or set only its level with `moejax.fit`"
            )
        return cls(with_jax_arrays(gate), positive)

    def start(self) -> list[Array]:
        leaves = jax.tree.leaves(self.gate)
        arrays = {place: jnp.asarray(leaves[place], jnp.float32) for place in self.positive}
        return [jnp.log(each) if self.positive[place] else each for place, each in arrays.items()]

    def __call__(self, arrays: Sequence[Array]) -> Gate:
        leaves, structure = jax.tree.flatten(self.gate)
        for (place, positive), array in zip(self.positive.items(), arrays, strict=True):
            leaves[place] = (jnp.exp(array) if positive else array).astype(leaves[place].dtype)
        return jax.tree.unflatten(structure, leaves)


def with_jax_arrays(gate: Gate) -> Gate:
    """A rule cannot index NumPy's arrays by its candidates."""
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, gate)


def comparisons(gate_of: Callable[[Any], Gate], arrays: Any, layers: Candidates) -> Comparison:
    """`layers` has an axis of layers in front. A gate with state takes its tokens as a sequence."""
    if not gate_of(arrays).has_state:
        return jax.vmap(
            lambda own: _compared(lambda a, c: (gate_of(a)(c), None), arrays, own)[0],
        )(layers)

    def update(arrays: Any, candidates: Candidates, state: Any) -> Any:
        return gate_of(arrays).update(candidates, state)

    def layer(below: Any, candidates: Candidates) -> tuple[Any, Comparison]:
        def token(state: Any, inputs: Any) -> tuple[Any, tuple[Any, Comparison]]:
            own = inputs[0].replace(layer=candidates.layer)
            first = first_state(gate_of(arrays), own)
            below = jax.tree.map(lambda a, b: jnp.where(own.layer > 0, a, b), inputs[1], first)
            found, new = _compared(update, arrays, own.replace(state_below=below), state)
            new = jax.tree.map(lambda each, like: jnp.asarray(each, like.dtype), new, first)
            return new, (new, jax.tree.map(lambda each: each[0], found))

        tokens = jax.tree.map(lambda each: each[:, None], candidates.replace(layer=None))
        return jax.lax.scan(token, start(candidates), (tokens, below))[1]

    def start(candidates: Candidates) -> Any:
        first = jax.tree.map(lambda each: each[:1], candidates.replace(layer=None))
        return first_state(gate_of(arrays), first.replace(layer=candidates.layer))

    lowest = jax.tree.map(lambda each: each[0], layers)
    below = jax.vmap(lambda: start(lowest), axis_size=len(lowest.position))()
    return jax.lax.scan(layer, below, layers)[1]


def _compared(rule: Callable[..., Any], arrays: Any, *inputs: Any) -> tuple[Comparison, Any]:
    """`rule` returns a gate's result and its state. It runs again with the comparison forced."""
    traced, operands = jax.make_jaxpr(rule)(arrays, *inputs), jax.tree.leaves((arrays, inputs))
    program, (result, state) = traced.jaxpr, rule(arrays, *inputs)
    step = _last_comparison(program, len(jax.tree.leaves(arrays)))
    shape, whole = step.outvars[0].aval.shape, jnp.shape(result)
    if len(shape) != len(whole) or jnp.broadcast_shapes(shape, whole) != whole:
        raise InputError(f"the gate compares arrays of shape {shape}, not {whole}; {ADVICE}")
    opened = program.replace(
        invars=[*program.invars, *step.outvars],
        eqns=[each for each in program.eqns if each is not step],
        outvars=[program.outvars[0], *step.invars],
    )
    (if_false, *sides), (if_true, *_) = (
        jax.core.eval_jaxpr(opened, traced.consts, *operands, jnp.full(shape, forced))
        for forced in (False, True)
    )
    high, low = (jnp.broadcast_to(each, whole) for each in sides[:: _SIGNS[step.primitive.name]])
    effect = _refined(if_true).astype(jnp.int8) - _refined(if_false).astype(jnp.int8)
    return Comparison(high, low, effect, _refined(result)), state


def _last_comparison(program: Any, trained: int) -> Any:
    """Of those that the result depends on, and whose floats depend on the first inputs."""

    def variables(atoms: Any) -> set[Any]:
        return {each for each in atoms if not isinstance(each, Literal)}

    varying, needed = set(program.invars[:trained]), variables(program.outvars[:1])
    for step in program.eqns:
        if varying & variables(step.invars):
            varying |= {x for x in step.outvars if jnp.issubdtype(x.aval.dtype, jnp.floating)}
    for step in reversed(program.eqns):
        if needed & set(step.outvars):
            if step.primitive.name in _SIGNS and varying & variables(step.invars):
                return step
            needed |= variables(step.invars)
    raise InputError(f"no gradient flows from this gate's decisions to its arrays; {ADVICE}")


def _refined(result: Array) -> Array:
    return result if result.dtype == bool else result == REFINE
