"""The weights that can be tuned, as NNX variables, and whether any weight has been replaced."""

import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np
import xxhash
from flax import nnx

from moejax.models.architecture import Architecture
from moejax.models.backend import Weights


def with_params(architecture: Architecture, stacks: Mapping[str, Weights]) -> dict[str, Any]:
    """Float stacks become `nnx.Param`s, except those that a store derives from others."""

    def wrapped(name: str, stack: Weights) -> Any:
        is_float = jax.dtypes.issubdtype(getattr(stack, "dtype", bool), np.floating)
        return nnx.Param(stack) if is_float and name in architecture.stacks else stack

    return {name: wrapped(name, stack) for name, stack in without_params(stacks).items()}


def without_params(stacks: Mapping[str, Any]) -> dict[str, Weights]:
    return {n: s.get_raw_value() if type(s) is nnx.Param else s for n, s in stacks.items()}


class PlainWeights(MutableMapping[str, Weights]):
    """A view of what `with_params` made, through which its values are read and replaced."""

    def __init__(self, architecture: Architecture, held: dict[str, Any]) -> None:
        self._architecture, self._held = architecture, held

    def __getitem__(self, name: str) -> Weights:
        return without_params(self._held)[name]

    def __setitem__(self, name: str, stack: Weights) -> None:
        self._held.update(with_params(self._architecture, {name: stack}))

    def __delitem__(self, name: str) -> None:
        del self._held[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __or__(self, others: Mapping[str, Weights]) -> dict[str, Weights]:
        return {**self, **others}


jax.tree_util.register_pytree_node(
    PlainWeights, lambda weights: ([dict(weights)], None), lambda _, children: children[0]
)


class Originals:
    """Knows a pytree's arrays without keeping them alive."""

    def __init__(self, tree: Any) -> None:
        self._arrays = {path: weakref.ref(leaf) for path, leaf in _leaves(tree).items()}

    def replaced_in(self, tree: Any) -> dict[str, str]:
        """A hash of each array that is not the original one, by its place."""
        return {
            path: xxhash.xxh3_128_hexdigest(np.ravel(leaf).view(np.uint8).data)
            for path, leaf in _leaves(tree).items()
            if path not in self._arrays or self._arrays[path]() is not leaf
        }


def _leaves(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
