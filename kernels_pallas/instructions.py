"""The PTX instructions that `Thread` names, in NumPy. Consecutive elements are a warp's lanes."""

from collections.abc import Sequence

import numpy as np

from kernels_pallas.threads import WARP

_ELEMENTS = {"u8": np.uint8, "s8": np.int8, "f16": np.float16}
_OPERATIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


def halves(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.stack([low, high], axis=-1).astype(np.float16, order="C").view(np.int32)[..., 0]


def pick_bytes(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    table = high.astype(np.int64) << 32 | low.view(np.uint32)
    word = np.zeros(selectors.shape, np.int32)
    for byte in range(4):
        nibble = selectors >> 4 * byte
        picked = (table >> 8 * (nibble & 7)).astype(np.int8)
        word |= (
            np.where(nibble & 8, picked >> 7, picked).view(np.uint8).astype(np.int32) << 8 * byte
        )
    return word


def shuffle(values: np.ndarray, lanes: np.ndarray) -> np.ndarray:
    chosen = np.take_along_axis(values.reshape(-1, WARP), lanes.reshape(-1, WARP) % WARP, axis=1)
    return chosen.reshape(values.shape)


def across_warp(operation: str, values: np.ndarray) -> np.ndarray:
    results = _OPERATIONS[operation].reduce(values.reshape(-1, WARP), axis=1, dtype=np.int32)
    return results.repeat(WARP).reshape(values.shape)


def add_product(
    kinds: str, sums: Sequence[np.ndarray], left: Sequence[np.ndarray], right: Sequence[np.ndarray]
) -> list[np.ndarray]:
    def rows(registers: Sequence[np.ndarray], kind: str) -> np.ndarray:
        # [word / 4, row / 8, warp, row % 8, word % 4] becomes [warp, row, element].
        words = np.reshape(registers, (2, len(registers) // 2, -1, 8, 4)).transpose(2, 1, 3, 0, 4)
        words = np.ascontiguousarray(words).reshape(len(words), -1, 8)
        return words.view(_ELEMENTS[kind]).astype(np.float32)  # Exact, for sums below 2²⁴.

    left_kind, right_kind = kinds.split(".")
    products = rows(left, left_kind) @ rows(right, right_kind).mT
    by_lane = products.reshape(-1, 2, 8, 4, 2).transpose(1, 4, 0, 2, 3).reshape(4, *sums[0].shape)
    return [old + new.astype(old.dtype) for old, new in zip(sums, by_lane, strict=True)]
