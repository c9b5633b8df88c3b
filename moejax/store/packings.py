"""The formats in which checkpoints are published with fewer than 16 bits for each weight.

In each, a weight is the value of a code times its block's scale. Codes are packed along the input
axis, lowest bits first.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from moejax.models.families.quantization import WHOLE, Block
from moejax.store.shards import DTYPES, FLOATS, Stored

_BYTES = np.arange(256, dtype=np.uint8)
_NIBBLES = np.stack([_BYTES & 15, _BYTES >> 4], axis=1)
_E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()[_NIBBLES]
_INT4 = _NIBBLES.astype(np.float32) - 8
_E4M3 = _BYTES.view(DTYPES["F8_E4M3"]).astype(np.float32)[:, None]
_E8M0 = _BYTES.view(DTYPES["F8_E8M0"]).astype(np.float32)
_EXPONENTS = "F8_E8M0", "U8"
_PIECE_WEIGHTS = 2**16  # So many are decoded at a time, within the cache.

# These serve only to round activations or the key-value cache, which moejax does in its own way.
_OF_ACTIVATIONS = re.compile(
    r"([._](input|input_global|output|activation)|\.(q|k|v|kv|prob))_(scale|zero_point)$"
)


class Packing(NamedTuple):
    """The names of tensors are endings, which follow the matrix's name."""

    name: str
    values: np.ndarray  # The one or two numbers that each byte of codes stands for.
    codes: str
    code_types: tuple[str, ...]
    scales: tuple[str, ...]  # Any one of these. ".scale" takes the place of ".weight".
    scale_types: tuple[str, ...]
    blocks: tuple[Block, ...]
    stated_blocks: bool = False  # It may also have those of `quantization_config`.
    times: str | None = None  # One number for the matrix.
    over: str | None = None
    shape: str | None = None  # The matrix's, as two numbers.
    in_groups: bool = False  # The codes' last axis is one block's.

    @property
    def others(self) -> list[str]:
        return [each for each in (self.times, self.over, self.shape) if each]

    def unpacked_shape(self, codes: Stored) -> tuple[int, ...]:
        shape = codes.shape
        if self.in_groups and shape[1:]:
            shape = *shape[:-2], shape[-2] * shape[-1]
        each = np.dtype(DTYPES[codes.dtype]).itemsize * self.values.shape[1]
        return (*shape[:-1], shape[-1] * each) if shape else ()

    def decode(self, codes: np.ndarray, scales: np.ndarray, block_columns: int) -> np.ndarray:
        """`codes` are rows of bytes, and `scales` has each of those rows' scales."""
        table = self.values.view(f"u{4 * self.values.shape[1]}").ravel()
        weights = np.empty((len(codes), codes.shape[1] * self.values.shape[1]), np.float32)
        columns = weights.shape[1]
        step = max(_PIECE_WEIGHTS // columns, 1)
        for start in range(0, len(codes), step):
            rows = slice(start, start + step)
            np.take(table, codes[rows], out=weights[rows].view(table.dtype), mode="wrap")
            weights[rows] *= scales[rows].repeat(min(block_columns, columns), axis=1)[:, :columns]
        return weights


_MXFP4 = Packing("MXFP4", _E2M1, "_packed", ("U8",), ("_scale",), _EXPONENTS, ((1, 32),))
_NVFP4 = Packing("NVFP4", _E2M1, "_packed", ("U8",), ("_scale",), ("F8_E4M3",), ((1, 16),))
PACKINGS = [
    _MXFP4,  # compressed-tensors
    _NVFP4._replace(over="_global_scale"),  # compressed-tensors
    _NVFP4._replace(codes="", times="_scale_2"),  # ModelOpt
    _MXFP4._replace(codes="", code_types=("I8", "U8"), scales=(".scale", "_scale_inv")),  # V4
    _MXFP4._replace(codes="_blocks", scales=("_scales",), in_groups=True),  # gpt-oss
    Packing("int4", _INT4, "_packed", ("I32",), ("_scale",), (*FLOATS,), (), True, shape="_shape"),
    Packing(
        "FP8",
        _E4M3,
        "",
        ("F8_E4M3",),
        ("_scale_inv", "_scale", ".scale"),
        (*FLOATS, *_EXPONENTS),
        ((1, WHOLE), (WHOLE, WHOLE), (1, 32)),
        stated_blocks=True,
    ),
]


class Packed(NamedTuple):
    """The names of one matrix's tensors, of which any but the codes may be missing."""

    packing: Packing
    stem: str
    scales: str

    @property
    def codes(self) -> str:
        return self.stem + self.packing.codes

    @property
    def name(self) -> str:
        """gpt-oss's keep their ending, because its unpacked matrices are transposed."""
        return self.codes if self.packing.in_groups else self.stem

    @property
    def tensors(self) -> list[str]:
        return [self.codes, self.scales, *(self.stem + each for each in self.packing.others)]


def packed_in(codes: str, stored: Mapping[str, Stored]) -> Packed | None:
    """If a tensor holds codes, the packing that best fits the tensors beside it."""

    def fit(packed: Packed) -> tuple[bool, int, int]:
        scales = stored.get(packed.scales)
        present = sum(name in stored for name in packed.tensors)
        typed = scales is not None and scales.dtype in packed.packing.scale_types
        return typed, present, len(packed.packing.codes)

    candidates = [
        Packed(packing, stem := codes.removesuffix(packing.codes), _scales(packing, stem, stored))
        for packing in PACKINGS
        if stored[codes].dtype in packing.code_types and codes.endswith(packing.codes)
    ]
    return max(candidates, key=fit, default=None)


def widen_scales(scales: np.ndarray) -> np.ndarray:
    if scales.dtype.itemsize > 1:
        return scales.astype(np.float32)
    table = _E4M3[:, 0] if scales.dtype == DTYPES["F8_E4M3"] else _E8M0
    return table[scales.view(np.uint8)]


def is_of_activations(tensor: str) -> bool:
    return bool(_OF_ACTIVATIONS.search(tensor))


def _scales(packing: Packing, stem: str, stored: Mapping[str, Stored]) -> str:
    names = [
        (stem.removesuffix(".weight") if ending.startswith(".") else stem) + ending
        for ending in packing.scales
    ]
    if shard := re.fullmatch(r"(.*)\.shard_\d+\.weight", stem):  # A table's shards share one.
        shared = f"{shard[1]}.weight_scale"
        names = [name for name in names if name in stored] + [shared]
    return next((name for name in names if name in stored), names[0])
