"""What a gate is: a pure function from a layer's routing to an action for each chosen expert."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from moejax.errors import InputError
from moejax.umia.values import possible_values

T = TypeVar("T")
SKIP, BASE, REFINE = 0, 1, 2
PREFILL, DECODE = 0, 1


class GateError(InputError, TypeError):
    """A gate or a modulator returned something that has no meaning."""


@dataclass_transform(frozen_default=True)
class Parameters:
    """Subclasses become frozen dataclasses and pytrees, so changing a field never recompiles."""

    _has_constructor: ClassVar[bool] = False  # A written one, which subclasses inherit.
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        for name in cls.__annotations__.keys() & {"needs_norms", "needs_neurons"}:
            cls.__annotations__[name] = ClassVar[bool]  # They shape the program, and are no fields.
        cls._has_constructor = cls._has_constructor or "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, eq=False, init=not cls._has_constructor)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._fields = tuple(field.name for field in fields)
        static = [f.name for f in fields if f.metadata.get("static")]
        dynamic = [field.name for field in fields if field.name not in static]

        def take_apart(self: Parameters) -> tuple[list[Any], tuple[Any, ...]]:
            return [getattr(self, n) for n in dynamic], tuple(getattr(self, n) for n in static)

        def rebuild(constants: tuple[Any, ...], values: Any) -> Parameters:
            # JAX rebuilds pytrees around tracers and placeholders, which must bypass __init__.
            instance = object.__new__(cls)
            vars(instance).update(zip(dynamic + static, (*values, *constants), strict=True))
            return instance

        jax.tree_util.register_pytree_node(cls, take_apart, rebuild)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - self._fields:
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
    layers: int = dataclasses.field(default=0, metadata={"static": True})  # That have experts.
    # If the gate asks for neurons: the base activations, and the size of the error that each neuron
    # is expected to leave in its expert's output unless it is refined.
    activations: Float[Array, "T K I"] | None = None
    neuron_errors: Float[Array, "T K I"] | None = None
    # A step provides these to a gate that reads them.
    router_logits: Float[Array, "T E"] | None = None
    expert_input: Float[Array, "T D"] | None = None
    seconds: Float[Array, " T"] | None = None  # That the reply's last tokens each took, or 0.
    state_below: Any = None  # In `update`: the state that this token left in the layer before.

    def with_kernel(self, kernel: Callable[[Array], tuple[Array, Array]]) -> Self:
        """With a faster way to mark and count neurons, as long as the errors are not replaced."""
        copy = self.replace()
        vars(copy).update(_kernel=(self.neuron_errors, kernel), _counted=[])
        return copy

    def neurons_reaching(self, bounds: Float[ArrayLike, "#T #K"]) -> Bool[Array, "T K I"]:
        """The neurons whose error is at least their expert's bound."""
        assert self.neuron_errors is not None
        spread = jnp.broadcast_to(jnp.asarray(bounds, jnp.float32), self.experts.shape)
        errors, kernel = vars(self).get("_kernel", (None, None))
        if errors is self.neuron_errors:
            vars(self)["_counted"].append(marked := kernel(spread))
            return marked[0]
        return self.neuron_errors >= spread[..., None]

    def count(self, mask: Bool[Array, "T K I"]) -> Int[Array, "T K"]:
        """Of each expert's marked neurons. For a mask of its own, the kernel has them already."""
        known = [counts for own, counts in vars(self).get("_counted", ()) if own is mask]
        return known[0] if known else mask.sum(axis=2)

    def at_layer(self, table: ArrayLike) -> Array:
        """This layer's entry of a table that has one for each layer, or one for all."""
        table = jnp.asarray(table)
        if len(table) not in (1, self.layers):
            raise InputError(
                f"the gate has figures for {len(table)} layers, but {self.layers} have experts"
            )
        return table[self.layer if len(table) > 1 else 0]


