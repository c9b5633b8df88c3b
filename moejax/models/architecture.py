"""A model's shape and constants, and the stacks of weights that follow from them."""

import dataclasses
import itertools
from typing import Literal, NamedTuple


@dataclasses.dataclass(frozen=True)
class GroupedQuery:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope_theta: float


@dataclasses.dataclass(frozen=True)
class RoutedExperts:
    """SwiGLU experts, mixed by the softmax of each token's `per_token` largest router logits."""

    count: int
    per_token: int
    width: int
    shared_width: int = 0  # Of a SwiGLU that every token takes besides.


class Run(NamedTuple):
    """Consecutive layers of one kind. `first_of_kind` counts only layers of that kind."""

    sparse: bool
    first: int
    first_of_kind: int
    length: int


@dataclasses.dataclass(frozen=True)
class StackShape:
    """One weight of every layer that has it, or of every expert, stacked along a first axis.

    `parts` are the rows of the projections that are joined in it; a norm's gains have none.
    """

    kind: Literal["float", "dense", "expert"]
    layers: tuple[int | None, ...]  # (None,) for a weight outside the layers.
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


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    depth: int
    context: int
    attention: GroupedQuery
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
        width, experts, attention = self.width, self.experts, self.attention
        every, sparse, dense = tuple(range(self.depth)), self.sparse_layers, self.dense_layers
        shared = sparse if experts.shared_width else ()
        queries, keys = (n * attention.head_dim for n in (attention.heads, attention.kv_heads))
        vocabulary = StackShape("dense", (None,), (self.vocabulary,), width)
        stacks = {
            "embedding": vocabulary,
            "attention_norm": StackShape("float", every, (), width),
            "qkv": StackShape("dense", every, (queries, keys, keys), width),
            "attention_out": StackShape("dense", every, (width,), queries),
            "feed_forward_norm": StackShape("float", every, (), width),
            "dense_gate_up": StackShape("dense", dense, (self.dense_width,) * 2, width),
            "dense_down": StackShape("dense", dense, (width,), self.dense_width),
            "shared_gate_up": StackShape("dense", shared, (experts.shared_width,) * 2, width),
            "shared_down": StackShape("dense", shared, (width,), experts.shared_width),
            "router": StackShape("float", sparse, (experts.count,), width),
            "gate_up": StackShape("expert", sparse, (experts.width,) * 2, width, experts.count),
            "down": StackShape("expert", sparse, (width,), experts.width, experts.count),
            "final_norm": StackShape("float", (None,), (), width),
        } | ({} if self.tied_head else {"head": vocabulary})
        return {name: stack for name, stack in stacks.items() if stack.count}
