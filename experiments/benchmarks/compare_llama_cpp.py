"""moejax against llama.cpp on one model: KL, and speed from alternating runs with equal threads.

Needs cmake, and `pip install --group experiments`. Results and a plot go to the work folder.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peers
from matplotlib.figure import Figure

import moejax
from host_ffi import Host, available_cores
from moejax.backends.cpu import cpu_backend
from moejax.evaluation.speed import Workload, breakdown, memory_bandwidth, seconds
from moejax.files import digest
from moejax.store.hub import locate
from moejax.text.corpus import read_corpus

# Prompt tokens, decoded tokens and depth.
MEASURES = {"prefill": (512, 0, 0), "decode": (0, 128, 0), "decode at 4096": (0, 64, 4096)}
TYPES = "Q4_K_M", "IQ4_XS"


@dataclasses.dataclass
class Entry:
    engine: str
    variant: str  # A gate, or a GGUF type.
    isa: str
    measure: str
    run: Callable[[], float]
    flags: tuple[str, ...] = ()
    rates: list[float] = dataclasses.field(default_factory=list)


def our_rate(workload: Workload, prompt: int, decoded: int) -> float:
    run = workload.prefill(prompt) if prompt else workload.decode(decoded)
    return (prompt + decoded) / seconds(run)


def our_entries(model: moejax.Model, gates: list[str], isa: str) -> Iterator[Entry]:
    """The first gate takes every measure; the others only decode, for the plot."""
    for gate in gates:
        for measure in MEASURES if gate == gates[0] else ["decode"]:
            prompt, decoded, depth = MEASURES[measure]
            run = functools.partial(our_rate, Workload(model, gate, depth), prompt, decoded)
            run()
            yield Entry("moejax", gate, isa, measure, run)


def peer_entries(
    engine: str, bench: peers.Bench, models: dict[str, Path], isa: str, threads: int
) -> Iterator[Entry]:
    """Each with the best of its flags, found by shorter trial runs."""

    def best(kind: str, measure: str, choices: Any) -> tuple[float, Entry]:
        prompt, decoded, depth = MEASURES[measure]
        rate = functools.partial(bench.rate, models[kind], threads)
        trial, flags = max(
            (rate(flags, prompt // 2, decoded // 2, depth), flags) for flags in choices
        )
        print(f"{engine} {kind}, {isa}, {measure}: {' '.join(flags)}", file=sys.stderr)
        run = functools.partial(rate, flags, prompt, decoded, depth)
        return trial, Entry(engine, kind, isa, measure, run, flags)

    flags = [a + b for a, b in itertools.product(bench.attention_flags, bench.layout_flags)]
    decoders = [best(kind, "decode", flags) for kind in models]
    yield from (entry for _, entry in decoders)
    yield max((best(kind, "prefill", flags) for kind in models), key=lambda pair: pair[0])[1]
    if engine == "llama.cpp":
        # Context adds the same time to every type, so the fastest without it stays the fastest.
        _, fastest = max(decoders, key=lambda pair: pair[0])
        choices = [attention + fastest.flags[2:] for attention in bench.attention_flags]
        yield best(fastest.variant, "decode at 4096", choices)[1]


def ratios(entries: list[Entry], gate: str) -> Iterator[dict[str, Any]]:
    """Our rate over the faster type's, round by round."""
    for ours in (e for e in entries if (e.engine, e.variant) == ("moejax", gate)):
        for engine in ("llama.cpp", "ik_llama.cpp"):
            key = engine, ours.isa, ours.measure
            rivals = [e for e in entries if (e.engine, e.isa, e.measure) == key]
            if rivals:
                rival = max(rivals, key=lambda entry: statistics.median(entry.rates))
                each = [a / b for a, b in zip(ours.rates, rival.rates, strict=True)]
                yield {
                    "against": f"{engine} {rival.variant}",
                    "isa": ours.isa,
                    "measure": ours.measure,
                } | spread(each)


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def plot(rows: list[dict[str, Any]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    points = [row for row in rows if (row["measure"], row["isa"]) == ("decode", "native")]
    for engine in dict.fromkeys(row["engine"] for row in points):
        line = sorted((row for row in points if row["engine"] == engine), key=lambda r: r["kl"])
        rates, kls = ([row[key] for row in line] for key in ("median", "kl"))
        reach = [[abs(row[end] - row["median"]) for row in line] for end in ("least", "most")]
        label = f"{engine} (KL as llama.cpp measures it)" if engine.startswith("ik") else engine
        axes.errorbar(rates, kls, xerr=reach, marker="o", capsize=3, label=label)
        for row, position in zip(line, zip(rates, kls, strict=True), strict=True):
            side: dict[str, Any] = (
                {"xytext": (-6, 5), "ha": "right"}
                if engine != "ik_llama.cpp"
                else {"xytext": (6, -13)}
            )
            axes.annotate(row["variant"], position, textcoords="offset points", **side)
    axes.set(xlabel="decode, tokens/s (median and range)", ylabel="KL from the original, nats")
    axes.set(title=title, xlim=(0, 1.05 * max(row["most"] for row in points)))
    axes.set(ylim=(0, 1.15 * max(row["kl"] for row in points)))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id or a Hugging Face folder")
    parser.add_argument("--calibration", type=Path, required=True, help="text for both engines")
    parser.add_argument("--text", type=Path, required=True, help="other text, to measure KL on")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this model alone")
    parser.add_argument("--store", type=Path, help="converted with text; by default one is made")
    parser.add_argument("--gates", nargs="+", default=["neurons:1", "neurons:2", "all"])
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--no-ik", action="store_true", help="leave ik_llama.cpp out")
    parser.add_argument("--avx2", action="store_true", help="also hold both engines to AVX2")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    work, threads = options.work.resolve(), options.threads
    work.mkdir(parents=True, exist_ok=True)
    # Both engines read the same characters, whatever the files' line endings.
    calibration, text = read_corpus(options.calibration), read_corpus(options.text)
    files = [work / f"{digest(each)}.txt" for each in (calibration, text)]
    for file, content in zip(files, (calibration, text), strict=True):
        file.write_text(content, encoding="utf-8")

    llama, checkpoint = peers.LlamaCpp(work, threads), locate(options.model)
    ggufs = {kind: llama.quantize(checkpoint, kind, files[0]) for kind in TYPES}
    kl = {kind: llama.kl(path, files[1], options.windows) for kind, path in ggufs.items()}
    store = (
        options.store
        or moejax.convert(
            options.model, work / "store", "fast", calibration=options.calibration
        ).folder
    )
    model, original = moejax.load(store, threads=threads), moejax.load(checkpoint)
    experts = model.architecture.experts
    sizes = {
        kind: llama.bytes_per_token(path, experts.per_token / experts.count)
        for kind, path in ggufs.items()
    }
    for gate in options.gates:
        kl[gate] = moejax.evaluate(
            model, text, gate=gate, reference=original, windows=options.windows
        ).kl
        stages = breakdown(model, Workload(model, gate).decode(128), 128)
        sizes[gate] = sum(stage.bytes_read for name, stage in stages.items() if name != "attention")
    del original

    benches = [("llama.cpp", llama.bench(), ggufs, "native")]
    entries = list(our_entries(model, options.gates, "native"))
    if options.avx2:
        benches.append(("llama.cpp", llama.bench(avx2=True), ggufs, "avx2"))
        held = moejax.load(store, cpu_backend(Host("avx2", threads)))
        entries += our_entries(held, options.gates[:1], "avx2")
    if not options.no_ik:
        benches.append(("ik_llama.cpp", peers.ik_llama_cpp(work), ggufs, "native"))
    entries += [entry for bench in benches for entry in peer_entries(*bench, threads)]
    entries.sort(key=lambda entry: (entry.isa, entry.measure))  # Rivals run close together.

    bandwidths = []
    for done in range(options.rounds):
        print(f"Round {done + 1} of {options.rounds}", file=sys.stderr)
        bandwidths.append(memory_bandwidth(model))
        for entry in entries:
            entry.rates.append(entry.run())

    rows = []
    for entry in entries:
        row = {key: getattr(entry, key) for key in ("engine", "variant", "isa", "measure", "flags")}
        row |= spread(entry.rates) | {"kl": kl[entry.variant]}
        if entry.measure == "decode":
            read = sizes[entry.variant]
            share = row["median"] * read / statistics.median(bandwidths)
            row |= {"bytes_per_token": read, "share_of_bandwidth": share}
        rows.append(row)
    results = {
        "model": options.model,
        "peers": [peers.LLAMA_CPP, *([] if options.no_ik else [peers.IK_LLAMA_CPP])],
        "host": vars(Host.choose(threads=threads)),
        "memory_bytes_per_s": spread(bandwidths),
        "tokens_per_s": rows,
        "ratios": list(ratios(entries, options.gates[0])),
    }
    (work / "results.json").write_text(json.dumps(results, indent=1))
    plot(rows, f"{Path(options.model).name}, {threads} threads", work / "quality-speed.png")
    for row in [*rows, *results["ratios"]]:
        print(
            "  ".join(
                f"{key}={value:.3g}" if isinstance(value, float) else str(value)
                for key, value in row.items()
            )
        )


if __name__ == "__main__":
    main()
