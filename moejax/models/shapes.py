"""The shapes of what a layer holds: stacks of weights, and state for each sequence."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

Layers = tuple[int | None, ...]  # (None,) for a weight outside the layers.
PAGE = 128  # Positions.
FIXED, UNLIMITED = 0, 2**31 - 1  # The windows of a fixed-size state, and of full attention.


@dataclasses.dataclass(frozen=True)
class StackShape:
    """One weight of every layer that has it, or of every expert or head, along a first axis.

    `parts` are the rows of the projections that are joined in it; gains and biases have none.
    A store packs "dense" and "expert" matrices into few bits, and keeps a "table" in a file apart.
    """

    kind: Literal["float", "integer", "dense", "expert", "table"]
    parts: tuple[int, ...]
    columns: int
    per_layer: int = 1
    layers: Layers = (None,)
    below: int = 0  # What integers are less than. Past 2³², each takes a low and a high word.

    @property
    def count(self) -> int:
        return len(self.layers) * self.per_layer

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one entry."""
        columns = self.columns * (2 if self.below > 2**32 else 1)
        return (sum(self.parts), columns) if self.parts else (columns,)

    @property
    def is_plain(self) -> bool:
        """Whether it is small, and stored as it is."""
        return self.kind in ("float", "integer")

    def indices(self, layer: int | None) -> range:
        """The entries that belong to a layer."""
        if layer not in self.layers:
            return range(0)
        first = self.layers.index(layer) * self.per_layer
        return range(first, first + self.per_layer)


@dataclasses.dataclass(frozen=True)
class Pages:
    """State that has an entry for each position, and so can be cut anywhere.

    A token reads `window` positions, its own included. Pages before those need not be kept.
    """

    heads: int
    planes: int  # Keys and values, or one entry that serves as both.
    widths: tuple[int, ...]  # Of the parts of an entry, which a kernel may pad one by one.
    window: int = UNLIMITED
    layers: Layers = ()
    stride: int = 1  # Positions that share an entry. The last of them writes it.
    ranked: bool = False  # Whether they are an indexer's keys, and not attended to.

    @property
    def rows(self) -> int:
        """Entries in a page."""
        return PAGE // self.stride


@dataclasses.dataclass(frozen=True)
class Fixed:
    """State of one size, which each token updates. Only a snapshot can bring an earlier back."""

    heads: int
    shape: tuple[int, int]
    layers: Layers = ()

    window: ClassVar[int] = FIXED


class Scan(NamedTuple):
    """A pass over pages, in which a token sees up to `most` entries."""

    products: int  # For each entry,
    width: int  # which has so many values.
    most: int = UNLIMITED
    stride: int = 1
    # What it holds for each token and entry: an indexer's score, or a place in a list.
    keeps: Literal["scores", "places"] | None = None


StateShape = Pages | Fixed
Shape = TypeVar("Shape", bound=Any)


def vectors(present: object = True, **sizes: int) -> dict[str, StackShape]:
    """Stacks of gains or biases, if the model has them."""
    return {name: StackShape("float", (), size) for name, size in sizes.items() if present}


def of_variant(name: str, variant: str) -> str:
    """Layers whose weights or states differ in shape keep them apart, under names like these."""
    return f"{name}__{variant}" if variant else name


def without_variant(name: str) -> str:
    return name.partition("__")[0]


def gate_state_name(width: int) -> str:
    """Of a cache's array that has so many values of a gate for each layer and sequence."""
    return of_variant("gate", str(width))


def merge_layer_shapes(each_layer: Iterable[Mapping[str, Shape]]) -> dict[str, Shape]:
    """Joins the shapes that layers have under one name, and notes which layers those are."""
    found: dict[str, tuple[Shape, list[int]]] = {}
    for layer, shapes in enumerate(each_layer):
        for name, shape in shapes.items():
            found.setdefault(name, (shape, []))[1].append(layer)
            assert found[name][0] == shape, f"layers differ in the shape of {name}"
    return {n: dataclasses.replace(s, layers=tuple(layers)) for n, (s, layers) in found.items()}
