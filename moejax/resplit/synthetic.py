"""Random packed weights, for checks and benchmarks. Any bytes are valid codes."""

import math

import ml_dtypes
import numpy as np
from jaxtyping import UInt8

from moejax.resplit.formats import TILE_ROWS, Layout, assemble


def random_matrices(
    layout: Layout, count: int, seed: int = 0, gain: float = 1.0
) -> UInt8[np.ndarray, "count tiles tile_bytes"]:
    """Each multiplies the size of its input's entries by about `gain`."""
    generator, shape = np.random.default_rng(seed), (count * layout.tiles, layout.groups)
    planes = layout.format.planes
    codes = [generator.integers(256, size=(*shape, p.group_bytes), dtype=np.uint8) for p in planes]
    spread = math.sqrt(sum(np.var(plane.tables) for plane in planes) * layout.columns)
    scales = generator.uniform(0.5, 1.5, (*shape, TILE_ROWS)) * gain / spread
    return assemble(layout, codes, scales.astype(ml_dtypes.bfloat16)).reshape(
        count, layout.tiles, -1
    )
