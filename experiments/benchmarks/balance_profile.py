"""Writes a cost profile for `moejax balance --cluster`, from traces and from JAX's devices.

    python experiments/benchmarks/balance_profile.py --links --traces TRACE... --devices 32

What is not measured, such as the model's sizes, is copied from the profile `--base`.
"""

import argparse
from pathlib import Path

import jax

from moejax.evaluation.balance import load_traces
from moejax.evaluation.traces import make_steps
from moejax.vexpert.cost import CostModel
from moejax.vexpert.links import fit_links, time_links
from moejax.vexpert.mapper import fit_gain
from moejax.vexpert.placement import Topology


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="paper")
    parser.add_argument("--links", action="store_true", help="Time copies and all-to-all.")
    parser.add_argument("--traces", type=Path, nargs="+", help="Fit the gain to these.")
    parser.add_argument("--devices", type=int, default=32, help="For the gain.")
    options = parser.parse_args()
    cost = CostModel.load(options.base)
    if options.links:
        cost = fit_links(cost, time_links(jax.devices()))
    if options.traces:
        counts = make_steps(load_traces(options.traces))
        gain = fit_gain(counts, Topology(counts.shape[1], counts.shape[2], options.devices))
        cost = cost.model_copy(update={"gain": gain})
    for name, value in cost.model_dump(exclude_none=True).items():
        fields = (
            {f"{name}.{k}": v for k, v in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
        print("\n".join(f"{key} = {number}" for key, number in fields.items()))


if __name__ == "__main__":
    main()
