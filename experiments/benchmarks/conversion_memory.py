"""Peak memory of a conversion, as a model gets more layers or experts. Linux only.

Each source is a random checkpoint, converted by a process of its own. Memory is all that is
resident, mapped files included.
"""

import argparse
import itertools
import json
import multiprocessing
import re
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy

import moejax
from moejax.models.families import family_of
from moejax.store.shapes import find_config, with_changes
from moejax.store.sources import Sources

# Each source's model, and the tensors that tell `Sources` which of its names to use.
SOURCES: dict[str, tuple[str, list[str]]] = {
    "mxfp4": ("gpt-oss-20b", []),
    "fused": ("gpt-oss-20b", [f"model.layers.0.mlp.experts.{n}_proj" for n in ("gate_up", "down")]),
    "separate": ("qwen3-235b", []),
}
SMALL = {"width": 512, "inner": 512, "layers": 2, "experts": 16, "vocabulary": 4096}
CASES = {
    "small": SMALL,
    "layers": SMALL | {"layers": 20},
    "experts": SMALL | {"experts": 160},
    # DeepSeek-V3's widths.
    "wide": SMALL | {"width": 7168, "inner": 2048, "layers": 1, "experts": 4},
    "vocabulary": SMALL | {"width": 7168, "vocabulary": 129280, "layers": 1, "experts": 4},
}


def config_of(source: str, case: dict[str, int]) -> dict[str, Any]:
    changes: dict[str, Any] = {
        "hidden_size": case["width"],
        "moe_intermediate_size" if source == "separate" else "intermediate_size": case["inner"],
        "num_hidden_layers": case["layers"],
        "num_experts": case["experts"],
        "num_experts_per_tok": 4,
        "vocab_size": case["vocabulary"],
        "quantization_config": {"quant_method": "mxfp4"} if source == "mxfp4" else None,
    }
    return with_changes(find_config(SOURCES[source][0]), changes)


def random_tensors(name: str, shape: tuple[int, ...], seed: int) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(seed)
    if name.endswith("_blocks"):
        groups = *shape[:-1], shape[-1] // 32
        codes = generator.integers(256, size=(*groups, 16), dtype=np.uint8)
        exponent = round(127 - np.log2(3 * np.sqrt(shape[-1])))
        return {
            name: codes,
            name.replace("_blocks", "_scales"): np.full(groups, exponent, np.uint8),
        }
    values = generator.random(shape, np.float32)
    values -= 0.5 * (len(shape) > 1)
    values *= 2 / np.sqrt(shape[-1]) if shape[1:] else 2
    return {name: values.astype(ml_dtypes.bfloat16)}


def write_source(folder: Path, source: str, case: dict[str, int]) -> int:
    """One shard for each stack and layer. Returns their size."""
    config = config_of(source, case)
    family, architecture = family_of(config), family_of(config).architecture(config)
    names = dict.fromkeys(SOURCES[source][1], ())
    sources = Sources(family, family.settings(config), architecture, names)
    (folder / "config.json").write_text(json.dumps(config))
    shards: dict[str, str] = {}
    for name, stack in architecture.stacks.items():
        for layer in stack.layers:
            found = (each for index in stack.indices(layer) for each in sources.of(name, index))
            tensors: dict[str, np.ndarray] = {}
            for tensor, shape in {each.tensor: each.shape for each in found}.items():
                tensors |= random_tensors(tensor, shape, len(shards) + len(tensors))
            shards |= dict.fromkeys(tensors, shard := f"model-{name}-{layer}.safetensors")
            safetensors.numpy.save_file(tensors, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return sum(path.stat().st_size for path in folder.iterdir())


def peak_bytes() -> int:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def convert(folder: Path, text: Path | None) -> tuple[int, int, float]:
    """The peak after the imports, the peak above that, and CPU seconds."""
    import jax

    function = moejax.convert  # This imports everything.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # So that all runs compile alike.
    baseline = peak_bytes()
    function(folder, folder / "store", "standard", calibration=text)
    return baseline, peak_bytes() - baseline, time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=["mxfp4", "fused"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["small", "layers", "experts"])
    parser.add_argument("--windows", type=int, default=2, help="of calibration text; 0 for none")
    parser.add_argument("--work", help="a folder on a disk with 7 GB free")
    options = parser.parse_args()
    print("source    case        source GB  baseline MB  peak above it MB  CPU s")
    for kind, case in itertools.product(options.sources, options.cases):
        folder = Path(tempfile.mkdtemp(dir=options.work))
        try:
            source = write_source(folder, kind, CASES[case])
            ids = np.random.default_rng(0).integers(4096, size=512 * options.windows)
            (text := folder / "ids.txt").write_text(",".join(map(str, ids)))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                job = child.submit(convert, folder, text if options.windows else None)
                baseline, peak, seconds = job.result()
        finally:
            shutil.rmtree(folder)
        row = f"{kind:9} {case:10} {source / 1e9:10.2f} {baseline / 1e6:12.0f} {peak / 1e6:17.0f}"
        print(f"{row} {seconds:6.0f}", flush=True)


if __name__ == "__main__":
    main()
