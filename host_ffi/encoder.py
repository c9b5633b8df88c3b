"""The binding of the trellis encoder, csrc/simd/trellis.h."""

import ctypes
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from jaxtyping import Float

from host_ffi.library import Host, library

FEEDBACK_BLOCK = 16
_TILE_ROWS, _GROUP = 16, 128


class _Rounding(ctypes.Structure):
    _fields_ = (
        *[(name, ctypes.c_void_p) for name in ("weights", "feedback", "levels")],
        ("codes", ctypes.c_void_p * 2),
        ("scales", ctypes.c_void_p),
        ("tiles", ctypes.c_int32),
        ("groups", ctypes.c_int32),
        ("half_bits", ctypes.c_int32 * 2),
        ("attempts", ctypes.c_int32),
        *[(name, ctypes.c_float) for name in ("base_weight", "spread", "reach", "scale_step")],
    )


def round_weights(
    host: Host,
    weights: Float[np.ndarray, "R N"],
    half_bits: Sequence[int],
    levels: Float[np.ndarray, "planes 2 16"],
    *,
    feedback: Float[np.ndarray, "blocks N 16"] | None,
    attempts: int,
    base_weight: float,
    spread: float,
    reach: float,
    scale_step: float,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Rounds whole tiles and groups of rotated weights; `Rounding` in kernels.h has the settings.

    `feedback[b, i, j]` is how far column i's error moves the target of column j of a later block b.
    Returns each plane's codes [tiles, groups, bytes], and bfloat16 scales [tiles, groups, 16].
    """
    rows, columns = weights.shape
    if rows % _TILE_ROWS or columns % _GROUP:
        raise ValueError(f"weights of shape {weights.shape} are not whole tiles and groups")
    tiles, groups = rows // _TILE_ROWS, columns // _GROUP
    weights = np.ascontiguousarray(weights, np.float32)
    both_levels = np.zeros((2, 2, 16), np.float32)
    both_levels[: len(half_bits)] = levels
    if feedback is not None:
        if feedback.shape != (columns // FEEDBACK_BLOCK, columns, FEEDBACK_BLOCK):
            raise ValueError(f"feedback of shape {feedback.shape} is not for {columns} columns")
        feedback = np.ascontiguousarray(feedback, np.float32)
    codes = [np.empty((tiles, groups, bits * _GROUP), np.uint8) for bits in half_bits]
    scales = np.empty((tiles, groups, _TILE_ROWS), ml_dtypes.bfloat16)
    job = _Rounding(
        weights=weights.ctypes.data,
        feedback=None if feedback is None else feedback.ctypes.data,
        levels=both_levels.ctypes.data,
        codes=tuple(plane.ctypes.data for plane in codes),
        scales=scales.ctypes.data,
        tiles=tiles,
        groups=groups,
        half_bits=tuple(half_bits),
        attempts=attempts,
        base_weight=base_weight,
        spread=spread,
        reach=reach,
        scale_step=scale_step,
    )
    if message := library().moejax_round(host.isa.encode(), host.threads, ctypes.byref(job)):
        raise ValueError(message.decode())
    return codes, scales
