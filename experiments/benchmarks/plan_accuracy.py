"""A store's real bytes and decode time on the cpu backend, beside what `plan` says. Linux only."""

import argparse
import re
from pathlib import Path

import jax
import numpy as np

import moejax
from moejax.evaluation.speed import Workload, breakdown


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def compare(name: str, planned: float, real: float, unit: str) -> None:
    print(f"{name:34} {planned:10.2f} {real:10.2f} {unit:3} {planned / real - 1:+8.2%}", flush=True)


def decode_seconds(model: moejax.Model, gate: str, tokens: int) -> tuple[float, float]:
    """For a token, and for one layer of it: all but the head, over the depth."""
    stages = breakdown(model, Workload(model, gate).decode(tokens), tokens)
    token = sum(stage.seconds for stage in stages.values())
    return token, (token - stages["head"].seconds) / model.architecture.depth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--gates", nargs="*", default=["all", "top:3", "top:2", "none"])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    plan = moejax.plan(options.store, devices=0, gates=options.gates)
    print(f"{'':34} {'plan':>10} {'real':>10}")

    files = [path for path in options.store.rglob("*") if path.is_file()]
    compare(
        "disk", plan.footprint.disk_bytes / 1e6, sum(p.stat().st_size for p in files) / 1e6, "MB"
    )
    jax.numpy.zeros(1).block_until_ready()  # Starts XLA: `plan` leaves the program itself out.
    before = status_bytes("VmRSS")
    model = moejax.load(options.store, "cpu")
    cache = jax.block_until_ready(model.new_cache(1, 8192))
    for name, field in [("memory", "VmRSS"), ("memory at its peak", "VmHWM")]:
        compare(name, plan.footprint.memory_bytes / 1e6, (status_bytes(field) - before) / 1e6, "MB")
    del cache

    rounds = [
        [decode_seconds(model, gate, options.tokens) for gate in options.gates]
        for _ in range(1 + options.rounds)
    ]
    for gate, (token, layer) in zip(options.gates, np.median(rounds[1:], axis=0), strict=True):
        estimate = plan.estimates[gate]
        compare(f"{gate}: a token", 1e3 / estimate.decode_tokens_per_s, 1e3 * token, "ms")
        compare(f"{gate}: a layer", 1e3 * estimate.decode_layer_s, 1e3 * layer, "ms")


if __name__ == "__main__":
    main()
