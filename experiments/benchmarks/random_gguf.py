"""Files for llama.cpp with random weights, at the shape of Qwen3, Qwen3.5, gpt-oss or DeepSeek-V3.

Blocks are written directly, in the types that llama-quantize picks with an importance matrix.
"""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moejax.models.architecture import Architecture, GroupedQuery
from moejax.models.mixers.delta_rule import DeltaRule
from moejax.models.mixers.latent import Latent
from moejax.store.synthetic import MIXER_GAIN

Shapes = dict[str, tuple[int, ...]]
_POOL = 65537  # Blocks that a matrix repeats. It is prime, so that rows differ.
_SCALE_OFFSETS = {"Q6_K": 208}  # Of a block's float16 scale, unless that comes first.
_MEAN_LEVELS = {"Q4_K": 7.5, "Q5_K": 15.5}  # A second scale takes these away.
_NARROW = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0", "IQ4_XS": "IQ4_NL"}
_FLOATS = "ffn_gate_inp.weight", "ssm_conv1d.weight", ".bias"


def write(gguf: Any, path: Path, architecture: Architecture, kind: str) -> None:
    """`gguf` is llama.cpp's Python package, and `kind` is Q4_0, Q4_K_M, IQ4_XS or MXFP4."""
    name, settings = _settings(architecture)
    writer, generator = gguf.GGUFWriter(path, name), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    for key, value in settings.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[bool] = writer.add_bool
        add[type(value)](f"{name}.{key}", value)
    tensors = []
    for tensor, shape, layer in _tensors(architecture):
        type_ = gguf.GGMLQuantizationType[_type_of(tensor, shape, kind, layer, architecture.depth)]
        block, size = gguf.GGML_QUANT_SIZES[type_]
        stored = *shape[:-1], shape[-1] // block * size
        writer.add_tensor_info(tensor, stored, np.dtype(np.uint8), math.prod(stored), type_)
        tensors.append((tensor, shape, type_, stored))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor, shape, type_, stored in tensors:
        if type_.name == "F32":
            writer.write_tensor_data(_floats(generator, tensor, shape))
        else:
            gain = MIXER_GAIN if tensor.endswith(("attn_output.weight", "ssm_out.weight")) else 1
            pool = generator.permutation(_blocks(gguf, type_, gain / math.sqrt(shape[-1])))
            writer.write_tensor_data(np.resize(pool, stored))
    writer.close()


def _type_of(tensor: str, shape: tuple[int, ...], kind: str, layer: int, depth: int) -> str:
    if len(shape) == 1 or tensor.endswith(_FLOATS):
        return "F32"
    if kind == "MXFP4":
        return kind if "_exps" in tensor else "Q8_0"
    chosen, values = kind.removesuffix("_M"), "attn_v." in tensor or "attn_qkv" in tensor
    favoured = layer < depth // 8 or layer >= 7 * depth // 8 or (layer - depth // 8) % 3 == 2
    if tensor == "output.weight" or (
        kind == "Q4_K_M" and favoured and (values or "ffn_down" in tensor)
    ):
        chosen = "Q6_K"
    elif kind == "IQ4_XS" and values:
        chosen = "Q5_K"
    return _NARROW.get(chosen, chosen) if shape[-1] % 256 else chosen


@functools.cache
def _blocks(gguf: Any, type_: Any, spread: float) -> np.ndarray:
    """Their weights have a mean of 0, and this standard deviation."""
    generator = np.random.default_rng(1)
    blocks = generator.integers(256, size=(_POOL, gguf.GGML_QUANT_SIZES[type_][1]), dtype=np.uint8)
    signs = generator.choice([-1.0, 1.0], (_POOL, 1))

    def scaled(scale: float) -> np.ndarray:
        if type_.name == "MXFP4":
            blocks[:, 0] = 127 + round(math.log2(scale))
            return blocks
        factors = [1, _MEAN_LEVELS[type_.name]] if type_.name in _MEAN_LEVELS else [1]
        factors = [1, -15.5] if type_.name == "Q5_1" else factors
        scales = (scale * signs * factors).astype(np.float16).view(np.uint8)
        blocks[:, _SCALE_OFFSETS.get(type_.name, 0) :][:, : scales.shape[1]] = scales
        return blocks

    return scaled(spread / gguf.dequantize(scaled(1)[:1024], type_).std())


def _floats(generator: np.random.Generator, tensor: str, shape: tuple[int, ...]) -> np.ndarray:
    """As `moejax.synthesize` has them."""
    if tensor.endswith(".bias"):
        return np.full(shape, -1 if "ffn_up" in tensor else 0, np.float32)
    if tensor.endswith("ssm_a"):
        return np.full(shape, -math.e, np.float32)
    if len(shape) == 1 and "gate_inp" not in tensor:
        return np.ones(shape, np.float32)
    spread = (shape[0] if "conv1d" in tensor else shape[-1]) ** -0.5
    return (generator.standard_normal(shape) * spread).astype(np.float32)


