"""moejax against llama.cpp at a large model's widths, on random weights, in alternating runs.

Layers and vocabulary are cut by the same factor, so the output head keeps its share of a token.
Needs cmake, and `pip install --group experiments`.
"""

import argparse
import functools
import itertools
import json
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
from moejax.models.families import family_of
from moejax.store.shapes import find_config

LAYERS = {"qwen3.5-35b": 4, "gpt-oss-20b": 2}  # One period of each.
TYPES = ["Q4_0", "Q4_K_M", "IQ4_XS"]
MEASURES = {"prefill": (512, 0), "decode": (0, 64)}  # Prompt tokens, and decoded tokens.


def cut_store(name: str, work: Path) -> Path:
    config = find_config(name)
    whole = family_of(config).architecture(config)
    changes = {"vocab_size": whole.vocabulary * LAYERS[name] // whole.depth // 16 * 16}
    return moejax.synthesize(name, work / name, layers=LAYERS[name], changes=changes).folder


def evenness(experts: np.ndarray, count: int) -> float:
    """The share of the experts that, used equally, would give the entropy of a layer's choices."""
    shares = [np.unique(layer, return_counts=True)[1] / layer.size for layer in experts]
    return statistics.mean(float(np.exp(-each @ np.log(each))) for each in shares) / count


def our_entries(model: moejax.Model, gates: list[str]) -> Iterator[Entry]:
    for gate, (measure, sizes) in itertools.product(gates, MEASURES.items()):
        run = functools.partial(our_rate, Workload(model, gate), *sizes)
        run()
        yield Entry("moejax", gate, "native", measure, run)


def peer_entries(bench: peers.Bench, files: dict[str, Path], threads: int) -> Iterator[Entry]:
    """Each with the best of its flags in a trial. The two flags are tried one after the other."""
    for (kind, file), (measure, sizes) in itertools.product(files.items(), MEASURES.items()):

        @functools.cache
        def trial(flags: tuple[str, ...], file: Path = file, sizes: tuple = sizes) -> float:
            return bench.rate(file, threads, flags, *sizes, 0)

        layout = max(bench.layout_flags, key=lambda each: trial(bench.attention_flags[0] + each))
        flags = max((each + layout for each in bench.attention_flags), key=trial)
        run = functools.partial(bench.rate, file, threads, flags, *sizes, 0)
        yield Entry("llama.cpp", kind, "native", measure, run, flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=LAYERS)
    parser.add_argument("--work", type=Path, required=True, help="for the build, and 8 GB of files")
    parser.add_argument(
        "--gates", nargs="+", help="by default, that of a store without calibration"
    )
    parser.add_argument("--types", nargs="+", choices=[*TYPES, "MXFP4"])
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    work, name = options.work.resolve(), options.model
    work.mkdir(parents=True, exist_ok=True)
    llama = peers.LlamaCpp(work, options.threads, ["bench"])
    model = moejax.load(cut_store(name, work), "cpu", threads=options.threads)
    architecture, gates = model.architecture, options.gates or [model.default_gate]
    experts, kinds = architecture.experts, options.types or TYPES + ["MXFP4"] * ("oss" in name)
    files = {kind: work / f"{name}-{kind}.gguf" for kind in kinds}
    for kind, file in files.items():
        if not file.exists():
            random_gguf.write(llama.gguf, work / "draft.gguf", architecture, kind)
            (work / "draft.gguf").replace(file)

    tokens, facts = MEASURES["prefill"][0], {}
    ids = np.random.default_rng(0).integers(architecture.vocabulary, size=tokens)
    for gate in gates:
        stages = breakdown(model, Workload(model, gate).decode(64), 64)
        read = sum(stage.bytes_read for stage in stages.values())
        facts[gate] = read, evenness(model.routing(ids, gate).experts, experts.count)
    for kind, file in files.items():
        read = llama.bytes_per_token(file, experts.per_token / experts.count)
        facts[kind] = read, evenness(llama.routing(file, tokens), experts.count)

    entries = [*our_entries(model, gates), *peer_entries(llama.bench(), files, options.threads)]
    entries.sort(key=lambda entry: entry.measure)  # Rivals run close together.
    for _, entry in itertools.product(range(options.rounds), entries):
        entry.rates.append(entry.run())
    for entry in entries:
        ours = next(each for each in entries if each.measure == entry.measure)
        ratios = [a / b for a, b in zip(ours.rates, entry.rates, strict=True)]
        row = {key: getattr(entry, key) for key in ("engine", "variant", "measure", "flags")}
        row |= dict(zip(("bytes_per_token", "evenness"), facts[entry.variant], strict=True))
        print(json.dumps(row | {"tokens_per_s": spread(entry.rates), "ours_over": spread(ratios)}))


if __name__ == "__main__":
    main()
