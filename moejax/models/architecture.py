"""A model's shape and constants, and the weights and state that follow from them."""

import dataclasses
import functools
import math
from typing import NamedTuple

from moejax.models.activation import SWIGLU, Activation
from moejax.models.mixers import Mixer
from moejax.models.mixers.attention import GroupedQuery
from moejax.models.mixers.indexers import EarlierChoice
from moejax.models.mixers.latent import Latent
from moejax.models.mixture import RoutedExperts, feed_forward_stacks
from moejax.models.ngrams import Ngrams
from moejax.models.router import Router
from moejax.models.shapes import Fixed, StackShape, StateShape, merge_layer_shapes, of_variant
from moejax.models.streams import Single, Streams

__all__ = ["Architecture", "GroupedQuery", "Latent", "LayerKind", "RoutedExperts", "Router"]


class LayerKind(NamedTuple):
    """Layers of one kind run the same program, on weights of their own."""

    mixer: Mixer
    sparse: bool  # Whether it has experts,
    hashed: bool = False  # and whether a token's id decides which.
    ngrams: Ngrams | None = None

    @property
    def parts(self) -> tuple[Mixer | Ngrams, ...]:
        """Those that keep state."""
        return (self.ngrams, self.mixer) if self.ngrams else (self.mixer,)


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
    logits_cap: float | None = None  # c, for logits of c · tanh(x / c).
    streams: Streams = dataclasses.field(default_factory=Single)
    hashed_layers: tuple[int, ...] = ()
    ngrams: tuple[tuple[int, Ngrams], ...] = ()  # Each with the layer that it comes before.

    def __hash__(self) -> int:
        """Leaves out the layers, since caches ask for it at every step."""
        return hash((self.vocabulary, self.width, self.depth))

    @property
    def depth(self) -> int:
        return len(self.mixers)

    @functools.cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(
            LayerKind(
                m, n not in self.dense_layers, n in self.hashed_layers, dict(self.ngrams).get(n)
            )
            for n, m in enumerate(self.mixers)
        )

    @functools.cached_property
    def sparse_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer, kind in enumerate(self.kinds) if kind.sparse)

    @functools.cached_property
    def stacks(self) -> dict[str, StackShape]:
        """Every weight of the model, by the name that families and stores use."""
        layers = merge_layer_shapes(map(self._layer_stacks, self.kinds))
        vocabulary = StackShape("dense", (self.vocabulary,), self.width)
        head = {} if self.tied_head else {"head": vocabulary}
        return {"embedding": vocabulary} | layers | self.streams.final_stacks(self.width) | head

    def _layer_stacks(self, kind: LayerKind) -> dict[str, StackShape]:
        width, block = self.width, feed_forward_stacks("dense_", self.width, self.dense_width)
        if kind.sparse:
            block = self.experts.stacks(width, self.vocabulary * kind.hashed)
        own = {of_variant(n, p.variant): s for p in kind.parts for n, s in p.stacks(width).items()}
        first, second = (self.streams.stacks(half, width) for half in ("attention", "feed_forward"))
        return first | own | second | block

    @functools.cached_property
    def states(self) -> dict[str, StateShape]:
        """What the layers keep for each sequence, by its name in a `Cache`."""
        return merge_layer_shapes(
            {
                of_variant(n, part.variant): s
                for part in kind.parts
                for n, s in part.states().items()
            }
            for kind in self.kinds
        )

    def state(self, name: str) -> StateShape:
        """Of any array of a cache: one of `states`, or a gate's, whose name ends in its width."""
        if name in self.states:
            return self.states[name]
        return Fixed(1, (1, int(name.rpartition("_")[2])), self.sparse_layers)

    @property
    def reused_positions(self) -> int:
        """How many an indexer hands on to later layers, for each token."""
        reusing = (m.indexer.most for m in self.mixers if isinstance(m.indexer, EarlierChoice))
        return next(reusing, 0)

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
        first = next(filter(None, (mixer.indexer for mixer in self.mixers)), None)
        if isinstance(first, EarlierChoice):
            return "indexer_types makes a layer share the choice of an indexer before the first"
        parts = (part.problem() for kind in self.kinds for part in kind.parts)
        problems = *parts, empty, self.experts.problem()
        return next(filter(None, problems), None)

    def single_layer(self, layer: int) -> "Architecture":
        """A model of that one layer. Layers that are alike give equal ones."""
        mixer, sparse, hashed, ngrams = self.kinds[layer]
        return dataclasses.replace(
            self,
            mixers=(mixer,),
            dense_layers=() if sparse else (0,),
            hashed_layers=(0,) if hashed else (),
            ngrams=((0, ngrams),) if ngrams else (),
        )
