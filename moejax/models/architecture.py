"""A model's shape and constants, and the stacks of weights that follow from them."""

import dataclasses
import itertools
import math
from typing import ClassVar, Literal, NamedTuple

from moejax.models.rotary import Rotary

Layers = tuple[int | None, ...]  # (None,) for a weight outside the layers.


@dataclasses.dataclass(frozen=True)
class StackShape:
    """One weight of every layer that has it, or of every expert or head, along a first axis.

    `parts` are the rows of the projections that are joined in it; gains and biases have none.
    """

    kind: Literal["float", "dense", "expert"]
    layers: Layers
    parts: tuple[int, ...]
    columns: int
    per_layer: int = 1

    @property
    def count(self) -> int:
        return len(self.layers) * self.per_layer

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one entry."""
        return (sum(self.parts), self.columns) if self.parts else (self.columns,)

    def indices(self, layer: int | None) -> range:
        """The entries that belong to a layer."""
        if layer not in self.layers:
            return range(0)
        first = self.layers.index(layer) * self.per_layer
        return range(first, first + self.per_layer)


def _vector(layers: Layers, size: int, present: object = True) -> StackShape:
    return StackShape("float", layers if present else (), (), size)


@dataclasses.dataclass(frozen=True)
class GroupedQuery:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary
    bias: bool = False  # Of queries, keys and values.
    out_bias: bool = False
    norms: Literal["head", "projection"] | None = None  # What RMSNorms of queries and keys span.
    clip: float | None = None
    windows: tuple[int, ...] = ()  # If any layer's slides: the positions that each layer sees.

    planes: ClassVar[int] = 2  # The cache holds keys and values.
    BIASES: ClassVar = ("query_bias", "key_bias", "value_bias", "attention_out_bias")

    def stacks(self, layers: Layers, width: int) -> dict[str, StackShape]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        by_head = self.norms == "head"
        return {
            "qkv": StackShape("dense", layers, (queries, keys, keys), width),
            "query_bias": _vector(layers, queries, self.bias),
            "key_bias": _vector(layers, keys, self.bias),
            "value_bias": _vector(layers, keys, self.bias),
            "query_norm": _vector(layers, self.head_dim if by_head else queries, self.norms),
            "key_norm": _vector(layers, self.head_dim if by_head else keys, self.norms),
            "attention_out": StackShape("dense", layers, (width,), queries),
            "attention_out_bias": _vector(layers, width, self.out_bias),
        }


@dataclasses.dataclass(frozen=True)
class Latent:
    """Keys and values come from one latent of `rank` values, and one rotary key for all heads."""

    heads: int
    rank: int
    query_rank: int | None
    key_dim: int  # Besides the rotary part.
    value_dim: int
    scale: float
    rotary: Rotary
    interleaved: bool = True  # Whether the rotary pairs are neighbours.
    bias: bool = False

    kv_heads: ClassVar[int] = 1
    planes: ClassVar[int] = 1  # The cache holds entries that serve as both keys and values.
    windows: ClassVar[tuple[int, ...]] = ()
    BIASES: ClassVar = ("query_latent_bias", "latent_bias", "attention_out_bias")

    @property
    def head_dim(self) -> int:
        """Of an entry in the cache."""
        return self.rotary.width + self.rank

    def stacks(self, layers: Layers, width: int) -> dict[str, StackShape]:
        queries, rank = self.heads * (self.key_dim + self.rotary.width), self.query_rank or 0
        compressed, direct = (layers, ()) if rank else ((), layers)
        return {
            "query_and_latent": StackShape("dense", direct, (queries, self.head_dim), width),
            "latents": StackShape("dense", compressed, (rank, self.head_dim), width),
            "query_latent_bias": _vector(compressed, rank, self.bias),
            "query_latent_norm": _vector(compressed, rank),
            "query_up": StackShape("dense", compressed, (queries,), rank),
            "latent_bias": _vector(layers, self.head_dim, self.bias),
            "latent_norm": _vector(layers, self.rank),
            "key_up": StackShape("dense", layers, (self.rank,), self.key_dim, self.heads),
            "value_up": StackShape("dense", layers, (self.value_dim,), self.rank, self.heads),
            "attention_out": StackShape("dense", layers, (width,), self.heads * self.value_dim),
            "attention_out_bias": _vector(layers, width, self.bias),
        }


@dataclasses.dataclass(frozen=True)
class Router:
    """Scores experts by a softmax or, with a bias on the choice, by sigmoids."""

    sigmoid: bool = False
    renormalise: bool = True  # So that the chosen experts' scores sum to 1,
    scale: float = 1.0  # before this multiplies them.
    groups: int = 1  # Of consecutive experts. A token chooses only within its best `kept_groups`.
    kept_groups: int = 1


@dataclasses.dataclass(frozen=True)
class RoutedExperts:
    """SwiGLU experts, of which each token takes `per_token`."""

    count: int
    per_token: int
    width: int
    shared_width: int = 0  # Of a SwiGLU that every token takes besides,
    shared_gate: bool = False  # perhaps weighted by a sigmoid of its own.
    router: Router = Router()

    def stacks(self, layers: Layers, width: int) -> dict[str, StackShape]:
        shared = layers if self.shared_width else ()
        return {
            "shared_gate_up": StackShape("dense", shared, (self.shared_width,) * 2, width),
            "shared_down": StackShape("dense", shared, (width,), self.shared_width),
            "shared_gate": StackShape("float", shared if self.shared_gate else (), (1,), width),
            "router": StackShape("float", layers, (self.count,), width),
            "router_bias": _vector(layers, self.count, self.router.sigmoid),
            "gate_up": StackShape("expert", layers, (self.width,) * 2, width, self.count),
            "down": StackShape("expert", layers, (width,), self.width, self.count),
        }


class Run(NamedTuple):
    """Consecutive layers of one kind. `first_of_kind` counts only layers of that kind."""

    sparse: bool
    first: int
    first_of_kind: int
    length: int


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    depth: int
    context: int
    attention: GroupedQuery | Latent
    experts: RoutedExperts
    norm_epsilon: float
    tied_head: bool
    dense_layers: tuple[int, ...] = ()  # These have one SwiGLU of `dense_width`, and no experts.
    dense_width: int = 0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_divisor: float = 1.0

    @property
    def sparse_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.depth) if layer not in self.dense_layers)

    @property
    def runs(self) -> list[Run]:
        runs, seen = [], {False: 0, True: 0}
        kinds = (layer not in self.dense_layers for layer in range(self.depth))
        for sparse, layers in itertools.groupby(kinds):
            runs.append(Run(sparse, sum(seen.values()), seen[sparse], len(list(layers))))
            seen[sparse] += runs[-1].length
        return runs

    @property
    def stacks(self) -> dict[str, StackShape]:
        """Every weight of the model, by the name that families and stores use."""
        width, every, dense = self.width, tuple(range(self.depth)), self.dense_layers
        vocabulary = StackShape("dense", (None,), (self.vocabulary,), width)
        stacks = {
            "embedding": vocabulary,
            "attention_norm": _vector(every, width),
            **self.attention.stacks(every, width),
            "feed_forward_norm": _vector(every, width),
            "dense_gate_up": StackShape("dense", dense, (self.dense_width,) * 2, width),
            "dense_down": StackShape("dense", dense, (width,), self.dense_width),
            **self.experts.stacks(self.sparse_layers, width),
            "final_norm": _vector((None,), width),
        } | ({} if self.tied_head else {"head": vocabulary})
        return {name: stack for name, stack in stacks.items() if stack.count}

    @property
    def parameters(self) -> int:
        return sum(stack.count * math.prod(stack.shape) for stack in self.stacks.values())

    def alone(self, layer: int) -> "Architecture":
        """A model of that one layer. Layers that are alike give equal ones."""
        attention = self.attention
        if isinstance(attention, GroupedQuery):
            attention = dataclasses.replace(attention, windows=attention.windows[layer : layer + 1])
        dense = (0,) if layer in self.dense_layers else ()
        return dataclasses.replace(self, depth=1, attention=attention, dense_layers=dense)
