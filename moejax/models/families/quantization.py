"""`quantization_config`: how a checkpoint's weights were rounded before it was published.

Which matrix has which format is told by its tensors. This gives the sizes of blocks, and refuses
what would change the meaning of those tensors.
"""

from typing import Annotated, Any, Literal, Self

import pydantic

_Size = Annotated[int, pydantic.Field(gt=0, le=2**22)]
Block = tuple[int, int]  # The rows and columns that share a scale.
WHOLE = 2**62  # A side of a block that no matrix exceeds.

_Format = Literal[
    "dense",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
]
_Algorithm = Literal[
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "FP8_BLOCK_SCALES",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
]


class _Weights(pydantic.BaseModel):
    """compressed-tensors' settings for some of the matrices."""

    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: _Size | Literal[-1] | None = None
    block_structure: tuple[_Size, _Size] | None = None
    actorder: Literal["weight", "static", False] | None = None  # The others reorder columns.

    @pydantic.model_validator(mode="after")
    def _has_a_reader(self) -> Self:
        if (self.type, self.num_bits) == ("int", 8):
            raise ValueError("num_bits = 8 is read only with type = 'float'")
        if (self.type, self.num_bits) == ("float", 4) and self.group_size not in (16, 32):
            raise ValueError("4-bit floats are read only with a group_size of 16 or 32")
        return self

    @property
    def block(self) -> Block:
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        return self.block_structure or (WHOLE if self.strategy == "tensor" else 1, WHOLE)


class _Group(pydantic.BaseModel):
    weights: _Weights | None = None
    format: _Format | None = None


class _Sparsity(pydantic.BaseModel):
    format: Literal["dense"] = "dense"


class _Layer(pydantic.BaseModel):
    """ModelOpt's settings, for one matrix or for all."""

    quant_algo: _Algorithm | None = None
    has_zero_point: Literal[False] | None = None
    pre_quant_scale: Literal[False] | None = None
    weight_scale_encoding: None = None


class Quantization(_Layer):
    quant_method: Literal[
        "fp8", "mxfp4", "compressed-tensors", "modelopt", "modelopt_fp4", "modelopt_mixed"
    ]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_block_size: tuple[_Size, _Size] | None = None
    expert_dtype: str | None = None
    format: _Format | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = None
    quantized_layers: dict[str, _Layer] | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _flattened(cls, given: Any) -> Any:
        """ModelOpt may nest its settings, and name no method."""
        if isinstance(given, dict) and isinstance(given.get("quantization"), dict):
            given = given["quantization"] | given
        if isinstance(given, dict) and "quant_algo" in given:
            return {"quant_method": "modelopt"} | given
        return given

    @pydantic.field_validator("transform_config")
    @classmethod
    def _unrotated(cls, given: dict[str, Any] | None) -> None:
        if given and any(given.values()):
            raise ValueError("weights that were rotated or otherwise transformed are not read")

    @pydantic.model_validator(mode="after")
    def _integers_are_packed(self) -> Self:
        for group in (self.config_groups or {}).values():
            stated = group.format or self.format
            integers = group.weights and group.weights.type == "int"
            if integers and stated not in (None, "pack-quantized", "mixed-precision"):
                raise ValueError(f"integers need format = 'pack-quantized', not {stated!r}")
        return self

    @property
    def blocks(self) -> list[Block]:
        """Those that FP8 or int4 matrices may have."""
        stated = [each.block for each in self._weights]
        usual = self.weight_block_size or self.quant_method != "compressed-tensors"
        return [self.weight_block_size or (128, 128)] * bool(usual) + stated

    @property
    def has_four_bits(self) -> bool:
        layers = [self, *(self.quantized_layers or {}).values()]
        return (
            self.quant_method in ("mxfp4", "modelopt_fp4")
            or self.expert_dtype == "fp4"
            or any(each.num_bits == 4 for each in self._weights)
            or any("FP4" in (each.quant_algo or "") for each in layers)
        )

    @property
    def _weights(self) -> list[_Weights]:
        return [each.weights for each in (self.config_groups or {}).values() if each.weights]
