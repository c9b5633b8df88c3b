"""A store's real bytes and decode time on the cpu backend, beside what `plan` says. Linux only."""

import argparse
import re
import statistics
from pathlib import Path

import jax

import moejax
from moejax.evaluation.speed import Workload, seconds


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def compare(name: str, planned: float, real: float, unit: str) -> None:
    print(f"{name:34} {planned:10.2f} {real:10.2f} {unit:3} {planned / real - 1:+8.2%}", flush=True)


def decode_seconds(workloads: list[Workload], tokens: int, rounds: int) -> list[list[float]]:
    """For a token of each workload, in turns, after a round that compiles."""
    times = [
        [seconds(each.decode(tokens)) / tokens for each in workloads] for _ in range(1 + rounds)
    ]
    return times[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--shallower", type=Path, help="the same shape with fewer MoE layers")
    parser.add_argument("--gates", nargs="*", default=["all", "top:3", "top:2", "none"])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    plan = moejax.plan(options.store, devices=0, gates=options.gates)
    print(f"{'':34} {'plan':>10} {'real':>10}")

    files = [path for path in options.store.rglob("*") if path.is_file()]
    compare(
        "disk", plan.footprint.disk_bytes / 1e6, sum(p.stat().st_size for p in files) / 1e6, "MB"
    )
    before = status_bytes("VmRSS")
    model = moejax.load(options.store, "cpu")
    cache = jax.block_until_ready(model.new_cache(1, 8192))
    for name, field in [("memory", "VmRSS"), ("memory at its peak", "VmHWM")]:
        compare(name, plan.footprint.memory_bytes / 1e6, (status_bytes(field) - before) / 1e6, "MB")
    del cache

    models = [model, *([moejax.load(options.shallower, "cpu")] if options.shallower else [])]
    depths = [each.architecture.depth for each in models]
    for gate in options.gates:
        times = decode_seconds([Workload(m, gate) for m in models], options.tokens, options.rounds)
        token, estimate = statistics.median(row[0] for row in times), plan.estimates[gate]
        compare(f"{gate}: a token", 1e3 / estimate.decode_tokens_per_s, 1e3 * token, "ms")
        if options.shallower:
            layer = statistics.median(a - b for a, b in times) / (depths[0] - depths[1])
            compare(f"{gate}: a layer", 1e3 * estimate.decode_layer_s, 1e3 * layer, "ms")


if __name__ == "__main__":
    main()
