"""Peak anonymous memory of a conversion, as a model gets more layers or experts. Linux only.

Each source is a random Qwen3-MoE checkpoint in float32, converted by a process of its own.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

import moejax
from moejax.models.families import family_of
from moejax.store.shapes import find_config

SMALL = {
    "hidden_size": 1024,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_experts": 33,
    "num_experts_per_tok": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
}
# DeepSeek-V3's widths. Its 18,432 inputs and its embedding are what could not be held whole.
WIDE = {
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "intermediate_size": 18432,
    "mlp_only_layers": [0],
    "num_experts": 3,
    "num_experts_per_tok": 2,
}
CASES: dict[str, dict[str, Any]] = {
    "small": SMALL,
    "layers": SMALL | {"num_hidden_layers": 20},
    "experts": SMALL | {"num_experts": 330},
    "wide": SMALL | WIDE,
    "vocabulary": SMALL
    | {"hidden_size": 7168, "vocab_size": 129280, "tie_word_embeddings": True}
    | {"num_hidden_layers": 1, "num_experts": 4},
}


def write_source(folder: Path, config: dict[str, Any]) -> int:
    """One shard for each entry of a stack. Returns their size."""
    family, generator = family_of(config), np.random.default_rng(0)
    (folder / "config.json").write_text(json.dumps(config))
    shards: dict[str, str] = {}
    for name, stack in family.architecture(config).stacks.items():
        shapes = [(rows, *stack.shape[1:]) for rows in stack.parts or stack.shape]
        for layer in stack.layers:
            tensors = {}
            for expert in range(stack.per_layer):
                for template, shape in zip(family.tensors[name], shapes, strict=True):
                    values = generator.random(shape, np.float32)
                    values -= 0.5 * bool(stack.parts)
                    values *= 2 / np.sqrt(stack.columns) if stack.parts else 2
                    tensors[template.format(layer=layer, expert=expert)] = values
            shards |= dict.fromkeys(tensors, shard := f"model-{name}-{layer}.safetensors")
            safetensors.numpy.save_file(tensors, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return sum(path.stat().st_size for path in folder.iterdir())


def anonymous_bytes(process: int | str | None) -> int:
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def convert(folder: Path, text: Path | None, pipe: Connection) -> None:
    import jax

    function = moejax.convert  # This imports everything.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # So that all runs compile alike.
    pipe.send(anonymous_bytes("self"))
    function(folder, folder / "store", calibration=text)
    pipe.send(time.process_time())


def measure(folder: Path, text: Path | None) -> tuple[int, int, float]:
    """The import baseline, the peak above it as sampled every 5 ms, and CPU seconds."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(
        target=convert, args=(folder, text, theirs)
    )
    child.start()
    theirs.close()
    baseline = peak = ours.recv()
    while not ours.poll(0.005):
        peak = max(peak, anonymous_bytes(child.pid))
    seconds = ours.recv()
    child.join()
    return baseline, peak - baseline, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["small", "layers", "experts"])
    parser.add_argument("--windows", type=int, default=2, help="of calibration text; 0 for none")
    parser.add_argument("--work", help="a folder on a disk with 7 GB free")
    options = parser.parse_args()
    print("case        source GB  baseline MB  peak above it MB  CPU s")
    for case in options.cases:
        folder = Path(tempfile.mkdtemp(dir=options.work))
        try:
            source = write_source(folder, find_config("qwen3-235b") | CASES[case])
            ids = np.random.default_rng(0).integers(4096, size=512 * options.windows)
            (text := folder / "ids.txt").write_text(",".join(map(str, ids)))
            baseline, peak, seconds = measure(folder, text if options.windows else None)
        finally:
            shutil.rmtree(folder)
        row = f"{case:10} {source / 1e9:10.2f} {baseline / 1e6:12.0f} {peak / 1e6:17.0f}"
        print(f"{row} {seconds:6.0f}", flush=True)


if __name__ == "__main__":
    main()
