"""A checkpoint's tensors as the model knows them: a packed matrix and its scales are one."""

import math
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from moejax.errors import InputError
from moejax.models.families.quantization import WHOLE, Block, Quantization
from moejax.store.packings import Packed, packed_in, widen_scales
from moejax.store.shards import FLOATS, INTEGERS, Stored, whole

_REFUSED = {
    "weight_zero_point": "zero points",
    "qzeros": "zero points",
    "g_idx": "reordered columns",
    "pre_quant_scale": "AWQ's scaled inputs",
}


class Tensors:
    def __init__(
        self, folder: Path, stored: Mapping[str, Stored], quantization: Quantization | None
    ) -> None:
        self._folder, self._stored, self._quantization = folder, stored, quantization
        self._stated_blocks = quantization.blocks if quantization else []
        for name in stored:
            if ".lora_" in name:
                raise InputError(
                    f"the tensor {name} is of an adapter; merge that into the model with peft's"
                    " merge_and_unload, and load the result"
                )
            for ending, feature in _REFUSED.items():
                if name.endswith(ending):
                    raise InputError(f"the tensor {name} is for {feature}, which are not supported")
        found = [packed for name in stored if (packed := packed_in(name, stored))]
        beside = {name for packed in found for name in packed.tensors[1:]}  # Scales may be bytes.
        self._packed = {packed.name: packed for packed in found if packed.codes not in beside}
        self.shapes = {name: tensor.shape for name, tensor in stored.items()} | {
            name: packed.packing.unpacked_shape(stored[packed.codes])
            for name, packed in self._packed.items()
        }

    def stored_as(self, name: str) -> list[str]:
        return self._packed[name].tensors if name in self._packed else [name]

    def fits_bfloat16(self, name: str) -> bool:
        packed = self._packed.get(name)
        return packed.packing.name == "MXFP4" if packed else self._stored[name].dtype == "BF16"

    def check(self, name: str, shape: tuple[int, ...], *, integers: bool = False) -> None:
        """From the shards' headers alone."""
        packed = self._packed.get(name)
        if name not in self.shapes:
            by_its_scale = f" (or {name}_packed)" * (f"{name}_scale" in self._stored)
            raise InputError(f"{self._folder} lacks the tensor {name}{by_its_scale}")
        if packed and (missing := [each for each in packed.tensors if each not in self._stored]):
            raise InputError(
                f"{self._folder} lacks the tensor {missing[0]}, which is needed because"
                f" {packed.codes} is {self._stored[packed.codes].dtype}"
            )
        if (found := self.shapes[name]) != shape:
            stored = self._stored[tensor := self.stored_as(name)[0]].shape
            holding = f", which holds {found} weights" * (found != stored)
            raise InputError(
                f"the tensor {tensor} has shape {stored}{holding}, but config.json implies {shape}"
            )
        if packed is None or integers:
            tensor, kinds = self.stored_as(name)[0], INTEGERS if integers else FLOATS
            if (dtype := self._stored[tensor].dtype) not in kinds:
                kind = "integers" if integers else "floating-point numbers"
                raise InputError(
                    f"the tensor {tensor} is {dtype}, but must hold {kind};"
                    f" moejax reads {', '.join(kinds)}"
                )
        else:
            self._check_packed(packed, shape)

    def read(self, name: str, expert: int | None, rows: slice | np.ndarray) -> np.ndarray:
        """Some rows of a tensor, or of one entry of its first axis. Packed ones give float32."""
        shape = self.shapes[name][expert is not None :]
        own = np.arange(*rows.indices(shape[0])) if isinstance(rows, slice) else rows
        if packed := self._packed.get(name):
            values = self._decode(packed, expert or 0, own)
        else:
            values = self._stored[name].take((expert or 0) * shape[0] + own, math.prod(shape[1:]))
        if not _finite(values):
            tensor = self.stored_as(name)[0]
            raise InputError(f"the tensor {tensor} holds NaN or infinite weights")
        return values.reshape(len(own), *shape[1:])

    def _decode(self, packed: Packed, matrix: int, rows: np.ndarray) -> np.ndarray:
        packing, shape = packed.packing, self.shapes[packed.name]
        block, codes = self._block(packed), self._stored[packed.codes]
        down, across = _grid(shape, block)
        of_matrix = matrix * down if self._stored[packed.scales].shape[:1] == shape[:-2] else 0
        scales = self._stored[packed.scales].take(of_matrix + rows // block[0], across)
        scales = self._finite_scales(packed.scales, scales)
        with np.errstate(all="ignore"):  # What overflows is named by the caller.
            if packing.times:
                scales = scales * self._number(packed.stem + packing.times, matrix)
            if packing.over:
                scales = scales / self._number(packed.stem + packing.over, matrix)
            if packing.shape:
                self._check_stated_shape(packed.stem + packing.shape, shape)
            length = math.prod(codes.shape[len(shape) - 1 :])
            data = codes.take(matrix * shape[-2] + rows, length).view(np.uint8)
            return packing.decode(data, scales, block[1])

    def _number(self, name: str, matrix: int) -> np.float32:
        numbers = self._finite_scales(name, whole(self._stored[name]).ravel())
        if not (number := numbers[matrix if len(numbers) > 1 else 0]):
            raise InputError(f"the tensor {name} is a scale for a whole matrix, but is zero")
        return number

    def _finite_scales(self, name: str, stored: np.ndarray) -> np.ndarray:
        if not np.isfinite(scales := widen_scales(stored)).all():
            raise InputError(f"the tensor {name} holds NaN or infinite scales")
        return scales

    def _check_stated_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (stated := tuple(whole(self._stored[name]).tolist())) != shape:
            raise InputError(f"the tensor {name} holds {stated}, but config.json implies {shape}")

    def _check_packed(self, packed: Packed, shape: tuple[int, ...]) -> None:
        packing, codes = packed.packing, packed.codes
        if len(shape) not in (2, 3):
            raise InputError(f"the tensor {codes} is {packing.name}, which only a matrix can be")
        if self._quantization is None and packing.name != "FP8":
            raise _unstated(packed)
        self._check_type(packed.scales, packing.scale_types, packed)
        self._block(packed)
        for ending in packing.others:
            name, is_shape = packed.stem + ending, ending == packing.shape
            self._check_type(name, tuple(INTEGERS if is_shape else FLOATS), packed)
            allowed = [(len(shape),)] if is_shape else [(), (1,), shape[:-2]]
            if (found := self._stored[name].shape) not in allowed:
                raise InputError(f"the tensor {name} has shape {found}, but needs {allowed[-1]}")

    def _check_type(self, name: str, dtypes: tuple[str, ...], packed: Packed) -> None:
        if (dtype := self._stored[name].dtype) not in dtypes:
            raise InputError(
                f"the tensor {name} is {dtype}, but in {packed.packing.name} it must be"
                f" {' or '.join(dtypes)}"
            )

    def _block(self, packed: Packed) -> Block:
        """The one that the scales' shape shows."""
        shape, found = self.shapes[packed.name], self._stored[packed.scales].shape
        blocks = [*self._stated_blocks * packed.packing.stated_blocks, *packed.packing.blocks]
        for block in blocks:
            if found in _scale_shapes(shape, block):
                return block
        if not blocks or self._quantization is None:
            raise _unstated(packed)
        raise InputError(
            f"the tensor {packed.scales} has shape {found}, but config.json implies"
            f" {_scale_shapes(shape, blocks[0])[0]}"
        )


def _grid(shape: tuple[int, ...], block: Block) -> tuple[int, int]:
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def _scale_shapes(shape: tuple[int, ...], block: Block) -> list[tuple[int, ...]]:
    """The usual one, ModelOpt's, and those that leave out an axis with one block."""
    experts, (down, across) = shape[:-2], _grid(shape, block)
    shapes = [(*experts, down, across), (*experts, down, 1, across, 1)]
    shapes += [(*experts, down)] * (block[1] == WHOLE)
    return shapes + [experts, (), (1,)] * (block[0] == WHOLE)


def _unstated(packed: Packed) -> InputError:
    return InputError(
        f"the tensor {packed.codes} is {packed.packing.name}, but no quantization_config in"
        " config.json gives its format and the size of its blocks"
    )


def _finite(values: np.ndarray) -> bool:
    if values.dtype == ml_dtypes.bfloat16:  # Ten times as fast as its own isfinite.
        return bool((values.view(np.uint16) & 0x7FFF).max() < 0x7F80)
    return bool(np.isfinite(values).all())
