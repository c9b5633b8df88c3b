"""The tables and the figure of docs/balance.md: every policy, on traces played one after another.

python experiments/balance.py TRACE... --devices 16 32 --figure docs/balance.png
"""

import argparse
from pathlib import Path

from moejax.evaluation import balance_figure
from moejax.evaluation.balance import load_traces, replay
from moejax.evaluation.traces import Order
from moejax.vexpert.planner import LAG

POLICIES = [
    "vanilla",
    "offload:1",
    "eplb:10",
    "eplb:1",
    "eplb:1:2",
    "vexpert:10",
    "vexpert:1",
    "waterfill",
    "exact",
]
DRAWN = ["vanilla", "eplb:1", "vexpert:10", "waterfill", "exact"]
ORDERS: tuple[Order, ...] = ("drawn", "recorded")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--devices", type=int, nargs="+", default=[16, 32])
    parser.add_argument("--policies", nargs="+", default=POLICIES)
    parser.add_argument("--lag", type=int, default=LAG)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, help="Shows the last number of devices.")
    options = parser.parse_args()
    traces = load_traces(options.traces)
    for devices in options.devices:
        print(
            f"\n| {devices} devices | Drawn | GB | ms | Recorded | GB | ms |\n" + "|---" * 7 + "|"
        )
        results = {}
        for policy in options.policies:
            cells = [f"`{policy}`"]
            for order in ORDERS:
                result = results[order, policy] = replay(
                    traces, policy, devices=devices, order=order, lag=options.lag, seed=options.seed
                )
                cells += [f"{result.balance:.3f}", f"{result.bytes_per_step / 1e9:.1f}"]
                cells += [f"{result.step_seconds * 1e3:,.0f}"]
            print(f"| {' | '.join(cells)} |")
    if options.figure:
        figure = balance_figure.new_figure(options.figure, width=11)
        for axes, order in zip(figure.subplots(1, 2), ORDERS, strict=True):
            shown = {name: results[order, name] for name in options.policies if name in DRAWN}
            balance_figure.draw(axes, shown, f"{devices} devices, {order} tokens")
        balance_figure.save(figure, options.figure)


if __name__ == "__main__":
    main()
