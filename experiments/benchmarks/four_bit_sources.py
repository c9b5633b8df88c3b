"""What converting costs a model whose experts were published at 4 bits.

A model's experts are rounded to MXFP4 or int4 and saved as compressed-tensors does. That source is
converted with each recipe, without calibration, and each store's KL from the source is printed.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

import moejax
from moejax.files import read_json, read_text
from moejax.store.checkpoint import Checkpoint
from moejax.store.hub import locate
from moejax.store.model_config import SIDE_FILES, copy_side_file
from moejax.store.shard_index import INDEX, read_index
from moejax.store.shards import open_shard, whole

GROUP = 32
FORMATS = {"mxfp4": ("mxfp4-pack-quantized", "float"), "int4": ("pack-quantized", "int")}


def pack(kind: str, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Each tensor by the ending of its name. A group's scale follows from its largest weight."""
    groups = weights.astype(np.float32).reshape(*weights.shape[:-1], -1, GROUP)
    peaks = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), 1e-30)
    if kind == "mxfp4":
        exponents = np.floor(np.log2(peaks)) - 2
        values = np.clip(groups / np.exp2(exponents), -6, 6).astype(ml_dtypes.float4_e2m1fn)
        codes, scales = values.view(np.uint8), (exponents + 127).astype(np.uint8)
    else:
        scales = (peaks / 7.5).astype(ml_dtypes.bfloat16)
        codes = (np.clip(np.rint(groups / scales.astype(np.float32)), -8, 7) + 8).astype(np.uint8)
    pairs = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*weights.shape[:-1], -1)
    if kind == "mxfp4":
        return {"_packed": pairs, "_scale": scales[..., 0]}
    shape = np.array(weights.shape)
    return {"_packed": pairs.view(np.int32), "_scale": scales[..., 0], "_shape": shape}


def write_source(original: Path, kind: str, folder: Path) -> None:
    checkpoint, places = Checkpoint(original), dict[str, str]()
    layers = checkpoint.architecture.sparse_layers
    experts = {name for layer in layers for name in checkpoint.tensors_of(layer, "gate_up", "down")}
    folder.mkdir()
    for shard in read_index(original, checkpoint.config).needed:
        tensors: dict[str, np.ndarray] = {}
        for name, tensor in open_shard(original / shard).items():
            parts = pack(kind, whole(tensor)) if name in experts else {"": whole(tensor)}
            tensors |= {name + ending: values for ending, values in parts.items()}
        safetensors.numpy.save_file(tensors, folder / shard)
        places |= dict.fromkeys(tensors, shard)
    for name in SIDE_FILES:
        copy_side_file(original, folder, name)
    packing, number = FORMATS[kind]
    groups = {"experts": {"weights": {"num_bits": 4, "type": number, "group_size": GROUP}}}
    settings = {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups}
    config = read_json(original / "config.json") | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id, with unquantized weights")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--recipes", nargs="+", default=["standard", "four-bit"])
    parser.add_argument("--gates", nargs="+", default=["all", "neurons:2"])
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--work", help="a folder with room for a source and a store")
    options = parser.parse_args()
    text = read_text(options.text)
    print("source  recipe      store MB  gate           KL   error  refined  host MB a token")
    for kind in options.formats:
        with tempfile.TemporaryDirectory(dir=options.work) as work:
            write_source(locate(options.model), kind, source := Path(work, "source"))
            reference = moejax.load(source)
            for recipe in options.recipes:
                store = moejax.convert(source, Path(work, "store"), recipe, threads=options.threads)
                model = moejax.load(store.folder, "cpu", threads=options.threads)
                for gate in options.gates:
                    quality = moejax.evaluate(
                        model, text, reference=reference, gate=gate, windows=options.windows
                    )
                    print(
                        f"{kind:7} {Path(recipe).stem:11} {store.summary()['bytes'] / 1e6:8.0f} "
                        f" {gate:10} {quality.kl:6.4f} {quality.kl_error:7.4f}"
                        f" {quality.mean_refined:8.2f} {quality.host_bytes_per_token / 1e6:16.1f}",
                        flush=True,
                    )
                shutil.rmtree(store.folder)


if __name__ == "__main__":
    main()