class Gate(Parameters):
    """The base of all gates. Fields are array parameters; `__call__` is the rule.

    Set `needs_norms` to receive `Candidates.activation_norms`, or `needs_neurons` to receive
    `activations` and `neuron_errors`. Base gate and up then run for all K experts before the gate.

    A gate with state has `init` and `update` in place of `__call__`. Both see one token, so T is 1.
    """

    needs_norms: ClassVar[bool] = False
    needs_neurons: ClassVar[bool] = False

    def __call__(self, candidates: Candidates) -> Int[Array, "T K"] | Bool[Array, "T K *I"]:
        """Returns SKIP, BASE or REFINE for each expert, or a mask of the ones to refine.

        With `needs_neurons`, it may return a mask of the neurons to refine instead.
        """
        if self.has_state:
            raise GateError(
                f"{type(self).__name__} has state, so a gate that wraps it needs init and update"
            )
        raise GateError(f"{type(self).__name__} must define __call__, or both init and update")

    def init(self, candidates: Candidates) -> Any:
        """A sequence's state in one layer, as a pytree, given its first token there."""
        raise GateError(f"{type(self).__name__} needs init(candidates), which returns a state")

    def update(self, candidates: Candidates, state: Any) -> tuple[Array, Any]:
        """What `__call__` would return, and the state for the next token in this layer."""
        raise GateError(
            f"{type(self).__name__} has init, so it needs update(candidates, state), which returns"
            " (actions, state)"
        )

    @property
    def has_state(self) -> bool:
        return type(self).init is not Gate.init or type(self).update is not Gate.update

    def norm_thresholds(self, candidates: Candidates) -> Float[Array, "T K"] | None:
        """If the rule is to refine each expert whose own norm reaches a bound: those bounds.

        With `needs_neurons`, they are bounds on each neuron's error. On a mesh they travel with the
        token, which saves an exchange.
        """
        return None


class Decision(NamedTuple):
    """An expert counts as refined if any of its neurons is."""

    actions: Int[Array, "T K"]
    neurons: Bool[Array, "T K I"] | None = None
    shares: Float[Array, "T K"] | None = None  # Of each expert's neurons.

    @classmethod
    def of_neurons(
        cls, mask: Bool[Array, "T K I"], counts: Int[Array, "T K"], live: Bool[Array, "T K"]
    ) -> Self:
        counts *= live
        actions = jnp.where(counts > 0, REFINE, BASE * live).astype(jnp.int8)
        return cls(actions, mask, counts / np.float32(mask.shape[2]))

    @property
    def amounts(self) -> Array:
        return self.actions == REFINE if self.shares is None else self.shares


class Function(Gate):
    """Makes a gate of a function or a module of `Candidates`, or of `Candidates` and a level."""

    rule: Callable[..., Array]
    level: ArrayLike | None

    @property
    def needs_norms(self) -> bool:  # type: ignore[override]
        return getattr(self.rule, "needs_norms", False)

    @property
    def needs_neurons(self) -> bool:  # type: ignore[override]
        return getattr(self.rule, "needs_neurons", False)

    def __call__(self, candidates: Candidates) -> Array:
        return self.rule(candidates) if self.level is None else self.rule(candidates, self.level)


def as_gate(gate: Gate | Callable[..., Array]) -> Gate:
    if isinstance(gate, Gate):
        return gate
    if not callable(gate) or isinstance(gate, type):
        raise InputError(f"a gate is a name, an instance of Gate or a function, not {gate!r}")
    _, *others = inspect.signature(gate).parameters.values()
    if not others or (others[0].name != "level" and others[0].default is not others[0].empty):
        return Function(as_pytree(gate), None)
    default = others[0].default
    return Function(as_pytree(gate), 1.0 if default is others[0].empty else float(default))


