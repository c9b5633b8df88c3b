"""What a layer does in one step, besides multiplying by weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from moejax.models.architecture import Architecture, GroupedQuery, Latent
from moejax.models.mixers import Mixer
from moejax.models.mixers.compressed import Compressed
from moejax.models.mixers.delta_rule import DeltaRule
from moejax.models.mixers.indexers import Selection
from moejax.models.shapes import UNLIMITED


class Work(NamedTuple):
    attention_products: float  # Of queries and keys, or of weights and values. An indexer's too.
    recurrent_values: float  # Updates of one value of a fixed-size state.
    state_bytes: float  # Read from memory.
    values: float  # That enter or leave a matrix, and so are normed, rounded, turned or added.
    calls: int  # One for each weight, with the small steps around it.


class _Scan(NamedTuple):
    """A pass over pages, in which a token sees up to `most` entries."""

    products: int  # For each entry,
    width: int  # which has so many values.
    most: int = UNLIMITED
    stride: int = 1


def layer_work(architecture: Architecture, layer: int, tokens: int, before: int) -> Work:
    """For so many tokens of one sequence, which follow `before` others."""
    mixer, lengths = architecture.mixers[layer], before + 1 + np.arange(tokens)
    products = state_bytes = recurrent = values = 0
    for scan in _scans(mixer):
        seen = np.minimum(lengths // scan.stride, scan.most)
        products += scan.products * int(seen.sum())
        state_bytes += 2 * scan.width * int(min(seen.sum(), lengths[-1] // scan.stride))
    if isinstance(mixer, DeltaRule):
        matrices = mixer.value_heads * mixer.key_dim * mixer.value_dim
        recurrent, state_bytes = tokens * matrices, 4 * matrices
    stacks = [stack for stack in architecture.stacks.values() if layer in stack.layers]
    for stack in stacks:
        if stack.parts and stack.kind in ("dense", "float"):
            values += stack.per_layer * sum(stack.shape)
        elif stack.kind == "expert":
            values += architecture.experts.per_token * len(stack.parts) * architecture.experts.width
    return Work(products, recurrent, state_bytes, tokens * values, len(stacks))


def _scans(mixer: Mixer) -> Iterator[_Scan]:
    chosen = mixer.indexer.most if mixer.indexer else UNLIMITED
    selection: Selection | None = getattr(mixer.indexer or mixer, "selection", None)
    if selection:
        size = selection.head_dim
        yield _Scan(selection.heads * size, size, stride=selection.block)
    if isinstance(mixer, GroupedQuery):
        both = 2 * mixer.head_dim
        yield _Scan(mixer.heads * both, mixer.kv_heads * both, min(mixer.window, chosen))
    elif isinstance(mixer, Latent):
        width = mixer.rank + mixer.rotary.width
        yield _Scan(mixer.heads * (width + mixer.rank), width, chosen)
    elif isinstance(mixer, Compressed):
        window = _Scan(2 * mixer.heads * mixer.head_dim, mixer.head_dim, mixer.window)
        yield window
        if mixer.block:
            most = selection.count if selection else UNLIMITED
            yield window._replace(most=most, stride=mixer.block)
    else:
        assert isinstance(mixer, DeltaRule), f"no work is known for {mixer}"
