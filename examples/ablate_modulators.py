"""Compares factors on a gate's threshold, with every variant fitted to the same budgets.

python examples/ablate_modulators.py STORE TEXT --reference ORIGINAL --plot ablation.png
"""

import argparse
from pathlib import Path

import jax.numpy as jnp

import moejax
from moejax import Spatial, Temporal, Threshold


def spare_the_start(candidates):
    """A smaller factor refines more, here for the first tokens, which all others attend to."""
    return jnp.where(candidates.position < 4, 0.1, 1.0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("text", type=Path, help="Its start is scored. Gates are fitted on the rest.")
parser.add_argument("--reference", help="Default: the store, with every expert refined.")
parser.add_argument("--budgets", type=float, nargs="+", default=[1, 2])
parser.add_argument("--windows", type=int, default=2, help="Of 512 tokens, to score and to fit on.")
parser.add_argument("--plot")
options = parser.parse_args()

model = moejax.load(options.store)
gates = {
    "none of them": Threshold(),
    "layer": Threshold(Spatial(0.5)),
    "layer, phase and start": Threshold(Spatial(0.5), Temporal(), spare_the_start),
}
table = moejax.sweep(
    model,
    gates,
    options.budgets,
    options.text,
    reference=moejax.load(options.reference) if options.reference else model,
    windows=options.windows,
    fit_windows=options.windows,
    plot=options.plot,
)
print(table)