def with_measurements(node: T, source: Callable[[str], Any]) -> T:
    """Fills in each measured field that is None, in a gate and its parts."""
    if type(node) is tuple:
        return cast(T, tuple(with_measurements(each, source) for each in cast(tuple, node)))
    if not isinstance(node, Parameters):
        return node
    changes = {}
    for name in node._fields:
        value = getattr(node, name)
        if name in ("layer_kl", "gains", "layer_gains") and value is None:
            changes[name] = source(name)
        else:
            changes[name] = with_measurements(value, source)
    return cast(T, node.replace(**changes))


def with_plain_numbers(node: T) -> T:
    """Gives numbers one type each, since 0.3, float32(0.3) and a level of 1 would each compile."""

    def plain(leaf: Any) -> Any:
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    node = jax.tree.map(plain, node)
    if isinstance(node, Parameters) and isinstance(level := getattr(node, "level", None), int):
        return cast(T, node.replace(level=float(level)))
    return node


def measured(value: ArrayLike | None, user: str) -> Array:
    if value is None:
        raise InputError(
            f"{user} needs measurements: pass the gate to `model.gate` or `moejax.fit`"
        )
    return jnp.asarray(value)


def as_pytree(function: Callable[..., Array]) -> Callable[..., Array]:
    """Lets a plain function be an argument of a jitted one. Callable pytrees pass unchanged."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    is_opaque = is_leaf and jax.tree.leaves(function)
    return jax.tree_util.Partial(function) if is_opaque else function


def decide(gate: Gate, candidates: Candidates) -> Decision:
    """Runs a gate. The actions are int8, and padding is skipped."""
    return interpret(gate(candidates), candidates, lambda: gate(candidates))


def interpret(result: Any, candidates: Candidates, again: Callable[[], Any]) -> Decision:
    """What a gate's result means. `again` computes it once more, to show what it can be."""
    actions, each_neuron = _checked(result, candidates, again), candidates.activations
    live = jnp.broadcast_to(candidates.sequence[:, None] >= 0, candidates.experts.shape)
    if actions.ndim == 3:
        return Decision.of_neurons(actions, candidates.count(actions), live)
    if actions.dtype == bool:
        actions = jnp.where(actions, REFINE, BASE)
    decision = Decision(jnp.where(live, actions, SKIP).astype(jnp.int8))
    if each_neuron is None:
        return decision
    return decision._replace(shares=decision.amounts.astype(jnp.float32))


def _checked(result: Any, candidates: Candidates, again: Callable[[], Any]) -> Array:
    """The result, once it is known to be a mask or actions."""
    shape, neurons = candidates.experts.shape, candidates.activations
    expected = f"a gate must return a mask of booleans, or SKIP, BASE and REFINE, of shape {shape}"
    if neurons is not None:
        expected += f", or a mask of booleans of shape {neurons.shape}"
    try:
        array = jnp.asarray(result)
    except (TypeError, ValueError):
        raise GateError(f"{expected}, not {type(result).__name__}") from None
    if array.dtype == bool and array.shape in (shape, getattr(neurons, "shape", None)):
        return array
    if array.shape != shape or not jnp.issubdtype(array.dtype, jnp.integer):
        advice = "; a mask of neurons takes needs_neurons" * (array.ndim == 3 and neurons is None)
        raise GateError(f"{expected}, not {array.dtype} of shape {array.shape}{advice}")
    values, is_cast = possible_values(lambda: jnp.asarray(again()))
    meaning = "0 and 1 mean SKIP and BASE, and so refine nothing"
    if is_cast:
        raise GateError(f"{expected}, not a mask of {array.dtype}, in which {meaning}")
    if values and (strange := values - {SKIP, BASE, REFINE}):
        warnings.warn(f"{expected}, and this one can return {min(strange)}", stacklevel=2)
    if values == {SKIP, BASE}:
        message = f"a gate returns only 0 and 1; for a mask return booleans, since {meaning}"
        warnings.warn(message, stacklevel=2)
    return array
