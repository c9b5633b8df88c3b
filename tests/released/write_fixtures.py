"""Writes the folder f390609/. It runs only with that release, so copy it to a checkout of that:

    python tests/released/write_fixtures.py [files] [surface]

The files are what users have on their disks, so a failing test is no reason to write them again.
`surface` alone adds a new probe of released_surface.py.
"""

import contextlib
import dataclasses
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path += [str(Path(__file__).resolve().parents[2] / each) for each in ("tests", "experiments")]

import jax
import numpy as np
import released_stores as stores
import released_surface as surface
import tiny
import tiny_families
from moejax.runtime.hybrid.block_table import blocks_for, save_blocks, tuned_path
from released_stores import FIXTURES, RELEASE

import moejax
from moejax.cli import main
from moejax.models.router import route

ROOT = Path(moejax.__file__).parents[1]
TOKENS = 16
SMALL = {"vocab_size": 75, "hidden_size": 40, "intermediate_size": 17, "num_hidden_layers": 2}
SMALL |= {"num_experts_per_tok": 3, "max_position_embeddings": 128}
SMALL |= {"bos_token_id": 0, "eos_token_id": 0}
GRANITE = SMALL | {"num_local_experts": 5}
TALKING = GRANITE | {"vocab_size": 259, "bos_token_id": tiny.END, "eos_token_id": tiny.END}
SOURCES = {
    "checkpoint": lambda: tiny.granite(**TALKING),
    # Rows of two groups, and an embedding that is also the head.
    "wide": lambda: tiny.granite(
        **GRANITE
        | {"hidden_size": 136, "num_local_experts": 4, "initializer_range": 0.06}
        | {"tie_word_embeddings": True, "embedding_multiplier": 1.0}
    ),
    "narrow": lambda: tiny.granite(**GRANITE | {"hidden_size": 32, "num_local_experts": 4}),
    "deepseek_v3": lambda: tiny_families.make(
        "deepseek_v3", **SMALL, n_routed_experts=6, moe_intermediate_size=17, n_shared_experts=2
    ),
    "qwen2_moe": lambda: tiny_families.make(
        "qwen2_moe",
        **SMALL | {"hidden_size": 42, "sliding_window": 5},
        num_experts=5,
        moe_intermediate_size=17,
        layer_types=["sliding_attention", "full_attention"],
    ),
}
USUAL = ["all", "top:1", "skip:2"]
STORES = {  # The source, the recipe and the gates.
    "plain": ("checkpoint", "default", [*USUAL, "none"]),
    "calibrated": ("checkpoint", "default", ["all", "impact:1.5", "umia:1.5", "umia"]),
    "paper": ("wide", "paper", USUAL),
    "latent": ("deepseek_v3", "default", USUAL),
    "window": ("qwen2_moe", "default", USUAL),
    "separate": ("narrow", "separate", USUAL),
    "unsplit": ("narrow", "unsplit", ["all", "skip:2"]),
}
CALLS = {
    "moejax:": "load convert calibrate fit evaluate plan synthesize replay rebalance_experts"
    " distributed.init Top Threshold Impact Averaged Spatial Temporal Sensitivity Batch Hybrid"
    " Placement CostModel.load",
    "moejax:Model.": "generate stream complete new_context logits routing score step new_cache"
    " prefill check gate encode tokenize windows describe",
    "moejax.serving.server:": "running",
    "moejax.evaluation.harness:": "MoejaxLM",
}
UNDOCUMENTED = {"finished", "one_each"}  # The last parameters of Sensitivity and of Batch.


