"""A store's real bytes and rates on the cpu backend, beside what `plan` says. Linux only."""

import argparse
import re
from pathlib import Path

import jax

import moejax
from moejax.evaluation.speed import measure_speed


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def compare(name: str, planned: float, real: float, unit: str) -> None:
    print(f"{name:34} {planned:10.2f} {real:10.2f} {unit:3} {planned / real - 1:+8.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--hardware", help="a profile; by default, the one that `doctor` wrote")
    parser.add_argument(
        "--gates", nargs="*", default=[], help="by default, those that `plan` picks"
    )
    parser.add_argument("--depth", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    depth = options.depth
    plan = moejax.plan(options.store, options.hardware, devices=0, gates=options.gates, depth=depth)
    print(f"{'':34} {'plan':>10} {'real':>10}")

    files = [path for path in options.store.rglob("*") if path.is_file()]
    compare(
        "disk", plan.footprint.disk_bytes / 1e6, sum(p.stat().st_size for p in files) / 1e6, "MB"
    )
    jax.numpy.zeros(1).block_until_ready()  # Starts XLA: `plan` leaves the program itself out.
    before = status_bytes("VmRSS")
    model = moejax.load(options.store, "cpu")
    loaded = plan.footprint.memory_bytes - plan.footprint.cache_bytes
    for name, field in [("memory without a cache", "VmRSS"), ("at its peak", "VmHWM")]:
        compare(name, loaded / 1e6, (status_bytes(field) - before) / 1e6, "MB")

    for gate, estimate in plan.estimates.items():
        speed = measure_speed(model, gate, depth=depth, repeats=options.repeats)
        for phase in ("prefill", "decode"):
            rates = (getattr(each, f"{phase}_tokens_per_s") for each in (estimate, speed))
            planned, real = (1e3 / rate for rate in rates)
            compare(f"{gate}: a token of {phase}", planned, real, "ms")


if __name__ == "__main__":
    main()
