"""A model's shape and constants, and the weights and state that follow from them."""

import dataclasses
import functools
import math
from typing import NamedTuple

from moejax.models.activation import SWIGLU, Activation
from moejax.models.mixers import Mixer
from moejax.models.mixers.attention import GroupedQuery
from moejax.models.mixers.latent import Latent
from moejax.models.mixture import RoutedExperts, feed_forward_stacks
from moejax.models.router import Router
from moejax.models.shapes import StackShape, StateShape, merge_layer_shapes, vectors

__all__ = ["Architecture", "GroupedQuery", "Latent", "LayerKind", "RoutedExperts", "Router"]


class LayerKind(NamedTuple):
    """Layers of one kind run the same program, on weights of their own."""

    mixer: Mixer
    sparse: bool  # Whether it has experts.


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    context: int
    mixers: tuple[Mixer, ...]  # One for each layer.
    experts: RoutedExperts
    norm_epsilon: float
    tied_head: bool
    dense_layers: tuple[int, ...] = ()  # These have one block of `dense_width`, and no experts.
    dense_width: int = 0
    activation: Activation = SWIGLU
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0

    @property
    def depth(self) -> int:
        return len(self.mixers)

    @functools.cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(LayerKind(m, n not in self.dense_layers) for n, m in enumerate(self.mixers))

    @functools.cached_property
    def sparse_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer, kind in enumerate(self.kinds) if kind.sparse)

    @functools.cached_property
    def stacks(self) -> dict[str, StackShape]:
        """Every weight of the model, by the name that families and stores use."""
        width, dense = self.width, feed_forward_stacks("dense_", self.width, self.dense_width)
        layers = merge_layer_shapes(
            vectors(attention_norm=width)
            | mixer.stacks(width)
            | vectors(feed_forward_norm=width)
            | (self.experts.stacks(width) if sparse else dense)
            for mixer, sparse in self.kinds
        )
        vocabulary = StackShape("dense", (self.vocabulary,), width)
        head = {} if self.tied_head else {"head": vocabulary}
        return {"embedding": vocabulary} | layers | vectors(final_norm=width) | head

    @functools.cached_property
    def states(self) -> dict[str, StateShape]:
        """What the mixers keep for each sequence, by its name in a `Cache`."""
        return merge_layer_shapes(mixer.states() for mixer in self.mixers)

    @functools.cached_property
    def windows(self) -> list[int]:
        """Of the states. Those with the same one are allotted together."""
        return sorted({state.window for state in self.states.values()})

    @property
    def head(self) -> str:
        """The stack that makes logits."""
        return "embedding" if self.tied_head else "head"

    @property
    def parameters(self) -> int:
        return sum(stack.count * math.prod(stack.shape) for stack in self.stacks.values())

    def problem(self) -> str | None:
        """Why a model of this shape cannot run, if it cannot."""
        empty = None if self.sparse_layers else f"none of the {self.depth} layers has experts"
        problems = *(mixer.problem() for mixer in self.mixers), empty, self.experts.problem()
        return next(filter(None, problems), None)

    def single_layer(self, layer: int) -> "Architecture":
        """A model of that one layer. Layers that are alike give equal ones."""
        dense = (0,) if layer in self.dense_layers else ()
        return dataclasses.replace(self, mixers=(self.mixers[layer],), dense_layers=dense)
