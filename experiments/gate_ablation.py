"""Gates at one budget: UMIA's modulators, the averaged rule, and the parts of the impact gate."""

import argparse
from pathlib import Path

import numpy as np

import moejax
from moejax import Averaged, Impact, Spatial, Threshold
from moejax.corpus import WINDOW, read_corpus
from moejax.evaluation.sensitivity import Sensitivity
from moejax.progress import quietly


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a calibrated store")
    parser.add_argument("--reference", required=True)
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--budget", type=int, default=3)
    parser.add_argument("--windows", type=int, default=8)
    options = parser.parse_args()
    model, original = moejax.load(options.store), moejax.load(options.reference)
    calibration, text = read_corpus(options.calibration), read_corpus(options.text)
    sample = model.windows(calibration, 4, WINDOW, spread=True)
    errors, _ = Sensitivity(model, sample, model, quietly, {}).expert_errors()
    gates = {
        "fixed count": moejax.Top(options.budget),
        "threshold on g": Threshold(),
        "with β, exponent 0.5": Threshold(Spatial(0.5)),
        "with β, exponent 1": Threshold(Spatial()),
        "the same, token-averaged": Averaged(Threshold(Spatial())),
        "impact, equal gains": Impact(gains=np.ones_like(errors)),
        "impact, experts' errors": Impact(gains=errors),
        "impact, and layers' KL": Impact(),
    }
    first = None
    for name, gate in gates.items():
        fitted = moejax.fit(model, gate, calibration, options.budget, windows=3)
        quality = moejax.evaluate(
            model, text, gate=fitted, reference=original, windows=options.windows
        )
        first = first or quality
        difference, error = quality.minus(first)
        print(
            f"{name:26} KL {quality.kl:.4f} ({difference:+.4f} ± {error:.4f})"
            f" with {quality.mean_refined:.2f} refined",
            flush=True,
        )


if __name__ == "__main__":
    main()
