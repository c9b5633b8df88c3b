"""Models with random weights at any shape, for checks and benchmarks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moejax.models.architecture import Architecture, GroupedQuery, RoutedExperts
from moejax.models.backend import Backend, ExpertPool
from moejax.models.rotary import Rotary
from moejax.resplit.formats import Layout, Packed
from moejax.resplit.synthetic import random_matrices

_DISTINCT = 3  # Further experts repeat these; their copies are still different memory.


def plain_architecture(width: int, experts: RoutedExperts, depth: int) -> Architecture:
    """The given experts, with as little around them as a model can have."""
    attention = GroupedQuery(heads=2, kv_heads=1, head_dim=64, scale=0.125, rotary=Rotary(64, 1e4))
    return Architecture(256, width, depth, 1024, attention, experts, 1e-6, tied_head=True)


def random_dense(architecture: Architecture, layouts: Mapping[str, Layout]) -> dict[str, Any]:
    """As `SplitStore.read_dense` gives them."""
    weights: dict[str, Any] = {}
    for seed, (name, stack) in enumerate(architecture.stacks.items()):
        if stack.kind == "dense":
            weights[name] = Packed(random_matrices(layouts[name], stack.count, seed), layouts[name])
        elif stack.kind == "float":
            noise = np.random.default_rng(seed).standard_normal((stack.count, *stack.shape))
            weights[name] = np.float32(noise / np.sqrt(stack.columns) + (not stack.parts))
    return weights


def write_experts(folder: Path, layouts: Mapping[str, Layout], count: int) -> None:
    for seed, (name, layout) in enumerate(_experts(layouts).items()):
        matrices = random_matrices(layout, _DISTINCT, seed, 0.3 if "residual" in name else 1)
        with (folder / name).open("wb") as file:
            for index in range(count):
                matrices[index % _DISTINCT].tofile(file)
            os.fsync(file.fileno())  # Or writing back would disturb a benchmark.


def map_experts(folder: Path, layouts: Mapping[str, Layout], backend: Backend) -> ExpertPool:
    stacks = _experts(layouts).items()
    return ExpertPool(**{name: backend.map_experts(folder / name, each) for name, each in stacks})


def _experts(layouts: Mapping[str, Layout]) -> dict[str, Layout]:
    return {name: each for name, each in layouts.items() if name in ExpertPool.__annotations__}
