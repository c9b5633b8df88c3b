"""What a store of some architecture and recipe holds, from shapes alone."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moejax.models.architecture import Architecture, StackShape
from moejax.resplit.formats import Layout
from moejax.resplit.recipe import Recipe


class Stored(NamedTuple):
    """One stack in a store. A split stack of the model becomes two."""

    stack: StackShape
    layout: Layout | None  # None for float32.

    @property
    def shape(self) -> tuple[int, ...]:
        entry = (self.layout.tiles, self.layout.tile_bytes) if self.layout else self.stack.shape
        return self.stack.count, *entry

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.layout else np.float32)

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.stack.count * self.entry_bytes

    @property
    def is_expert(self) -> bool:
        return self.stack.kind == "expert"


def contents(architecture: Architecture, recipe: Recipe) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for name, stack in architecture.stacks.items():
        layouts = {name: None} if stack.kind == "float" else recipe.layouts(name, *stack.shape)
        stored |= {each: Stored(stack, layout) for each, layout in layouts.items()}
    return stored


def writing_bytes(stored: Mapping[str, Stored]) -> int:
    """The most that writing has on disk: dense weights are there twice while Orbax saves them."""
    return sum(each.nbytes * (1 if each.is_expert else 2) for each in stored.values())
