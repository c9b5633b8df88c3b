"""What a layer does in one step, besides multiplying by weights."""

from typing import NamedTuple

import numpy as np

from moejax.models.architecture import Architecture
from moejax.models.mixers.delta_rule import DeltaRule


class Work(NamedTuple):
    attention_products: float  # Of queries and keys, or of weights and values. An indexer's too.
    recurrent_values: float  # Updates of one value of a fixed-size state.
    state_bytes: float  # Read from memory.
    values: float  # That enter or leave a matrix, and so are normed, rounded, turned or added.
    calls: int  # One for each weight, with the small steps around it.


def layer_work(architecture: Architecture, layer: int, tokens: int, before: int) -> Work:
    """For so many tokens of one sequence, which follow `before` others."""
    mixer, lengths = architecture.mixers[layer], before + 1 + np.arange(tokens)
    products = state_bytes = recurrent = values = 0
    for scan in mixer.scans():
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
