"""Random matrices in each packing that checkpoints are published in, and what they stand for."""

import ml_dtypes
import numpy as np

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
FP8_BLOCK = 16, 24


def compressed(kind, **weights):
    group = {"targets": ["Linear"], "input_activations": None, "weights": weights}
    settings = {"config_groups": {"group_0": group}, "format": kind, "kv_cache_scheme": None}
    return settings | {"quant_method": "compressed-tensors", "transform_config": {}}


def _grouped(kind, number, size, **others):
    weights = {"num_bits": 4, "type": number, "strategy": "group", "group_size": size}
    return compressed(kind, symmetric=True, actorder=None, **weights | others)


_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_BLOCK}
_FLOAT8 = {"num_bits": 8, "type": "float"}
CONFIGS = {
    "mxfp4-gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    "mxfp4-v4": _FP8 | {"scale_fmt": "ue8m0"},
    "mxfp4": _grouped("mxfp4-pack-quantized", "float", 32),
    "int4": _grouped("pack-quantized", "int", 32),
    "nvfp4": _grouped("nvfp4-pack-quantized", "float", 16, strategy="tensor_group"),
    "nvfp4-modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "fp8": _FP8 | {"fmt": "float8_e4m3fn"},  # As MiniMax spells it.
    "fp8-v4": _FP8 | {"scale_fmt": "ue8m0"},
    "fp8-exponents": _FP8 | {"scale_fmt": "ue8m0"},
    "fp8-block": compressed("float-quantized", **_FLOAT8, block_structure=FP8_BLOCK),
    "fp8-row": compressed("float-quantized", **_FLOAT8, strategy="channel"),
    "fp8-tensor": compressed("float-quantized", **_FLOAT8, strategy="tensor"),
    "fp8-modelopt": {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"},
    "mxfp8": compressed("mxfp8-quantized", **_FLOAT8, strategy="group", group_size=32),
}


def pack(kind, name, shape, seed=0):
    """The tensors that stand for a matrix, or for one of each expert, and its weights."""
    generator = np.random.default_rng([seed, *name.encode()])
    *experts, rows, columns = shape
    module = name.removesuffix(".weight")

    def blocks(block, dtype, low, high):
        grid = *experts, -(-rows // block[0]), -(-columns // block[1])
        scales = generator.uniform(low, high, grid).astype(np.float32).astype(dtype)
        spread = scales.astype(np.float32).repeat(block[0], -2).repeat(block[1], -1)
        return scales, spread[..., :rows, :columns]

    if "fp8" in kind:
        block, dtype = {
            "fp8": (FP8_BLOCK, np.float32),
            "fp8-block": (FP8_BLOCK, ml_dtypes.bfloat16),
            "fp8-row": ((1, columns), ml_dtypes.bfloat16),
            "fp8-tensor": ((rows, columns), np.float32),
            "fp8-modelopt": ((128, 128), np.float32),
            "mxfp8": ((1, 32), E8M0),
        }.get(kind, (FP8_BLOCK, E8M0))
        values = generator.normal(0, 50, shape).astype(E4M3)
        scales, spread = blocks(block, dtype, 0.0005, 0.004)
        beside = {
            "fp8": {f"{name}_scale_inv": scales},
            "fp8-v4": {f"{module}.scale": scales},
            "fp8-exponents": {f"{name}_scale_inv": scales.view(np.uint8)},
            "fp8-tensor": {f"{name}_scale": scales.ravel()},
            "fp8-modelopt": {f"{name}_scale": scales[..., None, :, None].copy()},
            "mxfp8": {f"{name}_scale": scales.view(np.uint8)},
        }.get(kind, {f"{name}_scale": scales})
        return {name: values} | beside, values.astype(np.float32) * spread

    codes = generator.integers(16, size=shape, dtype=np.uint8)
    pairs, values = codes[..., ::2] | codes[..., 1::2] << 4, codes.view(ml_dtypes.float4_e2m1fn)
    if kind == "int4":
        scales, spread = blocks((1, 32), ml_dtypes.bfloat16, -0.03, 0.03)
        tensors = {"_packed": pairs.view(np.int32), "_shape": np.array(shape, np.int32)}
        tensors = {name + end: each for end, each in (tensors | {"_scale": scales}).items()}
        return tensors, (codes.astype(np.float32) - 8) * spread
    if "nvfp4" in kind:
        scales, spread = blocks((1, 16), E4M3, 20, 400)
        number = generator.uniform(4000, 8000, experts or [1]).astype(np.float32)
        each = number.reshape(*experts, 1, 1)
        if kind == "nvfp4":
            tensors = {"_packed": pairs, "_scale": scales, "_global_scale": number}
            spread, skipped = spread / each, f"{module}.input_global_scale"
        else:
            tensors = {"": pairs, "_scale": scales, "_scale_2": (1 / number).reshape(experts)}
            spread, skipped = spread * (1 / each), f"{module}.input_scale"
        tensors = {name + end: each for end, each in tensors.items()} | {skipped: number.copy()}
        return tensors, values.astype(np.float32) * spread
    scales, spread = blocks((1, 32), E8M0, 0.01, 0.06)
    tensors = {
        "mxfp4": {f"{name}_packed": pairs, f"{name}_scale": scales.view(np.uint8)},
        "mxfp4-v4": {name: pairs.view(np.int8), f"{module}.scale": scales},
        "mxfp4-gpt-oss": {
            f"{name}_blocks": pairs.reshape(*shape[:-1], -1, 16),
            f"{name}_scales": scales.view(np.uint8),
        },
    }[kind]
    return tensors, values.astype(np.float32) * spread


def to_torch(array):
    import torch

    raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)