def _settings(architecture: Architecture) -> tuple[str, dict[str, Any]]:
    experts, first, last = architecture.experts, architecture.mixers[0], architecture.mixers[-1]
    assert isinstance(last, GroupedQuery | Latent), "keep whole periods of layers"
    settings: dict[str, Any] = {
        "vocab_size": architecture.vocabulary,
        "context_length": architecture.context,
        "embedding_length": architecture.width,
        "block_count": architecture.depth,
        "feed_forward_length": experts.width,
        "expert_count": experts.count,
        "expert_used_count": experts.per_token,
        "expert_feed_forward_length": experts.width,
        "attention.head_count": last.heads,
        "attention.layer_norm_rms_epsilon": architecture.norm_epsilon,
        "rope.dimension_count": last.rotary.width,
        "rope.freq_base": float(last.rotary.theta),
    }
    if isinstance(last, Latent):
        return "deepseek2", settings | {
            "attention.head_count_kv": 1,
            "attention.key_length": last.rank + last.rotary.width,
            "attention.value_length": last.rank,
            "attention.key_length_mla": last.key_dim + last.rotary.width,
            "attention.value_length_mla": last.value_dim,
            "attention.q_lora_rank": last.query_rank,
            "attention.kv_lora_rank": last.rank,
            "leading_dense_block_count": 0,
            "expert_shared_count": experts.shared_width // experts.width,
            "expert_weights_scale": float(experts.router.scale),
            "expert_weights_norm": True,
            "expert_gating_func": 2,  # A sigmoid.
            "expert_group_count": experts.router.groups,
            "expert_group_used_count": experts.router.kept_groups,
        }
    settings["attention.head_count_kv"] = last.kv_heads
    settings |= dict.fromkeys(["attention.key_length", "attention.value_length"], last.head_dim)
    if first == last:
        return "qwen3moe", settings
    if isinstance(first, GroupedQuery):
        return "gpt-oss", settings | {"attention.sliding_window": first.window}
    assert isinstance(first, DeltaRule)
    return "qwen35moe", settings | {
        "expert_shared_feed_forward_length": experts.shared_width,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": first.taps,
        "ssm.inner_size": first.value_heads * first.value_dim,
        "ssm.state_size": first.key_dim,
        "ssm.time_step_rank": first.value_heads,
        "ssm.group_count": first.key_heads,
    }


def _tensors(architecture: Architecture) -> Iterator[tuple[str, tuple[int, ...], int]]:
    width = architecture.width
    yield "token_embd.weight", (architecture.vocabulary, width), 0
    yield "output_norm.weight", (width,), 0
    yield "output.weight", (architecture.vocabulary, width), 0
    for layer, mixer in enumerate(architecture.mixers):
        second = "ffn" if len(set(architecture.mixers)) == 1 else "post_attention"
        shapes: Shapes = {"attn_norm.weight": (width,), f"{second}_norm.weight": (width,)}
        shapes |= _mixer(mixer, width) | _experts(architecture)
        yield from ((f"blk.{layer}.{name}", shape, layer) for name, shape in shapes.items())


def _mixer(mixer: Any, width: int) -> Shapes:
    if isinstance(mixer, DeltaRule):
        heads, values = mixer.value_heads, mixer.value_heads * mixer.value_dim
        channels = 2 * mixer.key_heads * mixer.key_dim + values
        return {
            "attn_qkv.weight": (channels, width),
            "attn_gate.weight": (values, width),
            "ssm_conv1d.weight": (channels, mixer.taps),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads,),
            "ssm_beta.weight": (heads, width),
            "ssm_alpha.weight": (heads, width),
            "ssm_norm.weight": (mixer.value_dim,),
            "ssm_out.weight": (width, values),
        }
    if isinstance(mixer, Latent):
        rank, turned = mixer.query_rank or 0, mixer.rotary.width
        return {
            "attn_q_a.weight": (rank, width),
            "attn_q_a_norm.weight": (rank,),
            "attn_q_b.weight": (mixer.heads * (mixer.key_dim + turned), rank),
            "attn_kv_a_mqa.weight": (mixer.rank + turned, width),
            "attn_kv_a_norm.weight": (mixer.rank,),
            "attn_k_b.weight": (mixer.heads, mixer.rank, mixer.key_dim),
            "attn_v_b.weight": (mixer.heads, mixer.value_dim, mixer.rank),
            "attn_output.weight": (width, mixer.heads * mixer.value_dim),
        }
    rows = zip("qkv", mixer.stacks(width)["qkv"].parts, strict=True)
    matrices: Shapes = {f"attn_{name}": (count, width) for name, count in rows}
    shapes = _projections(
        matrices | {"attn_output": (width, mixer.heads * mixer.head_dim)}, bias=mixer.bias
    )
    if mixer.sinks:
        return shapes | {"attn_sinks.weight": (mixer.heads,)}
    return shapes | {f"attn_{name}_norm.weight": (mixer.head_dim,) for name in "qk"}


def _experts(architecture: Architecture) -> Shapes:
    width, experts = architecture.width, architecture.experts

    def block(suffix: str, inner: int, *count: int) -> Shapes:
        inward: Shapes = {f"ffn_{name}_{suffix}": (*count, inner, width) for name in ("gate", "up")}
        return inward | {f"ffn_down_{suffix}": (*count, width, inner)}

    matrices = block("exps", experts.width, experts.count)
    if experts.shared_width:
        matrices |= block("shexp", experts.shared_width)
    if experts.shared_gate:
        matrices["ffn_gate_inp_shexp"] = (width,)
    shapes = _projections(matrices | {"ffn_gate_inp": (experts.count, width)}, bias=experts.bias)
    return shapes | ({"exp_probs_b.bias": (experts.count,)} if experts.router.steered else {})


def _projections(matrices: Shapes, *, bias: bool) -> Shapes:
    biases = {f"{name}.bias": shape[:-1] for name, shape in matrices.items() if bias}
    return {f"{name}.weight": shape for name, shape in matrices.items()} | biases