def run(*arguments):
    with (
        mock.patch.object(sys, "argv", ["moejax", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        try:
            main()
        except SystemExit as stop:
            assert not stop.code, arguments
    return json.loads(output.getvalue()) if "--json" in arguments else output.getvalue()


def write_source(name):
    """Routed experts are made loud, so that each one's residual shows in the logits."""
    model = SOURCES[name]()
    for key, weights in model.named_parameters():
        if re.search(r"\.experts\.down_proj|sparse_moe\.output_linear", key):
            weights.data *= 16
    model.bfloat16().save_pretrained(name)
    if name == "checkpoint":
        tiny.add_tokenizer(Path(name))


def write_store(name):
    source, recipe, _ = STORES[name]
    folder, options = FIXTURES / name, ["--calibration", "text.txt"] * (name == "calibrated")
    run("convert", source, "-o", folder, "--recipe", recipe, *options)
    if name == "calibrated":
        run("calibrate", folder, "--text", "text.txt", "--prefill-latency", 0.9)
    for path in folder.glob("m*.json"):  # The manifest and the record name the source's folder.
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    for path in folder.rglob("commit_success.txt"):  # The manifest has its size.
        path.write_text(path.read_text().replace(str(ROOT), "." * len(str(ROOT))))


def steady_tokens(folder, gates):
    """Ids for which no choice of a router or a gate is near a tie, which rounding could flip."""
    steady = []

    def watched_route(router, logits, bias, k):
        signs = np.array([*itertools.product([-1, 1], repeat=logits.shape[1])], np.float32)
        nudge = stores.INT8 * jax.numpy.sqrt((logits**2).mean(axis=1, keepdims=True))
        nudged = jax.vmap(lambda sign: route(router, logits + sign[None] * nudge, bias, k))(signs)
        same = (nudged.experts == nudged.experts[:1]).all(axis=(0, 2))
        jax.debug.callback(lambda same: steady.append(np.array(same)), same)
        return route(router, logits, bias, k)

    def is_steady(ids, name):
        gate = low = high = model.gate(name)
        if isinstance(gate, moejax.Threshold):  # A score has up to three rounded factors.
            low, high = (gate.replace(level=gate.level * (1 + n * stores.INT8)) for n in (-3, 3))
        steady.clear()
        start = min(stores.DECODE_FROM, len(ids))
        actions = [model.routing(ids, each, decode_from=start).actions for each in (low, high)]
        jax.effects_barrier()
        return np.array_equal(*actions) and np.array(steady)[:, : len(ids)].all()

    jax.clear_caches()
    with mock.patch("moejax.models.mixture.route", watched_route):
        model, generator, ids = stores.load(folder, "cpu"), np.random.default_rng(0), []
        while len(ids) < TOKENS:
            tries = ([*ids, n] for n in generator.permutation(model.architecture.vocabulary))
            longer = (each for each in tries if all(is_steady(each, gate) for gate in gates))
            ids = next(longer, ids[:-1])
    jax.clear_caches()
    return [*map(int, ids)]


def write_results(name):
    folder, gates = FIXTURES / name, STORES[name][2]
    ids, arrays = steady_tokens(folder, gates), {}
    for backend in ("cpu", "reference"):
        model = stores.load(folder, backend)
        for gate in gates:
            found = stores.results(model, ids, gate)
            arrays |= {f"{backend} {gate} {key}": value for key, value in found.items()}
    for layer in arrays["cpu all experts"]:
        assert len(np.unique(layer)) == model.architecture.experts.count, "an expert is never used"
    if model.is_calibrated:
        arrays |= surface.members(model.calibration, "layer_kl gains usage")
    np.savez_compressed(FIXTURES / f"{name}.npz", **arrays)
    return {
        "ids": ids,
        "gates": gates,
        "members": surface.members(model, "is_split is_calibrated default_gate"),
        "prompts": {text: model.encode(text).tolist() for text in ["Où?"] * model.has_tokenizer},
    }


def write_files():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    (FIXTURES / ".gitattributes").write_text("* -text\n")
    Path("text.txt").write_text(tiny.text(200))
    for name in SOURCES:
        write_source(name)
    shutil.copytree("checkpoint", FIXTURES / "checkpoint")
    for name in STORES:
        write_store(name)
    write_json("stores.json", {name: write_results(name) for name in STORES})

    windows = "--windows", 2, "--window-size", 32
    run("trace", FIXTURES / "plain", "--text", "text.txt", "-o", "trace.npz", *windows)
    run("generate", FIXTURES / "plain", "Hi", *surface.MESH, "--trace", "steps.npz", *surface.SHORT)
    run("doctor", "--width", 64, "--expert-width", 32, "-o", FIXTURES / "hardware.toml")
    # `tune` needs a GPU, so this is only its last step. A CPU reads the entry of sm_80.
    blocks = blocks_for(80)
    save_blocks(80, dataclasses.replace(blocks, vector=dataclasses.replace(blocks.vector, rows=32)))
    surface.reproduce("drift", "--quick", "--traces", "trace.npz")
    for path in ["trace.npz", "steps.npz", tuned_path(), "results/drift.json"]:
        shutil.copy(path, FIXTURES)


def write_surface():
    names = [prefix + name for prefix, names in CALLS.items() for name in names.split()]
    calls = {
        name: [each for each in surface.signature(name) if each["name"] not in UNDOCUMENTED]
        for name in names
    }
    write_json("calls.json", calls)
    write_json("commands.json", surface.commands())
    constants = surface.members(moejax, "SKIP BASE REFINE PREFILL DECODE")
    write_json("names.json", {"names": moejax.__all__, "constants": constants})

    pages = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    blocks = {
        page.name: "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
        for page in pages
    }
    examples = {page: code.splitlines() for page, code in blocks.items() if code}
    write_json("examples.json", examples)

    workspace = surface.Workspace(Path("workspace").absolute(), run)
    outlines = {name: probe(workspace) for name, probe in surface.PROBES.items()}
    for lines in outlines.values():  # A value's kind implies its key.
        lines -= {line.rpartition(": ")[0] for line in lines}
    write_json("outlines.json", {name: sorted(each) for name, each in outlines.items()})


def write_json(name, content):
    """With a line for each entry of an entry."""

    def text(value, level):
        if level == 2 or not value:
            return json.dumps(value)
        if isinstance(value, list):
            lines, ends = [text(each, level + 1) for each in value], "[]"
        else:
            lines = [f"{json.dumps(key)}: {text(each, level + 1)}" for key, each in value.items()]
            ends = "{}"
        inner = ",\n".join(" " * (level + 1) + line for line in lines)
        return f"{ends[0]}\n{inner}\n{' ' * level}{ends[1]}"

    (FIXTURES / name).write_text(text(content, 0) + "\n")


if __name__ == "__main__":
    parts = ["moejax", "host_ffi", "kernels_pallas", "configs", "experiments", "docs", "README.md"]
    if subprocess.run(["git", "diff", "--quiet", RELEASE, "--", *parts], cwd=ROOT).returncode:
        sys.exit(f"the moejax in {ROOT} is not {RELEASE}")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ |= {"MOEJAX_CACHE": f"{scratch}/cache", "MOEJAX_NODES": "0"}
        for part in sys.argv[1:] or ["files", "surface"]:
            {"files": write_files, "surface": write_surface}[part]()
        for path in FIXTURES.rglob("*"):
            content = path.read_bytes() if path.is_file() else b""
            assert not any(str(own).encode() in content for own in (scratch, ROOT)), path
