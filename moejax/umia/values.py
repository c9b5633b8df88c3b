"""Which integers a function can return, read from its program before it runs."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

_MOST = 16  # A longer list of values counts as unknown.
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "copy", "tile"}
_MOVES |= {"convert_element_type", "stop_gradient", "pvary"}
# Each element of the result is one of these operands'.
_CHOICES = {"select_n": slice(1, None), "concatenate": slice(None), "scatter": slice(0, 3, 2)}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"max": max, "min": min}
_ARITHMETIC |= {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Values(NamedTuple):
    known: frozenset[int] | None = None  # None if they depend on the data in some other way.
    is_cast: bool = False  # Whether they are booleans, at most converted to another type.


def possible_values(function: Callable[[], jax.Array]) -> Values:
    return _of_program(jax.make_jaxpr(function)(), [])[0]


def _of_program(program: Any, inputs: Sequence[Values]) -> list[Values]:
    found = dict(zip(program.jaxpr.invars, inputs, strict=True))
    found.update(zip(program.jaxpr.constvars, map(_of_constant, program.consts), strict=True))

    def read(variable: Any) -> Values:
        if variable.aval.dtype == bool:
            return Values(frozenset({0, 1}), is_cast=True)
        return _of_constant(variable.val) if isinstance(variable, Literal) else found[variable]

    for step in program.jaxpr.eqns:
        name, operands = step.primitive.name, list(map(read, step.invars))
        if name == "jit":
            results = _of_program(step.params["jaxpr"], operands)
        else:
            results = [_of_step(name, operands)] * len(step.outvars)
        found.update(zip(step.outvars, results, strict=True))
    return list(map(read, program.jaxpr.outvars))


def _of_step(name: str, operands: list[Values]) -> Values:
    if name in _MOVES:
        return operands[0]
    sets = [each.known or frozenset() for each in operands[_CHOICES.get(name, slice(None))]]
    if name in _CHOICES and all(sets):
        return _few(frozenset().union(*sets))
    # Two varying operands may exclude each other, as in 2 * heavy + light.
    if name in _ARITHMETIC and all(sets) and min(map(len, sets)) == 1:
        return _few(frozenset(itertools.starmap(_ARITHMETIC[name], itertools.product(*sets))))
    return Values()


def _of_constant(value: Any) -> Values:
    if isinstance(value, jax.core.Tracer) or not jax.dtypes.issubdtype(
        jax.dtypes.result_type(value), np.integer
    ):
        return Values()
    return _few(frozenset(np.unique(value).tolist()))


def _few(values: frozenset[int]) -> Values:
    return Values(values if len(values) <= _MOST else None)
