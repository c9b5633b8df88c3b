"""What a gate asks for, and its state: checked, and packed into a row of float32 for a cache."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from moejax.umia.base import Candidates, Decision, Gate, GateError, interpret


class Packing(NamedTuple):
    """Each value is a true float32, so gradients and sums with zero pass through a row."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, state: Any) -> "Packing":
        leaves, structure = jax.tree.flatten(state)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def width(self) -> int:
        return sum(self._widths)

    @property
    def _widths(self) -> list[int]:
        return [jax.eval_shape(_as_floats, leaf).size for leaf in self.leaves]

    def pack(self, state: Any) -> Float[Array, " width"]:
        return jnp.concatenate([jnp.zeros(0), *map(_as_floats, jax.tree.leaves(state))])

    def unpack(self, row: Float[Array, " width"]) -> Any:
        parts = jnp.split(row, list(itertools.accumulate(self._widths)))
        return jax.tree.unflatten(self.structure, map(_from_floats, parts, self.leaves))

    def checked(self, state: Any) -> Any:
        """A state from `update`, once it is known to be like that from `init`."""
        expected = "a gate's update must return a state like that of its init"
        paths, structure = jax.tree.flatten_with_path(state)
        if structure != self.structure:
            raise GateError(f"{expected}, which is {self.structure}, not {structure}")
        leaves = []
        for (path, leaf), like in zip(paths, self.leaves, strict=True):
            array = _array(leaf, "update")
            if jax.typeof(array).weak_type and jnp.result_type(array, like.dtype) == like.dtype:
                array = array.astype(like.dtype)
            if (array.shape, array.dtype) != (like.shape, like.dtype):
                raise GateError(
                    f"{expected}: state{jax.tree_util.keystr(path)} must be {like.dtype} of shape"
                    f" {like.shape}, not {array.dtype} of shape {array.shape}"
                )
            leaves.append(array)
        return jax.tree.unflatten(structure, leaves)


class Needs(NamedTuple):
    """What a step must provide for a gate."""

    fields: frozenset[str]  # Those of `Candidates` that it reads.
    packing: Packing | None  # If it has state.


def needs_of(gate: Gate, example: Candidates) -> Needs:
    """Traces the gate. The example's arrays may be mere shapes, of one token if it has state."""
    if not gate.has_state:
        return Needs(_fields_read(gate, example), None)
    packing = Packing.of(jax.eval_shape(lambda each: first_state(gate, each), example))

    def run(candidates: Candidates) -> Any:
        return _update(gate, candidates, first_state(gate, candidates.replace(state_below=None)))

    below = jax.tree.unflatten(packing.structure, packing.leaves)
    return Needs(_fields_read(run, example.replace(state_below=below)), packing)


def first_state(gate: Gate, candidates: Candidates) -> Any:
    return jax.tree.map(lambda leaf: _array(leaf, "init"), gate.init(candidates))


def advance(
    gate: Gate, packing: Packing, candidates: Candidates, state: Any
) -> tuple[Decision, Any]:
    """`decide`, for one token under a gate with state."""
    result, new = _update(gate, candidates, state)
    decision = interpret(result, candidates, lambda: _update(gate, candidates, state)[0])
    return decision, packing.checked(new)


def _update(gate: Gate, candidates: Candidates, state: Any) -> tuple[Any, Any]:
    pair: Any = gate.update(candidates, state)
    if not isinstance(pair, tuple) or len(pair) != 2:
        found = f"{len(pair)} values" if isinstance(pair, tuple) else "a single value"
        raise GateError(f"a gate's update must return a pair (actions, state), not {found}")
    return pair


def _fields_read(run: Callable[[Candidates], Any], example: Candidates) -> frozenset[str]:
    def arrays(fields: dict[str, Any]) -> list[Array]:
        results = jax.tree.leaves(run(example.replace(**fields)))
        return [each for each in results if isinstance(each, jax.Array)]

    fields = {name: value for name, value in vars(example).items() if name != "layers"}
    program = jax.make_jaxpr(arrays)(fields).jaxpr
    used = set(map(id, [*program.outvars, *(x for step in program.eqns for x in step.invars)]))
    inputs = zip(jax.tree.leaves_with_path(fields), program.invars, strict=True)
    return frozenset(path[0].key for (path, _), variable in inputs if id(variable) in used)


def _array(leaf: Any, method: str) -> Array:
    expected = f"a gate's {method} must return state that is a pytree of real arrays or numbers"
    try:
        array = jnp.asarray(leaf)
    except (TypeError, ValueError):
        raise GateError(f"{expected}, not one with a {type(leaf).__name__}") from None
    if not _is_key(array) and array.dtype.itemsize > 4:
        raise GateError(f"{expected}, of at most 32 bits, not one with {array.dtype}")
    return array


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_wide_integer(leaf: Any) -> bool:
    return leaf.dtype in (jnp.int32, jnp.uint32)


def _as_floats(leaf: Array) -> Float[Array, " n"]:
    values = jnp.ravel(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    return (values.view(jnp.uint16) if _is_wide_integer(values) else values).astype(jnp.float32)


def _from_floats(values: Float[Array, " n"], like: jax.ShapeDtypeStruct) -> Array:
    if _is_key(like):
        data = _from_floats(values, jax.eval_shape(jax.random.key_data, like))
        return jax.random.wrap_key_data(data, dtype=like.dtype)
    if _is_wide_integer(like):
        return values.astype(jnp.uint16).view(like.dtype).reshape(like.shape)
    return values.astype(like.dtype).reshape(like.shape)
