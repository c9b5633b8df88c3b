"""moejax against llama.cpp and ik_llama.cpp at large models' widths, in alternating runs.

Weights are random. Layers and vocabulary are cut by the same factor, so the output head keeps its
share of a token. Needs cmake, and `pip install --group experiments`.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peers
import random_gguf
from compare_llama_cpp import Entry, our_rate, spread
from matplotlib.figure import Figure

import moejax
from host_ffi import available_cores
from moejax.evaluation.speed import Workload, breakdown, memory_bandwidth
from moejax.models.architecture import Architecture
from moejax.models.families import family_of
from moejax.store.shapes import find_config


class Cut(NamedTuple):
    layers: int  # Whole periods.
    changes: dict[str, int] = {}  # noqa: RUF012


MODELS = {
    "qwen3-30b": Cut(8),
    "qwen3.5-35b": Cut(4),
    "gpt-oss-20b": Cut(4),
    "deepseek-v3": Cut(4, {"first_k_dense_replace": 0, "n_routed_experts": 32}),
}
TYPES = ["Q4_0", "Q4_K_M", "IQ4_XS"]
PROMPT, DECODED = 512, 64
MEASURES = {"prefill": (PROMPT, 0), "decode": (0, DECODED)}
PEERS = "llama.cpp", "ik_llama.cpp"


def cut_model(name: str, recipe: str, work: Path, threads: int) -> moejax.Model:
    config, (layers, changes) = find_config(name), MODELS[name]
    whole = family_of(config).architecture(config)
    changes = changes | {"vocab_size": whole.vocabulary * layers // whole.depth // 16 * 16}
    store = moejax.synthesize(
        name, work / f"{name}-{recipe}", recipe, layers=layers, changes=changes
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


def peer_entries(
    engine: str, bench: peers.Bench, files: dict[str, Path], threads: int
) -> Iterator[Entry]:
    """With the best type and flags in shorter trials, which vary one after the other."""

    @functools.cache
    def trial(kind: str, layout: tuple[str, ...], attention: tuple[str, ...]) -> list[float]:
        try:
            return bench.rates(files[kind], threads, layout + attention, PROMPT // 4, DECODED // 2)
        except RuntimeError as error:
            print(f"{engine} is left out with these settings: {error}", file=sys.stderr)
            return [0, 0]

    for index, (measure, sizes) in enumerate(MEASURES.items()):
        best = functools.partial(max, key=lambda settings, index=index: trial(*settings)[index])
        kind, layout, _ = best(
            itertools.product(files, bench.layout_flags, bench.attention_flags[:1])
        )
        *_, attention = best((kind, layout, each) for each in bench.attention_flags)
        if trial(kind, layout, attention)[index]:
            run = functools.partial(bench.rate, files[kind], threads, layout + attention, *sizes, 0)
            yield Entry(engine, kind, "native", measure, run, layout + attention)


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


def compare(name: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """A row for each recipe and measure."""
    work, threads, entries, read = options.work, options.threads, list[Entry](), {}
    llama = peers.LlamaCpp(work, threads, ["bench"])
    for recipe in options.recipes:
        model = cut_model(name, recipe, work, threads)
        experts = model.architecture.experts
        gate = f"neurons:{experts.per_token * options.share:g}"
        entries += our_entries(model, recipe, gate)
        stages = breakdown(model, Workload(model, gate).decode(DECODED), DECODED)
        read[entries[-1].variant] = sum(stage.bytes_read for stage in stages.values())
        ids = np.random.default_rng(0).integers(model.architecture.vocabulary, size=PROMPT)
        even = evenness(model.routing(ids).experts, experts.count)
        describe(f"{name} {recipe}", read[entries[-1].variant], even)
    files = {kind: work / f"{name}-{kind}.gguf" for kind in options.types}
    write_files(llama, model.architecture, files, work)
    if not options.rounds:
        return

    for engine, bench in zip(PEERS, (llama.bench(), peers.ik_llama_cpp(work)), strict=True):
        entries += peer_entries(engine, bench, files, threads)
    entries.sort(key=lambda entry: entry.measure)  # Rivals run close together.
    bandwidths = []
    for _ in range(options.rounds):
        bandwidths.append(memory_bandwidth(model))
        for entry in entries:
            if entry.engine == "moejax":  # A peer, too, starts with its weights in memory.
                entry.run()
            entry.rates.append(entry.run())
    for ours in (entry for entry in entries if entry.engine == "moejax"):
        rate = statistics.median(ours.rates)
        row = {"model": name, "measure": ours.measure, "variant": ours.variant, "rate": rate}
        if ours.measure == "decode":
            row["share_of_bandwidth"] = rate * read[ours.variant] / statistics.median(bandwidths)
        for rival in (e for e in entries if e.engine in PEERS and e.measure == ours.measure):
            ratios = spread([a / b for a, b in zip(ours.rates, rival.rates, strict=True)])
            row[rival.engine] = ratios | {"type": rival.variant, "flags": rival.flags}
        yield row


def table(rows: list[dict[str, Any]]) -> Iterator[str]:
    yield "| Shape | Measure | Recipe and gate | Tokens/s | Of bandwidth | {} | {} |".format(*PEERS)
    for row in rows:
        cell = "{median:.2f} ({least:.2f} to {most:.2f}), {type}"
        cells = [row["model"], row["measure"], row["variant"], f"{row['rate']:.0f}"]
        cells.append(f"{row['share_of_bandwidth']:.0%}" if row["measure"] == "decode" else "")
        cells += [cell.format_map(row[peer]) if peer in row else "does not run" for peer in PEERS]
        yield f"| {' | '.join(cells)} |"


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 0.8 + 0.3 * len(rows)), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2, sharey=True), reversed(MEASURES), strict=True):
        own = [row for row in rows if row["measure"] == measure]
        for shift, peer in zip((-0.2, 0.2), PEERS, strict=True):
            found = {place + shift: row[peer] for place, row in enumerate(own) if peer in row}
            ratios = [each["median"] for each in found.values()]
            reach = [
                [abs(x[end] - x["median"]) for x in found.values()] for end in ("least", "most")
            ]
            axes.barh(list(found), ratios, 0.4, xerr=reach, label=f"against {peer}")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(own)), [f"{row['model']}\n{row['variant']}" for row in own])
        axes.set(xlabel=f"{measure}: moejax's rate over the peer's", ylim=(len(own) - 0.5, -0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--work", type=Path, required=True, help="for builds and 50 GB of files")
    parser.add_argument("--recipes", nargs="+", default=["fast"])
    parser.add_argument("--share", type=float, default=1 / 8, help="of the neurons, to refine")
    parser.add_argument("--types", nargs="+", choices=[*TYPES, "MXFP4"], default=TYPES)
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares")
    options = parser.parse_args()
    options.work = options.work.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = [row for name in options.models for row in compare(name, options)]
    if rows:
        (options.work / "shapes.json").write_text(json.dumps(rows, indent=1))
        plot(rows, options.work / "shapes.png")
        print(*table(rows), sep="\n")


if __name__ == "__main__":
    main()
