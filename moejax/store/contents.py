"""What a store of some architecture and recipe holds, from shapes alone."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from moejax.models.architecture import Architecture, StackShape
from moejax.models.head import LEAST_VOCABULARY
from moejax.models.tables import row_words
from moejax.resplit.formats import Layout
from moejax.resplit.recipe import Recipe
from moejax.resplit.records import RecordLayout

SPLIT_HEAD = "head_base", "head_mean"


class Stored(NamedTuple):
    """One stack in a store. A split stack of the model becomes two."""

    stack: StackShape
    layout: Layout | RecordLayout | None  # None unless it is packed.
    halved: bool = False  # Whether those are the bits of bfloat16, and not float32.

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_table:
            return self.stack.count, self.stack.shape[0], row_words(self.stack.columns)
        entry = (self.layout.tiles, self.layout.tile_bytes) if self.layout else self.stack.shape
        return self.stack.count, *entry

    @property
    def dtype(self) -> np.dtype:
        if self.stack.kind in ("integer", "table"):
            return np.dtype(np.uint32)
        return np.dtype(np.uint8 if self.layout else np.uint16 if self.halved else np.float32)

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.stack.count * self.entry_bytes

    @property
    def is_expert(self) -> bool:
        return self.stack.kind == "expert"

    @property
    def is_table(self) -> bool:
        return self.stack.kind == "table"

    @property
    def has_own_file(self) -> bool:
        """The others are arrays in Orbax."""
        return self.is_expert or self.is_table


def contents(architecture: Architecture, recipe: Recipe) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for name, stack in architecture.stacks.items():
        if stack.kind == "dense":
            stored[name] = Stored(stack, recipe.layouts(name, *stack.shape)[name])
        elif stack.kind != "expert":
            stored[name] = Stored(stack, None)
    width, inner = architecture.width, architecture.experts.width
    for name, layout in recipe.expert_layouts(width, inner).items():
        parts = {"gate_up": (inner,) * 2, "down": (width,), "neurons": (inner,) * 3}
        [own] = [each for start, each in parts.items() if name.startswith(start)]
        shape = {"parts": own, "columns": inner if name.startswith("down") else width}
        stored[name] = Stored(dataclasses.replace(architecture.stacks["down"], **shape), layout)  # type: ignore[arg-type]
    splits = recipe.split_head and architecture.vocabulary >= LEAST_VOCABULARY
    head = recipe.layouts("head_base", architecture.vocabulary, width) if splits else {}
    return stored | derived(
        architecture, {name: each.layout for name, each in stored.items()} | head
    )


def derived(architecture: Architecture, layouts: Mapping[str, Any]) -> dict[str, Stored]:
    """What a store with these packed stacks has beside the model's own weights."""
    stored = {}
    if "neurons" in layouts:
        stack = dataclasses.replace(architecture.stacks["down"], kind="float", parts=(3,))
        stored["error_factors"] = Stored(stack, None, halved=True)
    if "head_base" in layouts:
        stored["head_base"] = Stored(architecture.stacks["embedding"], layouts["head_base"])
        stored["head_mean"] = Stored(StackShape("float", (1,), architecture.width), None)
    return stored


def writing_bytes(stored: Mapping[str, Stored]) -> int:
    """The most that writing has on disk: dense weights are there twice while Orbax saves them."""
    return sum(each.nbytes * (1 if each.has_own_file else 2) for each in stored.values())
