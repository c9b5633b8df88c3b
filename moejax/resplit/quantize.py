"""Rounds a float matrix into packed form."""

import jax
import numpy as np
from jaxtyping import Float, UInt8

from host_ffi import Host, round_weights
from moejax.resplit.codebooks import Codebook
from moejax.resplit.formats import TILE_ROWS, Layout, assemble
from moejax.resplit.rotation import rotate
from moejax.resplit.statistics import Inputs
from moejax.resplit.tuning import tune_scales

_PIECE_WEIGHTS = 2**21
_ATTEMPTS = 3  # Scales tried for each group. More gain little: see docs/formats.md.
_rotate = jax.jit(rotate)


def row_pieces(host: Host, rows: int, columns: int) -> list[slice]:
    """Rows are independent, so a large matrix is rounded in pieces, with tiles for every thread."""
    step = max(_PIECE_WEIGHTS // columns // TILE_ROWS // host.threads, 2) * host.threads * TILE_ROWS
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def quantize(
    host: Host,
    weights: Float[np.ndarray, "R N"],
    codebook: Codebook,
    inputs: Inputs | None = None,
    energies: Float[np.ndarray, " R"] | None = None,
) -> list[UInt8[np.ndarray, "tiles tile_bytes"]]:
    """Returns the tiles of each of the codebook's formats: one matrix, or base and residual.

    With `inputs`, errors are fed back and scales are tuned; `tune_scales` explains `energies`.
    """
    columns, pieces = weights.shape[1], []
    for rows in row_pieces(host, *weights.shape):
        chunk = weights[rows].astype(np.float32, copy=False)
        padding = (0, -len(chunk) % TILE_ROWS)
        chunk = np.asarray(_rotate(np.pad(chunk, [padding, (0, 0)])))
        layouts = tuple(Layout(len(chunk), columns, format) for format in codebook.formats)
        tiles = _round(host, chunk, codebook, layouts, inputs)
        if inputs is not None:
            wanted = None if energies is None else np.pad(energies[rows], padding)
            moments, base_weight = inputs.moments, codebook.base_weight
            tuned = tune_scales(host, layouts, tiles, chunk, moments, base_weight, wanted)
            tiles = [np.asarray(each) for each in tuned]
        pieces.append(tiles)
    return [np.concatenate(tiles) for tiles in zip(*pieces, strict=True)]


def _round(
    host: Host,
    rotated: np.ndarray,
    codebook: Codebook,
    layouts: tuple[Layout, ...],
    inputs: Inputs | None,
) -> list[np.ndarray]:
    codes, scales = round_weights(
        host,
        rotated,
        codebook.half_bits,
        codebook.scaled_levels,
        feedback=None if inputs is None else np.asarray(inputs.feedback),
        attempts=_ATTEMPTS,
        base_weight=codebook.base_weight,
        spread=codebook.spread,
        reach=codebook.reach,
        scale_step=codebook.scale_step,
    )
    if codebook.residual_step is None:
        return [assemble(layouts[0], codes, scales)]
    finer = (scales.astype(np.float32) * codebook.residual_step).astype(scales.dtype)
    return [assemble(layouts[0], codes[:1], scales), assemble(layouts[1], codes[1:], finer)]
