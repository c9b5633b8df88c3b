"""Mixers: the part of a layer through which a token learns of the tokens before it."""

from typing import Any, Protocol

from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.mixers.indexers import Indexer
from moejax.models.shapes import Scan, StackShape, StateShape


class Mixer(Protocol):
    """A frozen dataclass of sizes and constants. Layers with equal ones share their program."""

    @property
    def variant(self) -> str:
        """Unless empty, it keeps its stacks and states apart from others of the same names."""

    @property
    def indexer(self) -> Indexer | None:
        """What chooses the positions that it attends to."""

    def stacks(self, width: int) -> dict[str, StackShape]:
        """Its weights, by the names that families and stores use."""

    def states(self) -> dict[str, StateShape]:
        """What it keeps for each sequence."""

    def scans(self) -> list[Scan]:
        """How it reads its pages, from which time and memory are planned."""

    def problem(self) -> str | None:
        """Why it cannot run with these sizes, if it cannot."""

    def prepare(self, batch: Batch) -> Any:
        """What all its layers share in a step."""

    def __call__(
        self, layer: Layer, x: Inputs, cache: Cache, batch: Batch, prepared: Any
    ) -> tuple[Float[Array, "T D"], Cache]: ...
