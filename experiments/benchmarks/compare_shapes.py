"""moejax against llama.cpp at a large model's widths, on random weights, in alternating runs.

Layers and vocabulary are cut by the same factor, so the output head keeps its share of a token.
Needs cmake, and `pip install --group experiments`.
"""

import argparse
import functools
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import peers
import random_gguf
from compare_llama_cpp import Entry, our_rate, spread

import moejax
from host_ffi import available_cores
from moejax.evaluation.speed import Workload, breakdown
from moejax.models.architecture import Architecture
from moejax.models.families import family_of
from moejax.store.shapes import find_config

MODELS = "qwen3.5-35b", "gpt-oss-20b"
LAYERS = 4  # Whole periods of both.
TYPES = ["Q4_0", "Q4_K_M", "IQ4_XS"]
PROMPT = 512
MEASURES = {"prefill": (PROMPT, 0), "decode": (0, 64)}  # Prompt tokens, and decoded tokens.


def cut_model(name: str, recipe: str, work: Path, threads: int) -> moejax.Model:
    config = find_config(name)
    whole = family_of(config).architecture(config)
    changes = {"vocab_size": whole.vocabulary * LAYERS // whole.depth // 16 * 16}
    store = moejax.synthesize(
        name, work / f"{name}-{recipe}", recipe, layers=LAYERS, changes=changes
    )
    return moejax.load(store.folder, "cpu", threads=threads)


def evenness(experts: np.ndarray, count: int) -> float:
    """The share of the experts that, used equally, would give the entropy of a layer's choices."""
    shares = [np.unique(layer, return_counts=True)[1] / layer.size for layer in experts]
    return statistics.mean(float(np.exp(-each @ np.log(each))) for each in shares) / count


def our_entries(model: moejax.Model, recipe: str, gate: str) -> Iterator[Entry]:
    for measure, sizes in MEASURES.items():
        run = functools.partial(our_rate, Workload(model, gate), *sizes)
        run()
        yield Entry("moejax", f"{recipe}, {gate}", "native", measure, run)


def peer_entries(bench: peers.Bench, kind: str, file: Path, threads: int) -> Iterator[Entry]:
    """With the best flags in shorter trials, which try one flag after the other."""

    @functools.cache
    def trial(measure: str, flags: tuple[str, ...]) -> float:
        prompt, decoded = MEASURES[measure]
        return bench.rate(file, threads, flags, prompt // 2, decoded // 2, 0)

    for measure, sizes in MEASURES.items():
        best = functools.partial(max, key=functools.partial(trial, measure))
        layout = best(bench.attention_flags[0] + each for each in bench.layout_flags)[2:]
        flags = best(each + layout for each in bench.attention_flags)
        run = functools.partial(bench.rate, file, threads, flags, *sizes, 0)
        yield Entry("llama.cpp", kind, "native", measure, run, flags)


def write_files(
    llama: peers.LlamaCpp, architecture: Architecture, files: dict[str, Path], work: Path
) -> None:
    """Says of each new one what a token reads, and how evenly it routes."""
    experts = architecture.experts
    for kind, file in files.items():
        if not file.exists():
            random_gguf.write(llama.gguf, work / "draft.gguf", architecture, kind)
            (work / "draft.gguf").replace(file)
            read = llama.bytes_per_token(file, experts.per_token / experts.count)
            describe(kind, read, evenness(llama.routing(file, PROMPT), experts.count))


def describe(name: str, read: float, even: float) -> None:
    print(f"{name}: {read / 1e6:.0f} MB for a token, and an evenness of {even:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--work", type=Path, required=True, help="for the build and 15 GB of files")
    parser.add_argument("--recipes", nargs="+", default=["default"])
    parser.add_argument("--types", nargs="+", choices=[*TYPES, "MXFP4"], default=TYPES)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5, help="0 only prepares")
    options = parser.parse_args()
    work, name, threads = options.work.resolve(), options.model, options.threads
    work.mkdir(parents=True, exist_ok=True)
    llama = peers.LlamaCpp(work, threads, ["bench"])
    entries: list[Entry] = []
    for recipe in options.recipes:
        model = cut_model(name, recipe, work, threads)
        experts = model.architecture.experts
        for eighths in (2, 1):  # The default gate, before and after calibration.
            entries += our_entries(model, recipe, f"neurons:{experts.per_token * eighths / 8:g}")
        stages = breakdown(model, Workload(model, None).decode(64), 64)
        ids = np.random.default_rng(0).integers(model.architecture.vocabulary, size=PROMPT)
        even = evenness(model.routing(ids).experts, experts.count)
        describe(recipe, sum(stage.bytes_read for stage in stages.values()), even)
    files = {kind: work / f"{name}-{kind}.gguf" for kind in options.types}
    write_files(llama, model.architecture, files, work)
    if not options.rounds:
        return

    for kind, file in files.items():
        entries += peer_entries(llama.bench(), kind, file, threads)
    entries.sort(key=lambda entry: entry.measure)  # Rivals run close together.
    for _, entry in itertools.product(range(options.rounds), entries):
        entry.rates.append(entry.run())
    for entry in entries:
        rivals = (e for e in entries if (e.engine, e.measure) == ("llama.cpp", entry.measure))
        best = max(rivals, key=lambda rival: statistics.median(rival.rates))
        ratios = spread([a / b for a, b in zip(entry.rates, best.rates, strict=True)])
        print(
            f"{entry.measure:8} {' '.join([entry.engine, entry.variant, *entry.flags]):40}",
            f"{statistics.median(entry.rates):7.1f} tokens/s,",
            "{median:.2f} ({least:.2f} to {most:.2f}) of".format_map(ratios),
            best.variant,
        )


if __name__ == "__main__":
    main()
