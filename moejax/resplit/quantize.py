"""Rounds a float matrix into packed form."""

import numpy as np
from jaxtyping import Float, UInt8

from host_ffi import Host, round_weights
from moejax.resplit.codebooks import Codebook
from moejax.resplit.formats import TILE_ROWS, Layout, assemble
from moejax.resplit.rotation import rotate

_CHUNK_WEIGHTS = 2**22  # Rows are independent, so a large matrix is rounded in pieces.
_ATTEMPTS = 3  # Scales tried for each group. More gain little: see docs/formats.md.


def quantize(
    host: Host,
    weights: Float[np.ndarray, "R N"],
    codebook: Codebook,
    feedback: Float[np.ndarray, "padded padded"] | None = None,
) -> list[UInt8[np.ndarray, "tiles tile_bytes"]]:
    """Returns the tiles of each of the codebook's formats: one matrix, or base and residual."""
    rows, columns = weights.shape
    layouts = [Layout(rows, columns, format) for format in codebook.formats]
    pieces: list[list[np.ndarray]] = [[] for _ in layouts]
    step = max(_CHUNK_WEIGHTS // columns // TILE_ROWS, 4 * host.threads) * TILE_ROWS
    for start in range(0, rows, step):
        chunk = rotate(weights[start : start + step].astype(np.float32, copy=False))
        codes, scales = round_weights(
            host,
            np.pad(chunk, [(0, -len(chunk) % TILE_ROWS), (0, 0)]),
            codebook.half_bits,
            codebook.scaled_levels,
            feedback=feedback,
            attempts=_ATTEMPTS,
            base_weight=codebook.base_weight,
            spread=codebook.spread,
            reach=codebook.reach,
            scale_step=codebook.scale_step,
        )
        if codebook.residual_step is None:
            pieces[0].append(assemble(layouts[0], codes, scales))
        else:
            finer = (scales.astype(np.float32) * codebook.residual_step).astype(scales.dtype)
            pieces[0].append(assemble(layouts[0], codes[:1], scales))
            pieces[1].append(assemble(layouts[1], codes[1:], finer))
    return [np.concatenate(tiles) for tiles in pieces]
