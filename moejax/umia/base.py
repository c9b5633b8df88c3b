"""What a gate is: a pure function from a layer's routing to an action for each chosen expert."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

SKIP, BASE, REFINE = 0, 1, 2
PREFILL, DECODE = 0, 1


@dataclass_transform(frozen_default=True)
class Parameters:
    """Subclasses become frozen dataclasses and pytrees, so changing a field never recompiles."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, init="__init__" not in vars(cls))(cls)
        names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]

        def rebuild(_: None, values: Any) -> Parameters:
            # JAX rebuilds pytrees around tracers and placeholders, which must bypass __init__.
            instance = object.__new__(cls)
            vars(instance).update(zip(names, values, strict=True))
            return instance

        jax.tree_util.register_pytree_node(
            cls, lambda self: ([getattr(self, name) for name in names], None), rebuild
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {unknown.pop()!r}")
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), **changes)
        return copy


class Candidates(Parameters):
    """The experts that the router chose in one layer, which is all that a gate sees."""

    weights: Float[Array, "T K"]  # Mixing weights: largest first, summing to 1.
    experts: Int[Array, "T K"]
    layer: Int[Array, ""]  # Counts only the layers that have experts.
    phase: Int[Array, " T"]  # PREFILL or DECODE.
    position: Int[Array, " T"]
    sequence: Int[Array, " T"]  # Negative for padding, whose actions are ignored.
    stream_norm: Float[Array, " T"]  # Of the residual stream that enters the experts' block.
    activation_norms: Float[Array, "T K"] | None = None  # Of base SwiGLU, if the gate asks.


class Gate(Parameters):
    """The base of all gates. Fields are array parameters; `__call__` is the rule.

    Set `needs_norms` to receive `Candidates.activation_norms`. Base gate and up then run for all K
    experts before the gate does.
    """

    needs_norms: ClassVar[bool] = False

    def __call__(self, candidates: Candidates) -> Int[Array, "T K"] | Bool[Array, "T K"]:
        """Returns SKIP, BASE or REFINE for each expert, or a mask of the ones to refine."""
        raise NotImplementedError


class Function(Gate):
    """Makes a gate of a plain function of `Candidates`."""

    rule: Callable[[Candidates], Array]

    def __call__(self, candidates: Candidates) -> Array:
        return self.rule(candidates)


def as_pytree(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets a plain function be an argument of a jitted one. Callable pytrees pass unchanged."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    is_opaque = is_leaf and jax.tree.leaves(function)
    return jax.tree_util.Partial(function) if is_opaque else function


def decide(gate: Gate, candidates: Candidates) -> Int[Array, "T K"]:
    """Runs a gate, and returns int8 actions in which padding is skipped."""
    actions = jnp.asarray(gate(candidates))
    if actions.dtype == bool:
        actions = jnp.where(actions, REFINE, BASE)
    if actions.shape != candidates.experts.shape or not jnp.issubdtype(actions.dtype, jnp.integer):
        raise TypeError(
            f"a gate must return booleans or actions of shape {candidates.experts.shape},"
            f" not {actions.dtype} of shape {actions.shape}"
        )
    return jnp.where(candidates.sequence[:, None] < 0, SKIP, actions).astype(jnp.int8)
